"""The runner for a model with some of its layers on a GPU."""

from collections.abc import Iterator, Sequence
from itertools import islice
from time import perf_counter

import numpy as np

from corewise._engine.runner import BRIEF_TOKENS, LocalRunner
from corewise._engine.sampling import SampleRequest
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

LEAST_MICRO_BATCH = 128
"""In tokens. With fewer, the CPU would spend much of its time reading the weights again."""
MOST_MICRO_BATCHES = 4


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
        self.gpu, self.layers, self._crossing = (
            kernels.gpu,
            GpuLayers(kernels, self._model),
            self._model.crossing,
        )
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

    def step(self, batch: Batch, draws: Sequence[SampleRequest], *, timed: bool = False) -> list[int]:
        tokens, cut = sum(len(chunk.tokens) for chunk in batch), self._crossing.calls_before
        can_overlap = self._can_overlap and not any(chunk.images for chunk in batch)
        count = min(max(1, tokens // LEAST_MICRO_BATCH), MOST_MICRO_BATCHES) if can_overlap else 1
        parts, times = list(micro_batches(batch, -(-tokens // count))), np.zeros((2, len(self.work)))

        def run(program: Program, first_kernel: int) -> None:
            if timed:
                times[:, first_kernel:][:, : len(program.calls)] += self.team.run_timed(program)
            else:
                self.team.run(program, is_brief=tokens <= BRIEF_TOKENS)

        for copy in (copies := self.pool.take_copies()):
            self._kv.copy(*copy)
        start, jobs = perf_counter(), list(self.layers.copy_jobs(copies))
        for part in parts:
            self._model.fill(part)
            run(self._before, 0)
            jobs.append(self.layers.job())
        waiting_since, logits = perf_counter(), []
        for part, output in zip(parts, islice(self.gpu.run(jobs), len(jobs) - len(parts), None), strict=True):
            times[0, cut] += perf_counter() - waiting_since
            rows = output.view(np.float32).reshape(-1, self._crossing.ops[-1].output.width)
            if parts[1:]:
                self._model.fill(part)
            self._crossing.received[: len(rows), : rows.shape[1]] = rows
            run(self._after, cut + 1)
            if parts[1:]:
                logits.append(self.logits[: sum(chunk.logit_rows for chunk in part)].copy())
            waiting_since = perf_counter()
        if logits:
            np.concatenate(logits, out=self.logits[: sum(map(len, logits))])
        self._sampler.fill(draws)
        run(self._sampling, len(self.work) - 1)
        self.native_s += perf_counter() - start
        if timed:
            self.times = times[0], times[1]
        for hook in self.post_step_hooks:
            hook()
        return self._sampler.tokens()

    def measure_roofline(self) -> Roofline:
        """On the weights that follow the GPU's, since those have left the host's memory."""
        return measure_roofline(self.team, self._resident)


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
