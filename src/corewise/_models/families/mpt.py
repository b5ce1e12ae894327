"""MPT: ALiBi, no biases, and an optional limit on queries, keys and values."""

from dataclasses import replace

from corewise._checkpoints import PretrainedConfig
from corewise._models.families import blocks
from corewise._models.families.blocks import layer_norm
from corewise._models.families.decoder import DecoderConfig, DecoderLayer
from corewise._models.families.family import Family, sizes
from corewise._models.graph.ops import Embed, Linear, Tensor


def attention(x: Tensor, layer: DecoderLayer) -> Tensor:
    model, settings = layer.model, layer.model.config.section("attn_config")
    qkv, out = blocks.stacked_qkv(f"{layer}.attn.Wqkv", model), blocks.o_proj(f"{layer}.attn.out_proj", model)
    positions = blocks.alibi(model, max_bias=settings.number("alibi_bias_max", 8, low=0, high=64))
    scale = settings.number("softmax_scale", model.head_dim**-0.5, low=1e-6, high=1e3)
    limit = settings.number("clip_qkv", 0, low=0, high=1e9)
    return blocks.attention(x, qkv, out, layer, positions, scale=scale, limit=limit)


def forward(config: PretrainedConfig) -> Tensor:
    _refuse_variants(config)
    model = DecoderConfig.read(config, activation="gelu")
    if "expansion_ratio" in config:
        ratio = config.number("expansion_ratio", low=1, high=8)
        model = replace(model, intermediate_size=int(ratio * model.hidden_size))
    embedding, head = blocks.embedding_and_head("transformer.wte", "lm_head", model)
    x: Tensor = Embed(embedding)
    for layer in model.layers("transformer.blocks"):
        x = x + attention(layer_norm(x, f"{layer}.norm_1", model, bias=False), layer)
        normed = layer_norm(x, f"{layer}.norm_2", model, bias=False)
        x = x + blocks.mlp(normed, f"{layer}.ffn.up_proj", f"{layer}.ffn.down_proj", model, bias=False)
    return Linear(layer_norm(x, "transformer.norm_f", model, bias=False), head)


def _refuse_variants(config: PretrainedConfig) -> None:
    """MPT's own code has many more settings than its published models use."""
    config.require("no_bias", True, "biases in this family")
    for key in ("logit_scale", "final_logit_softcapping", "block_overrides"):
        config.require(key, None, "it in this family")
    if config.text("norm_type", "layernorm") not in ("layernorm", "low_precision_layernorm"):
        raise config.unsupported("norm_type", "other norms than LayerNorm in this family")
    for section, plain in _PLAIN.items():
        for key, value in plain.items():
            config.section(section).require(key, value, "that variant of this family")


_PLAIN: dict[str, dict[str, object]] = {
    "attn_config": {"attn_type": "multihead_attention", "alibi": True, "sliding_window_size": -1}
    | dict.fromkeys(("prefix_lm", "qk_ln", "qk_gn", "rope"), False)
    | {"attn_logit_softcapping": None},
    "ffn_config": {"ffn_type": "mptmlp", "ffn_act_fn": {"name": "gelu", "approximate": "none"}},
}

MPT = Family(
    forward,
    sizes(vocab=50_368, context=2048, hidden=2048, layers=24, heads=16) | {"tie_word_embeddings": True},
    {
        "max_position_embeddings": "max_seq_len",
        "hidden_size": "d_model",
        "num_hidden_layers": "n_layers",
        "num_attention_heads": "n_heads",
        "rms_norm_eps": "layer_norm_epsilon",
    },
    prefixes=(("transformer.", ""),),
)
