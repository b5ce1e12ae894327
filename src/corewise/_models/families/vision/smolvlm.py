"""SmolVLM and Idefics3: a picture is cut into tiles, which a view of the whole follows."""

import math
from typing import TYPE_CHECKING

from corewise._checkpoints import PretrainedConfig
from corewise._checks import ConfigReader
from corewise._models.families.vision import tower
from corewise._models.families.vision.siglip import SiglipTower
from corewise._models.graph import Graph
from corewise._models.graph.batch import TokenGrid
from corewise._models.graph.images import ImageInputs
from corewise._models.graph.ops.pooling import MergeRows
from corewise._text.images import ImageMarkup

if TYPE_CHECKING:
    from PIL.Image import Image

MARKUP = ImageMarkup("<image>")

_FENCE = "<fake_token_around_image>"
_MAX_EDGE = 4096
_DEFAULTS = {"hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12}
_DEFAULTS |= {"num_attention_heads": 16, "patch_size": 32}


def inputs(config: PretrainedConfig, graph: Graph) -> ImageInputs:
    return ImageInputs(tower.layer_inputs(graph, 1))


class SmolVlmTower(SiglipTower):
    default_resample = 1

    def _configure(
        self, config: ConfigReader, preprocessor: ConfigReader, width: int, max_tokens: int | None
    ) -> None:
        vision = config.section("vision_config")
        self._read_sizes(vision, _DEFAULTS)
        encoded = self._record_encoder(vision, config.integer("scale_factor", 2, high=tower.MAX_MERGE))
        merged = MergeRows(encoded, self.merge**2)
        self.projected = [tower.dense(merged, "modality_projection.proj", width, bias=False)]

        self.colours = tower.Colours.read(preprocessor)
        preprocessor.section("max_image_size").require("longest_edge", self._side, "tiles of another size")
        self._splits = preprocessor.flag("do_image_splitting", True)
        self._edge = preprocessor.section("size").integer("longest_edge", 4 * self._side, high=_MAX_EDGE)
        if max_tokens:
            if not (views := max_tokens // self.most_tokens):
                raise tower.too_few_tokens(config, max_tokens, self.most_tokens)
            self._edge = min(self._edge, max(1, math.isqrt(views - 1)) * self._side)

    def layout(self, width: int, height: int) -> list[str | TokenGrid]:
        columns, rows = self._tiles(*self._scaled(width, height))
        pieces: list[str | TokenGrid] = []
        gap = ""
        for row in range(1, rows + 1) if rows * columns > 1 else ():
            for column in range(1, columns + 1):
                pieces += f"{gap}{_FENCE}<row_{row}_col_{column}>", self._grid
                gap = "\n" * (column == columns)
        return [*pieces, f"{2 * gap}{_FENCE}<global-img>", self._grid, _FENCE]

    def views(self, picture: "Image") -> list["Image"]:
        """Each step scales the result of the one before, as in training."""
        scaled, side = picture.resize(self._scaled(*picture.size), self.resample), self._side
        columns, rows = self._tiles(*scaled.size)
        whole = scaled.resize((columns * side, rows * side), self.resample)
        corners = [(column * side, row * side) for row in range(rows) for column in range(columns)]
        tiles = [whole.crop((x, y, x + side, y + side)) for x, y in corners if len(corners) > 1]
        return [*tiles, whole.resize((side, side), self.resample)]

    def _scaled(self, width: int, height: int) -> tuple[int, int]:
        shorter = _shorter_side(width, height, self._edge)
        shorter = max(1, shorter + shorter % 2)
        return (self._edge, shorter) if width >= height else (shorter, self._edge)

    def _tiles(self, width: int, height: int) -> tuple[int, int]:
        """Across and down."""
        if not self._splits:
            return 1, 1
        longer = math.ceil(max(width, height) / self._side)
        shorter = max(1, math.ceil(_shorter_side(width, height, longer * self._side) / self._side))
        return (longer, shorter) if width >= height else (shorter, longer)


def _shorter_side(width: int, height: int, longer: int) -> int:
    """Rounded exactly as in transformers, where one pixel can decide on a row of tiles."""
    return int(longer / (width / height) if width >= height else longer * (width / height))
