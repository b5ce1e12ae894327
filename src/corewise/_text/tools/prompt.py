"""Checks `tools` and `tool_choice`, and puts tools, earlier calls and their results into a prompt."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, filterfalse, groupby
from typing import Any

from corewise import _checks as check
from corewise._errors import CorewiseError
from corewise._text.dropped_messages import without_system
from corewise._text.messages import SYSTEM_ROLES, Chat, clean_tools
from corewise._text.taint import join, trusted
from corewise._text.template import ChatTemplate
from corewise._text.tokenizer import check_unicode
from corewise._text.tools.formats import CALL_FORMATS, HERMES, CallFormat

MAX_TOOLS = 128
MAX_TOOLS_CHARACTERS = 250_000
MAX_NAME_CHARACTERS = 128

_NAME = re.compile(rf"[\w.:/-]{{1,{MAX_NAME_CHARACTERS}}}")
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
        case {"type": "function", "function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
            named = [tool for tool in checked if tool.name == name]
            if not named:
                raise CorewiseError(f"tool_choice names {name!r:.140}, which is not in tools. Add it there.")
            return ToolChoice(checked, named, required=True, parallel=False)
    raise check.invalid("tool_choice", tool_choice, _CHOICES)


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


_INSTRUCTIONS = """\
You can call these functions:
<tools>
{tools}
</tools>

To call one, write its name and arguments as JSON inside <tool_call></tool_call> tags:
<tool_call>
{"name": "function_name", "arguments": {"parameter": "value"}}
</tool_call>
Its result comes back inside <tool_response></tool_response> tags. If you need no function, just answer."""

_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
_PROBE_TOOL = {"name": "probe", "description": "Tells the time", "parameters": _CITY | {"required": ["city"]}}
_PROBE_CALL = {"name": "probe", "arguments": {"city": "Oslo"}}
_PROBE_CHAT: Chat = [
    {"role": "user", "content": "Time?"},
    {"role": "assistant", "tool_calls": [{"id": "a" * 9, "type": "function", "function": _PROBE_CALL}]},
    {"role": "tool", "tool_call_id": "a" * 9, "name": "probe", "content": "Noon"},
]
_PROBE_SYSTEM = {"role": "system", "content": "Be brief."}


class ToolPrompter:
    """Puts tools and calls into a chat, in the format that it detects by rendering probe conversations.

    A template that ignores tools, or writes calls in an unknown format, gets them as text in Hermes form.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    @property
    def format(self) -> CallFormat:
        """How the model is to write its calls."""
        return self._format_with_tools or HERMES

    def arrange(self, chat: Chat, tools: Sequence[Tool]) -> tuple[Chat, Chat | None]:
        """The messages and the tools to give the template. `chat` is from `clean_messages`."""
        if not tools and not any("tool_calls" in message for message in chat):
            return chat, None
        chat = _with_results_in_order(chat)
        described = [{"type": "function", "function": tool.function} for tool in tools]
        call_format = self._format_with_tools if tools else self._format_without_tools
        if call_format is None:
            chat = _with_instructions(_calls_as_text(chat), described)
            return (chat if self._takes_system else without_system(chat, place=0)), None
        return _with_call_ids(chat, short_ids=call_format.short_ids), described or None

    def probe(self, chat: Chat, tools: Chat | None = None) -> str:
        """The prompt for `chat`, or nothing if the template refuses it."""
        try:
            return self._template.render(chat, tools=tools)
        except CorewiseError:
            return ""

    @cached_property
    def _format_with_tools(self) -> CallFormat | None:
        prompt = self.probe(_PROBE_CHAT, [{"type": "function", "function": _PROBE_TOOL}])
        return _format_in(prompt) if "Tells the time" in prompt else None

    @cached_property
    def _format_without_tools(self) -> CallFormat | None:
        return _format_in(self.probe(_PROBE_CHAT))

    @cached_property
    def _takes_system(self) -> bool:
        return bool(self.probe([_PROBE_SYSTEM, _PROBE_CHAT[0]]))


def _format_in(prompt: str) -> CallFormat | None:
    arguments = json.dumps(_PROBE_CALL["arguments"])
    return next(
        (call_format for call_format in CALL_FORMATS if call_format.occurs(prompt, "probe", arguments)), None
    )


def _function(call: dict[str, Any]) -> dict[str, Any]:
    """Name first, as models write it: some templates print this whole."""
    function = call.get("function", call)
    return {"name": function["name"], "arguments": function.get("arguments") or {}}


def _is_result(message: dict[str, Any]) -> bool:
    return bool(message["role"] == "tool")


def _with_results_in_order(chat: Chat) -> Chat:
    """Parallel calls finish in any order, but most templates show no ids, so the model goes by place."""
    arranged: Chat = []
    for are_results, run in groupby(chat, _is_result):
        messages = list(run)
        if are_results and arranged:
            messages = _in_order_of(arranged[-1].get("tool_calls", ()), messages)
        arranged += messages
    return arranged


def _in_order_of(calls: Sequence[Mapping[str, Any]], results: Chat) -> Chat:
    """Results that name none of the calls fill the places that are left."""
    places = {str(call.get("id")): place for place, call in enumerate(calls)}
    if len(places) < len(calls):  # the ids do not tell the calls apart
        return results
    named = [places.get(str(result.get("tool_call_id"))) for result in results]
    free = filterfalse(set(named).__contains__, count())
    ranks = [next(free) if place is None else place for place in named]
    return [results[index] for index in sorted(range(len(results)), key=ranks.__getitem__)]


def _with_call_ids(chat: Chat, *, short_ids: bool) -> Chat:
    """Gives each call and result an id that the template takes. Results without one answer calls in order."""
    fit = _short_id if short_ids else str
    waiting: list[str] = []
    arranged = []
    for place, message in enumerate(chat):
        if calls := message.get("tool_calls"):
            ids = [fit(call.get("id") or f"call_{place}_{index}") for index, call in enumerate(calls)]
            whole = [
                {"id": id, "type": "function", "function": _function(call)}
                for id, call in zip(ids, calls, strict=True)
            ]
            waiting = ids[::-1]
            arranged.append(message | {"tool_calls": whole})
        elif _is_result(message):
            in_order = waiting.pop() if waiting else f"call_{place}"
            arranged.append(message | {"tool_call_id": fit(message.get("tool_call_id") or in_order)})
        else:
            arranged.append(message)
    return arranged


def _short_id(id: object) -> str:
    text = str(id)
    fits = re.fullmatch("[A-Za-z0-9]{9}", text)
    return text if fits else hashlib.sha256(text.encode(errors="replace")).hexdigest()[:9]


def _calls_as_text(chat: Chat) -> Chat:
    """Calls become the assistant's text. Results become the user's, in one turn so that roles alternate."""
    arranged = []
    for are_results, run in groupby(chat, _is_result):
        if are_results:
            results = (_tagged("tool_response", message["content"]) for message in run)
            arranged.append({"role": "user", "content": join(results, "\n")})
            continue
        for message in map(dict, run):
            calls = [_json(_function(call)) for call in message.pop("tool_calls", ())]
            parts = [message["content"], *(_tagged("tool_call", call) for call in calls)]
            arranged.append(message | {"content": join(filter(None, parts), "\n")})
    return arranged


def _tagged(tag: str, text: str) -> str:
    """The tags stand in for the template's, so they are control tokens where the vocabulary has them."""
    return join([trusted(f"<{tag}>"), text, trusted(f"</{tag}>")], "\n")


def _with_instructions(chat: Chat, tools: Chat) -> Chat:
    if not tools:
        return chat
    instructions = trusted(_INSTRUCTIONS).replace("{tools}", "\n".join(map(_json, tools)))
    if chat[0]["role"] not in SYSTEM_ROLES:
        return [{"role": "system", "content": instructions}, *chat]
    return [chat[0] | {"content": join([chat[0]["content"], instructions], "\n\n")}, *chat[1:]]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
