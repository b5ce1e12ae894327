"""Writes the grammar of a call's arguments in a `Notation`, and types those that are written as plain text.

`KeyGuard` reads only JSON, so here a key that the schema does not list may repeat.
"""

import re
from functools import cached_property

from corewise._errors import CorewiseError
from corewise._text.lark import ANY_TEXT, JSON_WHITESPACE, Language, LarkSource, literal, raw_regex
from corewise._text.regexes import texts_matching
from corewise._text.schema.document import Scalar
from corewise._text.schema.notations import (
    BARE_KEY,
    PYTHON,
    PYTHON_CONSTANTS,
    TAG_KEY,
    Literals,
    Notation,
    Quotes,
    Tags,
)
from corewise._text.schema.rules import ObjectSyntax, Punctuation, RuleWriter
from corewise._text.schema.size import SizeLimit
from corewise._text.schema.strings import ESCAPE, KeySet, StringSet
from corewise._text.schema.values import ArraySet, ObjectSet, Option, ValueSet

_GAP = f"({JSON_WHITESPACE})?"
_QUOTED_KEY = r"""[^\x00-\x1F"'\\<]*"""


def arguments_source(root: ValueSet, notation: Notation | None, size: SizeLimit) -> LarkSource:
    """None stands for JSON. A fixed order would cost a model any argument that it writes late."""
    if notation is None:
        return RuleWriter(size, any_order=True).source(root)
    writer = _TagWriter(size, notation) if isinstance(notation, Tags) else _CallWriter(size, notation)
    return writer.source(ValueSet(root.where, root.options))  # a copy, since a schema may nest its root


class TaggedValue:
    """What the text between an argument's tags may mean: a string, or a literal of another type."""

    def __init__(self, value: ValueSet) -> None:
        self.strings = [option for option in value.options if _is_string(option)]
        self.others = ValueSet(value.where, [option for option in value.options if not _is_string(option)])
        self.takes_any_text = StringSet() in self.strings
        nests = any(isinstance(option, ArraySet | ObjectSet) for option in value.options)
        self.bracket_opens_literal = nests and not self.takes_any_text
        """Whether a text that starts with a bracket is no string. The lexer cannot go back to try both."""

    @classmethod
    def of(cls, root: ValueSet, key: str) -> "TaggedValue":
        options: list[Option] = []
        for each in (option for option in root.options if isinstance(option, ObjectSet)):
            unlisted = (value for keys, value, _ in each.unlisted if key in keys)
            if value := each.properties.get(key) or next(unlisted, None):
                options += value.options
        return cls(ValueSet(root.where, options))

    def is_literal(self, text: str) -> bool:
        """A text that could be either, such as `null` for an optional string, is not a string."""
        return bool(self.others.options) and (not self.strings or text in self._literals)

    @cached_property
    def _literals(self) -> Language:
        return Language(_LiteralWriter(SizeLimit(), PYTHON).source(self.others).lark, "json_schema")


class _LiteralWriter(RuleWriter):
    """Writes a value in `Literals`. No whitespace is ignored, since a raw string must keep its own."""

    _prelude = rf"""
lbrace: /\{{{_GAP}/
rbrace: /{_GAP}\}}/
lbracket: /\[{_GAP}/
rbracket: /{_GAP}\]/
comma: /,{_GAP}/
colon: /: ?/
"""

    def __init__(self, size: SizeLimit, literals: Literals) -> None:
        super().__init__(size, any_order=True)
        self._literals = literals

    def _syntax(self, entry: int) -> ObjectSyntax:
        return self._object_syntax(Punctuation(), bare_keys=self._literals.bare_keys)

    def _object_syntax(self, punctuation: Punctuation, *, bare_keys: bool) -> ObjectSyntax:
        def listed(name: str) -> str:
            bare = [name] if bare_keys and re.fullmatch(BARE_KEY, name) else []
            return self._builder.shared("KEY", self._spellings(name, *bare))

        def unlisted(keys: KeySet) -> str:
            quoted = [_enclosed(_key_text(keys, _QUOTED_KEY), quotes) for quotes in self._literals.quotes]
            return self._builder.shared("KEY", " | ".join(quoted + [_key_text(keys, BARE_KEY)] * bare_keys))

        return ObjectSyntax(listed, unlisted, self._symbol, punctuation)

    def _constant(self, scalar: Scalar) -> str:
        if scalar.type == "string":
            return self._spellings(scalar.value)
        as_json = super()._constant(scalar)
        return (
            f"{as_json} | {literal(str(scalar.value))}" if str(scalar.value) in PYTHON_CONSTANTS else as_json
        )

    def _string(self, strings: StringSet) -> str:
        terminals = (_enclosed(_string_text(strings, quotes), quotes) for quotes in self._literals.quotes)
        return self._builder.shared("STRING", _writable(" | ".join(terminals), strings))

    def _spellings(self, text: str, *others: str) -> str:
        spellings = [*filter(None, (quotes.spell(text) for quotes in self._literals.quotes)), *others]
        if not spellings:
            raise _unwritable(f"the text {text!r:.60}")
        return " | ".join(map(literal, spellings))


class _CallWriter(_LiteralWriter):
    """The root has the notation's own brackets, and bare keys."""

    def _syntax(self, entry: int) -> ObjectSyntax:
        if entry > 0:
            return super()._syntax(entry)
        open, assign, close = (re.escape(mark) for mark in self._literals[:3])
        marks = Punctuation(
            raw_regex(open + _GAP), "comma", raw_regex(f"{assign} ?"), raw_regex(_GAP + close)
        )
        return self._object_syntax(marks, bare_keys=True)


class _TagWriter(_LiteralWriter):
    """The root's members are in `Tags`."""

    def __init__(self, size: SizeLimit, tags: Tags) -> None:
        super().__init__(size, PYTHON)
        self._tags, self._quotes = tags, Quotes("", tags.value_end)
        self._tagged: dict[ValueSet, str] = {}

    def _syntax(self, entry: int) -> ObjectSyntax:
        if entry > 0:
            return super()._syntax(entry)
        shared, tags = self._builder.shared, self._tags
        before, after, close = (shared("tag", raw_regex(each)) for each in (*tags[:2], tags.close))

        def listed(name: str) -> str:
            if not re.fullmatch(TAG_KEY, name):
                raise _unwritable(f"the property {name!r:.60}")
            return f"{before} {literal(name)}"

        def unlisted(keys: KeySet) -> str:
            return f"{before} {shared('KEY', _key_text(keys, TAG_KEY))}"

        return ObjectSyntax(listed, unlisted, self._value, Punctuation("", "", after, close))

    def _value(self, value: ValueSet) -> str:
        """A value with its end tag."""
        if value not in self._tagged:
            tagged, branches = TaggedValue(value), []
            if tagged.strings:
                texts = " | ".join(
                    map(self._text, [StringSet()] if tagged.takes_any_text else tagged.strings)
                )
                no_bracket = rf" & ~/[\[{{]{ANY_TEXT}/" * tagged.bracket_opens_literal
                branches.append(self._builder.shared("TEXT", f"({texts}){no_bracket}"))
            if tagged.others.options and not tagged.takes_any_text:
                branches.append(f"{self._symbol(tagged.others)} {literal(self._tags.value_end)}")
            self._tagged[value] = self._builder.shared("value", " | ".join(branches))
        return self._tagged[value]

    def _text(self, option: Option) -> str:
        if isinstance(option, StringSet):
            return _writable(_enclosed(_string_text(option, self._quotes), self._quotes), option)
        assert isinstance(option, Scalar)
        if (spelled := self._quotes.spell(option.value)) is None:
            raise _unwritable(f"the text {option.value!r:.60}")
        return literal(spelled)


def _is_string(option: Option) -> bool:
    return isinstance(option, StringSet) or (isinstance(option, Scalar) and option.type == "string")


def _string_text(strings: StringSet, quotes: Quotes) -> str:
    """A terminal for the text between the quotes. Patterns see it as written, so they rule out escapes."""
    terms = [texts_matching(pattern) for pattern in strings.patterns]
    if quotes.escapes:
        escape = "" if terms else rf"|\\'|{ESCAPE}"
        terms.append(rf"/([^{quotes.close}\\]{escape}){strings.length.quantifier}/")
    else:
        terms.append(f"/(?s:.){strings.length.quantifier}/")
        terms.append("~" + raw_regex(ANY_TEXT + re.escape(quotes.close) + ANY_TEXT))
    return f"({' & '.join(terms)})"


def _key_text(keys: KeySet, pattern: str) -> str:
    return f"({keys.narrowing(raw_regex(pattern), literal, str)})"


def _enclosed(terminal: str, quotes: Quotes) -> str:
    return f"({literal(quotes.open)} {terminal} {literal(quotes.close)})"


def _writable(terminal: str, strings: StringSet) -> str:
    where = f"the pattern at {strings.where:.200}"
    if strings.patterns and not Language(f"start: STRING\nSTRING: {terminal}", where).count(1):
        raise _unwritable(where)
    return terminal


def _unwritable(what: str) -> CorewiseError:
    return CorewiseError(f"json_schema has {what}, which this model's calls have no way to write. Change it.")
