"""One rank's part in a model's steps."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corewise import _kernels as kernels
from corewise._engine.parallel.mpi import World
from corewise._engine.parallel.protocol import Bytes, StepMessage
from corewise._engine.parallel.shard_lowering import LoweredShard
from corewise._engine.sampling import Sampler, SamplingArrays, max_sample_requests
from corewise._kernels.sampling import MAX_TOP_K, SPARE_ENTRIES, concat_logits, merge_shortlists, shortlist
from corewise._models.graph import BatchCapacity, KernelWork, KVCache, PackedWeights
from corewise._models.graph.sharding import Shard
from corewise._runtime.jit import LANES, Call, f32, i32
from corewise._runtime.memory import ArraySpec, round_up
from corewise._runtime.team import Program, Team


class ShardRunner:
    """A step is one native call, collectives included. It ends with rank 0 holding logits, and sampling."""

    def __init__(
        self,
        shard: Shard,
        weights: PackedWeights,
        kv: KVCache,
        capacity: BatchCapacity,
        team: Team,
        world: World,
    ) -> None:
        self._shard, self._kv, self._team, self._world = shard, kv, team, world
        self._model = LoweredShard(shard, weights, kv, capacity, team, world)
        self._logits = ArraySpec(f32, (capacity.tokens, round_up(shard.vocab_size, LANES))).allocate()
        draws = max_sample_requests(capacity)
        self._sampler = None if world.rank else Sampler(self._logits, shard.vocab_size, draws, team)
        self._draws = self._sampler or SamplingArrays(capacity.tokens, shard.vocab_size, draws)
        self._lists, self._rows = np.zeros((draws, 3), np.int64), np.zeros(capacity.tokens, np.int64)
        self._most_entries = draws * (MAX_TOP_K + SPARE_ENTRIES)
        self._counts = np.zeros(3, np.int64)
        list_count, entry_count, row_count = np.split(self._counts, 3)
        ending = [*self._by_shortlists(list_count, entry_count), *self._in_full(row_count)]
        self.work = [
            *self._model.work,
            *[KernelWork("logits to rank 0")] * len(ending),
            KernelWork("sampling"),
        ]
        self._program = Program(
            [*self._model.calls, *ending, *([self._sampler.call] if self._sampler else [])]
        )

    def step(self, message: StepMessage, draws: Sequence[Bytes]) -> Sequence[NDArray[np.float64]]:
        """Returns what `Team.run_timed` does, if that was asked for."""
        for source, destination in message.copies:
            self._kv.copy(source, destination)
        self._model.fill(message.batch)
        message.check(draws=self._draws.restore(draws), entries=self._most_entries, rows=len(self._rows))
        lists, rows = message.shortlists, message.whole_rows
        self._lists[: len(lists)], self._rows[: len(rows)] = lists or 0, rows
        # One entry is always gathered, which keeps rank 0 from the next step until all have left this one.
        self._counts[:] = len(lists), lists[-1][2] if lists else 1, len(rows)
        if message.timed:
            return self._team.run_timed(self._program)
        self._team.run(self._program)
        return ()

    def tokens(self) -> NDArray[np.int64]:
        assert self._sampler
        return np.array(self._sampler.tokens(), np.int64)

    def logits(self, rows: Sequence[int]) -> list[NDArray[Any]]:
        return [self._logits[row, : self._shard.vocab_size] for row in rows]

    def _by_shortlists(self, count: NDArray[Any], entry_count: NDArray[Any]) -> list[Call]:
        world, isa, draws = self._world, self._team.isa, self._draws.arrays
        slots = world.slots(i32, (world.size, self._most_entries, 2), may_share=True)
        own = slots.rows[world.rank], self._model.logits, self._lists, count, draws
        calls = [
            shortlist.bind(isa, *own, ids=self._shard.vocab_ranges[world.rank]),
            kernels.gather.bind(isa, *slots, entry_count, ranks=world.size),
        ]
        if world.rank == 0:
            arguments = self._logits, slots.rows, self._lists, count, draws.rows
            calls.append(merge_shortlists.bind(isa, *arguments, vocab_size=self._shard.vocab_size))
        return calls

    def _in_full(self, count: NDArray[Any]) -> list[Call]:
        """Never in a window, which would have to be resident at the size of a whole step's logits."""
        world, isa, vocab_ranges = self._world, self._team.isa, self._shard.vocab_ranges
        width = round_up(max(map(len, vocab_ranges)), LANES)
        slots = world.slots(f32, (world.size, len(self._rows), width), may_share=False)
        calls = [
            kernels.take.bind(isa, slots.rows[world.rank], self._model.logits[:, :width], self._rows, count),
            kernels.gather.bind(isa, *slots, count, ranks=world.size),
        ]
        if world.rank == 0:
            calls.append(
                concat_logits.bind(
                    isa, self._logits, slots.rows, self._rows, count, vocab_ranges=vocab_ranges
                )
            )
        return calls
