"""Turns a graph's steps into kernel calls over buffers that are allocated once."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from numpy.typing import NDArray

from corewise import _kernels as kernels
from corewise._checkpoints import Rope
from corewise._kernels import Epilogue, MatmulInput, NormSpec
from corewise._kernels.formats import TableFormat
from corewise._models.graph import ops
from corewise._models.graph.batch import Batch, BatchArrays, BatchCapacity
from corewise._models.graph.buffers import Buffers, product_width, step_width
from corewise._models.graph.fusion import Graph
from corewise._models.graph.kv_cache import KVCache
from corewise._models.graph.ops import (
    Elementwise,
    EmbeddingLookup,
    FusedLinear,
    FusedMoE,
    FusedOp,
    PagedAttention,
    Stack,
    Term,
)
from corewise._models.graph.rope import RopeTable
from corewise._models.graph.traits import attention_params, attention_weights
from corewise._models.graph.weights import PackedStack, PackedWeights
from corewise._runtime.jit import Call
from corewise._runtime.memory import allocate
from corewise._runtime.team import Team

_Array = NDArray[Any]


class KernelWork(NamedTuple):
    """What a call does, for the profiler."""

    name: str
    weight_bytes: int = 0
    """Read once in any step in which the call has a token. Of experts, those that one token chooses."""
    operations: int = 0
    """For each token. Attention's are for each token and key."""
    key_bytes: int = 0
    """Read for each key of each sequence."""
    logit_rows_only: bool = False


class LoweredGraph:
    """The calls of one step. After `fill` and a run of `calls`, `logits` has the rows asked for."""

    def __init__(
        self, graph: Graph, weights: PackedWeights, kv: KVCache, capacity: BatchCapacity, team: Team
    ) -> None:
        self._weights, self._kv, self._capacity, self._team = weights, kv, capacity, team
        block_tokens = min(kernels.block_tokens(layer.heads) for layer in graph.attentions)
        self._batch = BatchArrays(
            capacity,
            vocab_size=graph.vocab_size,
            pages=kv.pages,
            block_tokens=block_tokens,
            windows=kv.windows,
            rope_stages=len(graph.rope_thresholds) + 1,
        )
        self._rope_thresholds = graph.rope_thresholds
        self._ropes: dict[tuple[Rope, int], RopeTable] = {}
        self.routings: dict[FusedMoE, kernels.Routing[_Array]] = {}
        """What each layer chose in the last step."""
        self._buffers = Buffers(team.size)
        self._live: dict[ops.Tensor, _Array] = {}
        self._count = self._batch.token_count
        self._meeting = kernels.SplitKVWorkspace(**allocate(kernels.split_kv_layout(team.size)))
        self.calls: list[Call] = []
        self.work: list[KernelWork] = []

        last_use = {source: step for step in graph.fused_ops for source in step.inputs}
        for step in graph.fused_ops:
            out = self._live[step.output] = self._buffers.take(capacity.tokens, step_width(step))
            self._lower(step, out)
            for source in dict.fromkeys(step.inputs):
                if last_use[source] is step:
                    self._buffers.give_back(self._live.pop(source))
            if step is graph.attentions[-1]:
                self._keep_only_logit_rows()
        self.logits = self._live[graph.logits]

    def fill(self, batch: Batch) -> None:
        self._batch.fill(batch)
        reach = max(span.position + len(span.tokens) for span in batch)
        for table in self._ropes.values():
            table.cover(reach)

    def _lower(self, step: FusedOp, out: _Array) -> None:
        match step:
            case EmbeddingLookup():
                self._lookup(step, out)
            case Elementwise():
                self._adjust(step, out)
            case FusedLinear():
                self._multiply((step.matrix,), out, *self._source(step), step.epilogue, self._residual(step))
            case FusedMoE():
                self._mix(step, out)
            case PagedAttention():
                self._attend(step, out)

    def _source(self, step: Term) -> tuple[MatmulInput[_Array], NormSpec]:
        if step.norm is None:
            return MatmulInput(self._live[step.x]), NormSpec()
        norm_weight, eps, subtract_mean, bias = step.norm
        norm_bias = self._weights.vector(bias) if bias else None
        return MatmulInput(self._live[step.x], self._weights.vector(norm_weight), norm_bias), NormSpec(
            eps, subtract_mean
        )

    def _residual(self, step: Term) -> _Array | None:
        return self._live[step.residual] if step.residual else None

    def _lookup(self, step: EmbeddingLookup, out: _Array) -> None:
        ((_, format, table, channels, order, _),) = self._weights.pieces((step.matrix,))
        assert isinstance(format, TableFormat)
        assert order is None
        ids = self._batch.tokens
        if isinstance(step.output, ops.EmbedPositions):
            assert self._capacity.context <= step.matrix.rows, "a position would fall outside its table"
            ids = self._batch.metadata[0].positions
        arguments = out, ids, self._count, table, None if channels is None else channels[0]
        self._call(KernelWork("embedding"), kernels.embed, *arguments, format=format, width=step.matrix.width)

    def _adjust(self, step: Elementwise, out: _Array) -> None:
        source, norm_spec = self._source(step)
        arguments = out, source.x, self._count, source.norm_weight, source.norm_bias, self._residual(step)
        constants = {"width": step.output.width, "norm_spec": norm_spec, "unary_ops": step.unary_ops}
        self._call(KernelWork("norm" if step.norm else "add"), kernels.elementwise, *arguments, **constants)

    def _multiply(
        self,
        stack: Stack,
        out: _Array,
        source: MatmulInput[_Array],
        norm_spec: NormSpec,
        epilogue: Epilogue,
        residual: _Array | None = None,
        routing: kernels.Routing[_Array] | None = None,
    ) -> None:
        width, top_k = stack[0].width, routing.rows.shape[1] if routing else 1
        for piece, target, its_ending, operand in _shares(
            self._weights.pieces(stack), out, epilogue, residual
        ):
            format, rows = piece.format.on(self._team.isa), piece.stack[0].rows
            size = sum(array.nbytes for array in piece.arrays.values()) * top_k // len(stack)
            name = f"{'experts' if routing else 'matmul'} {rows}×{width} {piece.format.name}"
            constants = {"format": format, "width": width, "norm_spec": norm_spec, "epilogue": its_ending}
            constants["column_slice"] = stack[0].column_slice
            if routing:
                kernel, own = kernels.moe_matmul, [piece.channels, piece.order]
                constants |= {"experts": len(stack), "from_tokens": stack[0].gated}
            else:
                kernel = kernels.matmul
                own = [None if array is None else array[0] for array in (piece.channels, piece.order)]
            x = MatmulInput(*source[:3], *own), self._buffers.prepared(format, len(out), width)
            arguments = target, *x, routing or self._count, piece.arrays, piece.bias, operand
            self._call(KernelWork(name, size, 2 * top_k * rows * width), kernel, *arguments, **constants)

    def _mix(self, step: FusedMoE, out: _Array) -> None:
        moe, tokens = step.moe, self._capacity.tokens
        routing = kernels.Routing(**allocate(kernels.routing_layout(tokens, moe.top_k)))
        self.routings[step], rows = routing, tokens * moe.top_k
        assert 0 < moe.top_k <= len(step.ups) == moe.scores.width
        constants = {"experts": len(step.ups), "renormalize": moe.renormalize}
        self._call(
            KernelWork("routing"),
            kernels.moe_route,
            routing,
            self._live[moe.scores],
            self._count,
            **constants,
        )
        with (
            self._buffers.borrowed(rows, product_width(step.ups[0])) as inner,
            self._buffers.borrowed(rows, product_width(step.downs[0])) as results,
        ):
            self._multiply(step.ups, inner, *self._source(step), step.epilogue, routing=routing)
            self._multiply(step.downs, results, MatmulInput(inner), NormSpec(), Epilogue(), routing=routing)
            self._call(
                KernelWork("blending"),
                kernels.moe_combine,
                out,
                results,
                routing,
                self._count,
                self._residual(step),
            )

    def _attend(self, step: PagedAttention, out: _Array) -> None:
        batch, pages, heads, format = self._batch, self._kv.layer(step), step.heads, self._kv.format
        traits = attention_weights(step, self._weights, self._rope(step.output), format)
        key_bytes = sum(array[0].nbytes for array in pages.values()) // kernels.PAGE_TOKENS
        work = KernelWork("attention", operations=4 * heads.num_heads * heads.head_dim, key_bytes=key_bytes)
        cache = pages, batch.metadata[self._kv.group(step)]
        arguments = out, self._live[step.qkv], self._count, *cache, traits, batch.blocks, self._meeting
        self._call(
            work,
            kernels.paged_attention,
            *arguments,
            heads=heads,
            format=format,
            params=attention_params(step),
        )

    def _rope(self, node: ops.Attention) -> RopeTable | None:
        if node.rope is None:
            return None
        if (key := (node.rope, node.rotary_dim or node.head_dim)) not in self._ropes:
            self._ropes[key] = RopeTable(*key, self._capacity.context, self._rope_thresholds)
        return self._ropes[key]

    def _keep_only_logit_rows(self) -> None:
        """Past the last attention no token affects another, so the rest are dropped there."""
        self._count = self._batch.logit_count
        for tensor, whole in list(self._live.items()):
            kept = self._live[tensor] = self._buffers.take(*whole.shape)
            self._call(
                KernelWork("logit rows"), kernels.take, kept, whole, self._batch.logit_rows, self._count
            )
            self._buffers.give_back(whole)

    def _call(self, work: KernelWork, kernel: Any, *arguments: Any, **constants: Any) -> None:
        self.calls.append(kernel.bind(self._team.isa, *arguments, **constants))
        self.work.append(work._replace(logit_rows_only=self._count is self._batch.logit_count))


def _shares(
    pieces: list[PackedStack], out: _Array, epilogue: Epilogue, residual: _Array | None
) -> Iterator[tuple[PackedStack, _Array, Epilogue, _Array | None]]:
    """Each piece of a product with where it goes, how it ends, and what it is combined with."""
    if len(pieces) == 1:
        yield pieces[0], out, epilogue, residual
        return
    assert residual is None
    if epilogue.gate is not None:
        yield pieces[0], out, Epilogue(epilogue.gate), None
        yield pieces[1], out, Epilogue(epilogue.unary_ops, multiplies=True), out
        return
    for piece in pieces:  # in order, so that each overwrites the padding of the one before
        yield piece, out, epilogue, None
        out = out[:, piece.stack[0].outputs :]
