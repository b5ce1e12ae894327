"""Builds chats from a user's text, and keeps a conversation's history within the context."""

import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias

from corewise._engine.api.prompts import PromptProcessor
from corewise._engine.request_options import CHAT_OPTIONS, picked
from corewise._errors import CorewiseError
from corewise._files import user_path
from corewise._text import check_unicode

Chat: TypeAlias = list[dict[str, Any]]
Content: TypeAlias = str | list[dict[str, Any]]

_ANSWER_TOKENS = 1024
"""The room that is kept for an answer when `max_tokens` is not given."""
_REFILL = 0.75
"""Dropping a turn invalidates the cached prefix, so the history is cut to this share of its budget."""


def system_messages(system: str | None) -> Chat:
    """An empty system message counts: it displaces a template's own."""
    return [] if system is None else [{"role": "system", "content": system}]


def read_image(name: str | Path) -> bytes:
    """Now, so that the error names the file, and so that a history does not change with it."""
    from corewise import _images

    path = user_path("An image", name)
    _images.clean(_images.open_image(data := _images.read_bytes(path), str(path)), str(path))
    return data


def with_images(text: str, images: Sequence[bytes]) -> Content:
    """They come first, which is how models are trained."""
    parts: list[dict[str, Any]] = [{"type": "image", "image": image} for image in images]
    return [*parts, {"type": "text", "text": text}] if parts else text


def build_prompt(text: str, *, system: str | None, raw: bool, images: Sequence[bytes] = ()) -> str | Chat:
    """A raw prompt or a one-turn chat. `LLM` would accept an empty message, as the template adds tokens."""
    if not (text if raw else text.strip() or images):
        raise CorewiseError("The prompt is empty. Give the model some text.")
    check_unicode(text, "The prompt")
    return text if raw else [*system_messages(system), {"role": "user", "content": with_images(text, images)}]


class ChatTurn(NamedTuple):
    question: Content
    answer: str


class Conversation:
    """Each turn sends the whole history, whose KV the prefix cache supplies. An error changes nothing."""

    def __init__(
        self,
        count_tokens: Callable[[Chat, int], int],
        context: int,
        max_tokens: int | None,
        system: str | None,
    ) -> None:
        """`count_tokens(chat, limit)` raises if the chat leaves no room for an answer within the limit."""
        self._count_tokens, self._context, self._system = count_tokens, context, system
        self.turns: list[ChatTurn] = []
        room = min(_ANSWER_TOKENS, context // 4) if max_tokens is None else min(max_tokens, context // 2)
        self._budget = context - max(room, 1)

    @classmethod
    def for_model(
        cls, prompts: PromptProcessor, context: int, keywords: Mapping[str, Any], system: str | None
    ) -> Self:
        def count_tokens(chat: Chat, limit: int) -> int:
            return len(prompts.chat(chat, None, limit, picked(keywords, CHAT_OPTIONS)).tokens)

        return cls(count_tokens, context, keywords.get("max_tokens"), system)

    def set_system(self, system: str | None) -> None:
        self._count_tokens([*system_messages(system), {"role": "user", "content": "Hi"}], self._context)
        self._system = system

    def messages(self, question: Content, dropped: int = 0) -> Chat:
        """The chat up to a new question, without its `dropped` oldest turns."""
        chat = system_messages(self._system)
        for turn in self.turns[dropped:]:
            chat += [
                {"role": "user", "content": turn.question},
                {"role": "assistant", "content": turn.answer},
            ]
        return [*chat, {"role": "user", "content": question}]

    def turns_to_drop(self, question: Content) -> int:
        """How many of the oldest turns must go to leave room for an answer. Raises if all is not enough.

        The newest turn is the one that a question most likely refers to, so it goes only if it must.
        """
        turns = len(self.turns)
        self._count_tokens(self.messages(question, turns), self._context)
        for dropped in range(turns):
            budget = self._budget if dropped in (0, turns - 1) else self._budget * _REFILL
            # No limit is needed, since the history and the question have each been held to one.
            if self._count_tokens(self.messages(question, dropped), sys.maxsize) <= budget:
                return dropped
        return turns

    def record(self, question: Content, answer: str, dropped: int) -> None:
        self.turns = [*self.turns[dropped:], ChatTurn(question, answer)]
