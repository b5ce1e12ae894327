"""What the request bodies of all dialects are built from.

Messages, prompts and ranges are only described here. The Python API checks them, in the same words for all.
"""

from typing import Annotated, Any, TypeAlias, get_type_hints

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SkipValidation,
    create_model,
    model_validator,
)

from corewise import _checks as check
from corewise._engine.request_options import CHAT_OPTIONS, REQUEST_OPTIONS, Keywords

Integer: TypeAlias = Annotated[int, BeforeValidator(check.int_if_whole)]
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
