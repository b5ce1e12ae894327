"""GPT-NeoX and Pythia: partial RoPE, and usually parallel attention and MLP."""

from corewise._checkpoints import PretrainedConfig
from corewise._models.families import blocks
from corewise._models.families.blocks import layer_norm
from corewise._models.families.decoder import DecoderConfig
from corewise._models.families.family import Family, sizes
from corewise._models.graph.ops import Embed, Linear, Tensor


def forward(config: PretrainedConfig) -> Tensor:
    model, bias = DecoderConfig.read(config), config.flag("attention_bias", True)
    positions, is_parallel = blocks.partly_rotary(model), config.flag("use_parallel_residual", True)
    embedding, head = blocks.embedding_and_head("gpt_neox.embed_in", "embed_out", model)
    x: Tensor = Embed(embedding)
    for layer in model.layers("gpt_neox.layers"):
        qkv = blocks.grouped_qkv(f"{layer}.attention.query_key_value", model, bias=bias)
        out = blocks.o_proj(f"{layer}.attention.dense", model, bias=bias)
        normed = layer_norm(x, f"{layer}.input_layernorm", model)
        attended = x + blocks.attention(normed, qkv, out, layer, positions)
        normed = layer_norm(x if is_parallel else attended, f"{layer}.post_attention_layernorm", model)
        x = attended + blocks.mlp(normed, f"{layer}.mlp.dense_h_to_4h", f"{layer}.mlp.dense_4h_to_h", model)
    return Linear(layer_norm(x, "gpt_neox.final_layer_norm", model), head)


GPT_NEOX = Family(
    forward,
    sizes(vocab=50_432, context=2048, hidden=6144, layers=44, heads=64)
    | {"intermediate_size": 24_576, "hidden_act": "gelu", "partial_rotary_factor": 0.25},
    {
        "rms_norm_eps": "layer_norm_eps",
        "rope_theta": "rotary_emb_base",
        "partial_rotary_factor": "rotary_pct",
    },
    prefixes=(("gpt_neox.", ""), ("embed_out.", "lm_head.")),
    unused=r"\.attention\.(masked_)?bias$",
)
