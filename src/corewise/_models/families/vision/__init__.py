"""The families that take images: how their decoders receive one, and the towers that encode it."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from corewise._checkpoints import PretrainedConfig
from corewise._models.families.vision import gemma3, gemma4, qwen3_vl, smolvlm
from corewise._models.families.vision.tower import Tower
from corewise._models.graph import Graph
from corewise._models.graph.images import ImageInputs
from corewise._text.images import ImageMarkup


class VisionFamily(NamedTuple):
    markup: ImageMarkup
    inputs: Callable[[PretrainedConfig, Graph], ImageInputs]
    towers: Mapping[str, type[Tower]]
    """By the `model_type` of the whole model, which a projector's GGUF implies."""


_SMOLVLM = VisionFamily(
    smolvlm.MARKUP, smolvlm.inputs, dict.fromkeys(("idefics3", "smolvlm"), smolvlm.SmolVlmTower)
)
_QWEN_TYPES = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
_QWEN = VisionFamily(qwen3_vl.MARKUP, qwen3_vl.inputs, dict.fromkeys(_QWEN_TYPES, qwen3_vl.Qwen3VlTower))
_GEMMA3 = VisionFamily(gemma3.MARKUP, gemma3.inputs, {"gemma3": gemma3.Gemma3Tower})
_GEMMA4 = VisionFamily(
    gemma4.MARKUP, gemma4.inputs, {"gemma4": gemma4.Gemma4Tower, "gemma4_unified": gemma4.UnifiedTower}
)

VISION_FAMILIES = {
    **dict.fromkeys(("idefics3", "smolvlm", "llama"), _SMOLVLM),
    **dict.fromkeys((*_QWEN_TYPES, "qwen3_5_text", "qwen3_5_moe_text"), _QWEN),
    **dict.fromkeys(("gemma3", "gemma3_text"), _GEMMA3),
    **dict.fromkeys(("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"), _GEMMA4),
}
"""By the decoder's family. A GGUF has that of the text model alone, which for SmolVLM is Llama."""
