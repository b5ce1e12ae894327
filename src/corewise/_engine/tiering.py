"""Tells hot data from cold, and keeps the hot in the fastest memory that a placement has."""

import errno
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from time import perf_counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from corewise._engine.runner import LocalRunner
from corewise._models.graph import Graph, KVCache, PackedWeights
from corewise._runtime import mempolicy as binding
from corewise._runtime.placement import Placement
from corewise._runtime.tiering import MemoryRegion, Tiering

_log = logging.getLogger("corewise")

_EVERY_STEP, _LEAST_EXPERT, _CACHED, _EMBEDDING, _UNUSED = 2.0, 1e-3, 1e-4, 1e-5, 1e-6
"""Access frequencies. An expert's is the share of steps that read it, so none displaces dense weights."""

_SAMPLE_STEPS = 8
_SAMPLE_WEIGHT = 1 / 128
_MOST_FRAMES = 32
_LEAST_REST_S, _REST_PER_WORK = 1.0, 50
"""Moving pages takes at most a fiftieth of the time."""


class ResidentModel(NamedTuple):
    """A loaded model."""

    graph: Graph
    weights: PackedWeights
    kv: KVCache
    runner: LocalRunner


def place_in_tiers(placement: Placement, residents: Sequence[ResidentModel]) -> None:
    """To be called once, under `placement.applied()`, before the first step. The target comes first."""
    if not placement.tiers:
        return
    heats = [_AccessFrequencies(each) for each in residents]
    blocks = [block for each in heats for block in each.blocks]
    with suppress(OSError):  # the team's threads have the same policy
        for block in blocks:
            binding.bind(block.memory, placement.policy)
    tiering = Tiering(placement.tiers, blocks)
    if _rebalance(tiering, None) and tiering.spills:
        residents[0].runner.post_step_hooks.append(_Rebalancer(tiering, heats).after_step)


class _AccessFrequencies:
    """How often each part of a model's memory is read. It must not hold the runner that owns it."""

    def __init__(self, resident: ResidentModel) -> None:
        graph, weights, kv, runner = resident
        self._pool, self._routings = runner.pool, runner.routings
        self._shares = {
            step: np.full(len(step.ups), step.moe.top_k / len(step.ups)) for step in self._routings
        }
        colder = sorted(self._colder(graph, weights), key=lambda each: each[0].ctypes.data)
        # An array's equal parts are followed by one part for all that lies before the next such array.
        starts = [
            array.ctypes.data
            - weights.block.ctypes.data
            + np.arange(len(heat) + 1) * (array.nbytes // len(heat))
            for array, heat in colder
        ]
        self._parts = [[_EVERY_STEP], *(part for _, heat in colder for part in (heat, [_EVERY_STEP]))]
        all_starts = np.concatenate([[0], *starts])
        self._has_bytes = np.diff(all_starts, append=weights.block.nbytes) > 0
        self.blocks = [
            MemoryRegion(weights.block, all_starts[self._has_bytes], self._of_weights),
            MemoryRegion(kv.memory, np.arange(kv.pages) * kv.memory[0].nbytes, self._of_pages),
        ]

    def sample(self) -> None:
        """Counts the experts that the last step read."""
        for shares, routing in zip(self._shares.values(), self._routings.values(), strict=True):
            shares *= 1 - _SAMPLE_WEIGHT
            shares[routing.runs[: routing.sizes[1], 0]] += _SAMPLE_WEIGHT
            np.maximum(shares, _LEAST_EXPERT, out=shares)

    def _colder(
        self, graph: Graph, weights: PackedWeights
    ) -> Iterator[tuple[NDArray[np.generic], NDArray[np.float64]]]:
        """Arrays that not every step reads, each with the heats of its equal parts."""
        heats = {stack: self._shares[op] for op in graph.moes for stack in op.matmuls}
        heats |= {(table,): np.array([_EMBEDDING]) for table in graph.tables if table != graph.head.matrix}
        for stack, heat in heats.items():
            for piece in weights.pieces(stack):
                yield from ((array, heat) for array in piece.arrays.values())

    def _of_weights(self) -> NDArray[np.float64]:
        heats: NDArray[np.float64] = np.concatenate(self._parts)
        return heats[self._has_bytes]

    def _of_pages(self) -> NDArray[np.float64]:
        heats = np.full(self._pool.size, _EVERY_STEP)
        cached, free = self._pool.unheld()
        heats[cached], heats[free] = _CACHED, _UNUSED
        return heats


class _Rebalancer:
    """Works between steps, on the engine's thread, so that no kernel waits for a page that is moving."""

    def __init__(self, tiering: Tiering, heats: list[_AccessFrequencies]) -> None:
        self._tiering, self._heats = tiering, heats
        self._steps, self._due = 0, 0.0

    def after_step(self) -> None:
        self._steps += 1
        if self._steps % _SAMPLE_STEPS:
            return
        for each in self._heats:
            each.sample()
        if (began := perf_counter()) >= self._due:
            may_go_on = _rebalance(self._tiering, _MOST_FRAMES)
            rest_s = max(_LEAST_REST_S, (perf_counter() - began) * _REST_PER_WORK)
            self._due = perf_counter() + rest_s if may_go_on else float("inf")


def _rebalance(tiering: Tiering, most_frames: int | None) -> bool:
    """Whether it is worth trying again."""
    try:
        tiering.rebalance(most_frames)
    except OSError as error:
        if error.errno != errno.ENOMEM and tiering.spills:
            _log.warning(
                f"The system will not move pages ({error.strerror}), so what does not fit in the fastest "
                "memory is what was touched last, hot or cold."
            )
        return error.errno == errno.ENOMEM
    return True
