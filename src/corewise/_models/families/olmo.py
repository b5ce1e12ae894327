"""Olmo 2 and 3: a norm after each block instead of before it, and Q and K normed over all heads together.

Olmo 3 has a sliding window in three layers of four. Those keep plain RoPE when the others get YaRN.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from corewise._checkpoints import PretrainedConfig
from corewise._checks import ConfigReader
from corewise._models.families import blocks, llama
from corewise._models.families.blocks import PositionEncoding, linear, rms_norm
from corewise._models.families.decoder import DecoderConfig, DecoderLayer, sliding_layers
from corewise._models.families.family import Family, sizes
from corewise._models.graph.ops import Attention, Concat, Embed, Linear, Norm, NormWeights, Slice, Tensor
from corewise._models.graph.views import Weight


def attention(x: Tensor, layer: DecoderLayer, positions: PositionEncoding) -> Tensor:
    model, path, bias = layer.model, f"{layer}.self_attn", layer.model.config.flag("attention_bias", False)
    qkv = Concat(tuple(linear(x, part) for part in blocks.separate_qkv(path, model, bias=bias)))  # one matmul
    q, k, v = (Slice(qkv, *ends) for ends in pairwise(accumulate((p.width for p in qkv.parts), initial=0)))
    queries = Norm(q, NormWeights(Weight(f"{path}.q_norm.weight", (q.width,)), model.norm_eps))
    keys = Norm(k, NormWeights(Weight(f"{path}.k_norm.weight", (k.width,)), model.norm_eps))
    dim = model.head_dim
    attended = Attention(queries, keys, v, dim, dim**-0.5, positions.rope, window=layer.window)
    return linear(attended, blocks.o_proj(f"{path}.o_proj", model, bias=bias))


def stack(model: DecoderConfig, positions: Sequence[PositionEncoding]) -> Tensor:
    embedding, head = blocks.embedding_and_head("model.embed_tokens", "lm_head", model)
    x: Tensor = Embed(embedding)
    for layer in model.layers("model.layers"):
        attended = attention(x, layer, positions[layer.index])
        x = x + rms_norm(attended, f"{layer}.post_attention_layernorm", model)
        x = x + rms_norm(llama.mlp(x, layer), f"{layer}.post_feedforward_layernorm", model)
    return Linear(rms_norm(x, "model.norm", model), head)


def olmo2(config: PretrainedConfig) -> Tensor:
    model = DecoderConfig.read(config)
    return stack(model, [blocks.rotary(model)] * len(model.windows))


def olmo3(config: PretrainedConfig) -> Tensor:
    def slides(index: int) -> bool:
        return (index + 1) % 4 > 0

    model = DecoderConfig.read(config, slides=slides)
    local, full = (blocks.rotary(model, settings) for settings in _rope_settings(config))
    is_local = sliding_layers(config, len(model.windows), slides)
    return stack(model, [local if each else full for each in is_local])


def _rope_settings(config: PretrainedConfig) -> list[ConfigReader]:
    """For the sliding layers and the full ones. Where both have one table, they share only its theta."""
    tables = config.section("rope_parameters")
    if set(tables.members) <= {"sliding_attention", "full_attention"}:
        local, full = tables.table("sliding_attention"), tables.table("full_attention")
    else:
        local, full = {"rope_theta": tables.get("rope_theta")}, dict(tables.members)
    changes = {"rope_parameters": local, "rope_scaling": None}, {"rope_parameters": full}
    return [ConfigReader({**config.members, **each}, config.source) for each in changes]


_DEFAULTS = sizes(vocab=50_304, context=2048, hidden=4096, layers=32, heads=32) | {
    "intermediate_size": 11_008
}

OLMO2 = Family(olmo2, _DEFAULTS)
OLMO3 = Family(olmo3, _DEFAULTS | {"rope_theta": 500_000.0, "sliding_window": 4096})
