"""ChatGLM2, ChatGLM3 and GLM-4 as their own code keeps them: `glm` under other names, with stacked QKV."""

from corewise._checkpoints import PretrainedConfig
from corewise._checks import ConfigReader
from corewise._models.families import blocks
from corewise._models.families.blocks import rms_norm
from corewise._models.families.decoder import DecoderConfig
from corewise._models.families.family import Family, sizes
from corewise._models.graph.ops import Embed, Linear, Tensor


def forward(config: PretrainedConfig) -> Tensor:
    config.require("position_encoding_2d", None, "the first ChatGLM")
    config.require("pre_seq_len", None, "a tuned prefix")
    config.require("rmsnorm", True, "LayerNorm in this family")
    config.require("post_layer_norm", True, "leaving out the final norm")
    config.require("apply_residual_connection_post_layernorm", False, "normed residuals in this family")
    model, bias = DecoderConfig.read(config, activation="silu"), config.flag("add_bias_linear", False)
    qkv_bias = bias or config.flag("add_qkv_bias", False)
    split = blocks.stacked_qkv if config.flag("multi_query_attention", False) else blocks.grouped_qkv
    positions = blocks.partly_rotary(model, model.head_dim // 2, interleaved=True)

    embedding, head = blocks.embedding_and_head(_EMBEDDING, "transformer.output_layer", model)
    x: Tensor = Embed(embedding)
    for layer in model.layers("transformer.encoder.layers"):
        qkv = split(f"{layer}.self_attention.query_key_value", model, bias=qkv_bias)
        out = blocks.o_proj(f"{layer}.self_attention.dense", model, bias=bias)
        x = x + blocks.attention(rms_norm(x, f"{layer}.input_layernorm", model), qkv, out, layer, positions)
        mlp = blocks.stacked_gate_up(
            f"{layer}.mlp.dense_h_to_4h", f"{layer}.mlp.dense_4h_to_h", model, bias=bias
        )
        x = x + blocks.gated_mlp(rms_norm(x, f"{layer}.post_attention_layernorm", model), mlp, model)
    return Linear(rms_norm(x, "transformer.encoder.final_layernorm", model), head)


def _prepare(config: ConfigReader) -> ConfigReader:
    """`rope_ratio` multiplies theta, except in ChatGLM2-32K, whose code divides positions by it instead."""
    ratio = config.number("rope_ratio", 1, low=1e-3, high=1e6)
    members = dict(config.members)
    if 1 < ratio <= 16 and config.get("padded_vocab_size") == 65_024:  # ChatGLM3's ratios begin at 50
        members["rope_scaling"] = {"rope_type": "linear", "factor": ratio}
    elif "rope_ratio" in config:
        members["rope_theta"] = 10_000 * ratio
    is_grouped = config.flag("multi_query_attention", False)
    members["multi_query_group_num"] = config.get("multi_query_group_num", 1) if is_grouped else None
    return ConfigReader(members, config.source)


_EMBEDDING = "transformer.embedding.word_embeddings"

CHATGLM = Family(
    forward,
    sizes(vocab=65_024, context=2048, hidden=4096, layers=28, heads=32)
    | {"intermediate_size": 13_696, "head_dim": 128},
    {
        "vocab_size": "padded_vocab_size",
        "max_position_embeddings": "seq_length",
        "intermediate_size": "ffn_hidden_size",
        "num_hidden_layers": "num_layers",
        "num_key_value_heads": "multi_query_group_num",
        "head_dim": "kv_channels",
        "rms_norm_eps": "layernorm_epsilon",
    },
    _prepare,
    prefixes=(("transformer.", ""),),
)
