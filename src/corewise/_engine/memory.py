"""Divides the memory at hand between weights, buffers and the KV cache, before any of it is taken."""

import logging
from bisect import bisect_right
from functools import partial
from typing import NamedTuple

from corewise._engine.pages import PagingSpec
from corewise._errors import CorewiseError, format_bytes
from corewise._kernels import PAGE_TOKENS
from corewise._runtime.topology import MEMORY_VARIABLE

_log = logging.getLogger("corewise")

INTERPRETER_BYTES = 200e6
_CACHE_SHARE = 0.25
"""The share of spare memory that the KV cache may grow to by default. Cached prefixes fill it in time."""
_CONTEXT_SHARE = 0.8
"""The share of spare memory that it may take where one full context needs more."""
_SNAPSHOTS = 64
"""A recurrent model's default cache has room for so many snapshots of its state, if memory allows."""
_SHARED_CONTEXT = 32_768
"""A model that shares a budget takes more than `_CACHE_SHARE` of it only to have so long a context."""
_SHARED_CONTEXTS = 4
"""Its default cache holds at most so many whole contexts, so that small models leave room for others."""


class MemoryShortage(CorewiseError):
    """A model does not fit."""


class MemoryRequirements(NamedTuple):
    """One model's sizes, in bytes. `page` is that of one KV page."""

    weights: int
    buffers: int
    page: int
    paging: PagingSpec = PagingSpec()


class KVBudget(NamedTuple):
    context: int
    pages: int
    """The size of the target model's KV cache."""

    def pages_of(self, model: MemoryRequirements, target: MemoryRequirements) -> int:
        """A draft model gets pages for as many whole contexts as its target."""
        return self.pages * model.paging.footprint(self.context) // target.paging.footprint(self.context)


def require_memory(name: str, models: list[MemoryRequirements], kv_bytes: int, available: int) -> float:
    """Refuses models that do not fit with so large a KV cache. Returns the most that it could have."""
    weights = sum(model.weights for model in models)
    spare = available - weights - sum(model.buffers for model in models) - INTERPRETER_BYTES
    if kv_bytes > spare:
        raise MemoryShortage(
            f"{name} needs {format_bytes(available - spare + kv_bytes)} of memory "
            f"({format_bytes(weights)} of weights, {format_bytes(kv_bytes)} of KV cache, "
            f"the rest to work in), but {format_bytes(available)} is available. "
            "Use a smaller model, smaller weights, or a smaller max_context or kv_memory. "
            f"If the system can free more than it says, state the amount in {MEMORY_VARIABLE}."
        )
    return spare


def plan_memory(
    name: str,
    target: MemoryRequirements,
    available: int,
    *,
    draft: MemoryRequirements | None = None,
    model_context: int,
    max_context: int | None,
    kv_memory: int | None,
    max_sequences: int,
) -> KVBudget:
    """What the caller has fixed is honoured or refused. Only defaults shrink to fit."""
    models = [target, draft] if draft else [target]
    context_bytes = partial(_context_bytes, models)
    least_kv = context_bytes(max_context or 1)
    kv_bytes = kv_memory or least_kv
    spare = require_memory(name, models, kv_bytes, available)
    if kv_bytes < least_kv:
        raise CorewiseError(
            f"kv_memory is {format_bytes(kv_bytes)}, but a context of {max_context or PAGE_TOKENS:,} "
            f"tokens needs {format_bytes(least_kv)}. Raise kv_memory or lower max_context."
        )
    context = max_context or _longest_context(models, model_context, kv_memory or spare * _CONTEXT_SHARE)
    if context < (max_context or model_context):
        _log.warning(
            f"The KV cache has room for a context of {context:,} tokens, not {name}'s full {model_context:,}."
        )
    whole = context_bytes(context)
    ample = max_sequences * whole + _snapshot_bytes(models)
    kv_bytes = kv_memory or max(whole, min(int(spare * _CACHE_SHARE), ample))
    return KVBudget(context, kv_bytes * target.paging.footprint(context) // whole)


def plan_share(
    name: str,
    models: list[MemoryRequirements],
    budget_bytes: int,
    *,
    model_context: int,
    max_context: int | None,
    kv_memory: int | None,
) -> tuple[int, int]:
    """The context and the bytes of KV cache of a model that shares a budget. `models` are it and its draft.

    Neither depends on what else is loaded, so a conversation that fits once always fits.
    """
    least_bytes = _context_bytes(models, max_context or 1)
    spare = require_memory(name, models, max(kv_memory or 0, least_bytes), budget_bytes)
    if kv_memory is None:
        longest = max_context or model_context
        wanted = min(_context_bytes(models, min(longest, _SHARED_CONTEXT)), spare * _CONTEXT_SHARE)
        ample = _SHARED_CONTEXTS * _context_bytes(models, longest) + _snapshot_bytes(models)
        kv_memory = int(max(least_bytes, wanted, min(spare * _CACHE_SHARE, ample)))
    elif kv_memory < least_bytes:
        raise MemoryShortage(
            f"kv_memory is {format_bytes(kv_memory)}, but {name} needs {format_bytes(least_bytes)} for a "
            f"context of {max_context or PAGE_TOKENS:,} tokens. Raise kv_memory or lower max_context."
        )
    return max_context or _longest_context(models, model_context, kv_memory), kv_memory


def tokenizer_bytes(vocab_size: int) -> int:
    """About what a tokenizer takes, with the indexes of its vocabulary that grammars need."""
    return 1200 * vocab_size


def _context_bytes(models: list[MemoryRequirements], tokens: int) -> int:
    return sum(model.page * model.paging.footprint(tokens) for model in models)


def _snapshot_bytes(models: list[MemoryRequirements]) -> int:
    return 2 * _SNAPSHOTS * sum(model.page * model.paging.state_pages for model in models)


def _longest_context(models: list[MemoryRequirements], model_context: int, kv_bytes: float) -> int:
    lengths = range(PAGE_TOKENS, model_context + PAGE_TOKENS, PAGE_TOKENS)
    rows = bisect_right(lengths, kv_bytes, key=partial(_context_bytes, models))
    return min(model_context, max(1, rows) * PAGE_TOKENS)
