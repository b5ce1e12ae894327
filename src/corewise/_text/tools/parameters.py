"""Compiles the parameters of a request's tools: exactly if a tool is strict, else as far as it can."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from corewise._errors import CorewiseError
from corewise._text.grammar import MAX_GRAMMAR_CHARACTERS, Grammar, schema_values
from corewise._text.lark import LarkSource
from corewise._text.schema import SizeLimit, ValueSet
from corewise._text.schema.arguments import arguments_source
from corewise._text.schema.document import MAX_SCHEMA_OBJECTS, MAY_ADD_PROPERTIES
from corewise._text.schema.notations import Notation
from corewise._text.schema.relax import relaxed_arguments
from corewise._text.schema.size import MAX_PARTS
from corewise._text.tools.choice import Tool

_LEVELS = (None, 30, 1)
"""How many subschemas of each tool to enforce. Each next is for tools that together outgrow one grammar."""


def with_parameters(
    tools: Sequence[Tool], notation: Notation | None, compile: Callable[[dict[str, LarkSource]], Grammar]
) -> tuple[Grammar, dict[str, ValueSet]]:
    """The grammar that `compile` makes of the parts `arguments_N`, and the arguments of each tool by name."""
    levels = [] if all(tool.is_strict for tool in tools) else list(_LEVELS)
    for most in (*levels, 0):
        compiled = _compiled(tools, notation, most)
        try:
            grammar = compile({f"arguments_{index}": source for index, (_, source) in enumerate(compiled)})
            break
        except CorewiseError:
            if most == 0:
                raise
    return grammar, {tool.name: values for tool, (values, _) in zip(tools, compiled, strict=True)}


def _compiled(
    tools: Sequence[Tool], notation: Notation | None, most: int | None
) -> list[tuple[ValueSet, LarkSource]]:
    strict_size, relaxed_size = SizeLimit(), SizeLimit(2 * MAX_PARTS)
    compiled = []
    for tool in tools:
        schema = _schema(tool)
        if not tool.is_strict:
            cap = MAX_SCHEMA_OBJECTS if most is None and _is_huge(schema) else most
            compiled.append(relaxed_arguments(schema, notation, relaxed_size, cap))
            continue
        try:
            values = schema_values(schema, strict_size)
            compiled.append((values, arguments_source(values, notation, strict_size)))
        except CorewiseError as error:
            raise CorewiseError(
                f"In the parameters of the tool {tool.name}: {error} "
                "Or set the tool's strict to false, to have only the rest enforced."
            ) from None
    return compiled


def _schema(tool: Tool) -> dict[str, Any]:
    """What the arguments must fit. Empty `properties` leave any other object open."""
    schema: dict[str, Any] = tool.function["parameters"] | {"type": "object", "nullable": False}
    adding = (*MAY_ADD_PROPERTIES, "required", "minProperties", "propertyNames")
    takes_none = schema.get("properties") == {} and not any(map(schema.get, adding))
    return {"additionalProperties": False} | schema if takes_none else schema


def _is_huge(schema: dict[str, Any]) -> bool:
    text = json.dumps(schema, ensure_ascii=False)
    return len(text) > MAX_GRAMMAR_CHARACTERS or text.count("{") > MAX_SCHEMA_OBJECTS
