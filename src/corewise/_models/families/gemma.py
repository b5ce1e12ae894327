"""Gemma 1 and 2: a scaled embedding and `1 + weight` norms. Gemma 2 adds post-norms, windows and caps."""

from corewise._checkpoints import PretrainedConfig
from corewise._checks import ConfigReader
from corewise._models.families import blocks, llama
from corewise._models.families.decoder import DecoderConfig, DecoderLayer
from corewise._models.families.family import Family, sizes
from corewise._models.graph.ops import Embed, Linear, Norm, NormWeights, SoftCap, Tensor
from corewise._models.graph.views import Weight


def norm_weights(path: str, width: int, model: DecoderConfig) -> NormWeights:
    return NormWeights(Weight(f"{path}.weight", (width,)).plus(1), model.norm_eps)


def stack(model: DecoderConfig, attention: llama.Block, *, post_norms: bool) -> Tensor:
    def norm(x: Tensor, path: str) -> Tensor:
        return Norm(x, norm_weights(path, model.hidden_size, model))

    embedding, head = blocks.embedding_and_head("model.embed_tokens", "lm_head", model)
    x = Embed(embedding) * model.hidden_size**0.5
    for layer in model.layers("model.layers"):
        attended = attention(norm(x, f"{layer}.input_layernorm"), layer)
        if post_norms:
            x = x + norm(attended, f"{layer}.post_attention_layernorm")
            mlp_out = llama.mlp(norm(x, f"{layer}.pre_feedforward_layernorm"), layer)
            x = x + norm(mlp_out, f"{layer}.post_feedforward_layernorm")
        else:
            x = x + attended
            x = x + llama.mlp(norm(x, f"{layer}.post_attention_layernorm"), layer)
    return capped(Linear(norm(x, "model.norm"), head), model.config)


def capped(logits: Tensor, config: PretrainedConfig) -> Tensor:
    return SoftCap(logits, cap) if (cap := _cap(config, "final_logit_softcapping")) else logits


def score_scale(config: PretrainedConfig) -> float:
    return float(config.number("query_pre_attn_scalar", 256, low=1e-3, high=1e9) ** -0.5)


def _cap(config: PretrainedConfig, key: str) -> float | None:
    return config.number(key, low=1e-3, high=1e9) if key in config else None


def _capped_attention(x: Tensor, layer: DecoderLayer) -> Tensor:
    model, path, bias = layer.model, f"{layer}.self_attn", layer.model.config.flag("attention_bias", False)
    qkv, out = blocks.separate_qkv(path, model, bias=bias), blocks.o_proj(f"{path}.o_proj", model, bias=bias)
    scale, cap = score_scale(model.config), _cap(model.config, "attn_logit_softcapping")
    return blocks.attention(x, qkv, out, layer, blocks.rotary(model), scale=scale, soft_cap=cap)


def gemma(config: PretrainedConfig) -> Tensor:
    return stack(DecoderConfig.read(config), llama.attention, post_norms=False)


def gemma2(config: PretrainedConfig) -> Tensor:
    model = DecoderConfig.read(config, slides=lambda index: index % 2 == 0)
    return stack(model, _capped_attention, post_norms=True)


def _with_tanh_gelu(config: ConfigReader) -> ConfigReader:
    """The first releases say `gelu`, but were trained with its approximation."""
    corrected = {"hidden_act": "gelu_pytorch_tanh"} if config.get("hidden_act") == "gelu" else {}
    return ConfigReader({**config.members, **corrected}, config.source)


SHARED_DEFAULTS = {"head_dim": 256, "hidden_act": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6}
SHARED_DEFAULTS |= {"tie_word_embeddings": True}
GEMMA2_DEFAULTS = sizes(vocab=256_000, context=8192, hidden=2304, layers=26, heads=8) | SHARED_DEFAULTS
GEMMA2_DEFAULTS |= {"intermediate_size": 9216, "num_key_value_heads": 4, "sliding_window": 4096}

GEMMA = Family(
    gemma,
    sizes(vocab=256_000, context=8192, hidden=3072, layers=28, heads=16)
    | SHARED_DEFAULTS
    | {"intermediate_size": 24_576, "num_key_value_heads": 16},
    prepare=_with_tanh_gelu,
)
GEMMA2 = Family(
    gemma2,
    GEMMA2_DEFAULTS | {"final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0},
    {"hidden_act": "hidden_activation"},
    prepare=_with_tanh_gelu,
)
