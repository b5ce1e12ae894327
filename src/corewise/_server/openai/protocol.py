"""What OpenAI's routes share: request fields, server-sent events, errors and usage.

Messages, prompts and ranges are only described here. The Python API checks them, in the same words for all.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeAlias, get_type_hints

from fastapi.exceptions import RequestValidationError
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SkipValidation,
    create_model,
    model_validator,
)
from starlette.exceptions import HTTPException

from corewise import _checks as check
from corewise._engine.outputs import Piece
from corewise._engine.request_options import CHAT_OPTIONS, REQUEST_OPTIONS, Keywords
from corewise._errors import ContextError
from corewise._server.http import asgi
from corewise._server.http.asgi import ApiError, dumps
from corewise._text import Tokenizer

MAX_SAMPLES = 128
"""Of one request: `n` for each of its prompts."""
MAX_TOP_LOGPROBS = 20

Integer: TypeAlias = Annotated[int, BeforeValidator(check.int_if_whole)]
TopLogprobs: TypeAlias = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS), BeforeValidator(check.int_if_whole)]
Object: TypeAlias = dict[str, Any]


class RequestFields(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        """Keeps only one unknown field, since pydantic would build an error for each of a million."""
        if not isinstance(given, dict):
            return given
        declared = {field.alias or name for name, field in cls.model_fields.items()}
        kept = {name: given[name] for name in declared if given.get(name) is not None}
        stray = next((name for name, value in given.items() if value is not None and name not in kept), None)
        return kept if stray is None else kept | {stray: given[stray]}


_FIELD_TYPES: dict[Any, Any] = {int: Integer | None, float: float | None, bool: bool | None, str: str | None}
_OWN_SPELLINGS = ("max_tokens", "logprobs", "prompt_logprobs", "json_schema", *CHAT_OPTIONS)
"""Keywords that OpenAI spells differently from route to route. Every other is a field of all routes."""
_KEYWORD_FIELDS: dict[str, Any] = {
    name: (
        _FIELD_TYPES.get(option.flag_type) or Annotated[get_type_hints(Keywords)[name], SkipValidation],
        Field(None, description=option.help),
    )
    for name, option in REQUEST_OPTIONS.items()
    if name not in _OWN_SPELLINGS
}
_KeywordFields: Any = create_model("KeywordFields", __base__=RequestFields, **_KEYWORD_FIELDS)


class SamplingFields(_KeywordFields):  # type: ignore[misc]
    """These have the names and meanings of the Python keywords."""

    def keywords(self) -> dict[str, Any]:
        keywords = {name: getattr(self, name) for name in _KEYWORD_FIELDS}
        if self.stop == "":  # a form's empty box
            keywords["stop"] = None
        if self.top_k == -1:  # how other servers spell "no limit"
            keywords["top_k"] = 0
        if self.top_p == 0:  # OpenAI keeps the likeliest token
            keywords |= {"top_p": None, "temperature": 0}
        return keywords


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
KEEP_ALIVE = ": keep-alive\n\n"


def event(data: object) -> str:
    return f"data: {dumps(data)}\n\n"


_NOT_JSON = "The body must be a JSON object, sent with the header Content-Type: application/json."
_NO_PATH = "There is no such path. OpenAI's clients need a base URL that ends in /v1."


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ContextError():  # LiteLLM knows this fault by the words of the first sentence, not by its code
            message = f"The input is longer than the model's context length. {error}"
            return ApiError(message, code="context_length_exceeded")
        case RequestValidationError():
            return _invalid(error.errors()[0], error.body)
        case HTTPException(status_code=400) if type(error.__cause__) is ValueError:  # from `int`
            return ApiError("The body has a number with too many digits.")
        case HTTPException(status_code=400):
            return ApiError(_NOT_JSON)
        case HTTPException(status_code=404):
            return ApiError(_NO_PATH, status=404)
        case HTTPException(status_code=413):
            return ApiError(error.detail, status=413, code="request_too_large")
    return asgi.as_api_error(error)


def error_events(error: ApiError) -> str:
    """The end of a stream of a chat or a completion."""
    return event(error.body) + DONE


def _invalid(problem: Mapping[str, Any], body: object) -> ApiError:
    kind, path = problem["type"], problem["loc"][1:]
    if kind == "json_invalid":
        return ApiError(f"The body is not JSON: {problem['ctx']['error']} at character {path[0]:,}.")
    if not isinstance(body, dict):
        return ApiError(_NOT_JSON)
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step:.100}" for step in path)[1:]
    if kind == "missing":
        return ApiError(f"{param} is required.", code="missing_required_parameter", param=param)
    if kind == "extra_forbidden":
        return ApiError(f"{param} is not supported. Leave it out.", code="unsupported_parameter", param=param)
    message = f"{param or 'The body'} is not valid. {problem['msg']:.300}."
    return ApiError(message, code="invalid_value", param=param or None)


class TokenUsage(NamedTuple):
    """Token counts of one request."""

    prompt: int
    cached: int
    generated: int
    reasoning: int

    @classmethod
    def of(cls, ends: Sequence[Piece]) -> Self:
        """A prompt counts once, however many samples share it."""
        samples = [end.stats for end in ends if end.stats]
        prompts = [end.stats for end in ends if end.stats and not end.index]
        return cls(
            sum(stats.prompt_tokens for stats in prompts),
            sum(stats.cached_tokens for stats in prompts),
            sum(stats.generated_tokens for stats in samples),
            sum(stats.reasoning_tokens for stats in samples),
        )


def log_details(ends: Sequence[Piece]) -> dict[str, object]:
    if not ends:
        return {}
    usage = TokenUsage.of(ends)
    ttfts_s = [end.stats.ttft_s for end in ends if end.stats and end.stats.ttft_s is not None]
    return {
        "prompt_tokens": usage.prompt,
        "cached_tokens": usage.cached,
        "generated_tokens": usage.generated,
        "ttft_s": f"{min(ttfts_s):.3f}" if ttfts_s else None,
        "finish": ",".join(sorted({str(end.finish_reason) for end in ends})),
    }


def token_name(tokenizer: Tokenizer, token: int) -> str:
    """Parts of characters are spelled as OpenAI spells them. As U+FFFD they would all be one key."""
    data = tokenizer.token_bytes(token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
