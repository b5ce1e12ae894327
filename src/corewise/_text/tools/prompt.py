"""Finds a template's format of calls, and puts tools, earlier calls and their results into a chat."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count, filterfalse, groupby
from typing import Any, NamedTuple

from corewise._text.history import is_result, with_results_as_text
from corewise._text.messages import SYSTEM_ROLES, Chat
from corewise._text.schema.document import TYPES
from corewise._text.schema.notations import PYTHON
from corewise._text.taint import join, trusted
from corewise._text.template import ChatTemplate
from corewise._text.tools.choice import Tool
from corewise._text.tools.formats import CALL_FORMATS, HERMES, CallFormat
from corewise._text.tools.readers import arguments_reader

_TOOL_LIST = "You can call these functions:\n<tools>\n{tools}\n</tools>\n\n"
_HERMES_INSTRUCTIONS = """\
To call one, write its name and arguments as JSON inside <tool_call></tool_call> tags:
{example}
Its result comes back inside <tool_response></tool_response> tags. If you need no function, just answer."""
_INSTRUCTIONS = "Write calls in exactly this form:\n{example}\nIf you need no function, just answer."
_EXAMPLE = {"name": "function_name", "arguments": {"parameter": "value"}}

_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
_PROBE_TOOL = {"name": "probe", "description": "Tells the time", "parameters": _CITY | {"required": ["city"]}}
_PROBE_CALL = {"name": "probe", "arguments": {"city": "Oslo"}}
_PROBE_TOOLS = [{"type": "function", "function": _PROBE_TOOL}]
_QUESTION = {"role": "user", "content": "Time?"}
_CALLER = {"role": "assistant", "tool_calls": [{"id": "a" * 9, "type": "function", "function": _PROBE_CALL}]}
_RESULT = {"role": "tool", "tool_call_id": "a" * 9, "name": "probe", "content": "Noon"}


class _Support(NamedTuple):
    """A model's format, and what its template shows by itself. We write the rest as text."""

    format: CallFormat
    tools: bool = False
    calls: bool = False
    results: bool = False


class ToolPrompter:
    """Puts tools and calls into a chat, in the format that it detects by rendering probe conversations.

    A template that gives no sign of a known format gets them as text in Hermes form.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    @property
    def format(self) -> CallFormat:
        """How the model is to write its calls."""
        return self._with_tools.format

    def arrange(self, chat: Chat, tools: Sequence[Tool]) -> tuple[Chat, Chat | None]:
        """The messages and the tools to give the template. `chat` is from `clean_messages`."""
        if not tools and not any("tool_calls" in message for message in chat):
            return chat, None
        described = [{"type": "function", "function": tool.function} for tool in tools]
        support = self._with_tools if tools else self._without_tools
        chat = _with_results_in_order(_with_names_of(tools, chat))
        if support.calls:
            chat = _with_call_ids(chat, short_ids=support.format.short_ids)
            if support.format.notation == PYTHON and self._raw_quote:
                chat = [_with_escapes(message, self._raw_quote) for message in chat]
            chat = chat if support.format.link else _one_call_a_turn(chat)
        else:
            chat = [_with_calls_as_text(message, support.format) for message in chat]
        if not support.results:
            chat = with_results_as_text(chat)
        if tools and support.tools:
            return (_with_system_field(chat, described), None) if self._has_field else (chat, described)
        return _with_instructions(chat, described, support.format), None

    def flattened(self, tools: Sequence[Tool]) -> list[Tool] | None:
        """`tools`, with each schema that the template fails to walk put into words, if that helps."""

        def fails_on(some: Sequence[Tool]) -> bool:
            return not self._template.probe(*self.arrange([_QUESTION], some))

        if not (tools and fails_on(tools)):
            return None
        flattened = [_flattened(tool) if fails_on([tool]) else tool for tool in tools]
        return None if fails_on(flattened) else flattened

    @cached_property
    def _with_tools(self) -> _Support:
        tools = _PROBE_TOOLS if _shows_tools(self._template.probe([_QUESTION], _PROBE_TOOLS)) else None
        if call_format := _format_of_calls(self._template.probe([_QUESTION, _CALLER, _RESULT], tools)):
            if tools or call_format.spelling:  # without one we could not tell the model how to call
                return _Support(call_format, tools=bool(tools), calls=True, results=True)
            return _Support(HERMES)
        chat = [_QUESTION, {"role": "assistant", "content": "Wait."}, _RESULT]
        if self._has_field:
            chat, tools = _with_system_field(chat, _PROBE_TOOLS), None
        prompt = self._template.probe(chat, tools)
        cued = next(
            (each for each in CALL_FORMATS.values() if each.cue and re.search(each.cue, prompt)), None
        )
        return _Support(cued, tools=_shows_tools(prompt), results=True) if cued else _Support(HERMES)

    @cached_property
    def _without_tools(self) -> _Support:
        """For a chat that has calls, but offers no tools any more."""
        if call_format := _format_of_calls(self._template.probe([_QUESTION, _CALLER, _RESULT])):
            return _Support(call_format, calls=True, results=True)
        return _Support(HERMES) if self._with_tools.calls else self._with_tools

    @cached_property
    def _has_field(self) -> bool:
        """Whether tools go only into a field of the system message, as in Phi-4-mini's template."""
        in_field = self._template.probe(_with_system_field([_QUESTION], _PROBE_TOOLS))
        return _shows_tools(in_field) and not _shows_tools(self._template.probe([_QUESTION], _PROBE_TOOLS))

    @cached_property
    def _raw_quote(self) -> str:
        """The quote that the template puts around a string without escaping it, as LFM2.5's do."""
        call = {"name": "probe", "arguments": {"city": "a'\"b"}}
        prompt = self._template.probe([_QUESTION, _CALLER | {"tool_calls": [{"function": call}]}, _RESULT])
        return found[1] if (found := re.search(r"""city=(['"])a'"b""", prompt)) else ""


def _shows_tools(prompt: str) -> bool:
    return "Tells the time" in prompt


def _format_of_calls(prompt: str) -> CallFormat | None:
    """The first format in which the probe's call can be read back from a prompt."""
    for call_format in CALL_FORMATS.values():
        trigger = r"(^|[>\s])" if call_format.bare else re.escape(call_format.trigger)
        for head in call_format.head(trigger + call_format.before_name, ["probe"]).finditer(prompt):
            reader, arguments, end = arguments_reader(call_format.notation, None), "", head.end() - 1
            while end < len(prompt) and not reader.done:
                arguments, end = arguments + reader.push(prompt[end]), end + 1
            if arguments == _json(_PROBE_CALL["arguments"]) and re.match(call_format.tail, prompt[end:]):
                return call_format
    return None


def _function(call: dict[str, Any]) -> dict[str, Any]:
    """Name first, as models write it: some templates print this whole."""
    function = call.get("function", call)
    return {"name": function["name"], "arguments": function.get("arguments") or {}}


def _with_names_of(tools: Sequence[Tool], chat: Chat) -> Chat:
    """Earlier calls and results go by the names under which the model is shown their tools."""
    names = {tool.given_name: tool.name for tool in reversed(tools)}
    if all(given == name for given, name in names.items()):
        return chat

    def renamed(part: dict[str, Any]) -> dict[str, Any]:
        return part | {"name": names[name]} if (name := str(part.get("name"))) in names else part

    def with_names(message: dict[str, Any]) -> dict[str, Any]:
        calls = [call | {"function": renamed(_function(call))} for call in message.get("tool_calls", ())]
        return (
            message | {"tool_calls": calls} if calls else renamed(message) if is_result(message) else message
        )

    return list(map(with_names, chat))


def _with_results_in_order(chat: Chat) -> Chat:
    """Parallel calls finish in any order, but most templates show no ids, so the model goes by place."""
    arranged: Chat = []
    for are_results, run in groupby(chat, is_result):
        messages = list(run)
        if are_results and arranged:
            messages = _in_order_of(arranged[-1].get("tool_calls", ()), messages)
        arranged += messages
    return arranged


def _in_order_of(calls: Sequence[dict[str, Any]], results: Chat) -> Chat:
    """A result goes by its id, or as in Ollama by its tool's name. The others fill the places left."""
    by_id = {str(call.get("id")): place for place, call in enumerate(calls)}
    by_id = by_id if len(by_id) == len(calls) else {}  # else the ids do not tell the calls apart
    places = [by_id.get(str(result.get("tool_call_id", ""))) for result in results]
    taken, by_name = set(places), defaultdict[str, list[int]](list)
    for place in filterfalse(taken.__contains__, reversed(range(len(calls)))):
        by_name[_function(calls[place])["name"]].append(place)
    for index, result in enumerate(results):
        if places[index] is None and (waiting := by_name[str(result.get("name"))]):
            places[index] = waiting.pop()
    free = filterfalse(set(places).__contains__, count())
    ranks = [next(free) if place is None else place for place in places]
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
        elif is_result(message):
            in_order = waiting.pop() if waiting else f"call_{place}"
            arranged.append(message | {"tool_call_id": fit(message.get("tool_call_id") or in_order)})
        else:
            arranged.append(message)
    return arranged


def _short_id(id: object) -> str:
    text = str(id)
    fits = re.fullmatch("[A-Za-z0-9]{9}", text)
    return text if fits else hashlib.sha256(text.encode(errors="replace")).hexdigest()[:9]


def _one_call_a_turn(chat: Chat) -> Chat:
    """Gives each of several calls a message of its own, before its result. Ids are from `_with_call_ids`."""
    arranged: Chat = []
    waiting: Chat = []  # a message for each call that is still to be placed
    for message in chat:
        ids, due = [each["tool_calls"][0]["id"] for each in waiting], len(waiting)
        if is_result(message):
            due = 1 + (ids.index(message["tool_call_id"]) if message["tool_call_id"] in ids else 0)
        arranged += waiting[:due]
        del waiting[:due]
        if calls := message.get("tool_calls"):
            waiting = [message | {"tool_calls": calls[:1]}]
            waiting += ({"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:])
        else:
            arranged.append(message)
    return arranged + waiting


def _with_calls_as_text(message: dict[str, Any], call_format: CallFormat) -> dict[str, Any]:
    if "tool_calls" not in message:
        return message
    assert call_format.spelling
    parts = filter(None, [message["content"], _written(message["tool_calls"], call_format)])
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": join(parts, call_format.spelling.after_text)}


def _written(calls: Sequence[dict[str, Any]], call_format: CallFormat) -> str:
    """The markers stand in for the template's, so they are control tokens where the vocabulary has them."""
    spelling = call_format.spelling
    assert spelling
    before, middle, after = map(trusted, re.split("NAME|ARGUMENTS", spelling.call))
    write = _python_arguments if call_format.notation == PYTHON else _json
    texts = (
        join([before, each["name"], middle, write(each["arguments"]), after])
        for each in map(_function, calls)
    )
    return join([trusted(spelling.open), join(texts, spelling.between), trusted(spelling.close)])


def _python_arguments(arguments: dict[str, Any]) -> str:
    values = (_json(value) if isinstance(value, str | list | dict) else value for value in arguments.values())
    return ", ".join(f"{key}={value}" for key, value in zip(arguments, values, strict=True))


def _with_escapes(message: dict[str, Any], quote: str) -> dict[str, Any]:
    """As the model had to write its strings. If it saw them unescaped, it would end its next one early."""

    def escaped(value: object) -> object:
        return value.replace("\\", "\\\\").replace(quote, "\\" + quote) if isinstance(value, str) else value

    def with_escapes(call: dict[str, Any]) -> dict[str, Any]:
        arguments = {key: escaped(value) for key, value in call["function"]["arguments"].items()}
        return call | {"function": call["function"] | {"arguments": arguments}}

    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(with_escapes, calls))} if calls else message


def _flattened(tool: Tool) -> Tool:
    """Each parameter has only a type and a description, which holds its schema."""
    rest = dict(tool.function["parameters"])
    given = rest.pop("properties") if isinstance(rest.get("properties"), dict) else {}
    properties = {}
    for name, schema in given.items():
        kind = _first_type(schema)
        items = {"items": {"type": _first_type(schema.get("items"))}} if kind == "array" else {}
        properties[name] = {"type": kind, "description": f"JSON Schema: {_json(schema)}", **items}
    names = rest.get("required")
    required = [name for name in given if isinstance(names, list) and name in names]
    description = f"{tool.function['description']}\nThe rest of its JSON Schema: {_json(rest)}".lstrip()
    parameters = {"type": "object", "properties": properties, "required": required}
    return replace(tool, function={"name": tool.name, "description": description, "parameters": parameters})


def _first_type(schema: object) -> str:
    match schema:
        case {"type": str(name)} | {"type": [str(name), *_]} if name in TYPES - {"null"}:
            return name
        case {"anyOf": [first, *_]} | {"oneOf": [first, *_]} if _first_type(first) != "array":
            return _first_type(first)
    return "string" if not isinstance(schema, dict) or "$ref" not in schema else "object"


def _with_instructions(chat: Chat, tools: Chat, call_format: CallFormat) -> Chat:
    if not tools:
        return chat
    how = trusted(_HERMES_INSTRUCTIONS if call_format == HERMES else _INSTRUCTIONS)
    listed = trusted(_TOOL_LIST).replace("{tools}", "\n".join(map(_json, tools)))
    instructions = join([listed, how.replace("{example}", _written([_EXAMPLE], call_format))])
    if chat[0]["role"] not in SYSTEM_ROLES:
        return [{"role": "system", "content": instructions}, *chat]
    return [chat[0] | {"content": join([chat[0]["content"], instructions], "\n\n")}, *chat[1:]]


def _with_system_field(chat: Chat, tools: Chat) -> Chat:
    field = {"tools": _json([tool["function"] for tool in tools])}
    if chat[0]["role"] in SYSTEM_ROLES:
        return [chat[0] | field, *chat[1:]]
    return [{"role": "system", "content": "You can call these functions."} | field, *chat]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
