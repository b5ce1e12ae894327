r"""Lark for JSON strings and keys.

JSON Schema's patterns are ECMA-262's, but validators use their own language's, and these disagree on what
`\d`, `\w` and `\s` match. So a pattern has a narrow reading, which matches only where all of them would, and
a wide one, which matches where any would.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from corewise._errors import CorewiseError
from corewise._text.lark import JSON_WHITESPACE, Language, literal, regex
from corewise._text.schema.document import MAX_COUNT, Count

_UNESCAPED = r'[^"\\\x00-\x1F\x7F]'
_HEX = "[0-9a-fA-F]"
_CHARACTER = (
    rf'{_UNESCAPED}|\\["\\\/bfnrt]|\\u([0-9a-cA-CefEF]{_HEX}|[dD][0-7]){_HEX}{{2}}'
    rf"|\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"  # a surrogate pair is one character
)
# A key has just one spelling, that of `quoted`, so keys that differ as text differ as values.
ANY_KEY = rf'/"({_UNESCAPED}|\\["\\bfnrt])*"/'
UNESCAPED_KEY = f'/"{_UNESCAPED}*"/'

_SPACES = r"\t-\r\p{Z}"
_NARROW = {"d": "0-9", "w": "0-9A-Za-z_", "s": _SPACES}
_WIDE = {
    "d": r"\p{Nd}",
    "w": r"0-9A-Za-z_\x80-\x{10FFFF}",
    "s": _SPACES + r"\x1C-\x1F\x85\x{FEFF}",
}
_POSIX_CLASS = r"\[:\^?[a-z]+:\]"
_TOKEN = re.compile(rf"\[\^?\]?(?:\\.|{_POSIX_CLASS}|[^\]\\])*+\]|\\.|\(\?[a-z-]+\)|\(\?:|.", re.DOTALL)
_CLASS_TOKEN = re.compile(rf"\\.|{_POSIX_CLASS}|--|.", re.DOTALL)
_IN_CLASS = {"[": r"\[", "&": r"\&", "~": r"\~", "--": r"-\-", r"\b": r"\x08"}  # Rust has set operators
_OUTSIDE_CLASS = {r"\<": "<", r"\>": ">"}  # and takes these for word boundaries


@dataclass(frozen=True)
class StringSet:
    length: Count = field(default_factory=Count)
    patterns: tuple[str, ...] = ()
    """In Rust's syntax. Each must match somewhere in the string."""
    where: str = field(default="#", compare=False)

    def __contains__(self, text: Any) -> bool:
        fits = self.length.least <= len(text) <= self.length.most
        return fits and (not self.patterns or quoted(text) in self._compiled[1])

    @property
    def empty(self) -> bool:
        return self.length.empty or (bool(self.patterns) and not self._compiled[1].count(1))

    @property
    def lark(self) -> str:
        return self._compiled[0] if self.patterns else self._spelled_with(_CHARACTER)

    @property
    def is_subgrammar(self) -> bool:
        """If not, `lark` is a terminal."""
        return self.lark.startswith("%json")

    @cached_property
    def _compiled(self) -> tuple[str, Language]:
        """llguidance rewrites a pattern to match JSON's escapes, but gives up on some that come with a
        minLength of dozens. Those strings do without escapes."""
        name = f"json_schema's pattern at {self.where:.200}"
        schema = {
            "type": "string",
            "allOf": [{"pattern": pattern} for pattern in self.patterns],
            "minLength": self.length.least,
            **({"maxLength": self.length.most} if self.length.most < MAX_COUNT else {}),
            "x-guidance": {"whitespace_pattern": JSON_WHITESPACE},  # or it would get a lexer of its own
        }
        try:
            lark = f"%json {json.dumps(schema)}"
            return lark, Language(f"start: {lark}", name)
        except CorewiseError:
            lark = " & ".join([self._spelled_with(_UNESCAPED), *map(matching_strings, self.patterns)])
            return lark, Language(f"start: STRING\nSTRING: {lark}", name)

    def _spelled_with(self, character: str) -> str:
        least, most = self.length
        return f'/"({character}){{{least},{most if most < MAX_COUNT else ""}}}"/'


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def key_literal(name: str) -> str:
    return literal(quoted(name))


def reading(pattern: str, *, wide: bool = False) -> str:
    """The narrow or the wide reading of a pattern, in Rust's syntax."""
    return "".join(_read_token(token, wide) for token in _TOKEN.findall(pattern))


def matching_strings(pattern: str) -> str:
    """Among strings without escapes, a terminal for those in which a pattern in Rust's syntax is found."""
    tokens = _TOKEN.findall(pattern)
    flags = tokens.pop(0) if tokens and re.fullmatch(r"\(\?.+\)", tokens[0]) else ""
    return rf'("\"" ({" | ".join(regex(flags + each) for each in _searches(tokens))}) "\"")'


def _searches(tokens: list[str]) -> Iterator[str]:
    """For each alternative of a pattern, a regex for the whole of a text in which that is found."""
    pending = [tokens]
    while pending:
        tokens = pending.pop()
        outermost = list(_outermost(tokens))
        if bars := [index for index in outermost if tokens[index] == "|"]:
            pending += (tokens[a + 1 : b] for a, b in zip([-1, *bars], [*bars, len(tokens)], strict=True))
        elif outermost == [len(tokens) - 1] and tokens[0] in ("(", "(?:") and tokens[1] != "?":
            pending.append(tokens[1:-1])
        else:
            before, after = tokens[:1] != ["^"], tokens[-1:] != ["$"]
            yield "(?s:.*)" * before + "".join(tokens) + "(?s:.*)" * after


def _outermost(tokens: list[str]) -> Iterator[int]:
    """The indices of the tokens after which no group is open."""
    depth = 0
    for index, token in enumerate(tokens):
        depth += (token in ("(", "(?:")) - (token == ")")
        if depth == 0:
            yield index


def _read_token(token: str, wide: bool) -> str:
    if not token.startswith("[") or token == "[":
        return _shorthand(token, wide) or _OUTSIDE_CLASS.get(token, token)
    negated = token.startswith("[^")
    members = _CLASS_TOKEN.findall(token[1 + negated : -1])
    if any({f"\\{letter}", f"\\{letter.upper()}"} <= set(members) for letter in _NARROW):
        members = [r"\x00-\x{10FFFF}"]  # [\s\S] is everything, in any dialect
    inside = "".join(_shorthand(each, wide != negated) or _IN_CLASS.get(each, each) for each in members)
    return f"[{'^' * negated}{inside}]"


def _shorthand(token: str, wide: bool) -> str | None:
    if not re.fullmatch(r"\\[dwsDWS]", token):
        return None
    negated = token[1].isupper()
    return f"[{'^' * negated}{(_WIDE if wide != negated else _NARROW)[token[1].lower()]}]"
