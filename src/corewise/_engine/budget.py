"""Divides the memory at hand between weights, buffers and the KV cache, before any of it is taken."""

import logging
from typing import NamedTuple

from corewise._engine.pages import pages_for
from corewise._errors import CorewiseError, format_bytes
from corewise._kernels import PAGE_TOKENS

_log = logging.getLogger("corewise")

_INTERPRETER_BYTES = 200e6
_CACHE_SHARE = 0.25
"""Of the memory left over, what the KV cache may grow to by default. Cached prefixes fill it in time."""
_CONTEXT_SHARE = 0.8
"""The most that is given so that one sequence can have the model's whole context."""


class Needs(NamedTuple):
    """In bytes."""

    weights: int
    buffers: int
    page: int


class Budget(NamedTuple):
    context: int
    pages: int


def plan_memory(
    name: str,
    needs: Needs,
    available: int,
    *,
    model_context: int,
    max_context: int | None,
    kv_memory: int | None,
    max_sequences: int,
) -> Budget:
    """What the caller has fixed is honoured or refused. Only defaults shrink to fit."""
    spare = available - needs.weights - needs.buffers - _INTERPRETER_BYTES
    least_kv = pages_for(max_context or 1) * needs.page
    if (kv_bytes := kv_memory or least_kv) > spare:
        raise CorewiseError(
            f"{name} needs {format_bytes(available - spare + kv_bytes)} of memory "
            f"({format_bytes(needs.weights)} of weights, {format_bytes(kv_bytes)} of KV cache, "
            f"the rest to work in), but {format_bytes(available)} is available. "
            "Use a smaller model, smaller weights, or a smaller max_context or kv_memory."
        )
    if kv_bytes < least_kv:
        raise CorewiseError(
            f"kv_memory is {format_bytes(kv_bytes)}, but a context of {max_context or PAGE_TOKENS:,} "
            f"tokens needs {format_bytes(least_kv)}. Raise kv_memory or lower max_context."
        )
    most_pages = max(1, int(kv_memory or spare * _CONTEXT_SHARE) // needs.page)
    context = max_context or min(model_context, most_pages * PAGE_TOKENS)
    if context < (max_context or model_context):
        _log.warning(
            f"The KV cache has room for a context of {context:,} tokens, not {name}'s full {model_context:,}."
        )
    if kv_memory:
        return Budget(context, most_pages)
    pages = min(int(spare * _CACHE_SHARE) // needs.page, max_sequences * pages_for(context))
    return Budget(context, max(pages, pages_for(context)))
