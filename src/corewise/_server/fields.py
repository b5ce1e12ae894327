"""The fields that requests have in common. One that is not declared is refused, unless it is null.

Messages, prompts and ranges are only described here. The Python API checks them, in the same words for all.
"""

import hashlib
import json
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SkipValidation, model_validator

from corewise._api.options import int_if_whole
from corewise._web.errors import ApiError

MAX_SAMPLES = 128
"""Of one request: `n` for each of its prompts."""
MAX_TOP_LOGPROBS = 20

Whole: TypeAlias = Annotated[int, BeforeValidator(int_if_whole)]
TopLogprobs: TypeAlias = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS), BeforeValidator(int_if_whole)]
Object: TypeAlias = dict[str, Any]


class RequestFields(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        """Of the undeclared fields only one is kept, as a million would each become an error."""
        if not isinstance(given, dict):
            return given
        declared = {field.alias or name for name, field in cls.model_fields.items()}
        kept = {name: given[name] for name in declared if given.get(name) is not None}
        stray = next((name for name, value in given.items() if value is not None and name not in kept), None)
        return kept if stray is None else kept | {stray: given[stray]}


class SamplingFields(RequestFields):
    """These have the names and meanings of the Python keywords."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: Whole | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: SkipValidation[dict[str, float] | None] = None
    seed: Whole | None = None
    stop: SkipValidation[str | list[str] | None] = None
    ignore_eos: bool | None = None
    regex: str | None = None
    choice: SkipValidation[list[str] | None] = None

    def keywords(self) -> dict[str, Any]:
        keywords = {name: getattr(self, name) for name in SamplingFields.model_fields}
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
