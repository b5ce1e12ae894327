"""Splits a reply, as it is written, into reasoning, content and tool calls."""

import re
import secrets
import string
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, TypeAlias, TypeVar

from corewise._text.reasoning import HARMONY, HARMONY_BODY, HARMONY_NEXT
from corewise._text.tools.formats import SPACES, WHITESPACE, ReplyFormat, bare_call_prefixes

_MAX_SYNTAX_CHARACTERS = 1000  # more than any format puts between two calls' arguments

DeltaKind: TypeAlias = Literal["reasoning", "content", "call", "arguments"]
_Reason = TypeVar("_Reason", bound=str | None)


@dataclass(frozen=True)
class ReplyDelta:
    """More reasoning, more content, the start of a call, or more of the arguments of the latest call."""

    kind: DeltaKind
    text: str
    """For the start of a call, the function's whole name."""
    index: int = 0
    """Which of the reply's calls this belongs to."""
    id: str = ""
    """Given at the start of a call."""


@dataclass(frozen=True)
class ParsedToolCall:
    id: str
    name: str
    arguments: str
    """JSON text, which is unfinished if the reply was cut short."""


@dataclass(frozen=True)
class ParsedReply:
    reasoning: str
    content: str
    calls: list[ParsedToolCall]

    @classmethod
    def of(cls, deltas: Iterable[ReplyDelta]) -> "ParsedReply":
        """What a client gets by joining a stream."""
        texts: dict[tuple[DeltaKind, int], list[str]] = {}
        starts = []
        for delta in deltas:
            texts.setdefault((delta.kind, delta.index), []).append(delta.text)
            if delta.kind == "call":
                starts.append(delta)

        def joined(kind: DeltaKind, index: int = 0) -> str:
            return "".join(texts.get((kind, index), ()))

        calls = [ParsedToolCall(start.id, start.text, joined("arguments", start.index)) for start in starts]
        return cls(joined("reasoning"), joined("content"), calls)


class ReplyParser:
    """Reads one reply a character at a time, so the result cannot depend on how the text is cut.

    Each state is a method. What may yet turn out to be a marker, or the whitespace next to one, is held back.
    """

    def __init__(self, reply_format: ReplyFormat) -> None:
        self._reply_format, self._call_format = reply_format, reply_format.format
        naming = f"(?P<naming>{self._call_format.naming(reply_format.names)}){SPACES}\\{{"
        self._head = re.compile(self._call_format.before_name + naming)
        self._link = re.compile(SPACES + self._call_format.link + naming) if self._call_format.link else None
        self._tail = re.compile(SPACES + self._call_format.tail)
        self._bare = ["".join(head) for name in reply_format.names for head in bare_call_prefixes(name)]
        self._trigger = self._call_format.trigger if reply_format.names else ""
        self._open, self._close = reply_format.think or ("", "")
        # gpt-oss may go on to another message, unless its answer is bound to a schema or the like.
        self._next = HARMONY_NEXT if reply_format.think == HARMONY and not reply_format.constrained else ""
        self._paragraph = ""  # what goes before the content of such a message
        first = self._header if reply_format.think == HARMONY else self._start
        self._state: Callable[[str], None] = self._reasoning if reply_format.thinking else first
        self._deltas: list[ReplyDelta] = []
        self._spaces: list[str] = []
        self._pending = ""
        self._trims = reply_format.thinking  # drop whitespace that opens the reasoning or follows a call
        self._calls = self._newlines = 0
        self._arguments = _JsonObjectScanner()

    def push(self, text: str) -> list[ReplyDelta]:
        """The deltas that this text completes, with neighbours of one kind merged."""
        for character in text:
            self._state(character)
        deltas, self._deltas = self._deltas, []
        runs = [list(run) for _, run in groupby(deltas, lambda delta: (delta.kind, delta.index))]
        return [
            ReplyDelta(run[0].kind, "".join(d.text for d in run), run[0].index, run[0].id) for run in runs
        ]

    def flush(self) -> list[ReplyDelta]:
        """The pending text when the reply ends. A call that was cut before its arguments is left out."""
        if self._state == self._bare_head and not self._reply_format.required:
            self._reparse(self._content)
        if self._state == self._reasoning:
            if self._pending:
                self._emit("reasoning", self._pending)
        elif self._state in (self._start, self._content) and not (self._calls or self._reply_format.required):
            ends_message = self._next and self._pending.startswith(HARMONY.close)
            self._emit("content", "" if ends_message else self._pending)
        self._pending, self._spaces = "", []
        return self.push("")

    def finish_reason(self, reason: _Reason) -> _Reason | Literal["tool_calls"]:
        """The engine's reason, or `tool_calls` for a reply that stopped after whole calls."""
        whole = self._calls > 0 and self._state != self._in_arguments
        return "tool_calls" if reason == "stop" and whole else reason

    def _start(self, character: str) -> None:
        """Where the reply begins, and again after its reasoning."""
        if character in WHITESPACE and not (self._pending or self._reply_format.constrained):
            self._spaces.append(character)
            return
        self._pending += character
        if self._pending == self._open:
            self._enter(self._reasoning)
        elif self._pending == self._trigger:
            self._enter(self._in_head)
        elif self._pending == "{" and self._trigger and self._call_format.bare:
            self._state = self._bare_head
        elif not (self._open.startswith(self._pending) or self._trigger.startswith(self._pending)):
            self._reparse(self._content)

    def _reasoning(self, character: str) -> None:
        if self._scan(character, "reasoning", self._close):
            self._open = ""
            self._enter(self._header if self._reply_format.think == HARMONY else self._gap)

    def _header(self, character: str) -> None:
        """Before each of gpt-oss's messages. It may say more than the channel, such as a content type."""
        self._pending += character
        if self._pending.endswith(HARMONY.open):
            self._enter(self._reasoning)
        elif self._pending.endswith(HARMONY_BODY):
            self._state, self._pending, self._trims = self._start, "", False
            self._spaces = [self._paragraph]
        elif len(self._pending) > _MAX_SYNTAX_CHARACTERS or not any(
            start.startswith(self._pending[: len(start)]) for start in ("<|", " to=")
        ):
            self._reparse(self._start)

    def _gap(self, character: str) -> None:
        """The blank line between the reasoning and the answer."""
        self._newlines += 1
        if character != "\n" or self._newlines > 2:
            self._state, self._trims = self._start, False
            self._start(character)

    def _content(self, character: str) -> None:
        if not (self._trigger or self._next) or (self._reply_format.constrained and not self._calls):
            self._emit("content", character)
        elif self._scan(character, "content", self._trigger, self._next):
            if self._pending == self._next:
                self._paragraph = "\n\n"
            self._enter(self._in_head if self._pending == self._trigger else self._header)

    def _bare_head(self, character: str) -> None:
        """JSON that opens the answer. It is a call only if it goes on to name a tool and its arguments."""
        self._pending += character
        if self._begin_call(self._head):
            return
        compact = "".join(self._pending.split()).removesuffix(":")
        if len(self._pending) > _MAX_SYNTAX_CHARACTERS or not any(h.startswith(compact) for h in self._bare):
            self._reparse(self._content)

    def _in_head(self, character: str) -> None:
        self._pending += character
        if not self._begin_call(self._head):
            self._give_up_if_long(self._trigger)

    def _in_arguments(self, character: str) -> None:
        self._deltas.append(ReplyDelta("arguments", character, self._calls - 1))
        if self._arguments.ends_with(character):
            self._enter(self._in_tail if self._call_format.tail else self._content)

    def _in_tail(self, character: str) -> None:
        self._pending += character
        if self._tail.fullmatch(self._pending):
            self._enter(self._content)
        elif not (self._link and self._begin_call(self._link)):
            self._give_up_if_long("")

    def _begin_call(self, head: re.Pattern[str]) -> bool:
        """Starts a call if the pending text is its head, up to the brace that opens its arguments."""
        if not (match := head.fullmatch(self._pending)):
            return False
        self._deltas.append(ReplyDelta("call", match[head.groupindex["naming"] + 1], self._calls, _new_id()))
        self._calls += 1
        self._enter(self._in_arguments)
        self._in_arguments("{")
        return True

    def _give_up_if_long(self, before: str) -> None:
        """The grammar never lets this happen, but text that is no call must not be held for ever."""
        if len(self._pending) > _MAX_SYNTAX_CHARACTERS:
            self._emit("content", before + self._pending)
            self._state, self._pending = self._content, ""

    def _scan(self, character: str, kind: DeltaKind, *markers: str) -> bool:
        """Emits text as `kind`, and returns whether it has now reached one of `markers`."""
        self._pending += character
        while not any(marker.startswith(self._pending) for marker in markers):
            first, self._pending = self._pending[0], self._pending[1:]
            if first not in WHITESPACE:
                self._emit(kind, first)
            elif not self._trims:
                self._spaces.append(first)
        return bool(self._pending) and self._pending in markers

    def _emit(self, kind: DeltaKind, text: str) -> None:
        if text := "".join(self._spaces) + text:
            self._deltas.append(ReplyDelta(kind, text))
        self._spaces, self._trims = [], False

    def _enter(self, state: Callable[[str], None]) -> None:
        """Moves past a marker, dropping the whitespace on both sides of it."""
        self._state, self._pending, self._spaces, self._trims = state, "", [], True

    def _reparse(self, state: Callable[[str], None]) -> None:
        pending, self._pending, self._state = self._pending, "", state
        for character in pending:
            self._state(character)


class _JsonObjectScanner:
    """Finds the brace that closes a JSON object."""

    def __init__(self) -> None:
        self._depth = 0
        self._quoted = self._escaped = False

    def ends_with(self, character: str) -> bool:
        if self._escaped:
            self._escaped = False
        elif character == '"':
            self._quoted = not self._quoted
        elif self._quoted:
            self._escaped = character == "\\"
        else:
            self._depth += (character == "{") - (character == "}")
        return self._depth == 0


def _new_id() -> str:
    """Nine letters and digits, the only form that Mistral's templates accept."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
