"""The blocks that families are built from: weights, norms, position encodings, attention and MLPs.

A `path` is a tensor's name in the checkpoint, without `.weight` or `.bias`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypedDict, Unpack

from corewise import _checks as check
from corewise._checkpoints import Rope
from corewise._checkpoints.rope import rotary_dim
from corewise._checks import ConfigReader
from corewise._errors import CorewiseError
from corewise._models.families.decoder import DecoderConfig, DecoderLayer
from corewise._models.graph.ops import (
    Activation,
    Attention,
    Clamp,
    EmbedPositions,
    Linear,
    LinearWeights,
    MLPWeights,
    Norm,
    NormWeights,
    Repeat,
    Tensor,
)
from corewise._models.graph.ops.tempered_attention import QueryScale, TemperedAttention
from corewise._models.graph.views import Weight

MAX_LEARNED_POSITIONS = 2**20
MAX_EXPERTS = 2**10
MAX_EXPERTS_IN_ALL = 2**16


def linear_weights(
    path: str, inputs: int, outputs: int, *, bias: bool = False, transposed: bool = False
) -> LinearWeights:
    """A `transposed` matrix is stored as `[inputs, outputs]`."""
    weight = Weight(f"{path}.weight", (inputs, outputs) if transposed else (outputs, inputs))
    return LinearWeights(
        weight.transposed() if transposed else weight, Weight(f"{path}.bias", (outputs,)) if bias else None
    )


def select_outputs(whole: LinearWeights, rows: Sequence[int]) -> LinearWeights:
    return LinearWeights(whole.weight.rows(rows), whole.bias.rows(rows) if whole.bias else None)


def linear(x: Tensor, by: LinearWeights) -> Tensor:
    return Linear(x, *by)


def rms_norm(x: Tensor, path: str, model: DecoderConfig) -> Tensor:
    return Norm(x, NormWeights(Weight(f"{path}.weight", (model.hidden_size,)), model.norm_eps))


def layer_norm(x: Tensor, path: str, model: DecoderConfig, *, bias: bool = True) -> Tensor:
    weight, its_bias = (Weight(f"{path}.{part}", (model.hidden_size,)) for part in ("weight", "bias"))
    return Norm(x, NormWeights(weight, model.norm_eps, subtract_mean=True, bias=its_bias if bias else None))


def embedding_and_head(
    embedding: str, head: str, model: DecoderConfig, width: int | None = None
) -> tuple[Weight, Weight]:
    """The embedding table and the output head, which may be one matrix."""
    shape = (model.config.vocab_size, width or model.hidden_size)
    if model.config.flag("tie_word_embeddings", False):
        table = Weight(f"{embedding}.weight", shape, copies=(f"{head}.weight",))
        return table, table
    return Weight(f"{embedding}.weight", shape), Weight(f"{head}.weight", shape)


@dataclass(frozen=True)
class PositionEncoding:
    """How attention sees positions: by RoPE, by ALiBi's `slopes`, or not at all."""

    rope: Rope | None = None
    rotary_dim: int | None = None
    """None for the whole head."""
    interleaved: bool = False
    """Whether RoPE pairs each even channel with the next, as GPT-J does."""
    slopes: tuple[float, ...] | None = None


NO_POSITIONS = PositionEncoding()


def rotary(model: DecoderConfig, settings: ConfigReader | None = None) -> PositionEncoding:
    """RoPE over whole heads. `settings` replace the config, for a model with several RoPEs."""
    settings = settings or model.config
    if rotary_dim(settings, model.head_dim) != model.head_dim:
        raise settings.unsupported("partial_rotary_factor", "rotating only part of a head in this family")
    if model.head_dim % 2:
        raise check.invalid(f"{settings.source}: head_dim", model.head_dim, "even for RoPE")
    return PositionEncoding(Rope.parse(settings, model.head_dim))


def partly_rotary(
    model: DecoderConfig, dim: int | None = None, *, interleaved: bool = False
) -> PositionEncoding:
    """RoPE over the first `dim` channels of each head, by default those of `partial_rotary_factor`."""
    dim = dim or rotary_dim(model.config, model.head_dim)
    if dim % 2 or not dim:
        raise CorewiseError(
            f"{model.config.source}: RoPE rotates {dim} channels of each head, but needs whole pairs. "
            "Choose another model."
        )
    return PositionEncoding(Rope.parse(model.config, dim), dim if dim < model.head_dim else None, interleaved)


def alibi(model: DecoderConfig, *, max_bias: float = 8, scale: float = 1) -> PositionEncoding:
    """Slopes fall geometrically to `2 ** -max_bias`. Heads past a power of two take values in between."""
    regular = 1 << model.num_heads.bit_length() - 1
    steps = [*range(2, 2 * regular + 1, 2), *range(1, 2 * regular, 2)][: model.num_heads]
    return PositionEncoding(slopes=tuple(scale * 2 ** (-max_bias * step / (2 * regular)) for step in steps))


def embed_positions(path: str, model: DecoderConfig, *, offset: int = 0) -> Tensor:
    """Learned position embeddings. Position 0 is row `offset` of the table."""
    rows = model.config.integer("max_position_embeddings", high=MAX_LEARNED_POSITIONS) + offset
    if model.config.max_positions > rows - offset:
        raise model.config.unsupported("rope_scaling", "scaling a table of positions")
    table = Weight(f"{path}.weight", (rows, model.hidden_size))
    return EmbedPositions(table.rows(range(offset, rows)) if offset else table)


class QKV(NamedTuple):
    queries: LinearWeights
    keys: LinearWeights
    values: LinearWeights


class AttentionOptions(TypedDict, total=False):
    """As in `ops.Attention`."""

    soft_cap: float | None
    sinks: Weight
    query_norm: NormWeights
    key_norm: NormWeights


def separate_qkv(path: str, model: DecoderConfig, *, bias: bool = False) -> QKV:
    counts = {"q": model.num_heads, "k": model.num_kv_heads, "v": model.num_kv_heads}
    return QKV._make(
        linear_weights(f"{path}.{part}_proj", model.hidden_size, heads * model.head_dim, bias=bias)
        for part, heads in counts.items()
    )


def gated_qkv(path: str, model: DecoderConfig, *, bias: bool = False) -> tuple[QKV, LinearWeights]:
    """`separate_qkv` and an output gate, where `q_proj` holds each head's query and then that head's gate."""
    dim, width = model.head_dim, model.num_heads * model.head_dim
    both = linear_weights(f"{path}.q_proj", model.hidden_size, 2 * width, bias=bias)
    queries, gate = (
        select_outputs(both, [head + row for head in range(first, 2 * width, 2 * dim) for row in range(dim)])
        for first in (0, dim)
    )
    return separate_qkv(path, model, bias=bias)._replace(queries=queries), gate


def stacked_qkv(path: str, model: DecoderConfig, *, bias: bool = False, transposed: bool = False) -> QKV:
    """One matrix: all the queries, then the keys, then the values."""
    q, kv = model.num_heads * model.head_dim, model.num_kv_heads * model.head_dim
    whole = linear_weights(path, model.hidden_size, q + 2 * kv, bias=bias, transposed=transposed)
    return QKV._make(
        select_outputs(whole, range(*span)) for span in ((0, q), (q, q + kv), (q + kv, q + 2 * kv))
    )


def grouped_qkv(path: str, model: DecoderConfig, *, bias: bool = False) -> QKV:
    """One matrix: for each key head, the queries that share it, then its key, then its value."""
    dim, q = model.head_dim, model.num_heads // model.num_kv_heads * model.head_dim
    groups = range(0, model.num_kv_heads * (q + 2 * dim), q + 2 * dim)
    whole = linear_weights(path, model.hidden_size, groups.stop, bias=bias)
    return QKV._make(
        select_outputs(whole, [group + row for group in groups for row in range(*span)])
        for span in ((0, q), (q, q + dim), (q + dim, q + 2 * dim))
    )


def o_proj(path: str, model: DecoderConfig, *, bias: bool = False, transposed: bool = False) -> LinearWeights:
    inputs = model.num_heads * model.head_dim
    return linear_weights(path, inputs, model.hidden_size, bias=bias, transposed=transposed)


def attention(
    x: Tensor,
    qkv: QKV,
    out: LinearWeights,
    layer: DecoderLayer,
    positions: PositionEncoding,
    *,
    scale: float | None = None,
    limit: float | None = None,
    gate: LinearWeights | None = None,
    query_scale: QueryScale | None = None,
    **options: Unpack[AttentionOptions],
) -> Tensor:
    """`limit` clamps Q, K and V. With a `gate`, heads are multiplied by `sigmoid(gate(x))` before `out`.

    The gate has an output for each channel, or for each head.
    """
    dim = layer.model.head_dim
    if positions.interleaved:
        q, k = (_deinterleaved(part, dim, positions.rotary_dim or dim) for part in (qkv.queries, qkv.keys))
        qkv = qkv._replace(queries=q, keys=k)
    queries, keys, values = (Clamp(linear(x, part), limit) if limit else linear(x, part) for part in qkv)
    attend = partial(TemperedAttention, query_scale=query_scale) if query_scale else Attention
    attended = attend(
        queries,
        keys,
        values,
        dim,
        scale or dim**-0.5,
        positions.rope,
        positions.rotary_dim,
        layer.window,
        positions.slopes,
        **options,
    )
    if not gate:
        return linear(attended, out)
    opening = Activation(linear(x, gate), "sigmoid")
    return linear(attended * (opening if opening.width == attended.width else Repeat(opening, dim)), out)


def _deinterleaved(heads: LinearWeights, head_dim: int, rotary_dim: int) -> LinearWeights:
    """Permutes interleaved RoPE pairs into halves. Done to both queries and keys, it changes no score."""
    order = [*range(0, rotary_dim, 2), *range(1, rotary_dim, 2), *range(rotary_dim, head_dim)]
    starts = range(0, heads.weight.shape[0], head_dim)
    return select_outputs(heads, [start + index for start in starts for index in order])


def mlp(
    x: Tensor, up: str, down: str, model: DecoderConfig, *, bias: bool = True, transposed: bool = False
) -> Tensor:
    hidden, inner = model.hidden_size, model.intermediate_size
    first = linear_weights(up, hidden, inner, bias=bias, transposed=transposed)
    second = linear_weights(down, inner, hidden, bias=bias, transposed=transposed)
    return linear(Activation(linear(x, first), model.activation), second)


def gated_mlp(x: Tensor, weights: MLPWeights, model: DecoderConfig) -> Tensor:
    return linear(Activation(linear(x, weights.gate), model.activation) * linear(x, weights.up), weights.down)


def separate_gate_up(
    path: str,
    model: DecoderConfig,
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    *,
    bias: bool = False,
) -> MLPWeights:
    gate, up, down = (f"{path}.{name}" for name in names)
    hidden, inner = model.hidden_size, model.intermediate_size
    return MLPWeights(
        linear_weights(gate, hidden, inner, bias=bias),
        linear_weights(up, hidden, inner, bias=bias),
        linear_weights(down, inner, hidden, bias=bias),
    )


def stacked_gate_up(gate_up: str, down: str, model: DecoderConfig, *, bias: bool = False) -> MLPWeights:
    """One matrix: the gate's rows, then those of `up`."""
    hidden, inner = model.hidden_size, model.intermediate_size
    whole = linear_weights(gate_up, hidden, 2 * inner, bias=bias)
    gate, up = select_outputs(whole, range(inner)), select_outputs(whole, range(inner, 2 * inner))
    return MLPWeights(gate, up, linear_weights(down, inner, hidden, bias=bias))


def expert_counts(model: DecoderConfig) -> tuple[int, int]:
    """The number of experts in a layer, and the top k."""
    most = min(MAX_EXPERTS, MAX_EXPERTS_IN_ALL // len(model.windows))
    experts = model.config.integer("num_local_experts", high=most)
    return experts, model.config.integer("num_experts_per_tok", high=experts)
