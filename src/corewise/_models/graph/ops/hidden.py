"""Hidden rows as a graph's input and output, by which one graph goes on where another has left off."""

from abc import abstractmethod
from typing import TYPE_CHECKING, cast

import numpy as np

from corewise._kernels import BLOCK_ROWS
from corewise._kernels.elementwise import copy_columns
from corewise._models.graph.ops.base import Buffer, Floats, FusedOp, KernelWork, OpCost, Tensor, op
from corewise._runtime.jit import f32
from corewise._runtime.memory import ArraySpec

if TYPE_CHECKING:
    from corewise._models.graph.encoder import LoweredEncoder
    from corewise._models.graph.lowering import LoweredGraph
    from corewise._models.graph.reference import NumpyReference


@op
class PreviousRow(Tensor):
    """Another graph's `source` for the token before, or zeros. At run time, the caller supplies the rows."""

    source: Tensor

    def infer_width(self) -> int:
        return self.source.width

    def reference(self, ctx: "NumpyReference") -> Floats:
        return np.concatenate(
            [np.pad(x[:-1], [(1, 0), (0, 0)]) for (x,) in ctx.by_sequence(ctx[self.source])]
        )

    def lower(self) -> list[FusedOp]:
        return [ReadHidden(self)]


@op
class InputRows(Tensor):
    """An encoder's input, which the caller supplies for every row: an image's patches, or RoPE's angles."""

    columns: int

    def infer_width(self) -> int:
        return self.columns

    def reference(self, ctx: "NumpyReference") -> Floats:
        return ctx.inputs[self]

    def lower(self) -> list[FusedOp]:
        return [ReadInputRows(self)]


@op
class HiddenOutput(Tensor):
    """Hands `x` to the caller."""

    x: Tensor
    every_row: bool
    """Otherwise, only the rows that need logits."""

    def infer_width(self) -> int:
        return self.x.width

    def reference(self, ctx: "NumpyReference") -> Floats:
        return ctx[self.x]

    def lower(self) -> list[FusedOp]:
        return [(WriteAllHidden if self.every_row else WriteHidden)(self)]


@op
class EncoderOp(FusedOp):
    """An op that only an `EncoderGraph` may hold."""

    @abstractmethod
    def emit_packed(self, ctx: "LoweredEncoder", out: Buffer) -> None: ...

    def emit(self, ctx: "LoweredGraph", out: Buffer) -> None:
        self.emit_packed(cast("LoweredEncoder", ctx), out)


@op
class _HiddenCopy(FusedOp):
    """The caller's rows have memory of their own, since other buffers are reused within a step."""

    def private_bytes(self, tokens: int) -> int:
        return self._rows(tokens).nbytes

    def cost(self) -> OpCost:
        return OpCost()

    def _rows(self, tokens: int) -> ArraySpec:
        return ArraySpec(f32, (tokens, self.output.width))

    def _copy(self, ctx: "LoweredGraph", out: Buffer, source: Buffer) -> None:
        ctx.call(
            KernelWork("copy"), copy_columns, out, (source,), ctx.count, columns=(range(self.output.width),)
        )


@op
class ReadHidden(_HiddenCopy):
    @property
    def inputs(self) -> list[Tensor]:
        return []

    def emit(self, ctx: "LoweredGraph", out: Buffer) -> None:
        ctx.hidden_input = self._rows(ctx.capacity.tokens).allocate()
        self._copy(ctx, out, ctx.hidden_input)


@op
class ReadInputRows(_HiddenCopy, EncoderOp):
    def emit_packed(self, ctx: "LoweredEncoder", out: Buffer) -> None:
        ctx.inputs[self.output] = self._rows(ctx.capacity.tokens).allocate()
        self._copy(ctx, out, ctx.inputs[self.output])


@op
class WriteHidden(_HiddenCopy):
    output: HiddenOutput

    mixes_tokens = False

    @property
    def buffer_width(self) -> int:
        return BLOCK_ROWS  # nothing reads it

    def emit(self, ctx: "LoweredGraph", out: Buffer) -> None:
        ctx.hidden_output = self._rows(ctx.capacity.tokens).allocate()
        self._copy(ctx, ctx.hidden_output, ctx[self.output.x])


@op
class WriteAllHidden(WriteHidden):
    mixes_tokens = True  # so that no row is dropped before it
