"""Text, token ids or messages, as the checked token ids of a prompt."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from corewise import _checks as check
from corewise._api.assembly import Model
from corewise._errors import ContextError, CorewiseError
from corewise._text import ChatTemplate

Prompt: TypeAlias = str | Sequence[int] | NDArray[np.integer[Any]]
Messages: TypeAlias = Sequence[Mapping[str, Any]]
Tools: TypeAlias = Sequence[Mapping[str, Any]] | None


class Encoded(NamedTuple):
    tokens: list[int]
    is_chat: bool = False
    stop: tuple[str, ...] = ()
    """Stop strings that the template implies."""


def is_list(value: object) -> bool:
    return isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and value.ndim > 0)


def is_batch(value: Any) -> bool:
    """Whether this is a list of prompts or of chats, and not the tokens or messages of one."""
    return is_list(value) and len(value) > 0 and (isinstance(value[0], str) or is_list(value[0]))


def is_chat(value: Any) -> bool:
    return is_list(value) and len(value) > 0 and isinstance(value[0], Mapping)


def encode_each(given: Any, encode: Callable[[Any], Encoded]) -> list[Encoded]:
    """One prompt or chat, or a batch of them."""
    if not is_batch(given):
        return [encode(given)]
    prompts = []
    for index, item in enumerate(given):
        try:
            prompts.append(encode(item))
        except CorewiseError as error:
            raise type(error)(f"Item {index} of the batch: {error}") from None
    return prompts


class Encoder:
    def __init__(self, model: Model, template: str | os.PathLike[str] | None) -> None:
        self._name, self._vocab_size = model.checkpoint.name, model.graph.vocab_size
        self._tokenizer = model.tokenizer
        self._template = ChatTemplate.load(model.checkpoint.text, template)

    def prompt(self, prompt: Any, context: int, *, room: int = 1) -> Encoded:
        """`room` is how many tokens must fit in the context after it."""
        if is_chat(prompt):
            raise CorewiseError("These are messages, not a prompt. Pass them to chat or stream.")
        if isinstance(prompt, str):
            # A tokenizer that adds a first token would otherwise hide that there is nothing to continue.
            prompt = prompt and self._tokenizer.encode(prompt, add_special_tokens=True, limit=context)
        elif not is_list(prompt):
            raise check.refusal("A prompt", prompt, "text or a list of token ids")
        return Encoded(self._checked(prompt, context, room))

    def chat(self, messages: Any, tools: Tools, context: int) -> Encoded:
        if self._template is None:
            raise CorewiseError(
                f"{self._name} has no chat template. Set template to instruction, story or a Jinja file, "
                "or give it a raw prompt to continue."
            )
        tokens = self._template.encode(self._tokenizer, messages, tools=tools, limit=context)
        return Encoded(self._checked(tokens, context, room=1), is_chat=True, stop=self._template.stop)

    def _checked(self, tokens: Any, context: int, room: int) -> list[int]:
        if len(tokens) == 0:
            raise CorewiseError("The prompt is empty. Give the model some text or token ids.")
        if len(tokens) + room > context:
            raise ContextError(
                f"The prompt has {len(tokens):,} tokens, and the context holds {context:,}"
                f"{' with the answer' * room}. Shorten it, or raise max_context if you have lowered it."
            )
        ids: list[int] = tokens.tolist() if isinstance(tokens, np.ndarray) else list(tokens)
        if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < self._vocab_size:
            return ids
        high = self._vocab_size - 1
        return [
            check.integer(f"Token id {place:,} of the prompt", id, 0, high) for place, id in enumerate(ids)
        ]
