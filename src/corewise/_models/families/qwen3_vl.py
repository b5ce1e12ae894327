"""The text model of Qwen3-VL, which is Qwen3 or Qwen3-MoE. Its tower is in `vision`."""

from dataclasses import replace
from typing import Any

from corewise._checks import ConfigReader
from corewise._models.families import qwen3
from corewise._models.families.family import Family, text_part


def _text_part(config: ConfigReader) -> ConfigReader:
    if "text_config" not in config:  # a GGUF's
        return config
    text, vision = text_part(config), config.section("vision_config")
    if not isinstance(layers := vision.get("deepstack_visual_indexes", [8, 16, 24]), list):
        raise vision.invalid("deepstack_visual_indexes", "a list of layers")
    # Unlike Qwen3-MoE, it has no setting that keeps routing weights from adding up to 1.
    own: dict[str, Any] = {"num_deepstack_layers": len(layers), "norm_topk_prob": True}
    if "rope_theta" not in text.section("rope_parameters"):
        own["rope_theta"] = text.get("rope_theta", 500_000.0)
    return ConfigReader({**text.members, **own}, text.source)


def _family(text: Family, **defaults: Any) -> Family:
    return replace(
        text,
        defaults={**text.defaults, "max_position_embeddings": 128_000, **defaults},
        prepare=_text_part,
        prefixes=(("model.", "model.language_model."),),
        unused=r"^(model\.)?visual\.",
        may_transpose_experts=True,
    )


QWEN3_VL = _family(qwen3.QWEN3)
QWEN3_VL_MOE = _family(
    qwen3.QWEN3_MOE,
    intermediate_size=5632,
    num_attention_heads=16,
    num_key_value_heads=16,
    num_local_experts=60,
    num_experts_per_tok=4,
    moe_intermediate_size=1408,
)
