"""ModernBERT: pre-norm layers with RoPE and GeGLU, most of which see only a window around each token."""

from corewise._checkpoints import PretrainedConfig
from corewise._checkpoints.rope import MAX_POSITIONS
from corewise._checks import ConfigReader
from corewise._models.families import blocks
from corewise._models.families.decoder import MAX_LAYERS, DecoderConfig, sliding_layers
from corewise._models.families.encoders.family import (
    EncoderFamily,
    attention,
    head_layer,
    layer_norm,
    rope_angles,
    with_members,
)
from corewise._models.families.family import sizes
from corewise._models.graph.ops import Embed, Tensor
from corewise._models.graph.ops.pooling import Pool
from corewise._models.graph.views import Weight


def forward(config: PretrainedConfig) -> Tensor:
    model, period = _read(config), config.integer("global_attn_every_n_layers", 3, high=MAX_LAYERS)
    is_local = sliding_layers(config, len(model.windows), lambda index: index % period > 0)
    radius = config.integer("local_attention", high=MAX_POSITIONS) // 2
    attention_bias, mlp_bias = (config.flag(f"{part}_bias", False) for part in ("attention", "mlp"))
    local = rope_angles(model, _rope_settings(config, "sliding_attention", "local_rope_theta"))
    full = rope_angles(model, _rope_settings(config, "full_attention", "global_rope_theta"))

    table = Weight("embeddings.tok_embeddings.weight", (config.vocab_size, model.hidden_size))
    x = _norm(Embed(table), "embeddings.norm", model)
    for layer in model.layers("layers"):
        angles, reach = (local, radius) if is_local[layer.index] else (full, None)
        normed = _norm(x, f"{layer}.attn_norm", model) if layer.index else x
        qkv = blocks.stacked_qkv(f"{layer}.attn.Wqkv", model, bias=attention_bias)
        attended = attention(normed, qkv, model, angles=angles, before=reach, after=reach)
        x = x + blocks.linear(attended, blocks.o_proj(f"{layer}.attn.Wo", model, bias=attention_bias))
        weights = blocks.stacked_gate_up(f"{layer}.mlp.Wi", f"{layer}.mlp.Wo", model, bias=mlp_bias)
        x = x + blocks.gated_mlp(_norm(x, f"{layer}.mlp_norm", model), weights, model)
    return _norm(x, "final_norm", model)


def classifier(config: PretrainedConfig, x: Tensor) -> Tensor:
    model = _read(with_members(config, hidden_act=config.text("classifier_activation", "gelu")))
    x = Pool(x, "first" if config.choice("classifier_pooling", ("cls", "mean"), "cls") == "cls" else "mean")
    x = head_layer(x, "head.dense", x.width, model.activation, bias=config.flag("classifier_bias", False))
    return head_layer(_norm(x, "head.norm", model), "classifier", 1)


def _read(config: PretrainedConfig) -> DecoderConfig:
    return DecoderConfig.read(with_members(config, layer_types=None, sliding_window=None))


def _norm(x: Tensor, path: str, model: DecoderConfig) -> Tensor:
    return layer_norm(x, path, model, bias=model.config.flag("norm_bias", False))


def _rope_settings(config: PretrainedConfig, kind: str, key: str) -> ConfigReader:
    own = {"rope_theta": config.get(key), "rope_parameters": config.section("rope_parameters").get(kind)}
    return ConfigReader({**config.members, **own}, config.source, spellings={"rope_theta": key})


MODERNBERT = EncoderFamily(
    forward,
    sizes(vocab=50_368, context=8192, hidden=768, layers=22, heads=12)
    | {"intermediate_size": 1152, "hidden_act": "gelu", "rms_norm_eps": 1e-5, "local_attention": 128}
    | {"global_rope_theta": 160_000.0, "local_rope_theta": 10_000.0},
    {"hidden_act": "hidden_activation", "rms_norm_eps": "norm_eps"},
    prefixes=(("", "model."),),
    unused=r"^(head|decoder|classifier)\.",
    classifier=classifier,
)
