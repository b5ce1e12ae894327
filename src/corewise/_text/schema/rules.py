"""Writes the Lark grammar of a schema's values."""

import json

from corewise._text.lark import ALWAYS, JSON_WHITESPACE, Definitions, KeyCheck, LarkSource, literal
from corewise._text.schema.document import MAX_COUNT, Scalar, Schema
from corewise._text.schema.numbers import NumberSet, NumberWriter
from corewise._text.schema.objects import ObjectWriter, repeated
from corewise._text.schema.one_of import check_exclusive
from corewise._text.schema.size import SizeLimit
from corewise._text.schema.strings import StringSet
from corewise._text.schema.values import ArraySet, Expansion, ObjectSet, ValueSet

# Each use of a literal would be a symbol of its own, and llguidance can number only 65,000.
_PRELUDE = f"""\
%llguidance {{"ignore_once": true}}
%ignore /{JSON_WHITESPACE}/
lbrace: "{{"
rbrace: "}}"
lbracket: "["
rbracket: "]"
comma: ","
colon: ":"
"""


def schema_source(schema: Schema, size: SizeLimit, *, any_order: bool) -> LarkSource:
    """Properties come in the schema's order, unless `any_order` is set."""
    expansion = Expansion(schema, size)
    check_exclusive(expansion.exclusions, size)
    return _RuleWriter(size, any_order).source(expansion.root)


class _RuleWriter:
    """Every array and object is an entry of one parametric rule, and is referred to as `nested::INDEX`.

    llguidance follows a reference by recursion unless its rule is already open, so with a rule for each, a
    long chain of them would overflow the stack. An open rule can only be passed the caller's own parameter,
    which is why `nested` hands on to `entry`.
    """

    def __init__(self, size: SizeLimit, any_order: bool) -> None:
        self._any_order = any_order
        self._definitions = Definitions()
        self._numbers = NumberWriter(self._definitions, size)
        self._symbols: dict[ValueSet, str] = {}
        self._entries: list[ValueSet | str] = []
        self._key_check = KeyCheck.NONE

    def source(self, root: ValueSet) -> LarkSource:
        start, ways = self._symbol(root), []
        for index, entry in enumerate(self._entries):  # writing one adds those that it refers to
            body = entry if isinstance(entry, str) else self._body(f"object_{index}", entry)
            ways.append((f"({body})", f"eq(_, {index})"))
        if ways:
            start = "entry::0"
            self._definitions.parametric("entry", *ways)
            self._definitions.parametric("nested", ("entry::_", ALWAYS))
        self._definitions.define("start", start)
        return LarkSource(f"{_PRELUDE}{self._definitions}\n", self._key_check)

    def _nested(self, entry: ValueSet | str) -> str:
        self._entries.append(entry)
        return f"nested::{len(self._entries) - 1}"

    def _symbol(self, value: ValueSet) -> str:
        if value not in self._symbols:
            if any(isinstance(option, ArraySet | ObjectSet) for option in value.options):
                self._symbols[value] = self._nested(value)
            else:
                self._symbols[value] = self._scalars(value)
        return self._symbols[value]

    def _body(self, name: str, value: ValueSet) -> str:
        ways = [scalars] if (scalars := self._scalars(value)) else []
        for index, option in enumerate(value.options):
            if isinstance(option, ArraySet):
                ways += self._array(option)
            elif isinstance(option, ObjectSet):
                writer = ObjectWriter(self._definitions, f"{name}_{index}", option, self._symbol)
                ways += writer.alternatives(any_order=self._any_order)
                self._key_check = max(self._key_check, writer.key_check)
        return " | ".join(ways)

    def _scalars(self, value: ValueSet) -> str:
        """A rule for the options that are neither arrays nor objects, if there are any."""
        shared, ways = self._definitions.shared, []
        constants = [
            json.dumps(option.value, ensure_ascii=False)
            for option in value.options
            if isinstance(option, Scalar)
        ]
        if constants:
            ways.append(shared("CONSTANT", " | ".join(map(literal, constants))))
        for option in value.options:
            if isinstance(option, NumberSet):
                ways.append(self._numbers.terminal(option))
            elif isinstance(option, StringSet):
                ways.append(shared("string" if option.is_subgrammar else "STRING", option.lark))
        return shared("scalar", " | ".join(ways)) if ways else ""

    def _array(self, array: ArraySet) -> list[str]:
        least, most = array.count
        items, tail = [self._symbol(value) for value in array.prefix], "rbracket"
        if most > len(items):
            items = items or [self._symbol(array.rest)]
            more = None if most == MAX_COUNT else most - len(items)
            tail = f"{repeated(self._symbol(array.rest), max(0, least - len(items)), more)} rbracket"
        certain = max(1, least)
        for item in reversed(items[certain:]):
            tail = self._nested(f"rbracket | comma {item} {tail}")
        head = " comma ".join(items[:certain])
        return ["lbracket rbracket"] * (least == 0) + [f"lbracket {head} {tail}"] * (most > 0)
