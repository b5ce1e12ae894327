"""Qwen3-VL and Qwen3.5: a picture keeps about its own size, and its tokens get 2-D positions (M-RoPE).

Qwen3-VL also projects some of the tower's inner layers, and adds them to the decoder's first (DeepStack).
"""

import math

import numpy as np
from numpy.typing import NDArray

from corewise import _checks as check
from corewise._checkpoints import PretrainedConfig
from corewise._checks import ConfigReader
from corewise._models.families import decoder
from corewise._models.families.blocks import linear, linear_weights, select_outputs
from corewise._models.families.vision import tower
from corewise._models.families.vision.tower import Tables, Tower, TowerSizes, dense, layer_norm
from corewise._models.graph import Graph
from corewise._models.graph.batch import TokenGrid
from corewise._models.graph.images import ImageInputs
from corewise._models.graph.ops import Tensor
from corewise._models.graph.ops.base import Floats
from corewise._models.graph.ops.hidden import InputRows
from corewise._models.graph.ops.packed_attention import PackedAttention
from corewise._models.graph.ops.pooling import MergeRows
from corewise._models.graph.views import Weight
from corewise._text.images import ImageMarkup

MARKUP = ImageMarkup("<|image_pad|>", "<|vision_start|>", "<|vision_end|>")

_DEFAULT_TOKENS = 2048
"""Enough for a screen of 1920 by 1080. At the published 16,384, attention takes 64 times as long."""
_EPS = 1e-6


def inputs(config: PretrainedConfig, graph: Graph) -> ImageInputs:
    layers = config.integer("num_hidden_layers", high=decoder.MAX_LAYERS)
    deepstack = config.integer("num_deepstack_layers", 0, low=0, high=layers - 1)
    tables = (config.section(spelling) for spelling in ("rope_parameters", "rope_scaling"))
    rope = next((table for table in tables if "mrope_section" in table), None)
    sections = (11, 11, 10) if config.family.startswith("qwen3_5") else (24, 20, 20)
    _, rows, columns = (
        rope.numbers("mrope_section", 3, low=0, high=decoder.MAX_HEAD_DIM) if rope else sections
    )
    return ImageInputs(tower.layer_inputs(graph, 1 + deepstack), mrope_pairs=(int(rows), int(columns)))


class Qwen3VlTower(Tower):
    default_resample = 3

    def _configure(
        self, config: ConfigReader, preprocessor: ConfigReader, width: int, max_tokens: int | None
    ) -> None:
        vision = config.section("vision_config")
        defaults = {"num_hidden_layers": vision.get("depth", 27), "hidden_size": 1152}
        defaults |= {"num_attention_heads": vision.get("num_heads", 16), "intermediate_size": 4304}
        self._sizes = sizes = TowerSizes.read(vision, defaults)
        self._theta = tower.axial_theta(vision, sizes.head_dim, 10_000)
        self.patch = vision.integer("patch_size", 16, high=tower.MAX_PATCH)
        self.merge = vision.integer("spatial_merge_size", 2, high=tower.MAX_MERGE)
        self._read_pixel_range(preprocessor, max_tokens)
        self.colours = tower.Colours.read(preprocessor)

        self._table_side = math.isqrt(stored := vision.integer("num_position_embeddings", 2304, high=2**20))
        self.tables = [Weight("pos_embed.weight", (stored, sizes.hidden))]
        self._positions, self._angles = InputRows(sizes.hidden), InputRows(sizes.head_dim)
        x = self._positions + self._embed_patches("patch_embed.proj", sizes.hidden)
        taps, merged = _deepstack_layers(config, vision), self.merge**2
        deepstack: list[Tensor] = []
        for index in range(sizes.layers):
            x = self._layer(x, f"blocks.{index}")
            if index in taps:
                path = f"deepstack_merger_list.{len(deepstack)}"
                deepstack += [_merger(layer_norm(MergeRows(x, merged), f"{path}.norm", _EPS), path, width)]
        last = MergeRows(layer_norm(x, "merger.norm", _EPS), merged)
        self.projected = [_merger(last, "merger", width), *deepstack]

    def layout(self, width: int, height: int) -> list[str | TokenGrid]:
        side, pixels = self.patch * self.merge, height * width
        rows, columns = round(height / side), round(width / side)
        if rows * columns * side**2 > self._most_pixels:
            shrink = math.sqrt(pixels / self._most_pixels)
            rows, columns = (math.floor(each / shrink / side) for each in (height, width))
        elif rows * columns * side**2 < self._least_pixels:
            growth = math.sqrt(self._least_pixels / pixels)
            rows, columns = (math.ceil(each * growth / side) for each in (height, width))
        rows = min(max(rows, 1), self.most_tokens)  # rounding up could take a thin strip past the limit
        return [TokenGrid(rows, min(max(columns, 1), self.most_tokens // rows))]

    def position_inputs(self, grid: TokenGrid, tables: Tables) -> dict[Tensor, Floats]:
        """The learned table is stretched over the picture, from corner to corner."""
        (y, x), side = self.patch_coordinates(grid), self._table_side
        table = tables[self.tables[0]][: side**2].reshape(side, side, -1)
        down, across = (_stretch(tokens * self.merge, side) for tokens in grid)
        stretched = _interpolate(_interpolate(table, *down).swapaxes(0, 1), *across)
        angles = tower.axial_angles(y, x, self._sizes.head_dim, self._theta)
        return {self._positions: stretched[x, y], self._angles: angles}

    def _read_pixel_range(self, preprocessor: ConfigReader, max_tokens: int | None) -> None:
        size, token_pixels = preprocessor.section("size"), (self.patch * self.merge) ** 2
        least, most = (
            preprocessor.integer(key, size.integer(edge, tokens * token_pixels, high=2**40), high=2**40)
            for key, edge, tokens in (
                ("min_pixels", "shortest_edge", 64),
                ("max_pixels", "longest_edge", 16_384),
            )
        )
        self._most_pixels = min(most, (max_tokens or _DEFAULT_TOKENS) * token_pixels)
        self._least_pixels = min(least, self._most_pixels)
        self.most_tokens = max(1, self._most_pixels // token_pixels)

    def _layer(self, x: Tensor, path: str) -> Tensor:
        sizes, hidden, normed = self._sizes, self._sizes.hidden, layer_norm(x, f"{path}.norm1", _EPS)
        qkv = linear_weights(f"{path}.attn.qkv", hidden, 3 * hidden, bias=True)
        q, k, v = (
            linear(normed, select_outputs(qkv, range(start, start + hidden)))
            for start in range(0, 3 * hidden, hidden)
        )
        attended = PackedAttention(q, k, v, sizes.head_dim, sizes.head_dim**-0.5, self._angles)
        x = x + dense(attended, f"{path}.attn.proj", hidden)
        paths = f"{path}.mlp.linear_fc1", f"{path}.mlp.linear_fc2"
        return x + tower.mlp(
            layer_norm(x, f"{path}.norm2", _EPS), paths, sizes.inner, hidden, sizes.activation
        )


def _deepstack_layers(config: ConfigReader, vision: ConfigReader) -> list[int]:
    if not config.text("model_type").startswith("qwen3_vl"):
        return []
    name, chosen = vision.entry("deepstack_visual_indexes", [8, 16, 24])
    if not isinstance(chosen, list) or not all(type(index) is int for index in chosen):
        raise check.invalid(name, chosen, "a list of layers")
    return chosen


def _merger(x: Tensor, path: str, width: int) -> Tensor:
    return tower.mlp(x, (f"{path}.linear_fc1", f"{path}.linear_fc2"), x.width, width, "gelu")


def _stretch(count: int, side: int) -> tuple[NDArray[np.int64], Floats]:
    """For each of `count` places, the row of a table at or before it, and the next row's share."""
    places = np.linspace(0, side - 1, count)
    return places.astype(np.int64), (places % 1).astype(np.float32)


def _interpolate(table: Floats, rows: NDArray[np.int64], shares: Floats) -> Floats:
    before, after = table[rows], table[np.minimum(rows + 1, len(table) - 1)]
    return np.asarray(before + (after - before) * shares[:, None, None])
