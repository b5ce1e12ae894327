"""The runner for a model with some of its layers on a GPU."""

from collections.abc import Iterator, Sequence
from itertools import islice
from time import perf_counter

import numpy as np
from numpy.typing import ArrayLike, NDArray

from corewise._engine.runner import LocalRunner
from corewise._gpu.kernels import Kernels
from corewise._gpu.lowering import GpuLayers
from corewise._kernels import Roofline, measure_roofline
from corewise._models.graph import (
    Batch,
    BatchCapacity,
    Graph,
    KernelWork,
    KVCache,
    PackedWeights,
    SequenceChunk,
)
from corewise._models.graph.images import ImageInputs
from corewise._runtime.team import Program, Team

_LEAST_MICRO_BATCH = 128
"""In tokens. With fewer, the CPU would spend much of its time reading the weights again."""
_MOST_MICRO_BATCHES = 4


class SplitRunner(LocalRunner):
    """The CPU embeds the tokens, the GPU runs its layers, and the CPU runs the rest and samples.

    A long step is cut into micro-batches, so that the CPU works on one while the GPU works on the next.
    That also keeps each submission short of a driver's watchdog.
    """

    def __init__(
        self,
        graph: Graph,
        weights: PackedWeights,
        kv: KVCache,
        capacity: BatchCapacity,
        team: Team,
        banned: Sequence[int],
        images: ImageInputs | None,
        kernels: Kernels,
    ) -> None:
        super().__init__(graph, weights, kv, capacity, team, banned, images)
        assert self._model.crossing
        self.gpu, self._crossing = kernels.gpu, self._model.crossing
        self.layers = GpuLayers(kernels, self._model)
        calls, cut = self._model.calls, self._crossing.calls_before
        self._before, self._after = Program(calls[:cut]), Program(calls[cut:])
        self._sampling = Program([self._sampler.call])
        self.work.insert(cut, KernelWork("waiting for the GPU"))
        self._can_overlap = not kv.layout.state_pages and not len(self.hidden_output)
        moved = (stack for op in self._crossing.ops for stack in op.matmuls)
        arrays = (
            array for stack in moved for piece in weights.pieces(stack) for array in piece.arrays.values()
        )
        self._resident = weights.block[
            max(each.ctypes.data + each.nbytes for each in arrays) - weights.block.ctypes.data :
        ]

    def measure_roofline(self) -> Roofline:
        """On the weights that follow the GPU's, since those have left the host's memory."""
        return measure_roofline(self.team, self._resident)

    def _programs(self, batch: Batch, copies: Sequence[tuple[int, int]]) -> Iterator[tuple[int, Program]]:
        tokens, cut = sum(len(chunk.tokens) for chunk in batch), self._crossing.calls_before
        can_overlap = self._can_overlap and not any(chunk.images for chunk in batch)
        count = int(micro_batch_count(tokens)) if can_overlap else 1
        parts, jobs = list(micro_batches(batch, -(-tokens // count))), list(self.layers.copy_jobs(copies))
        for part in parts:
            self._model.fill(part)
            yield 0, self._before
            jobs.append(self.layers.job())
        outputs, logits = islice(self.gpu.run(jobs), len(jobs) - len(parts), None), []
        for part in parts:
            rows = self._wait_for(outputs).view(np.float32).reshape(-1, self._crossing.ops[-1].output.width)
            if parts[1:]:
                self._model.fill(part)
            self._crossing.received[: len(rows), : rows.shape[1]] = rows
            yield cut + 1, self._after
            if parts[1:]:
                logits.append(self.logits[: sum(chunk.logit_rows for chunk in part)].copy())
        if logits:
            np.concatenate(logits, out=self.logits[: sum(map(len, logits))])
        yield len(self.work) - 1, self._sampling

    def _wait_for(self, outputs: Iterator[NDArray[np.uint8]]) -> NDArray[np.uint8]:
        """The GPU's next output. The wait counts as a kernel."""
        start, output = perf_counter(), next(outputs)
        self.native_s += (seconds := perf_counter() - start)
        if self.times:
            self.times[0][self._crossing.calls_before] += seconds
        return output


def micro_batch_count(tokens: ArrayLike) -> NDArray[np.int64]:
    """For a step of so many tokens, or for each of several."""
    return np.asarray(np.clip(np.asarray(tokens) // _LEAST_MICRO_BATCH, 1, _MOST_MICRO_BATCHES), np.int64)


def micro_batches(batch: Batch, size: int) -> Iterator[list[SequenceChunk]]:
    """The batch's tokens in order, so many at a time."""
    part: list[SequenceChunk] = []
    room = size
    for chunk in batch:
        while len(chunk.tokens) > room:
            first, chunk = chunk.split(room)
            yield [*part, first]
            part, room = [], size
        part.append(chunk)
        if not (room := room - len(chunk.tokens)):
            yield part
            part, room = [], size
    if part:
        yield part
