"""Lowers a shard: as any graph, but for the sums between ranks."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

from corewise import _kernels as kernels
from corewise._engine.parallel.mpi import Slots, World
from corewise._kernels import NormSpec
from corewise._models.graph.batch import BatchCapacity
from corewise._models.graph.kv_cache import KVCache
from corewise._models.graph.lowering import LoweredGraph, all_reduce_shape
from corewise._models.graph.ops import FusedOp
from corewise._models.graph.ops.base import KernelWork
from corewise._models.graph.sharding import AllReduce, Shard
from corewise._models.graph.weights import PackedWeights
from corewise._runtime.jit import f32
from corewise._runtime.team import Team


class CommOptions(NamedTuple):
    """Each is turned off only to measure what it saves."""

    token_ids: bool = True
    """Every rank looks tokens up, where otherwise the first would send their embeddings."""
    top_k: bool = True
    """Ranks send their best tokens, where otherwise they would send all their logits."""
    zero_copy: bool = True
    """Kernels write into the memory that other ranks read, where otherwise a copy would go there."""
    window: bool = True
    """Ranks on one machine share memory, where otherwise they would call MPI as between machines."""


class LoweredShard(LoweredGraph):
    """All ranks must make theirs together. `logits` are those of this rank's stretch of the vocabulary."""

    def __init__(
        self,
        shard: Shard,
        weights: PackedWeights,
        kv: KVCache,
        capacity: BatchCapacity,
        team: Team,
        world: World,
        savings: CommOptions,
    ) -> None:
        self._world, self._savings = world, savings
        self._terms = {step.x for step in shard.fused_ops if isinstance(step, AllReduce)}
        self._slots: dict[int, list[Slots]] = {}
        super().__init__(shard, weights, kv, capacity, team)

    def _emit(self, step: FusedOp, out: NDArray[Any]) -> None:
        if isinstance(step, AllReduce):
            self._reduce(out, self._world.size, step)
        elif step.output in self._terms:
            self._contribute(step, out)
        elif step.tables and not self._savings.token_ids:
            if self._world.rank == 0:
                self._contribute(step, out)
            self._reduce(out, senders=1)
        else:
            super()._emit(step, out)

    def _contribute(self, step: FusedOp, spare: NDArray[Any]) -> None:
        width = spare.shape[1]
        slot = self._pair(width)[0].rows[self._world.rank, :, :width]
        super()._emit(step, slot if self._savings.zero_copy else spare)
        if not self._savings.zero_copy:
            arguments = slot, spare, self.count, None, None, None
            self.call(
                KernelWork("copy"),
                kernels.elementwise,
                *arguments,
                width=width,
                norm_spec=NormSpec(),
                unary_ops=(),
            )

    def _reduce(self, out: NDArray[Any], senders: int, step: AllReduce | None = None) -> None:
        pair = self._pair(out.shape[1])
        arguments = out, *pair[0], self.count, step.residual_buffer(self) if step else None
        constants = {
            "ranks": self._world.size,
            "senders": senders,
            "unary_ops": step.unary_ops if step else (),
        }
        self.call(KernelWork("all-reduce"), kernels.all_reduce, *arguments, **constants)
        pair.reverse()

    def _pair(self, width: int) -> list[Slots]:
        """Used in turn, so that a rank may write its next term while another still reads its last."""
        if width not in self._slots:
            shape = all_reduce_shape(self._world.size, self.capacity.tokens, width)
            self._slots[width] = [
                self._world.slots(f32, shape, may_share=self._savings.window) for _ in range(2)
            ]
        return self._slots[width]
