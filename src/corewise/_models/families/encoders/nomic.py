"""Nomic Embed 1 and 1.5: BERT with RoPE, SwiGLU and no biases."""

from corewise._checkpoints import PretrainedConfig
from corewise._checks import ConfigReader
from corewise._models.families import blocks
from corewise._models.families.decoder import DecoderConfig
from corewise._models.families.encoders import bert
from corewise._models.families.encoders.family import EncoderFamily, attention, layer_norm, rope_angles
from corewise._models.families.family import sizes
from corewise._models.graph.ops import Tensor

_FIXED = {
    **dict.fromkeys(("causal", "prenorm", "parallel_block", "use_rms_norm", "rotary_emb_interleaved"), False),
    **dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), False),
    "activation_function": "swiglu",
    "rotary_emb_fraction": 1.0,
    "rotary_emb_scale_base": None,
    "moe_every_n_layers": 0,
}


def forward(config: PretrainedConfig) -> Tensor:
    for key, value in _FIXED.items():
        config.require(key, value, "any other value in this family")
    model = DecoderConfig.read(config)
    x, angles = layer_norm(bert.embeddings(model, has_positions=False), "emb_ln", model), rope_angles(model)
    for layer in model.layers("encoder.layers"):
        attended = attention(x, blocks.stacked_qkv(f"{layer}.attn.Wqkv", model), model, angles=angles)
        attended = blocks.linear(attended, blocks.o_proj(f"{layer}.attn.out_proj", model))
        x = layer_norm(x + attended, f"{layer}.norm1", model)
        weights = blocks.separate_gate_up(f"{layer}.mlp", model, ("fc12", "fc11", "fc2"))
        x = layer_norm(x + blocks.gated_mlp(x, weights, model), f"{layer}.norm2", model)
    return x


def _with_trained_context(config: ConfigReader) -> ConfigReader:
    """`n_positions` counts on a dynamic scaling of RoPE, which changes nothing within the trained length."""
    trained = {"max_position_embeddings": config.get("max_trained_positions", 2048)}
    trained["rms_norm_eps"] = config.get("layer_norm_eps", 1e-12)  # transformers' name for it
    return ConfigReader({**trained, **config.members}, config.source)


NOMIC_BERT = EncoderFamily(
    forward,
    sizes(vocab=30_528, context=2048, hidden=768, layers=12, heads=12)
    | {"intermediate_size": 3072, "rms_norm_eps": 1e-12, "rope_theta": 1000.0, "type_vocab_size": 2},
    {"hidden_size": "n_embd", "intermediate_size": "n_inner", "num_hidden_layers": "n_layer"}
    | {
        "num_attention_heads": "n_head",
        "rms_norm_eps": "layer_norm_epsilon",
        "rope_theta": "rotary_emb_base",
    },
    prepare=_with_trained_context,
    prefixes=(("", "bert."), ("", "nomic_bert.")),
    unused=bert.BERT.unused,
)
