"""The bodies of `/v1/messages` and `/v1/messages/count_tokens`, and the prompt that they make."""

import hashlib
import re
from typing import Annotated, Any, Literal

from pydantic import Field, SkipValidation, TypeAdapter

from corewise._engine.api.prompts import EncodedPrompt
from corewise._errors import ContextError
from corewise._server.anthropic.history import Cacheable, Message, Text, chat_of
from corewise._server.chats import ListOf, continuation, reasoning_keywords, validated
from corewise._server.fields import Integer, Object, RequestFields
from corewise._server.http.asgi import ApiError
from corewise._server.http.ignored import IgnoredFields
from corewise._server.service import GenerationService

MIN_COUNT_LIMIT = 2**18
"""Prompts are counted up to so many tokens or twice the context, since clients trim them by the excess."""


class Tool(Cacheable):
    """Any type but `custom` is one of Anthropic's own tools, whose schema only its models know."""

    type: str = "custom"
    name: str = ""
    description: str | None = None
    input_schema: Object | None = None
    strict: bool | None = None

    def as_function(self) -> Object:
        function = {"name": self.name, "description": self.description, "parameters": self.input_schema}
        return {"type": "function", "function": function | ({"strict": True} if self.strict else {})}


_TOOLS: TypeAdapter[list[Tool]] = TypeAdapter(ListOf[Tool])


class ToolChoice(RequestFields):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False

    def keywords(self) -> dict[str, Any]:
        choices: Object = {"any": "required", "tool": {"type": "function", "name": self.name}}
        choice = choices.get(self.type, self.type)
        return {"tool_choice": choice, "parallel_tool_calls": not self.disable_parallel_tool_use}


class ThinkingConfig(RequestFields):
    """Every type but `disabled` turns it on."""

    type: str
    budget_tokens: Annotated[Integer, Field(ge=0)] | None = None
    display: str | None = None


class OutputFormat(RequestFields):
    type: Literal["json_schema"]
    schema_: Object = Field(alias="schema")


class OutputConfig(RequestFields):
    effort: str | None = None
    format: OutputFormat | None = None


class PromptRequest(Cacheable):
    model: str | None = None
    messages: SkipValidation[list[Message]]
    system: SkipValidation[str | list[Text]] = ""
    tools: SkipValidation[list[Tool]] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # what `output_config.format` was called in its beta

    def encode(self, service: GenerationService, ignored: IgnoredFields) -> EncodedPrompt:
        """The prompt may be longer than the context."""
        chat, tools = chat_of(self.system, self.messages, ignored), validated(_TOOLS, "tools", self.tools)
        ignored.update(f"tools[{tool.type}]" for tool in tools if tool.type != "custom")
        functions = [tool.as_function() for tool in tools if tool.type == "custom"]
        output = self.output_config.format or self.output_format
        keywords = {
            "json_schema": output and output.schema_,
            "reasoning_budget": self.thinking and self.thinking.budget_tokens,
            **reasoning_keywords(self._reasoning()),
            **self.tool_choice.keywords(),
            **continuation(chat),
        }
        limit, hints = max(MIN_COUNT_LIMIT, 2 * service.context), IgnoredFields()
        try:
            prompt = service.encode_chat(chat, functions, keywords, hints, limit=limit)
        except ContextError:
            raise too_long(f"at least {limit}", service.context) from None
        if list(hints) and self._reasoning():
            ignored.add("thinking" if self.thinking else "output_config.effort")
        return prompt

    def _reasoning(self) -> bool | str:
        """It is off unless asked for, since programs that do not ask take the first block for the answer."""
        if self.thinking and self.thinking.type == "disabled":
            return False
        return self.output_config.effort or self.thinking is not None


def too_long(tokens: int | str, context: int) -> ApiError:
    """Claude Code and LiteLLM know this fault by these words, and the first reads both numbers."""
    message = f"prompt is too long: {tokens} tokens > {context - 1} maximum"
    return ApiError(message, code="context_length_exceeded")


_SESSION = re.compile(r'(?:_session_|"session_id": ?")[0-9a-f-]{36}')


class Metadata(RequestFields):
    user_id: str = ""

    def caller(self) -> bytes:
        """Claude Code adds its session to the user. Each would then compute its long system prompt anew."""
        return hashlib.sha256(ascii(_SESSION.sub("", self.user_id)).encode()).digest()


class MessageRequest(PromptRequest):
    max_tokens: Integer | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Integer | None = None
    stop_sequences: SkipValidation[list[str] | None] = None
    stream: bool = False
    metadata: Metadata = Metadata()

    def keywords(self) -> dict[str, Any]:
        cut = (
            {"temperature": 0} if self.top_p == 0 else {"temperature": self.temperature, "top_p": self.top_p}
        )
        return {"max_tokens": self.max_tokens, "stop": self.stop_sequences, "top_k": self.top_k, **cut}
