"""Gemma 3: SigLIP on the whole picture as one square, with patches averaged into tokens."""

import math

from corewise._checkpoints import PretrainedConfig
from corewise._checks import ConfigReader
from corewise._models.families.vision import tower
from corewise._models.families.vision.siglip import SiglipTower
from corewise._models.graph import Graph
from corewise._models.graph.batch import TokenGrid
from corewise._models.graph.images import ImageInputs
from corewise._models.graph.ops import Linear, Norm, NormWeights
from corewise._models.graph.ops.pooling import MergeRows
from corewise._models.graph.views import Weight
from corewise._text.images import ImageMarkup

MARKUP = ImageMarkup("<start_of_image>", padding="\n\n")

_DEFAULTS = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12}
_DEFAULTS |= {"num_attention_heads": 12, "patch_size": 16}


def inputs(config: PretrainedConfig, graph: Graph) -> ImageInputs:
    """Not every GGUF's vocabulary reaches `<image_soft_token>`, so the padding token stands in for it."""
    return ImageInputs(tower.layer_inputs(graph, 1), bidirectional="all", token_id=0)


class Gemma3Tower(SiglipTower):
    default_resample = 2

    def _configure(
        self, config: ConfigReader, preprocessor: ConfigReader, width: int, max_tokens: int | None
    ) -> None:
        vision = config.section("vision_config")
        self._read_sizes(vision, _DEFAULTS)
        patches, hidden = self._side // self.patch, self._sizes.hidden
        tokens = config.integer("mm_tokens_per_image", 256, high=patches**2)
        encoded = self._record_encoder(vision, patches // math.isqrt(tokens))
        if self.most_tokens != tokens:
            raise config.invalid("mm_tokens_per_image", f"the square of a divisor of {patches}")
        if max_tokens and max_tokens < tokens:
            raise tower.too_few_tokens(config, max_tokens, tokens)
        merged = MergeRows(encoded, self.merge**2, averages=True)
        norm = NormWeights(Weight("mm_soft_emb_norm.weight", (hidden,)).plus(1), self._sizes.eps)
        projection = Weight("mm_input_projection_weight", (hidden, width)).transposed()
        self.projected = [Linear(Norm(merged, norm), projection)]

        self.colours = tower.Colours.read(preprocessor)
        preprocessor.require("do_pan_and_scan", False, "pan and scan")

    def layout(self, width: int, height: int) -> list[str | TokenGrid]:
        return ["<start_of_image>", self._grid, "<end_of_image>"]
