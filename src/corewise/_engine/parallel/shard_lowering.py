"""Lowers a shard as any other graph, except for the all-reduces between ranks."""

from corewise import _kernels as kernels
from corewise._engine.parallel.mpi import Slots, World
from corewise._models.graph import BatchCapacity, KernelWork, KVCache, LoweredGraph, PackedWeights
from corewise._models.graph.lowering import all_reduce_shape
from corewise._models.graph.ops.base import Buffer, FusedOp
from corewise._models.graph.sharding import AllReduce, Shard
from corewise._runtime.jit import f32
from corewise._runtime.team import Team


class LoweredShard(LoweredGraph):
    """Building one is a collective call. `logits` has this rank's range of the vocabulary."""

    def __init__(
        self,
        shard: Shard,
        weights: PackedWeights,
        kv: KVCache,
        capacity: BatchCapacity,
        team: Team,
        world: World,
    ) -> None:
        self._world = world
        self._partial_sums = {op.x for op in shard.fused_ops if isinstance(op, AllReduce)}
        self._slots: dict[int, list[Slots]] = {}
        super().__init__(shard, weights, kv, capacity, team)

    def _emit(self, op: FusedOp, out: Buffer) -> None:
        width, ranks = out.shape[1], self._world.size
        if op.output in self._partial_sums:  # written straight into the memory that other ranks read
            op.emit(self, self._double_buffer(width)[0].rows[self._world.rank, :, :width])
        elif isinstance(op, AllReduce):
            slots = self._double_buffer(width)
            arguments = out, *slots[0], self.count, op.residual_buffer(self)
            constants = {"ranks": ranks, "unary_ops": op.unary_ops}
            self.call(KernelWork("all-reduce"), kernels.all_reduce, *arguments, **constants)
            slots.reverse()
        else:
            op.emit(self, out)

    def _double_buffer(self, width: int) -> list[Slots]:
        """Two sets in turn, so a rank may write its next partial sum while another still reads its last."""
        if width not in self._slots:
            shape = all_reduce_shape(self._world.size, self.capacity.tokens, width)
            self._slots[width] = [self._world.slots(f32, shape, may_share=True) for _ in range(2)]
        return self._slots[width]
