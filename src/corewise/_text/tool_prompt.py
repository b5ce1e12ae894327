"""Puts tools, earlier calls and their results into a prompt, whether or not the template knows of them."""

import hashlib
import json
import re
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

from corewise._errors import CorewiseError
from corewise._text.layout import without_system
from corewise._text.messages import SYSTEM_ROLES, Chat
from corewise._text.template import ChatTemplate
from corewise._text.tool_choice import Tool
from corewise._text.tool_formats import CALL_FORMATS, HERMES, CallFormat
from corewise._text.traced import join, trusted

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
    """Learns what a template can do by rendering small conversations with it.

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
        described = [{"type": "function", "function": tool.function} for tool in tools]
        form = self._format_with_tools if tools else self._format_without_tools
        if form is None:
            chat = _with_instructions(_calls_as_text(chat), described)
            return (chat if self._takes_system else without_system(chat, place=0)), None
        return _with_whole_calls(chat, short_ids=form.short_ids), described or None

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
    return next((form for form in CALL_FORMATS if form.occurs(prompt, "probe", arguments)), None)


def _function(call: dict[str, Any]) -> dict[str, Any]:
    """Name first, as models write it: some templates print this whole."""
    function = call.get("function", call)
    return {"name": function["name"], "arguments": function.get("arguments") or {}}


def _with_whole_calls(chat: Chat, *, short_ids: bool) -> Chat:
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
        elif message["role"] == "tool":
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
    for are_results, run in groupby(chat, lambda message: bool(message["role"] == "tool")):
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
