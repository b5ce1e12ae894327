"""Gemma 3's text model: Gemma 2 with norms on queries and keys, and a second RoPE for the sliding layers."""

from dataclasses import replace

from corewise._checkpoints import PretrainedConfig
from corewise._checks import ConfigReader
from corewise._models.families import blocks, gemma
from corewise._models.families.decoder import MAX_LAYERS, DecoderConfig, DecoderLayer, sliding_layers
from corewise._models.families.family import Family
from corewise._models.graph.ops import Tensor


def forward(config: PretrainedConfig) -> Tensor:
    config.require("attn_logit_softcapping", None, "a soft cap on scores in this family")
    period, bias = (
        config.integer("sliding_window_pattern", 6, high=MAX_LAYERS),
        config.flag("attention_bias", False),
    )

    def slides(index: int) -> bool:
        return (index + 1) % period > 0

    model, scale = DecoderConfig.read(config, slides=slides), gemma.score_scale(config)
    is_local = sliding_layers(config, len(model.windows), slides)
    local, full = (blocks.rotary(model, settings) for settings in rope_settings(config))

    def attention(x: Tensor, layer: DecoderLayer) -> Tensor:
        path, positions = f"{layer}.self_attn", local if is_local[layer.index] else full
        qkv = blocks.separate_qkv(path, model, bias=bias)
        out = blocks.o_proj(f"{path}.o_proj", model, bias=bias)
        q, k = (gemma.norm_weights(f"{path}.{of}_norm", model.head_dim, model) for of in "qk")
        return blocks.attention(x, qkv, out, layer, positions, scale=scale, query_norm=q, key_norm=k)

    return gemma.stack(model, attention, post_norms=True)


def rope_settings(config: PretrainedConfig) -> tuple[ConfigReader, ConfigReader]:
    """RoPE's settings for the sliding layers and for the full ones. transformers 5 has a table for each."""
    tables = config.section("rope_parameters")
    if not set(tables.members) <= {"sliding_attention", "full_attention"}:
        raise config.invalid("rope_parameters", "a table for sliding_attention and one for full_attention")
    local = {"rope_theta": config.get("rope_local_base_freq"), "rope_scaling": None}
    local["rope_parameters"] = tables.get("sliding_attention")
    full = {"rope_parameters": tables.get("full_attention")}
    return (
        ConfigReader(
            {**config.members, **local}, config.source, spellings={"rope_theta": "rope_local_base_freq"}
        ),
        ConfigReader({**config.members, **full}, config.source),
    )


def _text_part(config: ConfigReader) -> ConfigReader:
    text, tied = config.section("text_config"), config.flag("tie_word_embeddings", True)
    return ConfigReader({**text.members, "tie_word_embeddings": tied}, text.source)


GEMMA3_TEXT = Family(
    forward,
    gemma.GEMMA2_DEFAULTS | {"vocab_size": 262_208, "max_position_embeddings": 131_072, "rope_theta": 1e6},
    {"hidden_act": "hidden_activation", "sliding_window_pattern": "_sliding_window_pattern"},
)
GEMMA3 = replace(
    GEMMA3_TEXT,
    prepare=_text_part,
    prefixes=(("", "language_model."), ("model.", "model.language_model."), ("model.", "language_model.")),
    unused=r"^(model\.)?(vision_tower|multi_modal_projector)\.",
)
