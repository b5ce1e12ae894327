"""SmolLM3: Llama with no position encoding in every fourth layer."""

from corewise._checkpoints import PretrainedConfig
from corewise._models.families import blocks, llama
from corewise._models.families.decoder import MAX_LAYERS, DecoderConfig, DecoderLayer, per_layer
from corewise._models.families.family import Family, sizes
from corewise._models.graph.ops import Tensor


def rotary_layers(config: PretrainedConfig) -> list[bool]:
    """Despite its name, `no_rope_layers` has a 1 for each layer that has RoPE."""
    if "no_rope_layers" in config:
        return [bool(flag) for flag in per_layer(config, "no_rope_layers", low=0, high=1)]
    period = config.integer("no_rope_layer_interval", 4, high=MAX_LAYERS)
    return [(index + 1) % period > 0 for index in range(config.integer("num_hidden_layers", high=MAX_LAYERS))]


def forward(config: PretrainedConfig) -> Tensor:
    has_rope = rotary_layers(config)
    model = DecoderConfig.read(config, slides=lambda index: not has_rope[index])
    rope = blocks.rotary(model)

    def attention(x: Tensor, layer: DecoderLayer) -> Tensor:
        return llama.attention(x, layer, rope if has_rope[layer.index] else blocks.NO_POSITIONS)

    return llama.stack(model, attention)


SMOLLM3 = Family(
    forward,
    sizes(vocab=128_256, context=32_768, hidden=2048, layers=36, heads=16)
    | {"intermediate_size": 11_008, "num_key_value_heads": 4, "rms_norm_eps": 1e-6, "rope_theta": 2e6}
    | {"tie_word_embeddings": True, "use_sliding_window": False},
)
