"""OPT: learned positions and ReLU. The 350M is post-norm, and has a narrower embedding."""

from corewise._checkpoints import PretrainedConfig
from corewise._models.families import blocks
from corewise._models.families.blocks import layer_norm, linear, linear_weights
from corewise._models.families.decoder import MAX_HIDDEN_SIZE, DecoderConfig, DecoderLayer
from corewise._models.families.family import Family, sizes
from corewise._models.graph.ops import Embed, Linear, Tensor


def attention(x: Tensor, layer: DecoderLayer) -> Tensor:
    model, bias = layer.model, layer.model.config.flag("enable_bias", True)
    qkv = blocks.separate_qkv(f"{layer}.self_attn", model, bias=bias)
    out = blocks.o_proj(f"{layer}.self_attn.out_proj", model, bias=bias)
    return blocks.attention(x, qkv, out, layer, blocks.NO_POSITIONS)


def mlp(x: Tensor, layer: DecoderLayer) -> Tensor:
    bias = layer.model.config.flag("enable_bias", True)
    return blocks.mlp(x, f"{layer}.fc1", f"{layer}.fc2", layer.model, bias=bias)


def forward(config: PretrainedConfig) -> Tensor:
    config.require("layer_norm_elementwise_affine", True, "norms without gains")
    model, pre_norm = DecoderConfig.read(config), config.flag("do_layer_norm_before", True)
    hidden = model.hidden_size
    width = config.integer("word_embed_proj_dim", hidden, high=MAX_HIDDEN_SIZE)
    embedding, head = blocks.embedding_and_head("model.decoder.embed_tokens", "lm_head", model, width)
    x: Tensor = Embed(embedding)
    if width != hidden:
        x = linear(x, linear_weights("model.decoder.project_in", width, hidden))
    x = blocks.embed_positions("model.decoder.embed_positions", model, offset=2) + x
    for layer in model.layers("model.decoder.layers"):
        for block, norm in ((attention, f"{layer}.self_attn_layer_norm"), (mlp, f"{layer}.final_layer_norm")):
            if pre_norm:
                x = x + block(layer_norm(x, norm, model), layer)
            else:
                x = layer_norm(x + block(x, layer), norm, model)
    if pre_norm and not config.flag("_remove_final_layer_norm", False):
        x = layer_norm(x, "model.decoder.final_layer_norm", model)
    if width != hidden:
        x = linear(x, linear_weights("model.decoder.project_out", hidden, width))
    return Linear(x, head)


OPT = Family(
    forward,
    sizes(vocab=50_272, context=2048, hidden=768, layers=12, heads=12)
    | {"intermediate_size": 3072, "hidden_act": "relu", "tie_word_embeddings": True},
    {"intermediate_size": "ffn_dim", "hidden_act": "activation_function"},
)
