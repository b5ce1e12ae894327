"""JSON strings and object keys: their lengths, patterns and formats, as regular expressions."""

import json
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from corewise._errors import CorewiseError
from corewise._text.lark import Language, literal
from corewise._text.regexes import texts_matching, translate_pattern
from corewise._text.schema.document import MAX_COUNT, Count
from corewise._text.schema.size import PATTERN_PARTS, SizeLimit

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
ESCAPE = (
    rf'\\["\\\/bfnrt]|\\u([0-9a-cA-CefEF]{_HEX}|[dD][0-7]){_HEX}{{2}}'
    rf"|\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"  # a surrogate pair is one character
)
_CHARACTER = f"{_UNESCAPED}|{ESCAPE}"
# A key has just one spelling, that of `quoted`, so keys that differ as text differ as values.
_ANY_KEY = rf'/"({_UNESCAPED}|\\["\\bfnrt])*"/'
_UNESCAPED_KEY = f'/"{_UNESCAPED}*"/'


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
        return self._compiled[0] if self.patterns else self._terminal_of(_CHARACTER)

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
            "x-guidance": {"whitespace_flexible": False},  # or it would get a lexer of its own
        }
        try:
            lark = f"%json {json.dumps(schema)}"
            return lark, Language(f"start: {lark}", name)
        except CorewiseError:
            found = (_in_quotes(texts_matching(pattern)) for pattern in self.patterns)
            lark = " & ".join([self._terminal_of(_UNESCAPED), *found])
            return lark, Language(f"start: STRING\nSTRING: {lark}", name)

    def _terminal_of(self, character: str) -> str:
        return f'/"({character}){self.length.quantifier}"/'


def _in_quotes(terminal: str) -> str:
    return rf'("\"" {terminal} "\"")'


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def key_literal(name: str) -> str:
    return literal(quoted(name))


@dataclass(frozen=True)
class KeySet:
    """Keys other than the `listed` ones. The terminals are for a key's text, without quotes."""

    listed: tuple[str, ...]
    inside: tuple[str, ...] = ()
    """Terminals that each key matches."""
    outside: tuple[str, ...] = ()
    """Terminals that no key matches."""

    def __contains__(self, key: Any) -> bool:
        return quoted(key) in self._language if self.inside or self.outside else key not in self.listed

    def within(self, *terminals: str) -> "KeySet":
        return replace(self, inside=(*self.inside, f"({' | '.join(terminals)})"))

    def without(self, terminal: str) -> "KeySet":
        return replace(self, outside=(*self.outside, terminal))

    @property
    def lark(self) -> str:
        """A terminal for the keys as JSON strings."""
        any_key = _UNESCAPED_KEY if self.inside or self.outside else _ANY_KEY
        return self.narrowing(any_key, key_literal, _in_quotes)

    def narrowing(self, any_key: str, spell: Callable[[str], str], enclose: Callable[[str], str]) -> str:
        """Narrows a terminal to this set. `spell` turns a name into its syntax, and `enclose` a terminal."""
        listed = [f"~({' | '.join(map(spell, self.listed))})"] * bool(self.listed)
        outside = (f"~{enclose(terminal)}" for terminal in self.outside)
        return " & ".join([any_key, *listed, *map(enclose, self.inside), *outside])

    @cached_property
    def _language(self) -> Language:
        return Language(f"start: KEY\nKEY: {self.lark}", "json_schema's patternProperties")


class KeyClass(NamedTuple):
    keys: KeySet
    patterns: frozenset[str]
    """The patternProperties that its keys match, in any validator."""
    num_keys: int
    """How many keys it has, or at least as many as the object could need."""


def key_classes(
    listed: Iterable[str], patterns: Collection[str], needed: int, size: SizeLimit, where: str
) -> list[KeyClass]:
    """Partitions the unlisted keys by the patterns that they match. Each class is counted up to `needed`."""
    anything = unmatched = KeySet(tuple(listed))
    if not patterns:
        return [KeyClass(anything, frozenset(), needed)]

    def unless_empty(keys: KeySet, *matched: str) -> list[KeyClass]:
        terminal, name = keys.lark, f"json_schema's patternProperties at {where:.200}"
        size.add(PATTERN_PARTS + (len(terminal) + needed) / 20)
        num_keys = Language(f"start: KEY\nKEY: {terminal}", name).count(needed)
        return [KeyClass(keys, frozenset(matched), num_keys)] if num_keys else []

    classes: list[KeyClass] = []
    earlier: list[str] = []
    for pattern in patterns:
        narrow, wide = (texts_matching(translate_pattern(pattern, wide=each)) for each in (False, True))
        overlaps = earlier and unless_empty(anything.within(wide).within(*earlier))
        if overlaps:
            undivided, classes = classes, []
            for keys, matched, _ in undivided:
                classes += unless_empty(keys.within(narrow), *matched, pattern)
                classes += unless_empty(keys.without(wide), *matched)
        classes += unless_empty((unmatched if overlaps else anything).within(narrow), pattern)
        unmatched = unmatched.without(wide)
        earlier.append(wide)
    return classes + unless_empty(unmatched)
