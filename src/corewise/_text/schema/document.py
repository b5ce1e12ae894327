"""Reads a JSON Schema. A rule that constrained decoding would not enforce is refused, or else left out."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import unquote, urldefrag, urljoin

from corewise._errors import CorewiseError
from corewise._files import MAX_JSON_DEPTH
from corewise._text.regexes import check_ambiguity, check_regex, translate_pattern
from corewise._text.schema.numbers import Bound
from corewise._text.tokenizer import check_unicode

MAX_SCHEMA_OBJECTS = 1000
MAX_COUNT = 2**30
"""No context holds so many characters, items or properties, so a limit of this or more is no limit."""

TYPES = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})
MAY_ADD_PROPERTIES = (
    *("properties", "patternProperties", "unevaluatedProperties", "allOf", "anyOf", "oneOf", "extends"),
    *("$ref", "$dynamicRef", "$recursiveRef", "if", "then", "else"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
)
_UNENFORCEABLE = {
    *("not", "if", "then", "else", "dependencies", "dependentRequired", "dependentSchemas", "propertyNames"),
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems", "unevaluatedProperties"),
    *("$dynamicRef", "$recursiveRef", "extends", "disallow", "divisibleBy"),
}
"""The other rules of drafts 3 to 2020-12. A keyword that is no rule of any draft is an annotation."""
_VACUOUS_KEYWORDS = [("propertyNames", {"type": "string"}), ("uniqueItems", False), ("not", False)]
"""Schema generators write these, and they constrain nothing."""


class Scalar(NamedTuple):
    """Equal as in JSON Schema: 1 is 1.0, and is not true."""

    type: str
    value: Any

    @classmethod
    def of(cls, value: float | str | None) -> "Scalar":
        if isinstance(value, bool | str) or value is None:
            return cls({bool: "boolean", str: "string"}.get(type(value), "null"), value)
        return cls("integer" if value == int(value) else "number", value)


class Count(NamedTuple):
    """How many characters, items or properties there may be."""

    least: int = 0
    most: int = MAX_COUNT

    @classmethod
    def common(cls, counts: Iterable["Count"]) -> "Count":
        leasts, mosts = zip(cls(), *counts, strict=True)
        return cls(max(leasts), min(mosts))

    @property
    def empty(self) -> bool:
        return self.least > self.most

    @property
    def quantifier(self) -> str:
        """As a regex writes it."""
        return f"{{{self.least},{self.most if self.most < MAX_COUNT else ''}}}"


@dataclass
class Clause:
    """A value must satisfy one of the branches. `$ref` and each part of `allOf` are clauses of one branch."""

    branches: list["Schema"]
    exclusive: bool = False


@dataclass(eq=False, repr=False)
class Schema:
    """One schema object. The defaults rule nothing out."""

    where: str
    clauses: list[Clause] = field(default_factory=list)
    own_position: int = 0
    """How many clauses come before `properties`. It decides the order of merged properties."""
    has_constraints: bool = False
    """Whether any of the fields below is set."""
    types: frozenset[str] = TYPES
    """Has `integer` if it has `number`."""
    scalars: dict[Scalar, None] | None = None
    """From `enum` or `const`, as an ordered set."""

    lower: list[Bound] = field(default_factory=list)
    upper: list[Bound] = field(default_factory=list)
    multiple_of: float | None = None

    length: Count = field(default_factory=Count)
    pattern: str | None = None
    format: str | None = None

    item_count: Count = field(default_factory=Count)
    prefix_items: list["Schema"] = field(default_factory=list)
    items: "Schema | None" = None

    property_count: Count = field(default_factory=Count)
    properties: dict[str, "Schema"] = field(default_factory=dict)
    pattern_properties: dict[str, "Schema"] = field(default_factory=dict)
    additional_properties: "Schema | None" = None
    required: list[str] = field(default_factory=list)

    def item(self, index: int) -> "Schema | None":
        return self.prefix_items[index] if index < len(self.prefix_items) else self.items

    def parts(self) -> Iterator["Schema"]:
        """The schemas directly inside it."""
        yield from (branch for clause in self.clauses for branch in clause.branches)
        yield from (*self.properties.values(), *self.pattern_properties.values(), *self.prefix_items)
        yield from filter(None, (self.items, self.additional_properties))

    def allow_other_properties(self) -> None:
        """For when a part that may have listed some is left out. `additionalProperties` still holds."""
        self.additional_properties = self.additional_properties or Schema(self.where)
        self.has_constraints = True


_Scopes: TypeAlias = list[tuple[str, str]]
"""For each resource around a schema, outermost first: its URI, and the JSON pointer to it from the root."""


def schema_text(schema: object) -> str:
    """A schema as JSON text, whether it came as that or as a mapping."""
    if isinstance(schema, str):
        return schema
    if not isinstance(schema, Mapping):
        raise CorewiseError(f"json_schema must be a mapping or JSON text, not {type(schema).__name__}.")
    try:
        return json.dumps(dict(schema), ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise CorewiseError(f"json_schema must hold only JSON values: {error}.") from None


def parse_schema(text: str) -> Schema:
    objects = 0

    def counted(members: dict[str, Any]) -> dict[str, Any]:
        nonlocal objects
        objects += 1
        return members

    try:
        root = json.loads(text.removeprefix("\ufeff"), object_hook=counted)
    except (ValueError, RecursionError) as error:
        raise CorewiseError(f"json_schema is not valid JSON: {error}.") from None
    if not isinstance(root, dict):
        raise CorewiseError('json_schema must be a JSON object, like {"type": "object"}.')
    if objects > MAX_SCHEMA_OBJECTS:
        raise CorewiseError(
            f"json_schema has {objects:,} objects, over the limit of {MAX_SCHEMA_OBJECTS:,}. Shorten it."
        )
    check_unicode(schema_text(root), "json_schema")  # the text may have spelled a NaN or a lone surrogate
    return _SchemaParser(root, lenient=False).schema


def parse_leniently(root: Mapping[str, Any]) -> Schema:
    """Leaves out each keyword that `parse_schema` would refuse, and whatever its absence would tighten."""
    return _SchemaParser(dict(root), lenient=True).schema


class _SchemaParser:
    def __init__(self, root: dict[str, Any], *, lenient: bool) -> None:
        self._root, self._lenient = root, lenient
        self._id_keyword = "id" if "draft-04" in str(root.get("$schema")) else "$id"
        self._by_uri: dict[tuple[str, str], Schema] = {}
        self._unread: dict[str, _Scopes] = {}  # the pointers to annotations, in which a `$ref` may end
        self._references: list[tuple[Schema, Clause, str, str]] = []
        self.schema = self._read(root, "#", [("", "#")], MAX_JSON_DEPTH)
        for schema, clause, reference, base in self._references:  # reading a target adds its own
            try:
                clause.branches.append(self._target(reference, base, schema.where))
            except CorewiseError:
                if not lenient:
                    raise
                clause.branches.append(Schema(schema.where))
                schema.allow_other_properties()

    def _target(self, reference: str, base: str, where: str) -> Schema:
        uri, fragment = _resolve(base, reference)
        if (uri, fragment) not in self._by_uri and (resource := self._by_uri.get((uri, ""))):
            self._read_in_annotation(resource.where + fragment)
        if (target := self._by_uri.get((uri, fragment))) is None:
            raise CorewiseError(
                f"json_schema refers to {reference!r:.200} at {where:.200}, which does not exist in it. "
                "Put that schema under $defs."
            )
        return target

    def _read_in_annotation(self, pointer: str) -> None:
        """OpenAPI keeps its schemas under `components`."""
        value: Any = self._root
        where, scopes = "#", None
        for step in pointer.split("/")[1:]:
            members = dict(zip(map(str, count()), value, strict=False)) if isinstance(value, list) else value
            if not isinstance(members, dict):
                return
            value, where = members.get(step.replace("~1", "/").replace("~0", "~")), f"{where}/{step}"
            scopes = scopes or self._unread.get(where)
        if scopes and isinstance(value, dict):
            self._read(value, pointer, scopes, MAX_JSON_DEPTH)

    def _read(self, given: object, where: str, scopes: _Scopes, depth: int) -> Schema:
        schema = whole = Schema(where)
        keywords: dict[str, Any] = given if isinstance(given, dict) else {}
        if keywords.get("nullable") is True:  # OpenAPI's
            whole = Schema(where, [Clause([schema, _constant(None, where, 1)])])
        try:
            _check_depth(depth)
            if not isinstance(given, bool | dict):
                raise CorewiseError(f"json_schema has {given!r:.60} at {where:.200}, where a schema must be.")
            scopes = self._register(whole, keywords, scopes)
        except CorewiseError:
            if not self._lenient:
                raise
            schema.allow_other_properties()
            return whole
        left_out = []
        for keyword in keywords:
            try:
                self._apply(schema, keyword, keywords, scopes, depth - 1)
            except CorewiseError:
                if not self._lenient:
                    raise
                left_out.append(keyword)
        if self._lenient:
            _make_up_for(schema, left_out, keywords)
        if given is False or keywords.get("not") in ({}, True):  # zod writes `undefined` in the second way
            schema.types, schema.has_constraints = frozenset(), True
        return whole

    def _register(self, schema: Schema, keywords: dict[str, Any], scopes: _Scopes) -> _Scopes:
        """Notes each URI that names `schema`, and returns the scopes of what is inside it."""
        if isinstance(identifier := keywords.get(self._id_keyword), str):
            uri, fragment = _resolve(scopes[-1][0], identifier)
            self._by_uri.setdefault((uri, fragment), schema)
            if uri != scopes[-1][0]:
                scopes = [*scopes, (uri, schema.where)]
        if isinstance(anchor := keywords.get("$anchor"), str):
            self._by_uri[scopes[-1][0], anchor] = schema
        for uri, pointer in scopes:
            self._by_uri[uri, schema.where.removeprefix(pointer)] = schema
        return scopes

    def _apply(
        self, schema: Schema, keyword: str, keywords: dict[str, Any], scopes: _Scopes, depth: int
    ) -> None:
        value = keywords[keyword]

        def child(given: object, *names: object) -> Schema:
            steps = map(_escaped, (keyword, *names))
            return self._read(given, "/".join([schema.where, *steps]), scopes, depth)

        def listed() -> list[Schema]:
            return [child(given, index) for index, given in enumerate(value)]

        def named() -> dict[str, Schema]:
            return {name: child(given, name) for name, given in value.items()}

        if keyword in _UNENFORCEABLE or not (keyword in _EXPECTED or keyword in _TAKE_ANY_VALUE):
            self._unread[f"{schema.where}/{_escaped(keyword)}"] = scopes
            is_understood = (keyword, value) in (*_VACUOUS_KEYWORDS, ("not", {}), ("not", True))
            if keyword in _UNENFORCEABLE and not is_understood:
                raise CorewiseError(
                    f"json_schema uses {keyword!r} at {schema.where:.200}, which cannot be enforced. "
                    "Remove it."
                )
            return
        match keyword, value:
            case "$defs" | "definitions", dict():
                named()
            case "$ref", str():
                schema.clauses.append(Clause([]))
                self._references.append((schema, schema.clauses[-1], value, scopes[-1][0]))
            case "allOf", list():
                schema.clauses += (Clause([part]) for part in listed())
            case "anyOf" | "oneOf", list() if value or not self._lenient:
                schema.clauses.append(Clause(listed(), exclusive=keyword == "oneOf"))
            case "enum", list():
                _enumerate(schema, value, depth)
            case "const", _:
                _enumerate(schema, [value], depth)
            case "properties", dict():
                schema.properties, schema.own_position = named(), len(schema.clauses)
            case "patternProperties", dict():
                schema.pattern_properties = {_pattern(key, schema): part for key, part in named().items()}
            case "additionalProperties", _:
                schema.additional_properties = child(value)
            case "prefixItems" | "items", list() if not schema.prefix_items:
                schema.prefix_items = listed()
            case "items", _:
                schema.items = child(value)
            case "additionalItems", _:
                rest = child(value)
                if isinstance(keywords.get("items"), list):  # it means nothing otherwise
                    schema.items = rest
            case _:
                _apply_constraint(schema, keyword, keywords)
        schema.has_constraints |= keyword not in ("$defs", "definitions", "$ref", "allOf", "anyOf", "oneOf")


def _make_up_for(schema: Schema, left_out: list[str], keywords: dict[str, Any]) -> None:
    """Some keywords apply to whatever another does not, so they would tighten as that one goes."""
    if "properties" in left_out or "patternProperties" in left_out:
        schema.additional_properties = None
    if "prefixItems" in left_out:
        schema.items = None
    if any(keyword in MAY_ADD_PROPERTIES and keywords[keyword] is not False for keyword in left_out):
        schema.allow_other_properties()
    if schema.scalars is not None and not schema.types:  # such as the enum of an array's items, on the array
        schema.scalars, schema.types = None, TYPES
        left_out = [*left_out, "type"]
    if "type" in left_out and str(name := keywords.get("type")).lower() in TYPES:  # Gemini's are capitals
        _apply_constraint(schema, "type", {"type": str(name).lower()})
        schema.has_constraints = True


_TAKE_ANY_VALUE = ("const", "items", "additionalItems", "additionalProperties")
_COUNTS = {"Length": "length", "Items": "item_count", "Properties": "property_count"}
_EXPECTED = {
    **dict.fromkeys(["$defs", "definitions", "properties", "patternProperties"], "an object of schemas"),
    **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], "a list of schemas"),
    **dict.fromkeys(["$ref", "pattern", "format"], "a string"),
    **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], "a number"),
    **{end + what: f"a whole number from 0 to {MAX_COUNT:,}" for end in ("min", "max") for what in _COUNTS},
    "multipleOf": "a number above 0",
    "enum": "a list",
    "required": "a list of names",
    "type": f"one or more of {', '.join(sorted(TYPES))}",
}


def _apply_constraint(schema: Schema, keyword: str, keywords: dict[str, Any]) -> None:
    """Applies a keyword whose value is not a schema."""
    value = keywords[keyword]
    names = value if isinstance(value, list) else [value]
    are_names = all(isinstance(name, str) for name in names)
    is_number = type(value) is int or (type(value) is float and math.isfinite(value))
    match keyword:
        case "type" if are_names and TYPES.issuperset(names):
            schema.types &= frozenset([*names, "integer"] if "number" in names else names)
        case "required" if are_names and isinstance(value, list):
            schema.required = value
        case "pattern" if isinstance(value, str):
            schema.pattern = _pattern(value, schema)
        case "format" if isinstance(value, str):
            schema.format = value
        case "multipleOf" if is_number and value > 0:
            schema.multiple_of = value
        case "minimum" | "maximum" if is_number:
            bound = Bound(value, exclusive=keywords.get(f"exclusive{keyword.title()}") is True)
            (schema.lower if keyword == "minimum" else schema.upper).append(bound)
        case "exclusiveMinimum" | "exclusiveMaximum" if is_number:
            (schema.lower if keyword == "exclusiveMinimum" else schema.upper).append(Bound(value, True))
        case "exclusiveMinimum" | "exclusiveMaximum" if isinstance(value, bool):
            pass  # draft 4's form, which `minimum` and `maximum` read
        case _ if keyword[3:] in _COUNTS and is_number and _is_count(keyword, value):
            limit = Count(least=int(value)) if keyword.startswith("min") else Count(most=int(value))
            name = _COUNTS[keyword[3:]]
            setattr(schema, name, Count.common([getattr(schema, name), limit]))
        case _:
            raise CorewiseError(
                f"json_schema has {value!r:.60} as {keyword} at {schema.where:.200}. "
                f"It must be {_EXPECTED[keyword]}."
            )


def _is_count(keyword: str, value: float) -> bool:
    return value == int(value) and 0 <= value <= (MAX_COUNT if keyword.startswith("min") else math.inf)


def _pattern(pattern: str, schema: Schema) -> str:
    name = f"json_schema's pattern at {schema.where:.200}"
    check_ambiguity(translate_pattern(check_regex(pattern, name)), name)
    return pattern


def _enumerate(schema: Schema, values: list[Any], depth: int) -> None:
    """Each array or object becomes a branch of a clause, and all the scalars one more."""
    branches = [_constant(value, schema.where, depth) for value in values if isinstance(value, list | dict)]
    if any(isinstance(value, float) and not math.isfinite(value) for value in values):
        raise CorewiseError(f"json_schema has a number at {schema.where:.200} that JSON cannot write.")
    if branches or schema.scalars is not None:
        schema.clauses.append(Clause([*branches, Schema(schema.where, has_constraints=True)]))
        schema = schema.clauses[-1].branches[-1]
    schema.scalars = dict.fromkeys(Scalar.of(value) for value in values if not isinstance(value, list | dict))
    schema.types &= {scalar.type for scalar in schema.scalars}


def _constant(value: object, where: str, depth: int) -> Schema:
    """A schema that only `value` satisfies."""
    _check_depth(depth)
    schema = Schema(where, has_constraints=True)
    if isinstance(value, list):
        schema.types, schema.item_count = frozenset({"array"}), Count(len(value), len(value))
        schema.prefix_items = [_constant(item, where, depth - 1) for item in value]
    elif isinstance(value, dict):
        schema.types, schema.property_count = frozenset({"object"}), Count(len(value), len(value))
        schema.properties = {name: _constant(member, where, depth - 1) for name, member in value.items()}
        schema.required = list(value)
    else:
        _enumerate(schema, [value], depth)
    return schema


def _check_depth(depth: int) -> None:
    if depth == 0:
        raise CorewiseError(f"json_schema nests more than {MAX_JSON_DEPTH} levels deep. Flatten it.")


def _escaped(step: object) -> str:
    """As a part of a JSON pointer."""
    return str(step).replace("~", "~0").replace("/", "~1")


def _resolve(base: str, reference: str) -> tuple[str, str]:
    """A reference's URI and fragment."""
    try:
        uri, fragment = urldefrag(reference)
        return urljoin(base, uri), unquote(fragment)
    except ValueError:
        raise CorewiseError(f"json_schema has {reference!r:.200} where a URI must be. Correct it.") from None
