"""What the request bodies of all dialects are built from.

Users cannot edit what their apps send, so a field that no class declares is ignored, and the client is told.
Messages, prompts and ranges are only described here. The Python API checks them, in the same words for all.
"""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias, cast, get_args, get_origin

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, model_validator
from pydantic.json_schema import SkipJsonSchema
from pydantic_core import PydanticCustomError

from corewise import _checks as check
from corewise._server.http.asgi import ApiError

Integer: TypeAlias = Annotated[int, BeforeValidator(check.int_if_whole)]
Object: TypeAlias = dict[str, Any]
UNLISTED: Any = cast(Any, SkipJsonSchema)()
"""Keeps a field out of /openapi.json."""


class RequestFields(BaseModel):
    """A null is the same as no field."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _declared_only(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        return {name: given[name] for name in _layout(cls) if given.get(name) is not None}

    def value_of(self, *spellings: str, unset: tuple[object, ...] = ()) -> Any:
        """Of an option that has several fields."""
        return agreed({name: getattr(self, name) for name in spellings}, *unset)


def unsupported(feature: str, neutral: str, *values: object) -> Any:
    """The type of a field that would change the answer, unless it has one of `values`."""

    def checked(value: object) -> object:
        if value not in values:
            raise PydanticCustomError("unsupported", f"corewise does not have {feature}. Set it to {neutral}")
        return value

    return Annotated[Any, AfterValidator(checked), UNLISTED]


def agreed(spellings: Mapping[str, object], *unset: object) -> Any:
    """The value of an option that has several names, or None. A name with an `unset` value does not count."""
    given = {name: value for name, value in spellings.items() if value is not None and value not in unset}
    values = list(given.values())
    if any(value != values[0] for value in values[1:]):
        raise ApiError(f"{' and '.join(given)} differ. Give one.", param=next(iter(given)).partition(".")[0])
    return values[0] if values else None


class _Shape(NamedTuple):
    """What an annotation says of the objects that a value may be, or hold in lists."""

    models: tuple[type[BaseModel], ...]
    items: "_Shape | None"


def unknown_fields(annotation: Any, body: object) -> Iterator[str]:
    """The path of each field that is not declared, like `messages[].content[].cache_control`.

    It follows annotations, even those that are not validated, and picks among a union's classes by `type`.
    A class with `extra="allow"` answers for its own further fields.
    """
    if shape := _shape([annotation]):
        yield from (path.removeprefix(".") for path in _unknown(shape, body, ""))


def _unknown(shape: _Shape, value: object, path: str) -> Iterator[str]:
    if isinstance(value, list) and shape.items:
        for each in value:
            yield from _unknown(shape.items, each, f"{path}[]")
    if not isinstance(value, dict):
        return
    if model := next((each for each in shape.models if _has_type(each, value.get("type"))), None):
        layout, is_open = _layout(model), model.model_config.get("extra") == "allow"
        for name, member in value.items():
            if inner := layout.get(name):
                yield from _unknown(inner, member, f"{path}.{name}")
            elif not (name in layout or member is None or is_open):
                yield f"{path}.{name}"


def _has_type(model: type[BaseModel], kind: object) -> bool:
    field = model.model_fields.get("type")
    if field is None or get_origin(field.annotation) is not Literal:
        return True
    return not field.is_required() if kind is None else kind in get_args(field.annotation)


@cache
def _layout(model: type[BaseModel]) -> dict[str, _Shape | None]:
    return {field.alias or name: _shape([field.annotation]) for name, field in model.model_fields.items()}


def _shape(annotations: list[Any]) -> _Shape | None:
    """None where there is nothing to look into, as in a schema or a list of token ids."""
    models: list[type[BaseModel]] = []
    items: list[Any] = []
    while annotations:
        annotation = annotations.pop(0)
        origin, arguments = get_origin(annotation), get_args(annotation)
        if origin is list:
            items += arguments
        elif origin not in (None, dict, Literal):  # a union, or `Annotated`
            annotations += arguments
        elif origin is None and isinstance(annotation, type) and issubclass(annotation, BaseModel):
            models.append(annotation)
    inner = _shape(items) if items else None
    return _Shape(tuple(models), inner) if models or inner else None
