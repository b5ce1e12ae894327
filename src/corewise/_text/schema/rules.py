"""Writes the Lark grammar of a schema's values."""

import json
from collections import defaultdict
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

from corewise._text.lark import ALWAYS, JSON_WHITESPACE, NEVER, KeyCheck, LarkBuilder, LarkSource, literal
from corewise._text.schema.document import MAX_COUNT, Scalar, Schema
from corewise._text.schema.numbers import NumberSet, NumberWriter
from corewise._text.schema.one_of import check_exclusive
from corewise._text.schema.size import SizeLimit
from corewise._text.schema.strings import KeySet, StringSet, key_literal
from corewise._text.schema.values import ArraySet, Expansion, ObjectSet, ValueSet


class Punctuation(NamedTuple):
    """The symbols around and between an object's members."""

    open: str = "lbrace"
    comma: str = "comma"
    colon: str = "colon"
    close: str = "rbrace"


class ObjectSyntax(NamedTuple):
    """How an object is written. Each function gives the symbols for that part of a member."""

    listed_key: Callable[[str], str]
    unlisted_key: Callable[[KeySet], str]
    value: Callable[[ValueSet], str]
    punctuation: Punctuation = Punctuation()
    is_json: bool = False
    """Whether `KeyGuard` can read it."""


def expand(schema: Schema, size: SizeLimit) -> ValueSet:
    expansion = Expansion(schema, size)
    check_exclusive(expansion.exclusions, size)
    return expansion.root


class RuleWriter:
    """Writes values as JSON. Properties come in the schema's order, unless `any_order` is set.

    Every array and object is an entry of one parametric rule, and is referred to as `nested::INDEX`.
    llguidance follows a reference by recursion unless its rule is already open, so with a rule for each, a
    long chain of them would overflow the stack. An open rule can only be passed the caller's own parameter,
    which is why `nested` hands on to `entry`.
    """

    # Each use of a literal would be a symbol of its own, and llguidance can number only 65,000. Whitespace is
    # spelled out, since what `%ignore` names may repeat without end before llguidance 1.8.
    _prelude = f"""\
GAP: /{JSON_WHITESPACE}/
gap: GAP?
lbrace: "{{" gap
rbrace: gap "}}"
lbracket: "[" gap
rbracket: gap "]"
comma: gap "," gap
colon: gap ":" gap
"""

    def __init__(self, size: SizeLimit, *, any_order: bool) -> None:
        self._any_order = any_order
        self._builder = LarkBuilder()
        self._numbers = NumberWriter(self._builder, size)
        self._symbols: dict[ValueSet, str] = {}
        self._entries: list[ValueSet | str] = []
        self._key_check = KeyCheck.NONE

    def source(self, root: ValueSet) -> LarkSource:
        start, branches = self._symbol(root), []
        for index, entry in enumerate(self._entries):  # writing one adds those that it refers to
            body = entry if isinstance(entry, str) else self._body(index, entry)
            branches.append((f"({body})", f"eq(_, {index})"))
        if branches:
            start = "entry::0"
            self._builder.parametric("entry", *branches)
            self._builder.parametric("nested", ("entry::_", ALWAYS))
        self._builder.define("start", start)
        return LarkSource(f"{self._prelude}{self._builder}\n", self._key_check)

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

    def _syntax(self, entry: int) -> ObjectSyntax:
        """For the objects of an entry, of which the root is the first."""
        shared = self._builder.shared
        return ObjectSyntax(key_literal, lambda keys: shared("KEY", keys.lark), self._symbol, is_json=True)

    def _constant(self, scalar: Scalar) -> str:
        return literal(json.dumps(scalar.value, ensure_ascii=False))

    def _string(self, strings: StringSet) -> str:
        return self._builder.shared("string" if strings.is_subgrammar else "STRING", strings.lark)

    def _body(self, entry: int, value: ValueSet) -> str:
        branches = [scalars] if (scalars := self._scalars(value)) else []
        for index, option in enumerate(value.options):
            if isinstance(option, ArraySet):
                branches += self._array(option)
            elif isinstance(option, ObjectSet):
                writer = _ObjectWriter(self._builder, f"object_{entry}_{index}", option, self._syntax(entry))
                branches += writer.alternatives(any_order=self._any_order)
                self._key_check = max(self._key_check, writer.key_check)
        return " | ".join(branches)

    def _scalars(self, value: ValueSet) -> str:
        """A rule for the options that are neither arrays nor objects, if there are any."""
        shared, branches = self._builder.shared, []
        if constants := [self._constant(option) for option in value.options if isinstance(option, Scalar)]:
            branches.append(shared("CONSTANT", " | ".join(constants)))
        for option in value.options:
            if isinstance(option, NumberSet):
                branches.append(self._numbers.terminal(option))
            elif isinstance(option, StringSet):
                branches.append(self._string(option))
        return shared("scalar", " | ".join(branches)) if branches else ""

    def _array(self, array: ArraySet) -> list[str]:
        least, most = array.count
        items, tail = [self._symbol(value) for value in array.prefix], "rbracket"
        if most > len(items):
            items = items or [self._symbol(array.rest)]
            more = None if most == MAX_COUNT else most - len(items)
            tail = f"{_repeated(self._symbol(array.rest), max(0, least - len(items)), more)} rbracket"
        certain = max(1, least)
        for item in reversed(items[certain:]):
            tail = self._nested(f"rbracket | comma {item} {tail}")
        head = " comma ".join(items[:certain])
        return ["lbracket rbracket"] * (least == 0) + [f"lbracket {head} {tail}"] * (most > 0)


class _Member(NamedTuple):
    key: str
    value: str
    required: bool
    condition: str
    updates: list[str]


class _KeyTracking(NamedTuple):
    """How the low bits track the listed keys. All but `members` are conditions or updates of the state."""

    members: list[_Member]
    required_done: str
    optional_left: str
    unlisted_allowed: str = ALWAYS
    unlisted_updates: tuple[str, ...] = ()


class _ObjectWriter:
    """Writes the rules of one object, as a state machine over its keys.

    llguidance's parametric rules carry 64 bits. The low ones record which listed keys are still to come. The
    high ones, if minProperties or maxProperties needs them, count the members that are not required.
    """

    def __init__(self, builder: LarkBuilder, name: str, option: ObjectSet, syntax: ObjectSyntax) -> None:
        self._builder, self._name, self._object, self._syntax = builder, name, option, syntax
        self._key, self._symbol, self._marks = syntax.listed_key, syntax.value, syntax.punctuation
        self._optional = len(option.properties) - len(option.required)
        # Limits on the members that are not required.
        self._least = max(0, option.count.least - len(option.required))
        most = option.count.most - len(option.required)
        limited = option.count.most < MAX_COUNT and (option.unlisted or most < self._optional)
        self._most = most if limited else None
        self._counts = self._least > 0 or self._most is not None
        self._low_bits = 64 - self._counts * max(1, self._least, self._most or 0).bit_length()
        self._low, self._count = f"[0:{self._low_bits}]", f"[{self._low_bits}:64]"
        self._steps = 0
        self.key_check = KeyCheck.NONE
        if option.unlisted and syntax.is_json:
            self.key_check = KeyCheck.LOOKAHEAD if option.has_patterns else KeyCheck.REPEATS

    def alternatives(self, *, any_order: bool) -> list[str]:
        option, marks = self._object, self._marks
        has_flags = len(option.properties) <= self._low_bits
        if not option.properties:
            body = self._map()
        elif not (any_order and (has_flags or self._syntax.is_json)):
            body = self._state_machine(self._in_order(), mixed=False)
        elif has_flags:
            body = self._state_machine(self._by_flags(), mixed=True)
        else:
            body, self.key_check = self._state_machine(self._by_count(), mixed=True), KeyCheck.LOOKAHEAD
        may_be_empty = not option.required and not self._least
        rests = [marks.close] * may_be_empty + [body] * (bool(body) and option.count.most > 0)
        return [f"{marks.open} {rest}" for rest in rests]

    def _map(self) -> str:
        if not self._object.unlisted or self._most == 0:
            return ""
        member, most = self._unlisted_member(), None if self._most is None else self._most - 1
        more = _repeated(member, max(0, self._least - 1), most, self._marks.comma)
        return f"{member} {more} {self._marks.close}"

    def _in_order(self) -> _KeyTracking:
        """The low bits hold the index of the first property that may still be written."""
        option, low = self._object, self._low
        num_keys = sum(keys.num_keys for keys in option.unlisted)

        def enough(optional_left: int) -> str:
            """Whether minProperties can still be met, once the properties before have been skipped."""
            short = self._least - optional_left - num_keys
            return f"ge({self._count}, {short})" if short > 0 else ALWAYS

        def move(index: int) -> list[str]:
            return (
                [f"bit_and({2**64 - 2**self._low_bits:#x})", f"bit_or({index})"]
                if self._counts
                else [str(index)]
            )

        members, earliest, optional_left = [], 0, self._optional
        for index, (name, value) in enumerate(option.properties.items()):
            required = name in option.required
            condition = _all(f"ge({low}, {earliest})", f"le({low}, {index})", enough(optional_left))
            members.append(
                _Member(self._key(name), self._symbol(value), required, condition, move(index + 1))
            )
            earliest = index + 1 if required else earliest
            optional_left -= not required
        done, end = f"ge({low}, {earliest})", len(members)
        return _KeyTracking(members, done, f"lt({low}, {end})", _all(done, enough(0)), tuple(move(end)))

    def _by_flags(self) -> _KeyTracking:
        """A bit for each property, the required ones first."""
        option = self._object
        names = sorted(option.properties, key=lambda name: name not in option.required)
        members = [
            _Member(
                self._key(name),
                self._symbol(option.properties[name]),
                name in option.required,
                f"bit_clear({bit})",
                [f"set_bit({bit})"],
            )
            for bit, name in enumerate(names)
        ]
        split = len(option.required)
        return _KeyTracking(
            members,
            required_done=f"is_ones([0:{split}])" if split else ALWAYS,
            optional_left=f"not(is_ones([{split}:{len(names)}]))" if self._optional else NEVER,
        )

    def _by_count(self) -> _KeyTracking:
        """With more properties than bits, the low bits count required ones, and `KeyGuard` bans repeats."""
        option = self._object
        done = f"ge({self._low}, {len(option.required)})"
        alike: dict[tuple[str, bool], list[str]] = defaultdict(list)
        for name, value in option.properties.items():
            alike[self._symbol(value), name in option.required].append(key_literal(name))
        members = []
        for (symbol, required), keys in alike.items():
            key = self._builder.shared("KEY", " | ".join(keys))
            condition, updates = (f"not({done})", [f"incr({self._low})"]) if required else (ALWAYS, [])
            members.append(_Member(key, symbol, required, condition, updates))
        return _KeyTracking(members, done, ALWAYS if self._optional else NEVER)

    def _state_machine(self, order: _KeyTracking, *, mixed: bool) -> str:
        """`mixed` lets listed keys follow unlisted ones. No comma is offered unless a member can follow."""
        listed, member, after = (f"{self._name}_{part}" for part in ("listed", "member", "after"))
        has_room = ALWAYS if self._most is None else f"lt({self._count}, {self._most})"
        counting = [f"incr({self._count})"] * self._counts
        complete = _all(order.required_done, f"ge({self._count}, {self._least})" if self._least else ALWAYS)
        listed_left = f"or(not({order.required_done}), {_all(has_room, order.optional_left)})"

        _, comma, colon, close = self._marks
        branches = []
        for key, value, required, condition, updates in order.members:
            if not required:
                condition, updates = _all(condition, has_room), [*updates, *counting]
            branches.append((f"{key} {colon} {value} {self._then(after, updates)}", condition))
        self._builder.parametric(listed, *branches)
        closing = (close, complete)
        if not self._object.unlisted:
            self._builder.parametric(after, closing, (f"{comma} {listed}::_", listed_left))
            return f"{listed}::0"
        unlisted, allowed = self._unlisted_member(), _all(order.unlisted_allowed, has_room)
        if self._counts:
            unlisted += " " + self._then(after, [*order.unlisted_updates, *counting])
        else:  # a run by left recursion, which keeps an Earley parser's cost flat in a long one
            after_run = f"{after}_run"
            self._builder.parametric(after_run, closing, *[(f"{comma} {listed}::_", listed_left)] * mixed)
            unlisted += f" {_repeated(unlisted, 0, None, comma)} {after_run}::_"
        self._builder.parametric(member, (f"{listed}::_", listed_left), (unlisted, allowed))
        self._builder.parametric(after, closing, (f"{comma} {member}::_", f"or({listed_left}, {allowed})"))
        return f"{member}::0"

    def _unlisted_member(self) -> str:
        key, colon = self._syntax.unlisted_key, self._marks.colon
        branches = (f"{key(keys)} {colon} {self._symbol(value)}" for keys, value, _ in self._object.unlisted)
        return self._builder.shared("member", " | ".join(branches))

    def _then(self, rule: str, updates: list[str]) -> str:
        """Goes on to `rule` with the state updated. A reference makes one update, so more take a chain."""
        for update in reversed(updates[1:]):
            self._steps += 1
            step = f"{self._name}_step_{self._steps}"
            self._builder.parametric(step, (f"{rule}::{update}", ALWAYS))
            rule = step
        return f"{rule}::{updates[0] if updates else '_'}"


def _repeated(element: str, least: int, most: int | None, comma: str = "comma") -> str:
    """From `least` to `most` more of `element`, each after a comma."""
    return "" if most == 0 else f"({comma} {element}){{{least},{'' if most is None else most}}}"


def _all(*conditions: str) -> str:
    binding = [condition for condition in conditions if condition != ALWAYS] or [ALWAYS]
    return reduce(lambda left, right: f"and({left}, {right})", binding)
