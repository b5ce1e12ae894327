"""Compiles any schema for a tool's arguments, by giving up as little of it as possible.

Each step only widens what the schema allows, so the grammar still takes whatever the client would accept. A
oneOf is read as an anyOf, whose grammar it has anyway.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields
from functools import cache
from typing import Any

from corewise._errors import CorewiseError
from corewise._text.errors import SchemaSizeError, UnsatisfiableError
from corewise._text.lark import LarkSource
from corewise._text.schema.arguments import TaggedValue, arguments_source
from corewise._text.schema.document import Schema, parse_leniently
from corewise._text.schema.notations import Notation, Tags
from corewise._text.schema.size import SizeLimit
from corewise._text.schema.values import Expansion, ObjectSet, ValueSet

_OBJECT = frozenset({"object"})
_ORDINARY_PARTS = 1000  # a tool may take so many, whatever the others have spent
_MAX_CONTRADICTIONS = 12
_MAX_TYPE_DEPTH = 8

# What to give up of a schema that nothing satisfies, mildest first.
_LOOSENINGS = (
    (
        "scalars",
        "lower",
        "upper",
        "multiple_of",
        "length",
        "pattern",
        "format",
        "item_count",
        "property_count",
    ),
    ("clauses",),
    tuple(each.name for each in fields(Schema) if each.name not in ("where", "has_constraints")),
)


def relaxed_arguments(
    parameters: Mapping[str, Any], notation: Notation | None, size: SizeLimit, most: int | None
) -> tuple[ValueSet, LarkSource]:
    """The arguments that a tool may be called with, and their grammar.

    At `most` so many subschemas are enforced. With 1 each argument still has its type, and with 0 none does.
    """

    def compiled(schema: Schema, at_least: float = 0) -> tuple[ValueSet, LarkSource]:
        share = size.share(at_least)
        values = Expansion(schema, share).root
        if isinstance(notation, Tags):
            _unite_ambiguous_arguments(values, share)
        return values, arguments_source(values, notation, share)

    root, is_checked, contradictions, at_least = parse_leniently(parameters), False, 0, _ORDINARY_PARTS
    _drop_formats_that_patterns_contradict(root, size)
    while most is None or most > 0:
        root.types = _OBJECT
        if most is not None and not _keep_nearest(root, most):
            break
        try:
            return compiled(root, _ORDINARY_PARTS + 5 * len(root.properties) if most == 1 else at_least)
        except UnsatisfiableError as error:
            contradictions += 1
            if contradictions <= _MAX_CONTRADICTIONS and _loosen(root, error.where):
                continue
        except SchemaSizeError:
            pass
        except CorewiseError:
            if not is_checked:
                is_checked = True
                _drop_what_fails_alone(root, compiled)
                continue
        finally:
            at_least = 0
        count = min(most or len(list(_reachable(root))), len(list(_reachable(root))))
        most = 0 if most == 1 else max(1, count // 4)
    return compiled(Schema("#", has_constraints=True, types=_OBJECT), _ORDINARY_PARTS)


def _reachable(root: Schema, enters: Callable[[Schema], bool] = lambda schema: True) -> Iterator[Schema]:
    """Breadth first. `enters` is asked once about each schema but the root."""
    found, seen = [root], {root}
    for schema in found:
        yield schema
        for part in schema.parts():
            if part not in seen:
                seen.add(part)
                found += [part] * enters(part)


def _drop_formats_that_patterns_contradict(root: Schema, size: SizeLimit) -> None:
    """zod's time has no zone, and RFC 3339's must. An optional argument could otherwise never be given."""
    for schema in _reachable(root):
        if schema.format and schema.pattern:
            try:
                Expansion(_only(schema, "format", "pattern", types=frozenset({"string"})), size.share())
            except UnsatisfiableError:
                schema.format = None
            except CorewiseError:
                pass


def _unite_ambiguous_arguments(root: ValueSet, size: SizeLimit) -> None:
    """Between tags, the lexer would take one branch's number or object for another branch's string."""
    objects = [option for option in root.options if isinstance(option, ObjectSet)]
    for key in {key for each in objects for key in each.properties} if len(objects) > 1 else ():
        size.add(len(objects) / 10)
        if (tagged := TaggedValue.of(root, key)).strings and tagged.others.options:
            either = ValueSet(root.where, list(dict.fromkeys([*tagged.strings, *tagged.others.options])))
            for each in (each for each in objects if key in each.properties):
                each.properties[key] = either


def _drop_what_fails_alone(root: Schema, compiled: Callable[[Schema], object]) -> None:
    """Patterns and the like that llguidance cannot compile, or that the model's notation cannot write."""

    def fails(schema: Schema) -> bool:
        """Notations write an argument in one way, and what is nested in it in another."""
        nested = Schema("#", has_constraints=True, types=frozenset({"array"}), items=schema)
        holder = Schema("#", has_constraints=True, types=_OBJECT, properties={"a": schema, "b": nested})
        try:
            compiled(schema if schema.types == _OBJECT else holder)
        except CorewiseError:
            return True
        return False

    anything = Schema("#")
    for schema in list(_reachable(root)):
        for name, company in (("pattern", "length"), ("format", "length"), ("multiple_of", "lower upper")):
            if getattr(schema, name) and fails(_only(schema, name, *company.split())):
                setattr(schema, name, None)
        if schema.scalars and fails(_only(schema, "scalars")):
            schema.scalars = None
        keys = dict.fromkeys(schema.pattern_properties, anything)
        if keys and fails(_only(schema, types=_OBJECT, pattern_properties=keys)):
            schema.pattern_properties, schema.additional_properties = {}, anything
        for name in dict.fromkeys([*schema.properties, *schema.required]):
            if not name.isidentifier() and fails(_only(schema, types=_OBJECT, properties={name: anything})):
                schema.properties.pop(name, None)
                schema.required = [each for each in schema.required if each != name]
                schema.additional_properties = anything


def _only(schema: Schema, *names: str, **given: Any) -> Schema:
    """A schema with these fields of `schema`, and its types if they are those of a scalar."""
    kept: dict[str, Any] = {"types": schema.types - {"array", "object"}}
    kept |= {name: getattr(schema, name) for name in names}
    return Schema(schema.where, has_constraints=True, **kept | given)


def _loosen(root: Schema, where: str) -> bool:
    """Whether the schema at `where` had anything left to give up."""
    anything, faulty = Schema(where), [schema for schema in _reachable(root) if schema.where == where]
    for names in _LOOSENINGS:
        changed = [each for each in faulty if any(getattr(each, n) != getattr(anything, n) for n in names)]
        for schema in changed:
            was_combined = bool(schema.clauses)
            for name in names:
                setattr(schema, name, getattr(Schema(where), name))
            if was_combined and not schema.clauses:
                schema.allow_other_properties()
        if changed:
            return True
    return False


def _keep_nearest(root: Schema, most: int) -> bool:
    """Reduces all but the `most` schemas nearest the root to their types. False if the root is too wide."""
    room = most - 1.0

    def has_room(schema: Schema) -> bool:
        nonlocal room
        if fits := _weight(schema) <= room:
            room -= _weight(schema)
        return fits

    @cache
    def types_of(schema: Schema, depth: int = _MAX_TYPE_DEPTH) -> frozenset[str]:
        clauses = schema.clauses if depth else ()
        unions = ({name for each in c.branches for name in types_of(each, depth - 1)} for c in clauses)
        return schema.types.intersection(*unions)

    @cache
    def of_types(types: frozenset[str]) -> Schema:
        return Schema("", has_constraints=True, types=types, additional_properties=Schema(""))

    def outline(schema: Schema) -> Schema:
        return schema if schema in kept else of_types(types_of(schema))

    kept = set(_reachable(root, has_room))
    for schema in kept:
        if len(whole := [c for c in schema.clauses if kept.issuperset(c.branches)]) < len(schema.clauses):
            schema.types, schema.clauses = types_of(schema), whole
            schema.allow_other_properties()
        schema.prefix_items = list(map(outline, schema.prefix_items))
        schema.items = schema.items and outline(schema.items)
        schema.additional_properties = schema.additional_properties and outline(schema.additional_properties)
        for members in (schema.properties, schema.pattern_properties):
            members.update({name: outline(member) for name, member in members.items()})
    return _weight(root) <= max(most, _ORDINARY_PARTS)


def _weight(schema: Schema) -> float:
    """One for an ordinary schema. A long enum or a wide object counts as several."""
    constants = sum(len(str(scalar.value)) + 3 for scalar in schema.scalars or ())
    return (
        1 + constants / 100 + (len(schema.properties) + len(schema.required) + len(schema.prefix_items)) / 10
    )
