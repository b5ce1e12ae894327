"""A response's input items, as the messages of a chat."""

from collections.abc import Sequence
from typing import Any

from corewise import _checks as check
from corewise._server.fields import Object, RequestFields
from corewise._server.http.ignored import IgnoredFields
from corewise._server.openai.tools import Tool, custom_arguments, function_name
from corewise._text import join_parts

_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "summary_text", "text")
_BUILT_IN_ENDINGS = ("_call", "_call_output", "_search_output", "_list_tools")
_OWN_CALLS = ("function_call", "custom_tool_call")


class Part(RequestFields):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    annotations: list[Any] | None = None
    logprobs: list[Any] | None = None


class Item(RequestFields):
    """A message, reasoning, a call, a call's output, more tools, or the `id` of a stored item."""

    type: str = "message"
    id: str | None = None
    status: str | None = None
    role: str | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None
    output: str | list[Part] | None = None
    tools: list[Tool] | None = None


class Transcript:
    """A turn of the assistant is several items (reasoning, text, calls), and one message."""

    def __init__(self, items: Sequence[object], ignored: IgnoredFields) -> None:
        self.messages: list[Object] = []
        self.tools: list[object] = []
        """Those that items have added to the request's."""
        self._ignored = ignored
        for index, item in enumerate(items):
            self._add(item, f"input[{index}]")

    def _add(self, item: Any, where: str) -> None:
        match item:
            case {"type": "function_call", "call_id": str(), "name": str(), "arguments": str(arguments)}:
                self._add_call(item, arguments)
            case {"type": "custom_tool_call", "call_id": str(), "name": str(), "input": str(text)}:
                self._add_call(item, custom_arguments(text))
            case {
                "type": "function_call_output" | "custom_tool_call_output",
                "call_id": str(id),
                "output": output,
            }:
                content = _content(output, f"{where}.output")
                self.messages.append({"role": "tool", "tool_call_id": id, "content": content})
            case {"type": "reasoning"}:
                field = "content" if item.get("content") else "summary"  # some clients keep only that
                reasoning = _content(item.get(field) or "", f"{where}.{field}")
                self._turn("reasoning_content", "content", "tool_calls")["reasoning_content"] = reasoning
            case {"type": "additional_tools", "tools": list(tools)}:
                self.tools += tools
            case {"role": "assistant", "content": content}:
                self._turn("content", "tool_calls")["content"] = _content(content, f"{where}.content")
            case {"role": "user" | "system" | "developer" as role, "content": content}:
                self.messages.append({"role": role, "content": _content(content, f"{where}.content")})
            case {"type": str(kind)} if kind.endswith(_BUILT_IN_ENDINGS) and not kind.startswith(_OWN_CALLS):
                self._ignored.add(f"input[{kind}]")  # another server's use of a built-in tool
            case _:
                raise check.invalid(where, item, "a message, reasoning, a tool's call or its output")

    def _add_call(self, item: Object, arguments: str) -> None:
        function = {"name": function_name(item["name"], item.get("namespace")), "arguments": arguments}
        call = {"id": item["call_id"], "type": "function", "function": function}
        self._turn().setdefault("tool_calls", []).append(call)

    def _turn(self, *unused: str) -> Object:
        """The assistant's last message, or a new one if that has any of these fields already."""
        messages = self.messages
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, unused)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]


def _content(content: object, where: str) -> str | list[Object]:
    """One text, unless there are images."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise check.invalid(where, content, "text or a list of parts")
    parts: list[Object] = []
    for index, part in enumerate(content):
        match part:
            case {"type": kind, "text": str(text)} if kind in _TEXT_PARTS:
                parts.append({"type": "text", "text": text})
            case {"type": "refusal", "refusal": str(text)}:
                parts.append({"type": "text", "text": text})
            case {"type": "input_image", "image_url": str(url)}:
                parts.append({"type": "image_url", "image_url": {"url": url}})
            case _:
                raise check.invalid(
                    f"{where}[{index}]", part, "an input_text, or an input_image with a data URL"
                )
    return join_parts(part["text"] for part in parts) if all("text" in part for part in parts) else parts
