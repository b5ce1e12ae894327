r"""JSON strings and object keys: their lengths, patterns and formats, as regular expressions.

JSON Schema's patterns are ECMA-262's, but validators use their own language's, and these disagree on what
`\d`, `\w` and `\s` match. So a pattern has a narrow reading, which matches only where all of them would, and
a wide one, which matches where any would.
"""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from corewise._errors import CorewiseError
from corewise._text.lark import JSON_WHITESPACE, PATTERN_PARTS, Language, SizeLimit, literal, regex
from corewise._text.schema.document import MAX_COUNT, Count

_HEX = "[0-9a-fA-F]"

_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURFOLD = "(0[48]|[2468][048]|[13579][26])"  # 04 to 96
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_FOURFOLD}|{_FOURFOLD}00)-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_CLOCK})"  # no leap seconds


def _units(first: str, second: str, third: str) -> str:
    """RFC 3339 lets a duration skip no unit between two that it has."""
    a, b, c = (f"[0-9]{{1,9}}{unit}" for unit in (first, second, third))
    return f"({a}({b}({c})?)?|{b}({c})?|{c})"


_DURATION = f"P({_units(*'YMD')}(T{_units(*'HMS')})?|T{_units(*'HMS')}|[0-9]{{1,9}}W)"

_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"


def _hextets(most: int) -> str:
    return f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,{most - 1}}})?" if most else ""


_IPV6_FORMS = [
    f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}",
    *(f"{_hextets(before)}::{_hextets(7 - before)}" for before in range(8)),
    f"::(ffff:)?{_IPV4}",
]
_IPV6 = f"({'|'.join(_IPV6_FORMS)})"

_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"


def _uri_character(others: str) -> str:
    return f"([a-zA-Z0-9._~!$&'()*+,;={others}-]|%{_HEX}{{2}})"


_AUTHORITY = rf"({_uri_character(':')}*@)?(\[{_IPV6}\]|{_uri_character('')}*)(:[0-9]*)?"
_PATH, _QUERY = _uri_character(":@/") + "*", _uri_character(":@/?") + "*"
_HIERARCHY = f"(//{_AUTHORITY}(/{_PATH})?|/?({_uri_character(':@')}{_PATH})?)"

FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": _DURATION,
    "email": rf"{_ATOM}(\.{_ATOM})*@({_HOSTNAME}|\[{_IPV4}\])",
    "hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:{_HIERARCHY}(\?{_QUERY})?(#{_QUERY})?",
}
MAX_LENGTHS = {"hostname": 253}


_UNESCAPED = r'[^"\\\x00-\x1F\x7F]'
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


class KeyClass(NamedTuple):
    terminal: str
    patterns: frozenset[str]
    """Its keys match these and no others, in any validator."""
    supply: int
    """How many keys it has, or at least as many as the object could need."""


def key_classes(
    listed: Iterable[str], patterns: Collection[str], needed: int, size: SizeLimit, where: str
) -> list[KeyClass]:
    """The classes that are not empty, each counted up to `needed`."""
    unlisted = f" & ~({names})" if (names := " | ".join(map(key_literal, listed))) else ""
    if not patterns:
        return [KeyClass(ANY_KEY + unlisted, frozenset(), needed)]

    def unless_empty(terminal: str, *matched: str) -> list[KeyClass]:
        size.add(PATTERN_PARTS + (len(terminal) + needed) / 20)
        keys = Language(f"start: KEY\nKEY: {terminal}", f"json_schema's patternProperties at {where:.200}")
        return [KeyClass(terminal, frozenset(matched), supply)] if (supply := keys.count(needed)) else []

    anything = unmatched = UNESCAPED_KEY + unlisted
    classes: list[KeyClass] = []
    earlier: list[str] = []
    for pattern in patterns:
        narrow, wide = matching_strings(reading(pattern)), matching_strings(reading(pattern, wide=True))
        overlaps = earlier and unless_empty(f"{anything} & {wide} & ({' | '.join(earlier)})")
        if overlaps:
            undivided, classes = classes, []
            for terminal, matched, _ in undivided:
                classes += unless_empty(f"{terminal} & {narrow}", *matched, pattern)
                classes += unless_empty(f"{terminal} & ~{wide}", *matched)
        classes += unless_empty(f"{unmatched if overlaps else anything} & {narrow}", pattern)
        unmatched += f" & ~{wide}"
        earlier.append(wide)
    return classes + unless_empty(unmatched)
