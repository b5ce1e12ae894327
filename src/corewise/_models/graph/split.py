"""Cuts a run of layers out of a graph, for another device to compute. One tensor crosses each way."""

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from corewise._models.graph.batch import RowArrays
from corewise._models.graph.fusion import Graph
from corewise._models.graph.ops import FusedOp, PagedAttention, Tensor
from corewise._models.graph.ops.base import Buffer, op
from corewise._models.graph.ops.hidden import WriteHidden

if TYPE_CHECKING:
    from corewise._models.graph.lowering import LoweredGraph


def layers_of(graph: Graph) -> list[list[FusedOp]]:
    """The ops between the embedding and the head, cut where only one tensor is live.

    Each layer starts at the last such place before an op that attends or has a state.
    """
    ops = graph.fused_ops
    last_reader = {source: index for index, each in enumerate(ops) for source in each.inputs}
    live: set[Tensor] = set()
    starts: dict[int, None] = {}
    cut = None
    for index, each in enumerate(ops):
        cut = index if len(live) == 1 else cut
        if each is graph.head or isinstance(each, WriteHidden):
            break
        if cut and (each.kv or each.state or isinstance(each, PagedAttention)):
            starts[cut] = None
        live = {tensor for tensor in (*live, each.output) if last_reader.get(tensor, 0) > index}
    return [ops[start:stop] for start, stop in pairwise(starts | ({cut: None} if cut else {}))]


class Crossing(NamedTuple):
    """Where a lowered graph hands its rows to another device."""

    ops: Sequence[FusedOp]
    x: Tensor
    """Their only input."""
    calls_before: int
    sent: Buffer
    """Holds `x` once those calls have run."""
    received: Buffer
    """Must hold the last op's output before the other calls run."""
    rows: RowArrays


@op
class RemoteLayers(FusedOp):
    """Stands for `ops`, and emits no kernel."""

    ops: tuple[FusedOp, ...]

    @property
    def inputs(self) -> list[Tensor]:
        return self.ops[0].inputs[:1]

    def emit(self, ctx: "LoweredGraph", out: Buffer) -> None:
        (x,) = self.inputs
        ctx.crossing = Crossing(self.ops, x, len(ctx.calls), ctx[x], out, ctx.rows)


class SplitGraph(Graph):
    """The part of a model that stays on the CPU. `remote` are some consecutive `layers_of` it."""

    def __init__(self, whole: Graph, remote: Sequence[FusedOp]) -> None:
        self.logits, self.head, self.rope_thresholds = whole.logits, whole.head, whole.rope_thresholds
        start = whole.fused_ops.index(remote[0])
        before, after = whole.fused_ops[:start], whole.fused_ops[start + len(remote) :]
        self.fused_ops = [*before, RemoteLayers(remote[-1].output, tuple(remote)), *after]
