"""GPT-2: learned positions, LayerNorm, a plain MLP, and matrices stored transposed."""

from corewise._checkpoints import PretrainedConfig
from corewise._models.families import blocks
from corewise._models.families.blocks import layer_norm
from corewise._models.families.decoder import DecoderConfig, DecoderLayer
from corewise._models.families.family import Family, sizes
from corewise._models.graph.ops import Embed, Linear, Tensor


def attention(x: Tensor, layer: DecoderLayer) -> Tensor:
    model, config = layer.model, layer.model.config
    scale = model.head_dim**-0.5 if config.flag("scale_attn_weights", True) else 1.0
    if config.flag("scale_attn_by_inverse_layer_idx", False):
        scale /= layer.index + 1
    qkv = blocks.stacked_qkv(f"{layer}.attn.c_attn", model, bias=True, transposed=True)
    out = blocks.o_proj(f"{layer}.attn.c_proj", model, bias=True, transposed=True)
    return blocks.attention(x, qkv, out, layer, blocks.NO_POSITIONS, scale=scale)


def forward(config: PretrainedConfig) -> Tensor:
    config.require("add_cross_attention", False, "cross-attention")
    model = DecoderConfig.read(config)
    embedding, head = blocks.embedding_and_head("transformer.wte", "lm_head", model)
    x = Embed(embedding) + blocks.embed_positions("transformer.wpe", model)
    for layer in model.layers("transformer.h"):
        x = x + attention(layer_norm(x, f"{layer}.ln_1", model), layer)
        normed = layer_norm(x, f"{layer}.ln_2", model)
        x = x + blocks.mlp(normed, f"{layer}.mlp.c_fc", f"{layer}.mlp.c_proj", model, transposed=True)
    return Linear(layer_norm(x, "transformer.ln_f", model), head)


GPT2 = Family(
    forward,
    sizes(vocab=50_257, context=1024, hidden=768, layers=12, heads=12)
    | {"hidden_act": "gelu_new", "tie_word_embeddings": True},
    {
        "max_position_embeddings": "n_positions",
        "hidden_size": "n_embd",
        "intermediate_size": "n_inner",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "hidden_act": "activation_function",
        "rms_norm_eps": "layer_norm_epsilon",
    },
    prefixes=(("transformer.", ""),),
    unused=r"\.attn\.(masked_)?bias$",
)
