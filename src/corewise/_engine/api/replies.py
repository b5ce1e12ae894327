"""Splits a chat's output into reasoning, answer and tool calls, on its way to the caller."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from typing import TypeAlias

from corewise._engine.outputs import Piece, ToolCall, joined_calls
from corewise._text import PreparedChat

Receiver: TypeAlias = Callable[[Piece | Exception], None]


def splitting_replies(turn: PreparedChat | None, deliver: Receiver) -> Receiver:
    """Output that can hold neither reasoning nor calls goes straight through."""
    if turn and not turn.reply_format.is_plain:
        return _ReplySplitter(turn, deliver)
    return deliver


class _ReplySplitter:
    def __init__(self, turn: PreparedChat, deliver: Receiver) -> None:
        self._turn, self._parser, self._deliver = turn, turn.parser(), deliver
        self._call = ToolCall(index=0, id="", name="", arguments="")  # the latest, without its arguments
        self._tokens: list[int] = []
        self._has_reasoned = False

    def __call__(self, update: Piece | Exception) -> None:
        self._deliver(self._split(update) if isinstance(update, Piece) else update)

    def _split(self, piece: Piece) -> Piece:
        deltas = self._parser.push(piece.text) + (self._parser.flush() if piece.finish_reason else [])
        texts, calls = {"reasoning": "", "content": ""}, []
        for delta in deltas:
            if delta.kind == "call":
                self._call = ToolCall(index=delta.index, id=delta.id, name=delta.text, arguments="")
                calls.append(self._call)
            elif delta.kind == "arguments":
                calls.append(replace(self._call, arguments=delta.text))
            else:
                texts[delta.kind] += delta.text
        self._tokens += piece.token_ids
        self._has_reasoned |= bool(texts["reasoning"])
        return replace(
            piece,
            text=texts["content"],
            reasoning=texts["reasoning"],
            tool_calls=joined_calls(calls),
            finish_reason=self._parser.finish_reason(piece.finish_reason),
            stats=piece.stats and replace(piece.stats, reasoning_tokens=self._reasoning_tokens()),
        )

    def _reasoning_tokens(self) -> int:
        """Those up to the end of the closing tag, or all if it never came."""
        if not self._has_reasoned:
            return 0
        spelled = [self._turn.tokenizer.token_bytes(token) for token in self._tokens]
        text, ends = b"".join(spelled), (end.encode() for end in self._turn.reply_format.reasoning_ends)
        length = min((text.find(end) + len(end) for end in ends if end in text), default=None)
        return (
            len(spelled) if length is None else 1 + bisect_left(list(accumulate(map(len, spelled))), length)
        )
