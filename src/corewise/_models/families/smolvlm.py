"""The text model of SmolVLM and Idefics3, which is a Llama. Their tower is in `vision`."""

from dataclasses import replace

from corewise._checks import ConfigReader
from corewise._models.families.family import text_part
from corewise._models.families.llama import LLAMA


def _text_part(config: ConfigReader) -> ConfigReader:
    config.section("text_config").require("model_type", "llama", "another text model in this family")
    return text_part(config)


SMOLVLM = replace(
    LLAMA,
    prepare=_text_part,
    prefixes=(("model.", "model.text_model."),),
    unused=r"^model\.(vision_model|connector)\.",
)
