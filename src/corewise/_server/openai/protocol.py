"""What OpenAI's routes share: request fields and server-sent events."""

import hashlib
import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    SkipValidation,
)

from corewise import _checks as check
from corewise._engine.request_options import CHAT_OPTIONS
from corewise._server.fields import Integer, Object, RequestFields, SamplingFields
from corewise._server.http.asgi import ApiError, dumps
from corewise._text import Tokenizer

MAX_SAMPLES = 128
"""Of one request: `n` for each of its prompts."""
MAX_TOP_LOGPROBS = 20

TopLogprobs: TypeAlias = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS), BeforeValidator(check.int_if_whole)]


class StreamOptions(RequestFields):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class GenerationFields(SamplingFields):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    # Each of these separates prefix caches, as an API key does.
    user: str | None = None
    safety_identifier: str | None = None
    cache_salt: str | None = None

    # These are about billing, storage and routing at OpenAI. They cannot change an answer.
    metadata: SkipValidation[dict[str, str] | None] = None
    store: bool | None = None
    service_tier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: Object | None = None

    def caller(self) -> bytes:
        """A digest, since it outlives the request and the fields may be long."""
        return hashlib.sha256(
            json.dumps([self.user, self.safety_identifier, self.cache_salt]).encode()
        ).digest()


class JsonSchema(RequestFields):
    """The output fits the schema whether or not it is `strict`. The model sees none of this."""

    name: str | None = None
    description: str | None = None
    schema_: Object | None = Field(default=None, alias="schema")
    strict: bool | None = None


FormatType: TypeAlias = Literal["text", "json_object", "json_schema"]


class ResponseFormat(RequestFields):
    type: FormatType
    json_schema: JsonSchema = JsonSchema()

    def output_schema(self) -> Object | None:
        return output_schema(self.type, self.json_schema.schema_, "response_format.json_schema.schema")


def output_schema(kind: FormatType, schema: Object | None, param: str) -> Object | None:
    if (kind == "json_schema") != (schema is not None):
        raise ApiError(f"{param} and the type json_schema go together. Give both or neither.", param=param)
    return {"type": "object"} if kind == "json_object" else schema


class ChoicesRequest(GenerationFields):
    n: Annotated[Integer, Field(ge=1, le=MAX_SAMPLES)] = 1
    response_format: ResponseFormat = ResponseFormat(type="text")
    best_of: Integer | None = None
    use_beam_search: Literal[False] = False

    def keywords(self) -> dict[str, Any]:
        if self.best_of not in (None, 1, self.n):
            raise ApiError("best_of is not supported. Ask for n samples with logprobs.", param="best_of")
        return super().keywords() | {"json_schema": self.response_format.output_schema()}


class TextPart(RequestFields):
    type: Literal["text"]
    text: str


class Message(RequestFields):
    """Further fields go to the chat template."""

    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[TextPart] | None = None


class Reasoning(RequestFields):
    """Reasoning is returned in full, so the only summary on offer is `auto`, which gives none."""

    effort: str | None = None
    summary: Literal["auto"] | None = None
    max_tokens: Integer | None = None


_BUDGET_FIELDS = (
    "reasoning_budget",
    "reasoning_budget_tokens",
    "thinking_budget",
    "thinking_budget_tokens",
    "thinking_token_budget",
)


class TurnFields(RequestFields):
    """What shapes the prompt of a chat or a response, apart from its messages."""

    tools: SkipValidation[list[Object] | None] = None
    tool_choice: SkipValidation[Literal["none", "auto", "required"] | Object | None] = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    reasoning_budget: Integer | None = None
    chat_template_kwargs: SkipValidation[Object | None] = None

    # The effort and the budget, as other servers spell them.
    reasoning: Reasoning | None = None  # OpenAI's responses, and OpenRouter
    reasoning_budget_tokens: Integer | None = None  # llama.cpp
    thinking_budget_tokens: Integer | None = None  # llama.cpp
    thinking_token_budget: Integer | None = None  # vLLM
    thinking_budget: Integer | None = None  # Alibaba Cloud

    def turn_keywords(self) -> dict[str, Any]:
        reasoning = self.reasoning or Reasoning()
        effort = _agreed({"reasoning.effort": reasoning.effort, "reasoning_effort": self.reasoning_effort})
        budgets = {name: getattr(self, name) for name in _BUDGET_FIELDS}
        budget = _agreed(budgets | {"reasoning.max_tokens": reasoning.max_tokens})
        own = {"reasoning_effort": effort, "reasoning_budget": None if budget == -1 else budget}  # no limit
        return {name: getattr(self, name) for name in CHAT_OPTIONS} | own


def _agreed(spellings: Mapping[str, object]) -> object:
    """The value of an option that has several names."""
    given = {name: value for name, value in spellings.items() if value is not None}
    if len(set(given.values())) > 1:
        raise ApiError(f"{' and '.join(given)} differ. Give one.", param=next(iter(given)).partition(".")[0])
    return next(iter(given.values()), None)


DONE = "data: [DONE]\n\n"


def event(data: object) -> str:
    return f"data: {dumps(data)}\n\n"


def error_events(error: ApiError) -> str:
    """The end of a stream of a chat or a completion."""
    return event(error.body) + DONE


def token_name(tokenizer: Tokenizer, token: int) -> str:
    """Parts of characters are spelled as OpenAI spells them. As U+FFFD they would all be one key."""
    data = tokenizer.token_bytes(token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
