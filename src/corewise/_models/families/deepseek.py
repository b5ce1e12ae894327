"""DeepSeek V2, V3 and R1, and GLM-4.7-Flash: latent attention, and a mixture with shared experts."""

from dataclasses import replace
from functools import partial

from corewise._checkpoints import PretrainedConfig
from corewise._checkpoints.rope import score_gain
from corewise._models.families import blocks, experts, glm4_moe, llama
from corewise._models.families.blocks import linear, linear_weights, select_outputs
from corewise._models.families.decoder import (
    MAX_CHANNELS,
    MAX_HEAD_DIM,
    MAX_HIDDEN_SIZE,
    DecoderConfig,
    DecoderLayer,
)
from corewise._models.families.family import Family, sizes
from corewise._models.graph.ops import LinearWeights, Norm, NormWeights, Tensor
from corewise._models.graph.ops.latent_attention import HeadWeights, LatentAttention
from corewise._models.graph.views import Weight

_MAX_HEADS_IN_ALL = 2**16

_LATENT_EPS = 1e-6
"""transformers gives the two low-rank norms this, whatever `rms_norm_eps` is."""


def attention(x: Tensor, layer: DecoderLayer) -> Tensor:
    """`head_dim` is the part of a head that RoPE rotates."""
    model, config, path = layer.model, layer.model.config, f"{layer}.self_attn"
    rank, nope, _ = _dims(model)
    bias, source, name = config.flag("attention_bias", False), x, "q_proj"
    if query_rank := config.integer("q_lora_rank", 0, low=0, high=MAX_HIDDEN_SIZE):
        down = linear(x, linear_weights(f"{path}.q_a_proj", x.width, query_rank, bias=bias))
        source, name = Norm(down, _norm_weights(f"{path}.q_a_layernorm", query_rank)), "q_b_proj"
    query = linear_weights(f"{path}.{name}", source.width, model.num_heads * (nope + model.head_dim))
    compressor = linear_weights(f"{path}.kv_a_proj_with_mqa", x.width, rank + model.head_dim, bias=bias)
    rope = blocks.rotary(model).rope
    assert rope
    attended = LatentAttention(
        linear(source, _with_rope_halves(query, nope, model)),
        linear(x, _with_rope_halves(compressor, rank, model)),
        _norm_weights(f"{path}.kv_a_layernorm", rank),
        _head_weights(path, model),
        (nope + model.head_dim) ** -0.5 * score_gain(config),
        rope,
    )
    return linear(attended, linear_weights(f"{path}.o_proj", attended.width, x.width, bias=bias))


def _norm_weights(path: str, width: int) -> NormWeights:
    return NormWeights(Weight(f"{path}.weight", (width,)), _LATENT_EPS)


def _with_rope_halves(heads: LinearWeights, plain: int, model: DecoderConfig) -> LinearWeights:
    """Each head has `plain` rows and then those for RoPE, whose interleaved pairs become halves."""
    if not model.config.flag("rope_interleave", True):
        return heads
    size = plain + model.head_dim
    order = [*range(plain), *range(plain, size, 2), *range(plain + 1, size, 2)]
    starts = range(0, heads.weight.shape[0], size)
    return select_outputs(heads, [start + row for start in starts for row in order])


def _dims(model: DecoderConfig) -> list[int]:
    """Of the latent, of a key without its RoPE channels, and of a value."""
    layers = model.config.integer("num_hidden_layers", high=_MAX_HEADS_IN_ALL // model.num_heads)
    most = min(MAX_HEAD_DIM, MAX_CHANNELS // (layers * model.num_heads))
    return [
        model.config.integer(key, high=most) for key in ("kv_lora_rank", "qk_nope_head_dim", "v_head_dim")
    ]


def _head_weights(path: str, model: DecoderConfig) -> tuple[HeadWeights, ...]:
    (rank, nope, value_dim), heads = _dims(model), model.num_heads
    if model.config.flag("split_kv_b_proj", False):  # a GGUF's W_UK is transposed before it is quantized
        key_ups = Weight(f"{path}.k_b_proj.weight", (heads, rank, nope))
        value_ups = Weight(f"{path}.v_b_proj.weight", (heads, value_dim, rank))
        return tuple(HeadWeights(key_ups.at(head), value_ups.at(head)) for head in range(heads))
    size = nope + value_dim
    both = Weight(f"{path}.kv_b_proj.weight", (heads * size, rank))
    return tuple(
        HeadWeights(both.block(start, start + nope).transposed(), both.block(start + nope, start + size))
        for start in range(0, heads * size, size)
    )


def _is_dense(layer: DecoderLayer) -> bool:
    config, layers = layer.model.config, len(layer.model.windows)
    config.require("moe_layer_freq", 1, "dense layers between those with experts")
    if (kinds := config.get("mlp_layer_types")) is None:
        return experts.is_leading_dense(layer)
    if not isinstance(kinds, list) or len(kinds) != layers or kinds[layer.index] not in ("dense", "sparse"):
        raise config.invalid("mlp_layer_types", f"dense or sparse for each of the {layers} layers")
    return bool(kinds[layer.index] == "dense")


def _v2_mlp(x: Tensor, layer: DecoderLayer) -> Tensor:
    if _is_dense(layer):
        return llama.mlp(x, layer)
    config, router = layer.model.config, experts.grouped_router(layer.model, "softmax")
    config.require("norm_topk_prob", False, "renormalized experts' weights in this family")
    if config.choice("topk_method", ("greedy", "group_limited_greedy"), "greedy") == "greedy":
        router = router._replace(groups=1, top_groups=1)
    return experts.deepseek(x, layer, router)


def _v3_mlp(x: Tensor, layer: DecoderLayer) -> Tensor:
    layer.model.config.require("topk_method", "noaux_tc", "another choice of experts in this family")
    return llama.mlp(x, layer) if _is_dense(layer) else experts.deepseek(x, layer)


def deepseek_v2(config: PretrainedConfig) -> Tensor:
    config.require("rope_interleave", True, "RoPE by halves in this family")
    return llama.stack(DecoderConfig.read(config), attention, _v2_mlp)


def deepseek_v3(config: PretrainedConfig) -> Tensor:
    return llama.stack(DecoderConfig.read(config), attention, _v3_mlp)


_LATENT = {"kv_lora_rank": 512, "q_lora_rank": 1536}
_LATENT |= {"qk_nope_head_dim": 128, "head_dim": 64, "v_head_dim": 128}
_SPELLINGS = {"head_dim": "qk_rope_head_dim", "num_local_experts": "n_routed_experts"}

DEEPSEEK_V2 = Family(
    deepseek_v2,
    sizes(vocab=102_400, context=2048, hidden=4096, layers=32, heads=32)
    | _LATENT
    | {"intermediate_size": 11_008, "moe_intermediate_size": 1407, "rms_norm_eps": 1e-6}
    | {"num_local_experts": 64, "n_shared_experts": 2},
    _SPELLINGS,
)
DEEPSEEK_V3 = Family(
    deepseek_v3,
    sizes(vocab=129_280, context=4096, hidden=7168, layers=61, heads=128)
    | _LATENT
    | {"intermediate_size": 18_432, "moe_intermediate_size": 2048, "rms_norm_eps": 1e-6}
    | {"num_local_experts": 256, "num_experts_per_tok": 8, "n_shared_experts": 1, "first_k_dense_replace": 3}
    | {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "norm_topk_prob": True}
    | {"num_nextn_predict_layers": 1},
    _SPELLINGS | {"num_nextn_predict_layers": "num_mtp_layers"},
    mtp=partial(glm4_moe.mtp_head, attention=attention),
)
GLM4_MOE_LITE = replace(
    DEEPSEEK_V3,
    defaults=dict(DEEPSEEK_V3.defaults)
    | sizes(vocab=154_880, context=202_752, hidden=2048, layers=47, heads=20)
    | {"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256}
    | {"intermediate_size": 10_240, "moe_intermediate_size": 1536, "rms_norm_eps": 1e-5}
    | {"num_local_experts": 64, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1}
    | {"routed_scaling_factor": 1.8, "first_k_dense_replace": 1},
)
