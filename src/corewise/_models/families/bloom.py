"""BLOOM: ALiBi, and a norm on the embedding."""

from corewise._checkpoints import PretrainedConfig
from corewise._models.families import blocks
from corewise._models.families.blocks import layer_norm
from corewise._models.families.decoder import DecoderConfig
from corewise._models.families.family import Family, sizes
from corewise._models.graph.ops import Embed, Linear, Tensor


def forward(config: PretrainedConfig) -> Tensor:
    model = DecoderConfig.read(config, activation="gelu_tanh")
    normed_residual = config.flag("apply_residual_connection_post_layernorm", False)
    embedding, head = blocks.embedding_and_head("transformer.word_embeddings", "lm_head", model)
    x = layer_norm(Embed(embedding), "transformer.word_embeddings_layernorm", model)
    for layer in model.layers("transformer.h"):
        qkv = blocks.grouped_qkv(f"{layer}.self_attention.query_key_value", model, bias=True)
        out = blocks.o_proj(f"{layer}.self_attention.dense", model, bias=True)
        normed = layer_norm(x, f"{layer}.input_layernorm", model)
        x = (normed if normed_residual else x) + blocks.attention(
            normed, qkv, out, layer, blocks.alibi(model)
        )
        normed = layer_norm(x, f"{layer}.post_attention_layernorm", model)
        mlp_out = blocks.mlp(normed, f"{layer}.mlp.dense_h_to_4h", f"{layer}.mlp.dense_4h_to_h", model)
        x = (normed if normed_residual else x) + mlp_out
    return Linear(layer_norm(x, "transformer.ln_f", model), head)


BLOOM = Family(
    forward,
    sizes(vocab=250_880, context=2048, hidden=64, layers=2, heads=8) | {"tie_word_embeddings": True},
    {
        "max_position_embeddings": "seq_length",
        "hidden_size": "n_embed",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "rms_norm_eps": "layer_norm_epsilon",
    },
    prefixes=(("transformer.", ""),),
)
