"""The keywords of `LLM`, checked."""

from dataclasses import dataclass

from corewise import _checks as check
from corewise._engine.parallel.layout import RankLayout, check_layout
from corewise._engine.sampling import MAX_DEPTH
from corewise._engine.scheduler import POLICIES, BatchLimits
from corewise._errors import CorewiseError
from corewise._kernels import KV_FORMATS
from corewise._kernels.formats import WEIGHTS
from corewise._runtime.placement import check_cores, check_numa

MAX_THREADS = 1024
MAX_BATCH_TOKENS = 16_384
_DEFAULT_SEQUENCES = 64


@dataclass(frozen=True)
class EngineConfig:
    weights: str
    kv: str
    threads: int | None
    cores: str | None
    numa: str
    layout: RankLayout | None
    max_context: int | None
    kv_memory: int | None
    speculate: str | int
    prefix_cache: bool
    limits: BatchLimits
    batch_window_s: float


def check_settings(
    *,
    weights: object,
    kv: object,
    threads: object,
    cores: object,
    numa: object,
    ranks: object,
    nodes: object,
    max_context: object,
    kv_memory: object,
    speculate: object,
    prefix_cache: object,
    max_batch_tokens: object,
    max_batch_sequences: object,
    batching: object,
    batch_window_ms: object,
) -> EngineConfig:
    weights = check.choice("weights", weights, ["auto", *WEIGHTS])
    tokens = check.integer("max_batch_tokens", max_batch_tokens, 1, MAX_BATCH_TOKENS)
    sequences = min(_DEFAULT_SEQUENCES, tokens)
    if max_batch_sequences is not None:
        # Every running sequence has a token in every step, so there cannot be more of them than tokens.
        sequences = min(check.integer("max_batch_sequences", max_batch_sequences, 1), tokens)
    return EngineConfig(
        weights=weights,
        kv=check.choice("kv", kv, KV_FORMATS),
        threads=None if threads is None else check.integer("threads", threads, 1, MAX_THREADS),
        cores=check_cores(cores),
        numa=check_numa(numa),
        layout=check_layout(ranks, nodes),
        max_context=None if max_context is None else check.integer("max_context", max_context, 2),
        kv_memory=None if kv_memory is None else check.size("kv_memory", kv_memory),
        speculate=_speculate(speculate),
        prefix_cache=check.flag("prefix_cache", prefix_cache),
        limits=BatchLimits(
            tokens, sequences, static=check.choice("batching", batching, POLICIES) == "static"
        ),
        batch_window_s=check.number("batch_window_ms", batch_window_ms, 0, 60_000) / 1000,
    )


def _speculate(value: object) -> str | int:
    if isinstance(value, str) and value in ("auto", "off"):
        return value
    try:
        return check.integer("speculate", value, 0, MAX_DEPTH) or "off"
    except CorewiseError:
        raise check.invalid("speculate", value, f"auto, off or a depth from 1 to {MAX_DEPTH}") from None
