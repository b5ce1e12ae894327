"""What OpenAI's routes share: request fields and server-sent events."""

import hashlib
import json
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from pydantic import BeforeValidator, Field, SkipValidation
from pydantic.json_schema import SkipJsonSchema

from corewise import _checks as check
from corewise._server.fields import Integer, Object, RequestFields, agreed, unsupported
from corewise._server.http.asgi import ApiError, dumps
from corewise._server.openai.tools import Tool
from corewise._server.sampling import SamplingFields
from corewise._text import Tokenizer

MAX_SAMPLES = 128
"""Of one request: `n` for each of its prompts."""
MAX_TOP_LOGPROBS = 20

TopLogprobs: TypeAlias = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS), BeforeValidator(check.int_if_whole)]


_ANY_OBJECT = {"type": "object"}

_Truncation: Any = unsupported("truncation, so a prompt that is too long is an error", "null", -1)
_KeptStop: Any = unsupported("stop strings in the output", "false", False)
_BeamSearch: Any = unsupported("beam search", "false", False)
_Grammar: Any = unsupported("grammars, only json, regex and choice", "null", "")
_Moderation: Any = unsupported("moderation", "null")
_Template: Any = unsupported("templates in requests, only serve's --template", "null", "")
_Documents: Any = unsupported("documents beside the messages", "null", [])


class StreamOptions(RequestFields):
    include_usage: bool = False


class StructuredOutputs(RequestFields):
    """vLLM's."""

    json_: SkipValidation[Object | str | None] = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: SkipValidation[list[str] | None] = None
    grammar: _Grammar = None
    structural_tag: _Grammar = None


_LIMITS = (
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
    "max_new_tokens",
    "n_predict",
    "num_predict",
)


class GenerationFields(SamplingFields):
    default_max_tokens: ClassVar[int | None] = None

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    # Each of these separates prefix caches, as an API key does.
    user: str | None = None
    safety_identifier: str | None = None
    cache_salt: str | None = None

    # One limit. For llama.cpp and Ollama, -1 and -2 mean the end of the context.
    max_tokens: Integer | None = None
    max_completion_tokens: Integer | None = None
    max_output_tokens: Integer | None = None
    max_new_tokens: SkipJsonSchema[Integer | None] = None
    n_predict: SkipJsonSchema[Integer | None] = None
    num_predict: SkipJsonSchema[Integer | None] = None

    # One schema, beside OpenAI's own field for it.
    json_schema: SkipValidation[Object | str | None] = None
    guided_json: SkipJsonSchema[Any] = None
    format: SkipJsonSchema[Any] = None  # Ollama's, which Open WebUI passes on
    structured_outputs: StructuredOutputs = StructuredOutputs()

    truncate_prompt_tokens: _Truncation = None
    include_stop_str_in_output: _KeptStop = None
    use_beam_search: _BeamSearch = None
    moderation: _Moderation = None

    @property
    def has_limit(self) -> bool:
        return not self.model_fields_set.isdisjoint(_LIMITS)

    def keywords(self) -> dict[str, Any]:
        keywords, structured = super().keywords(), self.structured_outputs
        for name in ("regex", "choice"):
            keywords[name] = agreed(
                {name: keywords[name], f"structured_outputs.{name}": getattr(structured, name)}
            )
        schemas = self.own_schema() | {
            "json_schema": self.json_schema or None,  # SillyTavern sends an empty one for none
            "guided_json": self.guided_json or None,
            "format": _ANY_OBJECT if self.format == "json" else self.format or None,
            "structured_outputs.json": structured.json_,
            "structured_outputs.json_object": _ANY_OBJECT if structured.json_object else None,
        }
        limit = self.value_of(*_LIMITS, unset=(-1, -2)) if self.has_limit else self.default_max_tokens
        return keywords | {"max_tokens": limit, "json_schema": agreed(schemas)}

    def own_schema(self) -> dict[str, Any]:
        """The route's own field for a schema, and its value."""
        return {}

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


class OutputFormat(JsonSchema):
    """A chat nests the schema under `json_schema`. A response does not, nor does llama.cpp."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def output_schema(self, param: str) -> Object | None:
        schema = (self.json_schema or self).schema_
        if self.type == "json_object":
            return schema or _ANY_OBJECT
        if (self.type == "json_schema") != (schema is not None):
            raise ApiError(
                f"{param} and the type json_schema go together. Give both or neither.", param=param
            )
        return schema


Samples: TypeAlias = Annotated[Integer, Field(ge=1, le=MAX_SAMPLES)]


class ChoicesRequest(GenerationFields):
    n: Samples = 1
    response_format: OutputFormat = OutputFormat(type="text")
    best_of: Integer | None = None

    def keywords(self) -> dict[str, Any]:
        if self.best_of not in (None, 1, self.n):
            raise ApiError("best_of is not supported. Ask for n samples with logprobs.", param="best_of")
        return super().keywords()

    def own_schema(self) -> dict[str, Any]:
        return {"response_format": self.response_format.output_schema("response_format.json_schema.schema")}


class Reasoning(RequestFields):
    """OpenAI's responses, and OpenRouter. Reasoning is returned in full, so there is no summary."""

    effort: str | None = None
    max_tokens: Integer | None = None
    enabled: bool | None = None


class Thinking(RequestFields):
    """Anthropic, DeepSeek and Z.ai. `adaptive` leaves it to the model."""

    type: str | None = None
    budget_tokens: Integer | None = None


_BUDGETS = (
    "reasoning_budget",
    "reasoning_budget_tokens",
    "thinking_budget",
    "thinking_budget_tokens",
    "thinking_token_budget",
)


class TurnFields(RequestFields):
    """What shapes the prompt of a chat or a response, apart from its messages."""

    tools: SkipValidation[list[Tool] | None] = None
    tool_choice: SkipValidation[Literal["none", "auto", "required"] | Object | None] = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    reasoning_budget: Integer | None = None
    chat_template_kwargs: SkipValidation[Object | None] = None
    continue_final_message: bool | Literal["content", "reasoning_content"] | None = None
    chat_template: _Template = None
    documents: _Documents = None

    # The same, as other servers spell them.
    reasoning: Reasoning = Reasoning()
    thinking: Thinking = Thinking()
    think: bool | str | None = None  # Ollama
    enable_thinking: bool | None = None  # Alibaba Cloud
    thinking_budget: Integer | None = None  # Alibaba Cloud
    reasoning_budget_tokens: Integer | None = None  # llama.cpp
    thinking_budget_tokens: Integer | None = None  # llama.cpp
    thinking_token_budget: Integer | None = None  # vLLM
    add_generation_prompt: bool = True  # TabbyAPI
    continue_: bool = False  # text-generation-webui

    def turn_keywords(self) -> dict[str, Any]:
        """All but `tool_choice`, which is the `Toolset`'s to translate."""
        efforts = {"reasoning.effort": self.reasoning.effort, "reasoning_effort": self.reasoning_effort}
        budgets = {name: getattr(self, name) for name in _BUDGETS} | {
            "reasoning.max_tokens": self.reasoning.max_tokens,
            "thinking.budget_tokens": self.thinking.budget_tokens,
        }
        continues = self.continue_final_message or self.continue_ or not self.add_generation_prompt
        return {
            "continue_final_message": True if continues else None,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": agreed(efforts | {"think": self.think}, True, False),
            "reasoning_budget": agreed(budgets, -1),  # no limit
            "chat_template_kwargs": self._template_variables(),
        }

    def _template_variables(self) -> object:
        variables = self.chat_template_kwargs
        if not isinstance(variables, dict | None):
            return variables
        switches = {
            "enable_thinking": self.enable_thinking,
            "think": self.think if isinstance(self.think, bool) else None,
            "thinking.type": {"enabled": True, "disabled": False}.get(self.thinking.type or ""),
            "reasoning.enabled": self.reasoning.enabled,
            "chat_template_kwargs.enable_thinking": (variables or {}).get("enable_thinking"),
        }
        switch = agreed(switches)
        return variables if switch is None else (variables or {}) | {"enable_thinking": switch}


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
