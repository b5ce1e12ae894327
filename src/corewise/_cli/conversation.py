"""The history of a chat, and which of it fits in the context."""

from collections.abc import Callable
from typing import NamedTuple

from corewise._cli.prompts import message, opening

_ROOM_TOKENS = 1024
_REFILL = 0.75
"""Dropping a turn changes the prefix, so all the rest is computed again. Dropping more makes that rare."""


class ChatExchange(NamedTuple):
    question: str
    answer: str


class Conversation:
    def __init__(self, system: str | None, context: int, max_tokens: int | None) -> None:
        self.system = system
        self.turns: list[ChatExchange] = []
        room = min(_ROOM_TOKENS, context // 4) if max_tokens is None else min(max_tokens, context // 2)
        self._budget = context - max(room, 1)

    def messages(self, question: str, dropped: int = 0) -> list[dict[str, str]]:
        """The chat up to a new question, without its `dropped` oldest turns."""
        chat = opening(self.system)
        for turn in self.turns[dropped:]:
            chat += [message("user", turn.question), message("assistant", turn.answer)]
        return [*chat, message("user", question)]

    def overflow(self, question: str, count_tokens: Callable[[list[dict[str, str]]], int]) -> int:
        """How many of the oldest turns must go to leave room for an answer.

        The newest turn is the one that a question most likely refers to, so it goes only if it must.
        """
        turns = len(self.turns)
        for dropped in range(turns):
            limit = self._budget if dropped in (0, turns - 1) else self._budget * _REFILL
            if count_tokens(self.messages(question, dropped)) <= limit:
                return dropped
        return turns

    def record(self, turn: ChatExchange, dropped: int) -> None:
        self.turns = [*self.turns[dropped:], turn]
