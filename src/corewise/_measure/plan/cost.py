"""A model's cost on any machine: its memory, and the bytes and operations of a step's kernels."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from corewise._checkpoints.packed import Quantization, declared_quantization
from corewise._engine.config import EngineConfig
from corewise._engine.memory import MemoryRequirements
from corewise._engine.pages import PagingSpec
from corewise._kernels import KV_FORMATS, PAGE_TOKENS, Heads, KVFormat
from corewise._kernels.formats import BF16, FP32, INT8, PANEL, WeightFormat, lossless_format
from corewise._measure.plan.schedule import Floats, StepTrace
from corewise._measure.plan.shapes import ModelShape
from corewise._models.convert import WeightLoader
from corewise._models.convert.conversion import working_bytes
from corewise._models.convert.mixed_precision import NATIVE, already_quantized, choose_quant_specs
from corewise._models.graph import (
    CacheLayout,
    Graph,
    Matrix,
    PackedWeights,
    QuantSpec,
    QuantSpecs,
    buffer_bytes,
)
from corewise._models.graph.sharding import all_reduce_widths, split_heads, staging_bytes, table_bytes
from corewise._models.graph.views import Weight
from corewise._models.graph.weights import stack_bytes
from corewise._runtime.jit import ISAS, bf16, f32, i8
from corewise._runtime.memory import packed_size

_SETUP_KEYS = 100
"""Attention's fixed cost for a token (RoPE, the KV write, a partial page), counted as this many keys."""
_UNPACKING_TOKENS, _UNPACKING_PER_TOKEN = 9, 0.6
"""Unpacking low-bit weights costs as much as so many more tokens. With very few, memory's time hides it."""


class KernelCost(NamedTuple):
    """The bytes read and operations of one kind of kernel, with an entry for each step of a `StepTrace`."""

    arithmetic: str
    bytes: Floats
    operations: Floats
    is_head: bool = False

    def scaled(self, share: float) -> "KernelCost":
        return self._replace(bytes=self.bytes * share, operations=self.operations * share)


class _MatmulKind(NamedTuple):
    """The matmuls that are costed together."""

    arithmetic: str
    format: str
    active_share: float
    """The share of these matrices that one token uses: below 1 for experts."""
    logit_rows_only: bool
    is_head: bool


@dataclass(frozen=True)
class ModelCost:
    shape: ModelShape
    weights: str
    """The name of the format, or of each format that a file has."""
    quant_specs: QuantSpecs
    kv: KVFormat
    weight_bytes: int
    table_bytes: int
    """Of the embedding and position tables, which every rank holds whole."""
    sharded_bytes: int
    """Of the matrices that ranks divide."""
    staging_bytes: int
    cache: CacheLayout
    conversion_bytes: int
    matmul_bytes: Counter[_MatmulKind]
    matmul_operations: Counter[_MatmulKind]

    @classmethod
    def of(cls, shape: ModelShape, config: EngineConfig) -> Self:
        graph, kv = shape.graph, KV_FORMATS[config.kv]
        name, specs, conversion_bytes = _planned_specs(shape, config.weights)
        sizes: Counter[_MatmulKind] = Counter()
        operations: Counter[_MatmulKind] = Counter()
        for kind, size, weights in _matmuls(graph, specs):
            sizes[kind] += size
            operations[kind] += 2 * weights
        formats = dict.fromkeys(kind.format for kind, _ in sizes.most_common())
        return cls(
            shape=shape,
            weights=", ".join(formats) if name == NATIVE else name,
            quant_specs=specs,
            kv=kv,
            weight_bytes=PackedWeights.size(graph, specs),
            table_bytes=table_bytes(graph, specs),
            sharded_bytes=sum(stack_bytes(stack, specs) for op in graph.fused_ops for stack in op.matmuls),
            staging_bytes=staging_bytes(graph, specs),
            cache=CacheLayout(graph, kv),
            conversion_bytes=conversion_bytes,
            matmul_bytes=sizes,
            matmul_operations=operations,
        )

    @property
    def all_reduce_widths(self) -> list[int]:
        """The width of each sum that ranks must add up: the last product of attention and of every MLP."""
        return all_reduce_widths(self.shape.graph)

    def kv_share(self, ranks: int) -> float:
        """The largest share of the KV heads that a rank holds. Raises if the heads cannot be split."""
        if ranks == 1:
            return 1
        return max(
            len(share.keys) / heads.num_kv_heads
            for heads in {layer.heads for layer in self.shape.graph.attentions}
            for share in split_heads(heads, [1] * ranks)
        )

    def needs(self, step_tokens: int, ranks: int = 1) -> MemoryRequirements:
        """The memory of one rank, as the engine counts it before it loads a model."""
        loading_bytes = max(self.conversion_bytes, self.staging_bytes * (ranks > 1))
        return MemoryRequirements(
            weights=math.ceil(self.sharded_bytes / ranks) + self.table_bytes
            if ranks > 1
            else self.weight_bytes,
            buffers=max(buffer_bytes(self.shape.graph, step_tokens, ranks), loading_bytes),
            page=math.ceil(self.cache.page_bytes * self.kv_share(ranks)),
            paging=PagingSpec.of(self.cache, step_tokens),
        )

    def kernel_costs(self, steps: StepTrace, ranks: int = 1) -> Iterator[KernelCost]:
        """The costs on one rank. Tokens are assumed to be routed to experts uniformly."""
        for kind, size in self.matmul_bytes.items():
            rows = steps.logit_rows if kind.logit_rows_only else steps.tokens
            touched = 1 - (1 - kind.active_share) ** rows
            passes = kind.active_share * rows
            if kind.arithmetic == "int4":
                passes = passes + np.minimum(
                    _UNPACKING_PER_TOKEN * (passes - touched), _UNPACKING_TOKENS * touched
                )
            operations = self.matmul_operations[kind] * passes
            yield KernelCost(kind.arithmetic, size * touched, operations, kind.is_head).scaled(1 / ranks)
        arithmetic = "float attention" if self.kv.word == f32 else "int8 attention"
        layers = Counter(_attentions(self.shape.graph, self.kv))
        for (heads, window, key_bytes, logit_rows_only), count in layers.items():
            rows = steps.logit_rows if logit_rows_only else steps.tokens
            keys = (steps.keys[window] + _SETUP_KEYS * steps.sequences) * (rows > 0)
            pairs = steps.pairs[window] * rows / steps.tokens.clip(1) + _SETUP_KEYS * rows
            operations = count * 4 * heads.num_heads * heads.head_dim * pairs
            yield KernelCost(arithmetic, count * key_bytes * keys * self.kv_share(ranks), operations / ranks)
        if states := [op.cost().recurrence for op in self.shape.graph.fused_ops if op.state]:
            size, per_token = map(sum, zip(*states, strict=True))
            yield KernelCost("fp32", 2 * size * steps.sequences, per_token * steps.tokens)


def _attentions(graph: Graph, format: KVFormat) -> Iterator[tuple[Heads, int | None, float, bool]]:
    """Each layer's heads, window and bytes per key, and whether only the rows that need logits attend."""
    logit_rows_only = False
    for op in graph.fused_ops:
        if attention := op.cost().attention:
            heads, window = attention
            layout = op.kv.layout(format) if op.kv else format.layout(heads.padded_dim)
            yield heads, window, heads.num_kv_heads * packed_size(layout) / PAGE_TOKENS, logit_rows_only
        logit_rows_only |= op is graph.last_token_mixer


def _matmuls(graph: Graph, specs: QuantSpecs) -> Iterator[tuple[_MatmulKind, int, int]]:
    """Each matrix part's kind, packed bytes and number of weights."""
    logit_rows_only = False
    for op in graph.fused_ops:
        cost = op.cost()
        for stack in cost.matmuls:
            matrix, (rows, width) = stack[0], stack[0].padded_shape
            for part in matrix.parts:
                format, own_rows = specs(matrix, part.weight).format, len(stack) * part.weight.shape[0]
                size = packed_size(format.layout(rows // PANEL, width)) * own_rows // matrix.rows
                kind = _MatmulKind(
                    _arithmetic(format), format.name, cost.active_share, logit_rows_only, op is graph.head
                )
                yield kind, size, own_rows * matrix.width
        logit_rows_only |= op is graph.last_token_mixer


def _arithmetic(format: WeightFormat) -> str:
    if format.input_type != i8:
        return "bf16" if format.on(ISAS["amx"]).input_type == bf16 else "fp32"
    return "grouped" if not format.is_rotated else "int8" if format is INT8 else "int4"


def _planned_specs(shape: ModelShape, weights: str) -> tuple[str, QuantSpecs, int]:
    """The format's name, quant specs and conversion memory that a `WeightLoader` would give.

    Where only the weights' values could tell, the config is taken on trust, so that nothing is downloaded.
    """
    graph, checkpoint = shape.graph, shape.checkpoint
    quantization = checkpoint.quantization if checkpoint else declared_quantization(shape.config)
    may_repeat_head = any(weight.copies for weight in graph.weights)  # a loader would compare the copies
    if checkpoint and (not quantization or (quantization.is_sized_by_headers and not may_repeat_head)):
        loader = WeightLoader(checkpoint, graph, weights)
        return loader.name, loader.quant_specs, loader.working_bytes
    if quantization and weights == "auto":
        name, specs = NATIVE, _declared(quantization, shape)
    elif quantization and not quantization.is_fp8:
        raise already_quantized(shape.name, quantization.method, weights)
    else:
        name, specs = choose_quant_specs(weights, graph, None)
    return name, specs, working_bytes(graph, specs, keeps_formats=name == NATIVE)


def _declared(quantization: Quantization, shape: ModelShape) -> QuantSpecs:
    """The layers are quantized. The rest stays in floats."""
    floats = FP32 if shape.config.get("dtype", shape.config.get("torch_dtype")) == "float32" else BF16
    experts = {matrix for op in shape.graph.moes for matrix in (*op.ups, *op.downs)}

    def spec(matrix: Matrix, _: Weight) -> QuantSpec:
        if matrix.role != "layer":
            return QuantSpec(FP32 if matrix.role == "exact" else floats)
        scheme = quantization.likely_scheme(matrix.width, is_expert=matrix in experts)
        return QuantSpec(lossless_format(scheme) if scheme else floats)

    return spec
