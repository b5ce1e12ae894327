"""Muse Glimmer: gated attention between two norms, with neither window nor RoPE in every fourth layer."""

from dataclasses import replace

from corewise._checkpoints import PretrainedConfig
from corewise._models.families import blocks, llama
from corewise._models.families.blocks import PositionEncoding
from corewise._models.families.decoder import MAX_LAYERS, DecoderConfig, DecoderLayer
from corewise._models.families.family import Family, sizes, text_part
from corewise._models.graph.ops import Embed, Linear, Norm, NormWeights, SoftCap, Tensor
from corewise._models.graph.views import Weight


def attention(x: Tensor, layer: DecoderLayer, positions: PositionEncoding) -> Tensor:
    model, config, path = layer.model, layer.model.config, f"{layer}.self_attn"
    dim, bias = model.head_dim, config.flag("attention_bias", False)
    qkv, out = blocks.separate_qkv(path, model, bias=bias), blocks.o_proj(f"{path}.o_proj", model, bias=bias)
    gate = blocks.linear_weights(f"{path}.gate_proj", model.hidden_size, model.num_heads * dim)
    q = k = NormWeights(None, model.norm_eps, group=dim)
    if config.flag("qk_norm_weights", False):  # as in a GGUF, where they hold `qk_scale_factor`
        q, k = (NormWeights(Weight(f"{path}.{of}_norm.weight", (dim,)), model.norm_eps) for of in "qk")
    scale = config.number("qk_scale_factor", low=1e-3, high=1e3) * dim**-0.5
    return blocks.attention(x, qkv, out, layer, positions, scale=scale, gate=gate, query_norm=q, key_norm=k)


def forward(config: PretrainedConfig) -> Tensor:
    layers = config.integer("num_hidden_layers", high=MAX_LAYERS)
    is_local = [(layers - 1 - index) % 4 > 0 for index in range(layers)]
    model = DecoderConfig.read(config, slides=lambda index: is_local[index])
    positions, post_eps = _positions(model, is_local), config.number("post_norm_eps", low=1e-30, high=1)

    def norm(x: Tensor, path: str, eps: float = model.norm_eps) -> Tensor:
        return Norm(x, NormWeights(Weight(f"{path}.weight", (model.hidden_size,)).plus(1), eps))

    embedding, head = blocks.embedding_and_head("model.embed_tokens", "lm_head", model)
    x: Tensor = Norm(Embed(embedding), NormWeights(None, model.norm_eps, group=model.hidden_size))
    for layer in model.layers("model.layers"):
        attended = attention(norm(x, f"{layer}.input_layernorm"), layer, positions[layer.index])
        x = x + norm(attended, f"{layer}.post_attention_layernorm", post_eps)
        mlp_out = llama.mlp(norm(x, f"{layer}.pre_feedforward_layernorm"), layer)
        x = x + norm(mlp_out, f"{layer}.post_feedforward_layernorm", post_eps)
    multiplier = config.number("output_multiplier", low=1e-6, high=1e6)
    logits = Linear(blocks.rms_norm(x, "model.norm", model), head) * multiplier
    cap = config.number("final_logit_softcapping", 0.0, low=0, high=1e9)
    return SoftCap(logits, cap) if cap else logits


def _positions(model: DecoderConfig, has_rope: list[bool]) -> list[PositionEncoding]:
    """`layer_rope_theta` overrides `has_rope`, with 0 for a layer that has none."""
    config, rotary = model.config, blocks.rotary(model)
    if "layer_rope_theta" in config:
        thetas = config.numbers("layer_rope_theta", len(has_rope), low=0, high=1e15)
        if not set(thetas) <= {0, rotary.rope and rotary.rope.theta}:  # transformers would ignore it
            raise config.unsupported("layer_rope_theta", "a layer with a theta other than rope_theta")
        has_rope = list(map(bool, thetas))
    return [rotary if each else blocks.NO_POSITIONS for each in has_rope]


MUSE_GLIMMER_TEXT = Family(
    forward,
    sizes(vocab=202_048, context=131_072, hidden=6656, layers=52, heads=32)
    | {"intermediate_size": 19_968, "num_key_value_heads": 2, "head_dim": 128, "sliding_window": 2048}
    | {"qk_scale_factor": 3.87, "post_norm_eps": 1e-8}
    | {"output_multiplier": 26**-0.5, "final_logit_softcapping": 20.0},
    {"hidden_act": "hidden_activation"},
    prefixes=(("model.", "model.language_model."), ("model.", "")),
    unused=r"^model\.vision_(tower|adapter|projection)\.",
)
MUSE_GLIMMER = replace(MUSE_GLIMMER_TEXT, prepare=text_part)
