"""The options of a loaded model. To add one, add a field to `EngineConfig`."""

import os
from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

from corewise import _checks as check
from corewise._engine.options import Option, choice, integer, number, options_of, switch
from corewise._engine.rank_layout import MAX_RANKS, RankLayout, check_layout
from corewise._errors import CorewiseError
from corewise._files import user_path

if TYPE_CHECKING:
    from corewise._engine.scheduler import BatchLimits

StrPath: TypeAlias = str | os.PathLike[str]

WEIGHT_FORMATS = (
    *("int4", "int3", "int8", "bf16", "fp32"),
    *("int4-rtn-g32", "int4-rtn-g128", "mxfp4", "mxfp8", "mxint8"),
)
KV_TYPES = ("int8", "fp16", "bf16", "fp32")
MAX_DEPTH = 15
"""The most draft tokens that a sequence may have in a step."""
MAX_BATCH_TOKENS = 16_384
MAX_THREADS = 1024
_DEFAULT_SEQUENCES = 64

_MODEL, _MACHINE, _SCHEDULING = "Model", "Cores and memory", "Batching and speculation"


def _speculate(name: str, value: object) -> str | int:
    if isinstance(value, str) and value in ("auto", "off"):
        return value
    try:
        return check.integer(name, value, 0, MAX_DEPTH) or "off"
    except CorewiseError:
        raise check.invalid(name, value, f"auto, off or a depth from 1 to {MAX_DEPTH}") from None


def _gpu_layers(name: str, value: object) -> str | int:
    if isinstance(value, str) and value == "auto":
        return value
    try:
        return check.integer(name, value, 0)
    except CorewiseError:
        raise check.invalid(name, value, "auto, or a number of layers") from None


def _folder(name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise check.invalid(name, value, "a folder's path")
    return str(user_path(name, value).absolute())


def _file(name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise check.invalid(name, value, "a file's path")
    return str(user_path(name, value).absolute())


def _name(name: str, value: object) -> StrPath:
    if not isinstance(value, str | os.PathLike):
        raise check.invalid(name, value, "a path or a hub id")
    user_path(name, value)
    return value


def _cores(name: str, value: object) -> str | None:
    from corewise._runtime.placement import check_cores

    return check_cores(value)


def _numa(name: str, value: object) -> str:
    from corewise._runtime.placement import check_numa

    return check_numa(value)


@dataclass(frozen=True)
class EngineConfig:
    """The arguments of `LLM`. Making one checks them all, and opens no file."""

    model: StrPath
    _: KW_ONLY
    weights: Annotated[
        str,
        choice(
            _MODEL,
            "The weights' format. `auto` keeps that of a quantized model, and otherwise means `int4`.",
            "FORMAT",
            ("auto", *WEIGHT_FORMATS),
        ),
    ] = "auto"
    kv: Annotated[str, choice(_MODEL, "The KV cache's type.", "FORMAT", KV_TYPES)] = "int8"
    max_context: Annotated[
        int | None,
        integer(_MODEL, "The most tokens of a prompt and its output.", 2, unset="the model's, if it fits"),
    ] = None
    revision: Annotated[str | None, Option(_MODEL, "A branch, tag or commit on the hub.", "REF")] = None
    lora: Annotated[
        StrPath | None,
        Option(
            _MODEL, "A LoRA adapter to merge in: PEFT's folder or hub id, or a GGUF.", "ADAPTER", check=_name
        ),
    ] = None
    template: Annotated[
        StrPath | None,
        Option(_MODEL, "`instruction`, `story` or a Jinja file.", "NAME|FILE", default="the model's"),
    ] = None
    mmproj: Annotated[
        StrPath | None,
        Option(
            _MODEL, "A projector's GGUF, for images.", "FILE", check=_file, default="one beside the model"
        ),
    ] = None
    max_image_tokens: Annotated[
        int | None,
        integer(_MODEL, "An image is scaled to at most so many tokens.", 1, 16_384, unset="by family"),
    ] = None

    threads: Annotated[
        int | None,
        integer(_MACHINE, "Threads that run kernels.", 1, MAX_THREADS, unset="one a physical core"),
    ] = None
    cores: Annotated[
        str | Collection[int] | None,
        Option(_MACHINE, "Logical CPUs, such as `0-15,32`.", "LIST", check=_cores, default="one socket's"),
    ] = None
    numa: Annotated[
        str | int | Collection[int],
        Option(
            _MACHINE, "NUMA nodes, such as `0,2`; or `auto`, `interleave` or `off`.", "NODES", check=_numa
        ),
    ] = "auto"
    kv_memory: Annotated[
        int | str | None,
        Option(
            _MACHINE,
            "Memory for the KV cache, a draft model's included: bytes, or a size such as `4GiB`.",
            "SIZE",
            check=check.size,
            default="a quarter of what is free, or one context",
        ),
    ] = None
    gpu_layers: Annotated[
        int | str,
        Option(
            _MACHINE,
            "Runs up to so many layers on a GPU. `auto` takes what fits, if that is faster.",
            "N|auto",
            check=_gpu_layers,
        ),
    ] = 0
    ranks: Annotated[
        int | None, integer(_MACHINE, "Splits the model between so many processes, over MPI.", 1, MAX_RANKS)
    ] = None
    nodes: Annotated[
        str | Sequence[str] | None,
        Option(_MACHINE, "The ranks' hosts, this one first, each as `HOST[:RANKS][=WEIGHT]`.", "HOSTS"),
    ] = None

    prefix_cache: Annotated[bool, switch(_MODEL, "Reuses the KV of earlier prompts and outputs.")] = True
    prompt_cache: Annotated[
        StrPath | None,
        Option(_MODEL, "A private folder in which long prefixes survive a restart.", "DIR", check=_folder),
    ] = None
    prompt_cache_size: Annotated[
        int | str, Option(_MODEL, "The most that the prompt cache keeps on disk.", "SIZE", check=check.size)
    ] = "10GB"
    speculate: Annotated[
        str | int,
        Option(
            _SCHEDULING,
            f"Draft tokens a step: `auto`, `off`, or a fixed depth of up to {MAX_DEPTH}.",
            "auto|off|N",
            check=_speculate,
        ),
    ] = "auto"
    draft: Annotated[
        StrPath | None,
        Option(
            _SCHEDULING,
            "A smaller model with the same tokenizer, to draft tokens. `auto` may download one, and `off` "
            "loads none.",
            "MODEL|auto|off",
            default="one that is on disk, if it suits",
        ),
    ] = None
    max_batch_tokens: Annotated[
        int,
        integer(_SCHEDULING, "The most tokens in a step. Longer prompts go in chunks.", 1, MAX_BATCH_TOKENS),
    ] = 512
    max_batch_sequences: Annotated[
        int | None,
        integer(_SCHEDULING, "The most sequences that run at once.", 1, unset=str(_DEFAULT_SEQUENCES)),
    ] = None
    batching: Annotated[
        str,
        choice(
            _SCHEDULING,
            "`static` admits a batch only when the one before has finished.",
            "POLICY",
            ("continuous", "static"),
        ),
    ] = "continuous"
    batch_window_ms: Annotated[
        float, number(_SCHEDULING, "How long an idle engine waits for a batch to fill.", 0, 60_000)
    ] = 0

    def __post_init__(self) -> None:
        for field in fields(self)[1:]:
            if (value := getattr(self, field.name)) is not None or field.default is not None:
                object.__setattr__(self, field.name, ENGINE_OPTIONS[field.name].check(field.name, value))
        _ = self.layout  # `ranks` and `nodes` must agree
        if self.prompt_cache and not self.prefix_cache:
            raise CorewiseError("prompt_cache keeps the prefix cache on disk, but that is off. Drop one.")
        if self.prompt_cache and self.layout:
            raise CorewiseError("prompt_cache cannot be used with ranks or nodes. Drop one of them.")
        if self.gpu_layers and (self.layout or self.prompt_cache):
            other = "prompt_cache" if self.prompt_cache else "ranks or nodes"
            raise CorewiseError(f"gpu_layers cannot be used with {other}. Drop one of them.")

    @property
    def kv_bytes(self) -> int | None:
        assert not isinstance(self.kv_memory, str)
        return self.kv_memory

    @property
    def layout(self) -> RankLayout | None:
        """None for a model that stays in this process."""
        return check_layout(self.ranks, self.nodes)

    @property
    def limits(self) -> "BatchLimits":
        from corewise._engine.scheduler import BatchLimits

        # Every running sequence has a token in every step, so there cannot be more of them than tokens.
        sequences = min(self.max_batch_sequences or _DEFAULT_SEQUENCES, self.max_batch_tokens)
        return BatchLimits(self.max_batch_tokens, sequences, static=self.batching == "static")

    def as_dict(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


ENGINE_OPTIONS = options_of(EngineConfig)
