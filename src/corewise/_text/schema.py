"""Checks that a JSON Schema asks only for what constrained decoding enforces."""

import json
from collections.abc import Mapping
from typing import Any

from corewise._errors import CorewiseError
from corewise._files import MAX_JSON_DEPTH

# llguidance follows references by recursion, and a chain through about 3,000 objects overflows the stack.
MAX_SCHEMA_OBJECTS = 1000
MAX_REGEX_CHARACTERS = 5000  # some regexes take more than linear time to compile

_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_SCHEMAS = {"anyOf", "oneOf", "allOf", "items", "prefixItems", "additionalItems", "additionalProperties"}
_RULES = {
    *("$ref", "type", "const", "enum", "required", "minProperties", "maxProperties", "minItems", "maxItems"),
    *("minLength", "maxLength", "pattern", "format"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_NOTES = {
    *("$schema", "$id", "id", "$anchor", "$comment", "title", "description", "default", "examples"),
    *("readOnly", "writeOnly", "contentMediaType", "contentEncoding"),
}
_DROPPED_NOTES = {"deprecated", "discriminator", "example"}  # pydantic and OpenAPI write these
_EMPTY_RULES = [("propertyNames", {"type": "string"}), ("uniqueItems", False), ("nullable", False)]
"""Generators write these, and they rule nothing out."""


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


def enforceable_schema(text: str) -> dict[str, Any]:
    """Parses a schema. llguidance skips keywords that it has never heard of, so a typo would go unnoticed."""
    objects: list[dict[str, Any]] = []

    def counted(members: dict[str, Any]) -> dict[str, Any]:
        objects.append(members)
        return members

    try:
        schema = json.loads(text, object_hook=counted)
    except (ValueError, RecursionError) as error:
        raise CorewiseError(f"json_schema is not valid JSON: {error}.") from None
    if not isinstance(schema, dict):
        raise CorewiseError('json_schema must be a JSON object, like {"type": "object"}.')
    if len(objects) > MAX_SCHEMA_OBJECTS:
        raise CorewiseError(
            f"json_schema has {len(objects):,} objects, over the limit of {MAX_SCHEMA_OBJECTS:,}. Shorten it."
        )
    _check(schema, "#", MAX_JSON_DEPTH)
    return schema


def _check(schema: object, where: str, depth: int) -> None:
    if depth == 0:
        raise CorewiseError(f"json_schema nests more than {MAX_JSON_DEPTH} levels deep. Flatten it.")
    if isinstance(schema, list):
        for index, member in enumerate(schema):
            _check(member, f"{where}/{index}", depth - 1)
    if not isinstance(schema, dict):
        return
    keyed = schema.get("patternProperties")
    patterns = [schema.get("pattern"), *(keyed if isinstance(keyed, dict) else ())]
    if any(isinstance(pattern, str) and len(pattern) > MAX_REGEX_CHARACTERS for pattern in patterns):
        raise CorewiseError(
            f"json_schema has a pattern at {where:.200} that is over the limit of "
            f"{MAX_REGEX_CHARACTERS:,} characters. Shorten it."
        )
    for keyword, value in list(schema.items()):
        if keyword in _SCHEMAS:
            _check(value, f"{where}/{keyword}", depth - 1)
        elif keyword in _NAMED_SCHEMAS:
            for name, member in value.items() if isinstance(value, dict) else ():
                _check(member, f"{where}/{keyword}/{name}", depth - 1)
        elif keyword in _DROPPED_NOTES or keyword.startswith("x-") or (keyword, value) in _EMPTY_RULES:
            del schema[keyword]  # x-guidance could loosen the rules
        elif keyword not in _RULES and keyword not in _NOTES:
            raise CorewiseError(
                f"json_schema uses {keyword!r:.60} at {where:.200}, which cannot be enforced. Remove it."
            )
