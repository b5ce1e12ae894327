"""Checks `tools` and `tool_choice`, and compiles each tool's parameters."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from corewise import _checks as check
from corewise._errors import CorewiseError
from corewise._text.grammar import schema_values
from corewise._text.lark import LarkSource
from corewise._text.messages import clean_tools
from corewise._text.schema import SizeLimit, ValueSet
from corewise._text.schema.arguments import arguments_source
from corewise._text.schema.document import TYPES
from corewise._text.schema.notations import TAG_KEY, Notation, Tags
from corewise._text.tokenizer import check_unicode

MAX_TOOLS = 128
MAX_TOOLS_CHARACTERS = 250_000
MAX_NAME_CHARACTERS = 128

_NAME = re.compile(rf"[\w.:/-]{{1,{MAX_NAME_CHARACTERS}}}")
_MAX_TYPED_PROPERTIES = 500  # well within the limit on a schema's objects
_CHOICES = 'none, auto, required or {"type": "function", "function": {"name": "..."}}'
_ADD_PROPERTIES = ("required", "patternProperties", "minProperties", "$ref", "allOf", "anyOf", "oneOf")


@dataclass(frozen=True)
class Tool:
    name: str
    function: dict[str, Any]
    """The caller's description, which the model is shown."""

    @property
    def schema(self) -> dict[str, Any]:
        """What the arguments must fit. Empty `properties` leave any other object open."""
        schema: dict[str, Any] = self.function["parameters"] | {"type": "object"}
        takes_none = schema.get("properties") == {} and not any(map(schema.get, _ADD_PROPERTIES))
        return {"additionalProperties": False} | schema if takes_none else schema

    def compile(self, notation: Notation | None, size: SizeLimit) -> tuple[ValueSet, LarkSource]:
        """The arguments that it may be called with, and their grammar."""
        try:
            values = schema_values(self.schema, size)
            return values, arguments_source(values, notation, size)
        except CorewiseError as error:
            if self.function.get("strict") is not False:
                raise CorewiseError(
                    f"In the parameters of the tool {self.name}: {error} "
                    "Or set the tool's strict to false, to take any JSON object as its arguments."
                ) from None
        typed = _types_only(self.schema.get("properties")) if isinstance(notation, Tags) else {}
        size = SizeLimit()
        values = schema_values({"type": "object", "properties": typed, "additionalProperties": True}, size)
        return values, arguments_source(values, notation, size)


def _types_only(properties: object) -> dict[str, Any]:
    """Tags do not tell the string `12` from the number, so even a schema that is not enforced must."""
    typed = {}
    for name, schema in properties.items() if isinstance(properties, dict) else ():
        if (types := _declared_types(schema)) and re.fullmatch(TAG_KEY, name):
            typed[name] = {"type": types}
    return dict(list(typed.items())[:_MAX_TYPED_PROPERTIES])


def _declared_types(schema: object) -> list[str]:
    """Empty if it does not say."""
    match schema:
        case {"type": str(name)} if name in TYPES:
            return [name]
        case {"type": list(names)} if all(isinstance(name, str) and name in TYPES for name in names):
            return names
        case {"anyOf": list(branches)} | {"oneOf": list(branches)}:
            each = list(map(_declared_types, branches))
            return sorted(set().union(*each)) if all(each) else []
    return []


@dataclass(frozen=True)
class ToolChoice:
    shown: Sequence[Tool] = ()
    allowed: Sequence[Tool] = ()
    required: bool = False
    parallel: bool = True


def check_tools(tools: object, tool_choice: object = None, parallel_tool_calls: object = None) -> ToolChoice:
    """With the choice `none` the model is shown no tools, since it would try to call them in plain text."""
    checked = _tools(tools)
    parallel = parallel_tool_calls is None or check.flag("parallel_tool_calls", parallel_tool_calls)
    match tool_choice:
        case "none":
            return ToolChoice()
        case None | "auto":
            return ToolChoice(checked, checked, parallel=parallel)
        case "required":
            if not checked:
                raise CorewiseError("tool_choice is required, but there are no tools. Give at least one.")
            return ToolChoice(checked, checked, required=True, parallel=parallel)
        case {"type": "function", "function": {"name": str()}} | {"type": "function", "name": str()}:
            return ToolChoice(checked, _named(checked, [tool_choice]), required=True, parallel=False)
        case {"type": "allowed_tools"}:
            match tool_choice.get("allowed_tools", tool_choice):  # nested in chats, flat in responses
                case {"mode": "auto" | "required" as mode, "tools": [_, *_] as allowed}:
                    return ToolChoice(checked, _named(checked, allowed), mode == "required", parallel)
                case {"mode": "auto", "tools": []}:
                    return ToolChoice()
            raise check.invalid("allowed_tools", tool_choice, "a mode, auto or required, and a list of tools")
    raise check.invalid("tool_choice", tool_choice, _CHOICES)


def _named(tools: Sequence[Tool], references: Sequence[object]) -> list[Tool]:
    known, names = {tool.name for tool in tools}, set()
    for reference in references:
        match reference:
            case {"function": {"name": str(name)}} | {"name": str(name)}:
                if name not in known:
                    raise CorewiseError(
                        f"tool_choice names {name!r:.140}, which is not in tools. Add it there."
                    )
                names.add(name)
            case _:
                raise check.invalid("Each of allowed_tools", reference, "an object that names a function")
    return [tool for tool in tools if tool.name in names]


def _tools(tools: object) -> list[Tool]:
    if isinstance(tools, list | tuple) and len(tools) > MAX_TOOLS:
        raise CorewiseError(f"There are {len(tools):,} tools, over the limit of {MAX_TOOLS}. Give fewer.")
    cleaned = clean_tools(tools) or []
    text = json.dumps(cleaned, ensure_ascii=False)
    if len(text) > MAX_TOOLS_CHARACTERS:
        raise CorewiseError(
            f"tools has {len(text):,} characters, over the limit of {MAX_TOOLS_CHARACTERS:,}. Shorten it."
        )
    check_unicode(text, "tools")
    checked = [_tool(tool, f"tools[{index}]") for index, tool in enumerate(cleaned)]
    for name, uses in Counter(tool.name for tool in checked).items():
        if uses > 1:
            raise CorewiseError(f"{uses} tools are named {name}. Give each a name of its own.")
    return checked


def _tool(tool: Mapping[str, Any], where: str) -> Tool:
    if tool.get("type", "function") != "function":
        raise check.invalid(f"{where}.type", tool["type"], "function")
    given = tool.get("function", tool)
    if not isinstance(given, dict):
        raise check.invalid(f"{where}.function", given, "an object")
    function = {key: value for key, value in given.items() if value is not None and key != "type"}
    function.setdefault("description", "")  # some templates cannot do without this or the parameters
    if function.get("parameters", {}) == {}:
        function["parameters"] = {"type": "object", "properties": {}}
    name, parameters = function.get("name"), function["parameters"]
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        wanted = f"1 to {MAX_NAME_CHARACTERS} letters, digits and marks from _-.:/"
        raise check.invalid(f"The name of {where}", name, wanted)
    if not isinstance(function["description"], str):
        raise check.invalid(f"The description of {where}", function["description"], "a string")
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise check.invalid(f"The parameters of {where}", parameters, "a JSON Schema of type object")
    check.flag(f"strict in {where}", function.get("strict", True))
    return Tool(name, function)
