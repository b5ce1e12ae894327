"""What a schema allows, as a graph of plain alternatives with no allOf, anyOf, oneOf or $ref in it.

Schemas that apply to one value are multiplied out into disjunctive normal form. Only then is it known which
properties an object lists in all, and so whether it is closed.
"""

from collections.abc import Container, Iterable, Iterator, Set
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from itertools import chain, product
from math import prod
from typing import Any, NamedTuple, TypeAlias

from corewise._text.errors import UnsatisfiableError
from corewise._text.regexes import translate_pattern
from corewise._text.schema.document import MAX_COUNT, TYPES, Clause, Count, Scalar, Schema
from corewise._text.schema.numbers import NumberSet
from corewise._text.schema.size import MAX_PARTS, PATTERN_PARTS, SizeLimit
from corewise._text.schema.strings import FORMATS, MAX_LENGTHS, KeySet, StringSet, key_classes


@dataclass(eq=False, repr=False)
class ValueSet:
    """The union of its options. With none, the schema at `where` is unsatisfiable."""

    where: str
    options: list["Option"] = field(default_factory=list)


@dataclass(eq=False)
class ArraySet:
    prefix: list[ValueSet]
    rest: ValueSet
    count: Count

    @property
    def needed(self) -> list[ValueSet]:
        return [*self.prefix, self.rest][: self.count.least]


class UnlistedKeys(NamedTuple):
    keys: KeySet
    value: ValueSet
    num_keys: int


@dataclass(eq=False)
class ObjectSet:
    properties: dict[str, ValueSet]
    required: frozenset[str]
    unlisted: list[UnlistedKeys]
    count: Count
    has_patterns: bool

    @property
    def needed(self) -> list[ValueSet]:
        return [value for name, value in self.properties.items() if name in self.required]


Option: TypeAlias = Scalar | NumberSet | StringSet | ArraySet | ObjectSet


class Conjunction(NamedTuple):
    """Schemas whose own rules must all hold, and the branch that was taken of each oneOf on the way."""

    schemas: tuple[Schema, ...] = ()
    taken: tuple[tuple[Schema, int, int], ...] = ()
    """Each is a schema, the index of its clause, and the index of the branch."""


class Exclusion(NamedTuple):
    """No value of these options may satisfy a branch of the clause other than its own."""

    options: list[Option]
    clause: Clause
    branch: int
    where: str


class Expansion:
    """Expands a schema into a graph of `ValueSet`, whose entry is `root`."""

    def __init__(self, schema: Schema, size: SizeLimit) -> None:
        self.exclusions: list[Exclusion] = []
        self._size = size
        self._normal_forms: dict[Schema, list[Conjunction]] = {}
        self._values: dict[tuple[Conjunction, ...], ValueSet] = {}
        self._pending: list[tuple[ValueSet, tuple[Conjunction, ...]]] = []
        self._strings: dict[StringSet, StringSet] = {}
        self.root = self._value([schema], "#")
        while self._pending:
            value, conjunctions = self._pending.pop()
            for schemas, taken in conjunctions:
                options = list(self._options(schemas, value.where))
                value.options += options
                self.exclusions += (Exclusion(options, s.clauses[c], b, s.where) for s, c, b in taken)
        self._prune()

    def _value(self, schemas: Iterable[Schema | None], where: str) -> ValueSet:
        """The value that satisfies all of `schemas`. Its options come later, since it may contain itself."""
        given = [schema for schema in schemas if schema]
        conjunctions = tuple(self._product([self._normal_form(schema) for schema in given]))
        if conjunctions not in self._values:
            self._values[conjunctions] = ValueSet(given[0].where if given else where)
            self._pending.append((self._values[conjunctions], conjunctions))
        return self._values[conjunctions]

    def _normal_form(self, root: Schema) -> list[Conjunction]:
        if root in self._normal_forms:
            return self._normal_forms[root]
        for schema in self._unexpanded(root):
            factors = []
            for index, clause in enumerate(schema.clauses):
                factors.append([
                    each._replace(taken=(*each.taken, (schema, index, number))) if clause.exclusive else each
                    for number, branch in enumerate(clause.branches)
                    for each in self._normal_forms[branch]
                ])  # fmt: skip
            if schema.has_constraints:
                factors.insert(schema.own_position, [Conjunction((schema,))])
            self._normal_forms[schema] = self._product(factors)
        return self._normal_forms[root]

    def _unexpanded(self, root: Schema) -> list[Schema]:
        """`root` and what its clauses lead to, each after its branches. Chains are too long for recursion."""
        graph: dict[Schema, list[Schema]] = {}
        pending = [root]
        while pending:
            if (schema := pending.pop()) not in graph and schema not in self._normal_forms:
                graph[schema] = [branch for clause in schema.clauses for branch in clause.branches]
                pending += graph[schema]
        try:
            return [schema for schema in TopologicalSorter(graph).static_order() if schema in graph]
        except CycleError as error:
            where = error.args[1][0].where
            raise UnsatisfiableError(
                f"json_schema defines {where:.200} as itself, through $ref. Correct it.", where
            ) from None

    def _product(self, factors: list[list[Conjunction]]) -> list[Conjunction]:
        width = sum(
            max((len(part.schemas) + len(part.taken) for part in each), default=0) for each in factors
        )
        self._size.add(min(prod(map(len, factors)), MAX_PARTS) * (1 + width / 10))
        if len(factors) == 1:
            return list(dict.fromkeys(factors[0]))
        merged = (
            Conjunction(
                tuple(dict.fromkeys(chain.from_iterable(part.schemas for part in parts))),
                tuple(dict.fromkeys(chain.from_iterable(part.taken for part in parts))),
            )
            for parts in product(*factors)
        )
        return [each for each in dict.fromkeys(merged) if _types(each.schemas)]

    def _options(self, schemas: tuple[Schema, ...], where: str) -> Iterator[Option]:
        self._size.add(1 + len(schemas) / 10)
        types = _types(schemas)
        number = NumberSet(
            integer="number" not in types,
            lower=tuple(bound for schema in schemas for bound in schema.lower),
            upper=tuple(bound for schema in schemas for bound in schema.upper),
            divisors=tuple(schema.multiple_of for schema in schemas if schema.multiple_of),
        )
        string = self._string(schemas, where) if "string" in types else StringSet()
        if enums := [schema.scalars for schema in schemas if schema.scalars is not None]:
            self._size.add(len(enums[0]) * len(enums) / 10)
            rules: dict[str, Container[Any]] = {"string": string, "integer": number, "number": number}
            for scalar in enums[0]:
                listed = scalar.type in types and all(scalar in enum for enum in enums)
                if listed and (scalar.type not in rules or scalar.value in rules[scalar.type]):
                    yield scalar
            return
        yield from (Scalar.of(each) for each in (None, True, False) if Scalar.of(each).type in types)
        if "integer" in types and not number.empty:
            yield number
        if "string" in types and not string.empty:
            yield string
        if "array" in types:
            yield self._array(schemas, where)
        if "object" in types:
            yield self._object(schemas, where)

    def _string(self, schemas: tuple[Schema, ...], where: str) -> StringSet:
        patterns = [translate_pattern(schema.pattern) for schema in schemas if schema.pattern]
        lengths = [schema.length for schema in schemas]
        for schema in schemas:
            if schema.format in FORMATS:  # any other is an annotation
                patterns.append(f"^({FORMATS[schema.format]})$")
                lengths.append(Count(most=MAX_LENGTHS.get(schema.format, MAX_COUNT)))
        return self._intern(StringSet(Count.common(lengths), tuple(patterns), where))

    def _intern(self, string: StringSet) -> StringSet:
        """An equal string from before has compiled its patterns already."""
        if string not in self._strings:
            self._size.add(sum(PATTERN_PARTS + len(pattern) / 50 for pattern in string.patterns))
        return self._strings.setdefault(string, string)

    def _array(self, schemas: tuple[Schema, ...], where: str) -> ArraySet:
        length = max((len(schema.prefix_items) for schema in schemas), default=0)
        self._size.add(length * len(schemas) / 10)
        *prefix, rest = (self._value((each.item(i) for each in schemas), where) for i in range(length + 1))
        return ArraySet(prefix, rest, Count.common(schema.item_count for schema in schemas))

    def _object(self, schemas: tuple[Schema, ...], where: str) -> ObjectSet:
        required = [name for schema in schemas for name in schema.required]
        names = dict.fromkeys([*(name for schema in schemas for name in schema.properties), *required])
        patterns = dict.fromkeys(pattern for schema in schemas for pattern in schema.pattern_properties)
        count = Count.common(schema.property_count for schema in schemas)
        self._size.add(len(names) * (len(schemas) + sum(5 + len(key) for key in patterns)) / 10)

        def value(name: str | None, surely: Set[str], possibly: Set[str]) -> ValueSet:
            """For a key in which some patterns surely match, and some may, depending on the validator."""
            parts: list[Schema | None] = []
            for schema in schemas:
                listed = None if name is None else schema.properties.get(name)
                parts.append(listed)
                parts += (part for key, part in schema.pattern_properties.items() if key in possibly)
                if not listed and surely.isdisjoint(schema.pattern_properties):
                    parts.append(schema.additional_properties)
            return self._value(parts, where)

        def matches(name: str, *, wide: bool) -> set[str]:
            strings = (
                StringSet(patterns=(translate_pattern(key, wide=wide),), where=where) for key in patterns
            )
            return {key for key, each in zip(patterns, strings, strict=True) if name in self._intern(each)}

        properties = {
            name: value(name, matches(name, wide=False), matches(name, wide=True)) for name in names
        }
        # An object that lists properties gets no others, unless additionalProperties or minProperties asks.
        closed = (
            any(schema.properties or schema.pattern_properties for schema in schemas)
            and not any(schema.additional_properties for schema in schemas)
            and (count.least <= len(names) or bool(patterns))
        )
        unlisted = [
            UnlistedKeys(keys, value(None, matched, matched), num_keys)
            for keys, matched, num_keys in key_classes(
                names, patterns, max(count.least, 1), self._size, where
            )
            if matched or not closed
        ]
        return ObjectSet(properties, frozenset(required), unlisted, count, bool(patterns))

    def _prune(self) -> None:
        """Removes whatever has no finite value, so that no output can walk into a dead end."""
        live: set[ValueSet] = set()
        waiting = list(reversed(self._values.values()))
        while waiting:
            before = len(live)
            for value in waiting:
                if any(_is_possible(option, live) for option in value.options):
                    live.add(value)
            waiting = [value for value in waiting if value not in live] if len(live) > before else []
        if self.root not in live:
            where = _unsatisfiable_part(self.root, live).where
            raise UnsatisfiableError(
                f"json_schema allows no value at {where:.200}, so no output could satisfy it. Correct it.",
                where,
            )
        for options in (
            *(value.options for value in self._values.values()),
            *(e.options for e in self.exclusions),
        ):
            options[:] = [option for option in dict.fromkeys(options) if _is_possible(option, live)]
            for option in options:
                _trim(option, live)


def _types(schemas: Iterable[Schema]) -> frozenset[str]:
    return TYPES.intersection(*(schema.types for schema in schemas))


def _is_possible(option: Option, live: set[ValueSet]) -> bool:
    if not isinstance(option, ArraySet | ObjectSet):
        return True
    if option.count.empty or not live.issuperset(option.needed):
        return False
    if isinstance(option, ArraySet):
        return True
    num_keys = sum(value in live for value in option.properties.values())
    num_keys += sum(keys.num_keys for keys in option.unlisted if keys.value in live)
    return option.count.least <= num_keys and len(option.required) <= option.count.most


def _trim(option: Option, live: set[ValueSet]) -> None:
    if isinstance(option, ObjectSet):
        option.properties = {name: value for name, value in option.properties.items() if value in live}
        option.unlisted = [keys for keys in option.unlisted if keys.value in live]
    elif isinstance(option, ArraySet):
        dead = (index for index, value in enumerate([*option.prefix, option.rest]) if value not in live)
        option.count = Count.common([option.count, Count(most=next(dead, MAX_COUNT))])
        del option.prefix[option.count.most :]


def _unsatisfiable_part(value: ValueSet, live: set[ValueSet]) -> ValueSet:
    """The innermost unsatisfiable value that `value` requires, to name in the error."""
    seen = {value}
    while True:
        needed = (
            part for each in value.options if isinstance(each, ArraySet | ObjectSet) for part in each.needed
        )
        if (inner := next((part for part in needed if part not in live and part not in seen), None)) is None:
            return value
        seen.add(value := inner)
