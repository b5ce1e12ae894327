"""Turns a call's arguments into JSON text as they are written, a character at a time.

What they read has passed the grammar of the same notation, so they check nothing.
"""

import re
from collections.abc import Callable
from typing import Protocol

from corewise._text.schema import ValueSet
from corewise._text.schema.arguments import TaggedValue
from corewise._text.schema.notations import (
    PYTHON,
    PYTHON_CONSTANTS,
    TAG_KEY,
    Literals,
    Notation,
    Quotes,
    Tags,
)
from corewise._text.schema.strings import quoted
from corewise._text.tools.formats import SPACES, WHITESPACE


class Reader(Protocol):
    done: bool

    def push(self, character: str) -> str:
        """The JSON text that this character makes certain."""


def arguments_reader(notation: Notation | None, parameters: ValueSet | None) -> Reader:
    """Without `parameters`, every argument in tags is a string."""
    if isinstance(notation, Tags):
        return _TagReader(notation, parameters or ValueSet("#"))
    return _LiteralReader(notation) if notation else _JsonReader()


class _JsonReader:
    """Passes an object on as it is, up to the brace that closes it."""

    def __init__(self) -> None:
        self._depth = 0
        self._quoted = self._escaped = self.done = False

    def push(self, character: str) -> str:
        if self._escaped:
            self._escaped = False
        elif character == '"':
            self._quoted = not self._quoted
        elif self._quoted:
            self._escaped = character == "\\"
        else:
            self._depth += (character == "{") - (character == "}")
        self.done = self._depth == 0
        return character


class _LiteralReader:
    """Reads a call, an array or an object, up to the bracket that closes it."""

    def __init__(self, literals: Literals) -> None:
        self._quotes = {quotes.open: quotes for quotes in literals.quotes}
        self._word = ""  # a bare key, a number, a constant, or the start of an opening quote
        self._string: _StringReader | None = None
        self._depth, self.done = 0, False

    def push(self, character: str) -> str:
        if self._string and not self._string.done:
            return self._string.push(character) + '"' * self._string.done
        if character in _PUNCTUATION:
            word, self._word = self._word, ""
            self._depth += (character in "([{") - (character in ")]}")
            self.done = self._depth == 0
            return (word and quoted(word) if character in ":=" else _scalar(word)) + _PUNCTUATION[character]
        self._word += character if self._word or character not in WHITESPACE else ""
        if quotes := self._quotes.get(self._word):
            self._string, self._word = _StringReader(quotes), ""
        return '"' if quotes else ""


_PUNCTUATION = {"(": "{", ")": "}", "=": ": ", ":": ": ", ",": ", "} | {each: each for each in "[]{}"}


class _StringReader:
    """Reads from after the opening quote, and gives what goes between JSON's quotes."""

    def __init__(self, quotes: Quotes) -> None:
        self._quotes, self._text = quotes, _TextBefore(quotes.close)
        self._escaped = self.done = False

    def push(self, character: str) -> str:
        if self._escaped:
            self._escaped = False
            return character if character == "'" else "\\" + character
        if character == "\\" and self._quotes.escapes:
            self._escaped = True
            return ""
        text = self._text.push(character)
        self.done = self._text.done
        return quoted(text)[1:-1]


class _TagReader:
    """Each state is a method. A value is held back for as long as it may be other than a string."""

    def __init__(self, tags: Tags, parameters: ValueSet) -> None:
        self._parameters, self._value_end = parameters, tags.value_end
        # The parser has taken the whitespace before the first tag.
        self._key = re.compile(f"{SPACES}(?:{_unspaced(tags.before_key)})({TAG_KEY}){tags.after_key}")
        self._close = re.compile(SPACES + _unspaced(tags.close))
        self._state: Callable[[str], str] = self._start
        self._pending, self._comma, self.done = "", "", False
        self._held: list[str] = []  # the characters of a value whose type is not known yet

    def push(self, character: str) -> str:
        return self._state(character)

    def _start(self, character: str) -> str:
        self._state = self._between
        return "{" + self._between(character)

    def _between(self, character: str) -> str:
        self._pending += character
        if character not in ">\n":
            return ""
        if key := self._key.fullmatch(self._pending):
            self._value, self._text = TaggedValue.of(self._parameters, key[1]), _TextBefore(self._value_end)
            comma, self._comma, self._pending, self._state = self._comma, ", ", "", self._first
            return f"{comma}{quoted(key[1])}: "
        self.done = bool(self._close.fullmatch(self._pending))
        return "}" * self.done

    def _first(self, character: str) -> str:
        if character in "[{" and self._value.bracket_opens_literal:
            self._literal, self._state = _LiteralReader(PYTHON), self._in_literal
        else:
            self._state = self._undecided
        return self._state(character)

    def _in_literal(self, character: str) -> str:
        if not self._literal.done:
            return self._literal.push(character)
        self._read(character)
        return ""

    def _undecided(self, character: str) -> str:
        text = self._read(character)
        self._held += text
        may_be_literal = self._held[:1] in (["["], ["{"]) or re.fullmatch(r"[\w.+-]*", text)
        if not self._text.done and self._value.others.options and may_be_literal:
            return ""
        held, self._held = "".join(self._held), []
        if self._text.done:
            return _literal(held) if may_be_literal and self._value.is_literal(held) else quoted(held)
        self._state = self._in_string
        return quoted(held)[:-1]

    def _in_string(self, character: str) -> str:
        return quoted(self._read(character))[1:-1] + '"' * self._text.done

    def _read(self, character: str) -> str:
        text = self._text.push(character)
        if self._text.done:
            self._state = self._between
        return text


class _TextBefore:
    """Passes text on up to a marker, holding back what may be its start."""

    def __init__(self, marker: str) -> None:
        self._marker, self._held, self.done = marker, "", False

    def push(self, character: str) -> str:
        text = self._held + character
        safe = next(start for start in range(len(text) + 1) if self._marker.startswith(text[start:]))
        self._held = text[safe:]
        self.done = self._held == self._marker
        return text[:safe]


def _unspaced(tag: str) -> str:
    return tag[tag.index("<") :]


def _literal(text: str) -> str:
    return "".join(map(_LiteralReader(PYTHON).push, text)) if text[:1] in ("[", "{") else _scalar(text)


def _scalar(word: str) -> str:
    return PYTHON_CONSTANTS.get(word := word.rstrip(), word)
