"""Checks `tools` and `tool_choice`, and gives each tool a name that any format of calls can hold."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

from corewise import _checks as check
from corewise._errors import CorewiseError
from corewise._text.messages import clean_tools
from corewise._text.tokenizer import check_unicode

MAX_TOOLS = 512
MAX_TOOLS_CHARACTERS = 1_000_000
MAX_NAME_CHARACTERS = 128

_NOT_IN_NAMES = re.compile(r"[^\w.:/-]+")
_UNSET = [("type", ""), ("properties", None), ("required", None), ("$defs", None), ("items", None)]
_CHOICES = 'none, auto, required or {"type": "function", "function": {"name": "..."}}'


@dataclass(frozen=True)
class Tool:
    given_name: str
    function: dict[str, Any]
    """The description that the model is shown."""

    @property
    def name(self) -> str:
        """What the model calls it."""
        return str(self.function["name"])

    @property
    def is_strict(self) -> bool:
        return self.function.get("strict") is True


@dataclass(frozen=True)
class ToolChoice:
    shown: Sequence[Tool] = ()
    allowed: Sequence[Tool] = ()
    required: bool = False
    parallel: bool = True


def check_tools(
    tools: object,
    tool_choice: object = None,
    parallel_tool_calls: object = None,
    reserved: Collection[str] = (),
) -> ToolChoice:
    """With the choice `none` the model is shown no tools, since it would try to call them in plain text.

    The model knows no tool by a `reserved` name.
    """
    checked = _with_usable_names(_functions(tools), reserved)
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
        case {"type": "allowed_tools", **fields}:
            match fields.get("allowed_tools", fields):  # nested in chats, flat in responses
                case {"mode": "auto" | "required" as mode, "tools": [_, *_] as allowed}:
                    return ToolChoice(checked, _named(checked, allowed), mode == "required", parallel)
                case {"mode": "auto", "tools": []}:
                    return ToolChoice()
            raise check.invalid("allowed_tools", tool_choice, "a mode, auto or required, and a list of tools")
    raise check.invalid("tool_choice", tool_choice, _CHOICES)


def _named(tools: Sequence[Tool], references: Sequence[object]) -> list[Tool]:
    known, names = {tool.given_name for tool in tools}, set()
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
    return [tool for tool in tools if tool.given_name in names]


def _functions(tools: object) -> list[dict[str, Any]]:
    if isinstance(tools, list | tuple) and len(tools) > MAX_TOOLS:
        raise CorewiseError(f"There are {len(tools):,} tools, over the limit of {MAX_TOOLS}. Give fewer.")
    cleaned = clean_tools(tools) or []
    text = json.dumps(cleaned, ensure_ascii=False)
    if len(text) > MAX_TOOLS_CHARACTERS:
        raise CorewiseError(
            f"tools has {len(text):,} characters, over the limit of {MAX_TOOLS_CHARACTERS:,}. Shorten it."
        )
    check_unicode(text, "tools")
    functions = (_function(tool, f"tools[{index}]") for index, tool in enumerate(cleaned))
    return list({json.dumps(function): function for function in functions}.values())  # without repeats


def _with_usable_names(functions: Sequence[dict[str, Any]], reserved: Collection[str]) -> list[Tool]:
    """MCP servers' names may hold spaces or quotes, and two servers may use the same one."""
    given, taken, tools = {function["name"] for function in functions}, set(reserved), []
    for function in functions:
        name = stem = _NOT_IN_NAMES.sub("_", function["name"])[:MAX_NAME_CHARACTERS]
        numbered = (f"{stem}_{number}" for number in count(2))
        while name in taken or (name in given and name != function["name"]):
            name = next(numbered)
        taken.add(name)
        tools.append(Tool(function["name"], function | {"name": name}))
    return tools


def _function(tool: Mapping[str, Any], where: str) -> dict[str, Any]:
    if (tool.get("type") or "function") != "function":
        raise check.invalid(f"{where}.type", tool["type"], "function")
    given = tool.get("function", tool)
    if not isinstance(given, dict):
        raise check.invalid(f"{where}.function", given, "an object")
    function = {key: value for key, value in given.items() if value is not None and key != "type"}
    if not (isinstance(name := function.get("name"), str) and name):
        raise check.invalid(f"The name of {where}", name, "a string of at least one character")
    # Some templates cannot do without a description or parameters.
    if not isinstance(description := function.setdefault("description", ""), str):
        function["description"] = json.dumps(description, ensure_ascii=False)
    parameters = function.get("parameters", {})
    if check.flag(f"strict in {where}", function.get("strict", False)):
        if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
            raise check.invalid(f"The parameters of {where}", parameters, "a JSON Schema of type object")
    elif isinstance(parameters, str):
        with suppress(ValueError, RecursionError):
            parameters = json.loads(parameters)
    if isinstance(parameters, dict):  # Go writes the fields that were never set
        parameters = {key: value for key, value in parameters.items() if (key, value) not in _UNSET}
    if parameters in ({}, []):
        parameters = {"type": "object", "properties": {}}
    return function | {"parameters": parameters if isinstance(parameters, dict) else {"type": "object"}}
