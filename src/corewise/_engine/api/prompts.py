"""Text, token ids or messages, as the checked token ids of a prompt."""

import os
from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from corewise import _checks as check
from corewise._engine.api.loading import ModelSource
from corewise._engine.api.vision import ChatPictures
from corewise._engine.images import ImageSpan
from corewise._engine.request_options import CHAT_OPTIONS, CONSTRAINTS, INFILL_OPTIONS, picked
from corewise._errors import ContextError, CorewiseError
from corewise._text import ChatFormatter, ChatTemplate, Grammar, Infiller, PreparedChat, Tokenizer
from corewise._text.messages import SYSTEM_ROLES, clean_messages

Prompt: TypeAlias = str | Sequence[int] | NDArray[np.integer[Any]]
Messages: TypeAlias = Sequence[Mapping[str, Any]]
Tools: TypeAlias = Sequence[Mapping[str, Any]] | None


class EncodedPrompt(NamedTuple):
    tokens: list[int]
    grammar: Grammar | None = None
    turn: PreparedChat | None = None
    """How to read the answer, if this is a chat."""
    system: str = ""
    """The system message that opens the chat, if one does."""
    stop_token_ids: frozenset[int] = frozenset()
    """The further end tokens of a prompt that fills in the middle. No other has any."""
    images: Sequence[ImageSpan] = ()

    def boundaries(self, tokenizer: Tokenizer) -> list[int]:
        """The lengths at which a message or the prompt ends, in rising order.

        Control tokens part the messages, but some templates run the system message into the user's.
        """
        ends = {end for end, token in enumerate(self.tokens, 1) if token in tokenizer.control_ids}
        ends.difference_update(*(range(image.start + 1, image.stop) for image in self.images))
        if system := self.system.strip().encode():
            spelled = list(map(tokenizer.token_bytes, self.tokens))
            if (start := b"".join(spelled).find(system)) >= 0:
                ends.add(1 + bisect_left(list(accumulate(map(len, spelled))), start + len(system)))
        return sorted({*ends, len(self.tokens)})


def is_list(value: object) -> bool:
    return isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and value.ndim > 0)


def is_batch(value: Any) -> bool:
    """Whether this is a list of prompts or of chats, and not the tokens or messages of one."""
    return is_list(value) and len(value) > 0 and (isinstance(value[0], str) or is_list(value[0]))


def is_chat(value: Any) -> bool:
    return is_list(value) and len(value) > 0 and isinstance(value[0], Mapping)


def end_tokens(model: ModelSource) -> frozenset[int]:
    return model.checkpoint.generation.eos_token_ids | model.tokenizer.eos_token_ids


class PromptProcessor:
    def __init__(self, model: ModelSource, template: str | os.PathLike[str] | None) -> None:
        self._name, self._vocab_size = model.checkpoint.name, model.graph.vocab_size
        self._tokenizer, self._checkpoint, self._vision = model.tokenizer, model.checkpoint, model.vision
        self._vocabulary: dict[str, Any] = {
            "vocab_size": self._vocab_size,
            "eos_token_ids": end_tokens(model),
        }
        loaded = ChatTemplate.load(model.checkpoint.text, template)
        if loaded and model.vision:
            loaded.show_images(model.vision.markup)
        self._formatter = ChatFormatter(loaded, self._tokenizer, **self._vocabulary) if loaded else None

    def prompts(self, given: Any, keywords: Mapping[str, Any], context: int) -> list[EncodedPrompt]:
        """One prompt or a batch, with the grammar that `keywords` ask for."""
        for name in picked(keywords, ("tools", *CHAT_OPTIONS)):
            raise CorewiseError(
                f"{name} goes with the chat template, so it needs messages, not a raw prompt."
            )
        prompts = _each(given, lambda prompt: self.prompt(prompt, context, keywords=keywords))
        grammar = self.grammar(keywords, prompts[0].stop_token_ids)
        return [prompt._replace(grammar=grammar) for prompt in prompts]

    def chats(
        self, given: Any, tools: Tools, keywords: Mapping[str, Any], context: int
    ) -> list[EncodedPrompt]:
        return _each(given, lambda messages: self.chat(messages, tools, context, keywords))

    def grammar(self, keywords: Mapping[str, Any], stop_token_ids: Collection[int] = ()) -> Grammar | None:
        if not (constraint := picked(keywords, CONSTRAINTS)):
            return None
        ends = self._vocabulary["eos_token_ids"].union(stop_token_ids)
        return Grammar.compile(self._tokenizer, vocab_size=self._vocab_size, eos_token_ids=ends, **constraint)

    def prompt(
        self, prompt: Any, context: int, *, room: int = 1, keywords: Mapping[str, Any] | None = None
    ) -> EncodedPrompt:
        """`room` is how many tokens must fit in the context after it. `keywords` may give it a suffix."""
        if is_chat(prompt):
            raise CorewiseError("These are messages, not a prompt. Pass them to chat or stream.")
        if infill := picked(keywords or {}, INFILL_OPTIONS):
            return self._infill(prompt, infill, context, room)
        if isinstance(prompt, str):
            # A tokenizer that adds a first token would otherwise hide that there is nothing to continue.
            prompt = prompt and self._tokenizer.encode(prompt, add_special_tokens=True, limit=context)
        elif not is_list(prompt):
            raise check.invalid("A prompt", prompt, "text or a list of token ids")
        return EncodedPrompt(self._checked(prompt, context, room))

    def chat(
        self, messages: Any, tools: Tools, context: int, keywords: Mapping[str, Any] | None = None
    ) -> EncodedPrompt:
        for name in picked(keywords or {}, INFILL_OPTIONS):
            raise CorewiseError(f"{name} is for filling in the middle. It needs a raw prompt, not messages.")
        if self._formatter is None:
            raise CorewiseError(
                f"{self._name} has no chat template. Set template to instruction, story or a Jinja file, "
                "or give it a raw prompt to continue."
            )
        if is_list(messages) and len(messages) > context:
            raise ContextError(
                f"The chat has {len(messages):,} messages, and the context holds {context:,} tokens. "
                "Shorten it."
            )
        constraint, options = picked(keywords or {}, CONSTRAINTS), picked(keywords or {}, CHAT_OPTIONS)
        pictures = ChatPictures(self._checkpoint, self._vision, context)
        turn = self._formatter.prepare(
            messages, tools, constraint=constraint, limit=context, add_image=pictures.add, **options
        )
        tokens, images = pictures.expand(turn.prompt, turn.images, self._tokenizer)
        system = clean_messages(messages[:1])[0]["content"] if messages[0]["role"] in SYSTEM_ROLES else ""
        tokens = self._checked(tokens, context, room=1)
        return EncodedPrompt(tokens, turn.grammar, turn, system, images=images)

    def followable(self, keywords: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """A chat's keywords less the hints that this model cannot follow, and the names of those."""
        return self._formatter.followable(keywords) if self._formatter else (dict(keywords), [])

    def reads(self, field: str) -> bool:
        """Whether the chat template may read this field of a message."""
        return self._formatter is not None and self._formatter.reads(field)

    @property
    def can_chat(self) -> bool:
        return self._formatter is not None

    @property
    def can_reason(self) -> bool:
        return self._formatter is not None and self._formatter.can_reason

    @property
    def can_infill(self) -> bool:
        return self._infiller is not None

    @cached_property
    def _infiller(self) -> Infiller | None:
        return Infiller.of(self._tokenizer)

    def _infill(self, prefix: object, keywords: Mapping[str, Any], context: int, room: int) -> EncodedPrompt:
        if "suffix" not in keywords:
            raise CorewiseError(f"{next(iter(keywords))} needs a suffix. At a file's end, give an empty one.")
        if self._infiller is None:
            raise CorewiseError(
                f"{self._name} has no tokens for filling in the middle, so it takes no suffix. "
                "Leave that out, or use a code model such as Qwen2.5-Coder."
            )
        tokens = self._checked(self._infiller.encode(prefix, limit=context, **keywords), context, room)
        stops = frozenset(token for token in self._infiller.stop_token_ids if token < self._vocab_size)
        return EncodedPrompt(tokens, stop_token_ids=stops)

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


def _each(given: Any, encode: Callable[[Any], EncodedPrompt]) -> list[EncodedPrompt]:
    if not is_batch(given):
        return [encode(given)]
    prompts = []
    for index, item in enumerate(given):
        try:
            prompts.append(encode(item))
        except CorewiseError as error:
            raise type(error)(f"Item {index} of the batch: {error}") from None
    return prompts
