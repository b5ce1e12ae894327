"""A chat's messages, and the prompt that they make with a request's tools."""

from typing import Any, Literal

from pydantic import ConfigDict

from corewise._engine.api.prompts import EncodedPrompt
from corewise._server.fields import Object, RequestFields
from corewise._server.http.ignored import IgnoredFields
from corewise._server.openai.tools import Toolset, custom_arguments
from corewise._server.service import GenerationService


class TextPart(RequestFields):
    type: Literal["text"]
    text: str


class ImageUrl(RequestFields):
    url: str


class ImagePart(RequestFields):
    type: Literal["image_url"]
    image_url: ImageUrl


class Invocation(RequestFields):
    name: str | None = None
    arguments: str | Object | None = None
    input: str | None = None


class Call(Invocation):
    id: str | None = None
    type: str = "function"
    function: Invocation | None = None
    custom: Invocation | None = None


class Message(RequestFields):
    """Further fields go to the chat template."""

    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[TextPart | ImagePart] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    tool_calls: list[Call] | None = None
    tool_call_id: str | None = None
    function_call: Invocation | None = None
    prefix: bool | None = None  # to be continued, for Mistral and DeepSeek
    partial: bool | None = None  # the same for Moonshot and Alibaba Cloud


def encode_messages(
    service: GenerationService,
    messages: object,
    tools: Toolset,
    keywords: dict[str, Any],
    ignored: IgnoredFields,
    *,
    limit: int | None = None,
) -> EncodedPrompt:
    if isinstance(messages, list) and all(isinstance(message, dict) for message in messages):
        given = (name for message in messages for name, value in message.items() if value is not None)
        further = (name for name in given if name not in Message.model_fields)
        ignored.update(f"messages[].{name}" for name in further if not service.prompts.reads(name))
        if messages and messages[-1].get("partial") is True:
            keywords = keywords | {"continue_final_message": True}
        messages = list(map(_with_function_calls, messages))
    return service.encode_chat(messages, tools.functions, keywords, ignored, limit=limit)


def _with_function_calls(message: Object) -> Object:
    def as_function(call: Any) -> object:
        match call:
            case {"type": "custom", "custom": {"name": name, "input": str(text)}}:
                function = {"name": name, "arguments": custom_arguments(text)}
                return {"id": call.get("id"), "type": "function", "function": function}
        return call

    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(as_function, calls))} if isinstance(calls, list) else message
