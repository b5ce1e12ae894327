"""The options of an `Embedder` or a `Reranker`."""

from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass, fields
from typing import Annotated

from corewise._engine.config import ENGINE_OPTIONS, StrPath
from corewise._engine.options import choice, integer, options_of, switch

ENCODER_FORMATS = ("auto", "int8", "bf16", "fp32")

_MODEL = ENGINE_OPTIONS["weights"].group


@dataclass(frozen=True)
class EncoderConfig:
    """Making one checks the arguments, and opens no file."""

    model: StrPath
    _: KW_ONLY
    weights: Annotated[
        str,
        choice(
            _MODEL,
            "The weights' format. `auto` keeps that of a quantized model, and otherwise means `int8`.",
            "FORMAT",
            ENCODER_FORMATS,
        ),
    ] = "auto"
    truncate: Annotated[
        bool, switch(_MODEL, "Cuts a text that is too long, which is otherwise an error.")
    ] = False
    max_context: Annotated[
        int | None, integer(_MODEL, "The most tokens of a text, or of a pair.", 8, unset="the model's")
    ] = None
    revision: Annotated[str | None, ENGINE_OPTIONS["revision"]] = None
    threads: Annotated[int | None, ENGINE_OPTIONS["threads"]] = None
    cores: Annotated[str | Collection[int] | None, ENGINE_OPTIONS["cores"]] = None
    numa: Annotated[str | int | Collection[int], ENGINE_OPTIONS["numa"]] = "auto"

    def __post_init__(self) -> None:
        for field in fields(self)[1:]:
            if (value := getattr(self, field.name)) is not None or field.default is not None:
                object.__setattr__(self, field.name, ENCODER_OPTIONS[field.name].check(field.name, value))


ENCODER_OPTIONS = options_of(EncoderConfig)
