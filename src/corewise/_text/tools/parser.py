"""Splits a reply, as it is written, into reasoning, content and tool calls."""

import re
import secrets
import string
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, TypeAlias, TypeVar

from corewise._text.reasoning import MESSAGE_BODY, MESSAGE_ROLE, MESSAGE_START, Channels
from corewise._text.tools.formats import SPACES, WHITESPACE, bare_call_prefixes
from corewise._text.tools.readers import Reader, arguments_reader
from corewise._text.tools.reply import ReplyFormat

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
        call_format, names, think = reply_format.format, reply_format.names, reply_format.think
        self._head = call_format.head(call_format.before_name, names)
        self._name = call_format.head("", names)
        self._link = call_format.head(SPACES + call_format.link, names) if call_format.link else None
        self._bare = ["".join(head) for name in names for head in bare_call_prefixes(name)]
        self._trigger = call_format.trigger if names else ""
        self._late_trigger = call_format.late_trigger if names else ""
        self._open, self._close = (think.open, think.close) if think else ("", "")
        self._reasoning_ends = reply_format.reasoning_ends
        self._openings: tuple[str, ...] = ()
        self._answer_open = self._answer_close = ""
        self._next = ""  # what leads on to another message
        self._paragraph = ""  # what goes before the content of such a message
        self._state: Callable[[str], None] = self._gap if reply_format.starts_with_gap else self._start
        if isinstance(think, Channels):
            self._state, self._next = self._header, think.close + MESSAGE_START
        elif think:
            self._openings = (think.open, think.before_open + think.open)
        if reply_format.thinking or reply_format.answering:
            self._state = self._reasoning if reply_format.thinking else self._repeated_space
        self._trimmed = reply_format.trimmed
        self._deltas: list[ReplyDelta] = []
        self._spaces: list[str] = []
        self._pending = ""
        self._trims = reply_format.thinking and not reply_format.continues  # whitespace that opens reasoning
        self._calls = self._newlines = 0
        self._expected_head = self._head
        self._arguments: Reader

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
            ends_message = self._next and self._pending.startswith(self._close)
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
        if self._pending in self._openings:
            self._enter(self._reasoning)
        elif self._pending == self._trigger:
            self._expect(self._head)
        elif self._pending == self._answer_open:
            self._enter(self._content)
        elif self._pending == "{" and self._trigger and self._call_format.bare:
            self._state = self._bare_head
        elif not any(
            each.startswith(self._pending) for each in (*self._openings, self._trigger, self._answer_open)
        ):
            self._answer_close = ""
            self._reparse(self._content)

    def _repeated_space(self, character: str) -> None:
        """Where an answer goes on. The caller already has the whitespace that the template trimmed."""
        if self._trimmed.startswith(character):
            self._trimmed = self._trimmed[1:]
        else:
            self._state = self._content
            self._content(character)

    def _reasoning(self, character: str) -> None:
        if not self._scan(character, "reasoning", *self._reasoning_ends):
            return
        if self._pending != self._close:
            self._expect(self._name)
        elif self._next:
            self._enter(self._header)
        else:
            self._openings = ()
            if self._reply_format.think and self._reply_format.free:
                self._answer_open, self._answer_close = self._reply_format.think.answer_tags
            self._enter(self._gap)

    def _header(self, character: str) -> None:
        """Before each message of a reply in channels. It may say more, such as a content type."""
        self._pending += character
        if self._pending.endswith(MESSAGE_BODY):
            self._pending = self._pending.removeprefix(MESSAGE_START + MESSAGE_ROLE)
            if self._addresses_a_tool(self._pending):
                self._state, self._spaces = self._in_head, []
            elif self._pending.endswith(self._open):
                self._enter(self._reasoning)
            else:
                self._state, self._pending, self._trims = self._start, "", False
                self._spaces = [self._paragraph]
        elif len(self._pending) > _MAX_SYNTAX_CHARACTERS or not any(
            start.startswith(self._pending[: len(start)]) for start in ("<|", " to=")
        ):
            self._reparse(self._content)

    def _addresses_a_tool(self, header: str) -> bool:
        recipient = re.match(self._call_format.before_name + "(?P<name>[^ <]+)", header)
        is_message = not self._call_format.trigger
        return is_message and recipient is not None and recipient["name"] in self._reply_format.names

    def _gap(self, character: str) -> None:
        """The blank line between the reasoning and the answer."""
        self._newlines += 1
        if character != "\n" or self._newlines > 2:
            self._state, self._trims = self._start, False
            self._start(character)

    def _content(self, character: str) -> None:
        markers = (self._trigger, self._late_trigger, self._next, self._answer_close)
        if self._reply_format.constrained or not any(markers):
            self._emit("content", character)
        elif not self._scan(character, "content", *markers):
            return
        elif self._pending == self._next:
            self._enter(self._header)
            self._pending, self._paragraph = MESSAGE_START, "\n\n"
        elif self._pending == self._answer_close:
            self._enter(self._content)
        else:
            self._expect(self._head if self._pending == self._trigger else self._name)

    def _bare_head(self, character: str) -> None:
        """JSON that opens the answer. It is a call only if it goes on to name a tool and its arguments."""
        self._pending += character
        if self._begin_call(self._head):
            return
        compact = "".join(self._pending.split()).removesuffix(":")
        if len(self._pending) > _MAX_SYNTAX_CHARACTERS or not any(h.startswith(compact) for h in self._bare):
            self._reparse(self._content)

    def _expect(self, head: re.Pattern[str]) -> None:
        self._enter(self._in_head)
        self._expected_head = head

    def _in_head(self, character: str) -> None:
        self._pending += character
        if not self._begin_call(self._expected_head):
            self._give_up_if_long(self._trigger)

    def _in_arguments(self, character: str) -> None:
        if text := self._arguments.push(character):
            self._deltas.append(ReplyDelta("arguments", text, self._calls - 1))
        if self._arguments.done:
            self._enter(self._in_tail)

    def _in_tail(self, character: str) -> None:
        """The grammar allows only the tail or another call here."""
        self._pending += character
        if not (self._link and self._begin_call(self._link)):
            self._give_up_if_long("")

    def _begin_call(self, head: re.Pattern[str]) -> bool:
        """Starts a call if the pending text is its head, up to the first character of its arguments."""
        if not (match := head.fullmatch(self._pending)):
            return False
        name, first = match["name"], self._pending[-1]
        given_name = self._reply_format.given_names.get(name, name)
        self._deltas.append(ReplyDelta("call", given_name, self._calls, _new_id()))
        self._calls += 1
        self._arguments = arguments_reader(
            self._call_format.notation, self._reply_format.parameters.get(name)
        )
        self._enter(self._in_arguments)
        self._in_arguments(first)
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


def _new_id() -> str:
    """Nine letters and digits, the only form that Mistral's templates accept."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
