"""Decides which layers go to the GPU, and how large a KV cache both devices then have."""

import logging
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from typing import NamedTuple

from corewise._engine.config import EngineConfig
from corewise._engine.memory import KVBudget, MemoryShortage
from corewise._engine.pages import PagingSpec
from corewise._errors import EngineError, format_bytes
from corewise._gpu.device import Gpu, NoGpu
from corewise._gpu.fitting import Candidates, GpuShare, find_candidates
from corewise._gpu.kernels import Kernels
from corewise._gpu.protocol import Adapter
from corewise._gpu.rates import DISPATCHES_PER_LAYER, measure_rates
from corewise._kernels import KV_FORMATS, PAGE_TOKENS, measure_roofline
from corewise._kernels.roofline import measure_matmul
from corewise._models.graph import Graph, QuantSpecs
from corewise._models.graph.images import ImageInputs
from corewise._runtime.memory import reserve
from corewise._runtime.team import Team
from corewise._runtime.topology import format_cpu_list

_log = logging.getLogger("corewise")

_AUTO_CONTEXT = 32_768
"""Without `max_context`, `auto` gives up layers for a context of up to this length, and no more."""
_LEAST_CONTEXT = 4096
"""A stated number of layers is refused if it would cut the default context to less than this."""
_CACHE_TOKENS = 65_536
"""A GPU's memory is taken at once, so by default its KV cache holds only this, or else one context."""

_PROMPT_TOKENS, _OUTPUT_TOKENS = 512, 128
"""The request by which `auto` judges a GPU."""
_LEAST_GAIN = 1.2


class LayerSplit(NamedTuple):
    kernels: Kernels
    share: GpuShare
    budget: KVBudget
    layers: int


class SplitPlanner:
    """The arithmetic of a split, which needs no GPU."""

    def __init__(
        self, name: str, graph: Graph, specs: QuantSpecs, images: ImageInputs | None, config: EngineConfig
    ) -> None:
        self.name, self.config, kv = name, config, KV_FORMATS[config.kv]
        self.candidates = find_candidates(graph, specs, kv, images.targets if images else ())
        layers, step_tokens = self.candidates.layers, config.limits.max_tokens
        self.most = min(len(layers), config.gpu_layers) if isinstance(config.gpu_layers, int) else len(layers)
        self.share = cache(lambda count: GpuShare.of(graph, layers[:count], specs, kv, step_tokens))

    def wanted(self, budget: KVBudget) -> KVBudget:
        """The KV cache to have if the GPU has room. `budget` is what the host has room for."""
        if self.config.kv_memory:
            return budget
        contexts = max(1, _CACHE_TOKENS // budget.context)
        return budget._replace(pages=min(budget.pages, contexts * self._footprint(budget.context)))

    def fit(self, budget: KVBudget, room_bytes: int, binding_bytes: int) -> tuple[int, KVBudget]:
        """The number of layers, and the KV cache. What the caller has fixed is honoured or refused."""
        config, budget, is_auto = self.config, self.wanted(budget), self.config.gpu_layers == "auto"
        context = config.max_context or min(budget.context, _AUTO_CONTEXT if is_auto else _LEAST_CONTEXT)
        least = budget.pages if config.kv_memory else self._footprint(context)

        def most_pages(count: int) -> int:
            return self.share(count).most_pages(room_bytes, binding_bytes)

        count = bisect_left(range(1, self.most + 1), True, key=lambda count: most_pages(count) < least)
        if count < self.most and not is_auto:
            share = self.share(self.most)
            needed, had = share.nbytes(least), f"the GPU has room for {format_bytes(room_bytes)}"
            if needed <= room_bytes:
                had = f"one layer's KV cache must fit a buffer of {format_bytes(binding_bytes)}"
            raise MemoryShortage(
                f"{self.most} of {self.name}'s layers need {format_bytes(needed)} on the GPU "
                f"({format_bytes(share.weights)} of weights, {format_bytes(least * sum(share.slots))} of KV "
                f"cache, the rest to work in), but {had}. Lower gpu_layers to {count}, set it to auto, or "
                "use a smaller max_context or kv_memory."
            )
        if not count:
            return 0, budget
        pages, lengths = min(budget.pages, most_pages(count)), range(budget.context, 0, -PAGE_TOKENS)
        longest = lengths[bisect_left(lengths, True, key=lambda length: self._footprint(length) <= pages)]
        return count, KVBudget(longest if longest == budget.context else max(context, longest), pages)

    def _footprint(self, context: int) -> int:
        return PagingSpec.of(self.share(1).layout, self.config.limits.max_tokens).footprint(context)


def plan_split(
    planner: SplitPlanner, budget: KVBudget, team: Team, resources: ExitStack
) -> LayerSplit | None:
    """Opens the GPU, which `resources` then close. None if every layer stays on the CPU."""
    name, config = planner.name, planner.config
    is_auto = config.gpu_layers == "auto"
    with ExitStack() as opened:
        try:
            gpu = opened.enter_context(Gpu()).open()
            if is_auto and planner.most and not _is_faster(gpu, planner.share(1), team):
                _log.warning(
                    f"{name} runs on the CPU, since {gpu.adapter.name} was no faster in a short trial."
                )
                return None
        except (NoGpu, EngineError) as error:
            if not is_auto:
                raise
            _log.warning(f"{name} runs on the CPU. {error}")
            return None
        if is_auto or planner.most < int(config.gpu_layers):
            _explain(name, planner.candidates)
        if not planner.most:
            return None
        room_bytes = gpu.room_bytes(planner.share(planner.most).nbytes(planner.wanted(budget).pages))
        count, fitted = planner.fit(budget, room_bytes, gpu.adapter.binding_bytes)
        if not count:
            _log.warning(f"{name} runs on the CPU, since no layer fits {gpu.adapter.name} with its KV cache.")
            return None
        if fitted.context < budget.context:
            _log.warning(
                f"The GPU has room for a context of {fitted.context:,} tokens, not {budget.context:,}. "
                "For more, set max_context and put fewer layers there."
            )
        _announce(name, planner.candidates, count, gpu.adapter)
        split = LayerSplit(Kernels(gpu), planner.share(count), fitted, count)
        resources.push(opened.pop_all())
    return split


def _is_faster(gpu: Gpu, layer: GpuShare, team: Team) -> bool:
    """Times each device's matmul, and compares what one layer would take of a typical request."""
    rates = measure_rates(Kernels(gpu))
    gpu.free_all()
    block = reserve(256 << 20)
    block[:] = 1  # untouched pages are all one page of zeros
    read_rate, (multiply_rate,) = (
        measure_roofline(team, block).read_bytes_per_s,
        measure_matmul(team, 2048, [128]),
    )

    def seconds(bytes_per_s: float, operations_per_s: float) -> float:
        return (
            _OUTPUT_TOKENS * layer.weights / bytes_per_s
            + _PROMPT_TOKENS * layer.operations / operations_per_s
        )

    launching_s = _OUTPUT_TOKENS * DISPATCHES_PER_LAYER * rates.dispatch_s
    gpu_s = seconds(rates.read_bytes_per_s, rates.operations_per_s) + launching_s
    return _LEAST_GAIN * gpu_s < seconds(read_rate, multiply_rate)


def _explain(name: str, candidates: Candidates) -> None:
    for reason, layers in candidates.obstacles.items():
        _log.warning(f"{_listed(layers).capitalize()} of {name} will run on the CPU, as {reason}.")


def _announce(name: str, candidates: Candidates, count: int, adapter: Adapter) -> None:
    layers = _listed(range(candidates.first, candidates.first + count))
    message = f"{name} runs {layers} of its {candidates.total} on {adapter.name} ({adapter.backend})."
    if adapter.kind == "software":
        _log.warning(f"{message} That is a software adapter, and much slower than the CPU alone.")
    else:
        _log.info(message)


def _listed(layers: Sequence[int]) -> str:
    return f"layer{'s' * (len(layers) > 1)} {format_cpu_list(layers)}"
