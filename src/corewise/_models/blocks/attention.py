"""Self-attention, and the three ways in which checkpoints keep its queries, keys and values."""

from typing import NamedTuple, TypedDict, Unpack

from corewise._graph.ops import Attention, Clamp, LinearWeights, NormWeights, Tensor
from corewise._graph.views import Weight
from corewise._models.blocks.decoder import DecoderConfig, DecoderLayer
from corewise._models.blocks.positions import PositionEncoding
from corewise._models.blocks.weights import affine, linear, outputs_of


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
        affine(f"{path}.{part}_proj", model.hidden_size, heads * model.head_dim, bias=bias)
        for part, heads in counts.items()
    )


def stacked_qkv(path: str, model: DecoderConfig, *, bias: bool = False, transposed: bool = False) -> QKV:
    """One matrix: all the queries, then the keys, then the values."""
    q, kv = model.num_heads * model.head_dim, model.num_kv_heads * model.head_dim
    whole = affine(path, model.hidden_size, q + 2 * kv, bias=bias, transposed=transposed)
    return QKV._make(outputs_of(whole, range(*span)) for span in ((0, q), (q, q + kv), (q + kv, q + 2 * kv)))


def grouped_qkv(path: str, model: DecoderConfig, *, bias: bool = False) -> QKV:
    """One matrix: for each key head, the queries that share it, then its key, then its value."""
    dim, q = model.head_dim, model.num_heads // model.num_kv_heads * model.head_dim
    groups = range(0, model.num_kv_heads * (q + 2 * dim), q + 2 * dim)
    whole = affine(path, model.hidden_size, groups.stop, bias=bias)
    return QKV._make(
        outputs_of(whole, [group + row for group in groups for row in range(*span)])
        for span in ((0, q), (q, q + dim), (q + dim, q + 2 * dim))
    )


def output(path: str, model: DecoderConfig, *, bias: bool = False, transposed: bool = False) -> LinearWeights:
    return affine(path, model.num_heads * model.head_dim, model.hidden_size, bias=bias, transposed=transposed)


def attention(
    x: Tensor,
    qkv: QKV,
    out: LinearWeights,
    layer: DecoderLayer,
    positions: PositionEncoding,
    *,
    scale: float | None = None,
    limit: float | None = None,
    **options: Unpack[AttentionOptions],
) -> Tensor:
    """Queries, keys and values are held within ± `limit`."""
    dim = layer.model.head_dim
    if positions.interleaved:
        turned = (_in_halves(part, dim, positions.rotary_dim or dim) for part in (qkv.queries, qkv.keys))
        qkv = QKV._make((*turned, qkv.values))
    queries, keys, values = (Clamp(linear(x, part), limit) if limit else linear(x, part) for part in qkv)
    mixed = Attention(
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
    return linear(mixed, out)


def _in_halves(heads: LinearWeights, head_dim: int, rotary_dim: int) -> LinearWeights:
    """Moves interleaved pairs to where RoPE expects them. Done to queries and keys alike, it keeps scores."""
    order = [*range(0, rotary_dim, 2), *range(1, rotary_dim, 2), *range(rotary_dim, head_dim)]
    return outputs_of(heads, [head + i for head in range(0, heads.weight.shape[0], head_dim) for i in order])
