"""OpenAI's kinds of tool, as the one kind that models are trained on: a function with a JSON Schema.

A custom tool takes free text, so it becomes a function of one string. A namespace's tools are named
`namespace.tool`. Built-in tools, which only OpenAI could run, are passed over.
"""

import json
import re
from collections import defaultdict
from typing import Any, Literal, NamedTuple

from corewise import _checks as check
from corewise._engine.api import ToolCall
from corewise._server.fields import Object, RequestFields
from corewise._server.http.asgi import ApiError
from corewise._server.http.ignored import IgnoredFields


class Function(RequestFields):
    name: str | None = None
    description: str | None = None
    parameters: Object | None = None
    strict: bool | None = None


class FunctionTool(Function):
    """A chat nests the fields under `function`, and a response does not."""

    type: Literal["function"] = "function"
    function: Function | None = None


class Custom(RequestFields):
    name: str | None = None
    description: str | None = None
    format: Object | None = None


class CustomTool(Custom):
    type: Literal["custom"]
    custom: Custom | None = None


class NamespaceTool(RequestFields):
    type: Literal["namespace"]
    name: str
    description: str | None = None
    tools: list[FunctionTool | CustomTool]


Tool = FunctionTool | CustomTool | NamespaceTool


class Callee(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def function_name(name: object, namespace: object = None) -> Any:
    """What the model calls a tool."""
    return f"{namespace}.{name}" if namespace and isinstance(name, str) else name


def custom_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


class Toolset:
    """One request's tools. What is malformed goes on to the Python API, which refuses it."""

    def __init__(self, ignored: IgnoredFields) -> None:
        self.functions: list[object] = []
        self._ignored = ignored
        self._callees: dict[str, Callee] = {}
        self._inputs = defaultdict[str, _InputReader](_InputReader)

    def extend(self, tools: object) -> None:
        if not isinstance(tools, list | None):
            raise check.invalid("tools", tools, 'a list of objects like {"type": "function", ...}')
        for tool in tools or ():
            match tool:
                case {"type": "namespace", "name": str(namespace), "tools": list(members)}:
                    for index, member in enumerate(members):  # the first carries the namespace's description
                        self._add(member, namespace, None if index else tool.get("description"))
                case {"type": "namespace"}:
                    raise check.invalid("A namespace in tools", tool, "an object with a name and tools")
                case _:
                    self._add(tool)

    def choice(self, given: object) -> object:
        """`tool_choice`, with the names that the model sees."""
        if not isinstance(given, dict):
            return given
        if given.get("type") == "allowed_tools":
            match given.get("allowed_tools", given):
                case {"tools": list(allowed)} as fields:
                    functions = [each for tool in allowed for each in self._referenced(tool)]
                    return {"type": "allowed_tools", "mode": fields.get("mode", "auto"), "tools": functions}
            return given
        match self._referenced(given):
            case []:
                raise ApiError(
                    "tool_choice names a built-in tool, which corewise cannot run.", param="tool_choice"
                )
            case [function]:
                return function
            case functions:
                return {"type": "allowed_tools", "mode": "required", "tools": functions}

    def read(self, call: ToolCall) -> tuple[Callee, str]:
        """The tool of a call or a part of one, and what that adds to its arguments or its custom input."""
        callee = self._callees.get(call.name, Callee(call.name))
        return callee, self._inputs[call.id].push(call.arguments) if callee.is_custom else call.arguments

    def _add(self, tool: object, namespace: str | None = None, preface: object = None) -> None:
        kind, fields = _unwrapped(tool)
        if kind not in ("function", "custom"):
            self._ignored.add(f"tools[{kind}]")
            return
        if fields is None:
            self.functions.append(tool)
            return
        if kind == "custom":
            fields = self._as_function(fields)
        function = {key: value for key, value in fields.items() if key in Function.model_fields}
        if isinstance(name := function.get("name"), str):
            function["name"] = function_name(name, namespace)
            self._callees[function["name"]] = Callee(name, namespace, kind == "custom")
        if preface:
            function["description"] = f"{preface}\n\n{function.get('description') or ''}".rstrip()
        self.functions.append({"type": "function", "function": function})

    def _as_function(self, custom: Object) -> Object:
        text: Object = {"type": "string", "description": "The tool's whole input, as plain text."}
        match custom.get("format"):
            case {"grammar": {"syntax": syntax, "definition": str(rules)}} | {
                "syntax": syntax,
                "definition": str(rules),
            }:
                if syntax == "regex":
                    text["pattern"] = f"^(?:{rules})$"
                else:
                    text["description"] += f" It follows this grammar:\n{rules}"
                    self._ignored.add("tools[].format")  # the model sees it, but nothing enforces it
        parameters = {
            "type": "object",
            "properties": {"input": text},
            "required": ["input"],
            "additionalProperties": False,
        }
        return {
            "name": custom.get("name"),
            "description": custom.get("description"),
            "parameters": parameters,
        }

    def _referenced(self, reference: object) -> list[object]:
        kind, fields = _unwrapped(reference)
        if fields is None:
            return [reference]
        names: list[object]
        if kind == "namespace":
            names = [name for name, each in self._callees.items() if each.namespace == fields.get("name")]
            names = names or [fields.get("name")]
        elif kind in ("function", "custom"):
            names = [function_name(fields.get("name"), fields.get("namespace"))]
        else:
            names = []
        return [{"type": "function", "function": {"name": name}} for name in names]


def _unwrapped(tool: object) -> tuple[str, Object | None]:
    """A tool's type, and its fields whether they are nested or flat. None if they are malformed."""
    if not isinstance(tool, dict) or not isinstance(kind := tool.get("type") or "function", str):
        return "function", None
    fields = tool.get(kind, tool)
    return kind, fields if isinstance(fields, dict) else None


class _InputReader:
    """Unescapes the one string of `{"input": "..."}` as it streams in."""

    _OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
    _HIGH, _LOW = r"\\u[dD][89abAB]\w\w", r"\\u[dD][c-fC-F]\w\w"
    _PAIR = rf"{_HIGH}(?:{_LOW}|(?=[^\\]|\\[^u]|\\u\w{{4}}))"  # or a lone half, once that is certain
    _WHOLE_CHARACTERS = re.compile(rf'(?:[^"\\]+|\\[^u]|{_PAIR}|(?!{_HIGH})\\u\w{{4}})*+')

    def __init__(self) -> None:
        self._held, self._is_open = "", False

    def push(self, arguments: str) -> str:
        self._held += arguments
        if not self._is_open:
            if not (opening := self._OPENING.match(self._held)):
                return ""
            self._held, self._is_open = self._held[opening.end() :], True
        whole = self._WHOLE_CHARACTERS.match(self._held)
        assert whole  # it may be empty, as it is from the closing quote on
        self._held = self._held[whole.end() :]
        return str(json.loads(f'"{whole[0]}"', strict=False))
