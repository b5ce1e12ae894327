"""Gemma 4: a picture keeps its shape, and is scaled to fill a budget of tokens.

Most sizes have a tower like their decoder, with 2-D RoPE. The unified ones only project each token's pixels.
"""

import math

import numpy as np

from corewise._checkpoints import PretrainedConfig
from corewise._checks import ConfigReader
from corewise._models.families import decoder
from corewise._models.families.blocks import linear, linear_weights, select_outputs
from corewise._models.families.vision import tower
from corewise._models.families.vision.tower import Tables, Tower, TowerSizes, dense, layer_norm
from corewise._models.graph import Graph
from corewise._models.graph.batch import TokenGrid
from corewise._models.graph.images import ImageInputs
from corewise._models.graph.ops import Activation, Norm, NormWeights, Tensor
from corewise._models.graph.ops.base import Floats
from corewise._models.graph.ops.hidden import InputRows
from corewise._models.graph.ops.packed_attention import PackedAttention
from corewise._models.graph.ops.pooling import MergeRows
from corewise._models.graph.ops.ranges import Clip, Standardize
from corewise._models.graph.views import Weight
from corewise._text.images import ImageMarkup

MARKUP = ImageMarkup("<|image|>")

_MOST_TOKENS = 1120
"""The largest budget that it was trained with."""
_DEFAULTS = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16}
_DEFAULTS |= {"num_attention_heads": 12}


def inputs(config: PretrainedConfig, graph: Graph) -> ImageInputs:
    """An image's tokens take the padding token's per-layer embeddings."""
    both_ways = config.get("use_bidirectional_attention") == "vision"
    return ImageInputs(
        tower.layer_inputs(graph, 1),
        bidirectional="sliding" if both_ways else None,
        token_id=config.integer("pad_token_id", 0, low=0, high=config.vocab_size - 1),
    )


class _BudgetedTower(Tower):
    default_resample = 3

    def _read_sizes(self, vision: ConfigReader, preprocessor: ConfigReader, max_tokens: int | None) -> None:
        self.patch = vision.integer("patch_size", 16, high=tower.MAX_PATCH)
        self.merge = vision.integer("pooling_kernel_size", 3, high=tower.MAX_MERGE)
        budget = max_tokens or preprocessor.integer("max_soft_tokens", 280, high=_MOST_TOKENS)
        self.most_tokens = min(budget, _MOST_TOKENS)
        self.colours = tower.Colours.read(preprocessor, normalizes=False)
        self._eps = vision.number("rms_norm_eps", 1e-6, low=1e-30, high=1)

    def _record_projector(self, x: Tensor, width: int) -> None:
        normed = Norm(x, NormWeights(None, self._eps, group=x.width))
        self.projected = [dense(normed, "embedding_projection", width, bias=False)]

    def layout(self, width: int, height: int) -> list[str | TokenGrid]:
        side = self.patch * self.merge
        factor = math.sqrt(self.most_tokens * side**2 / (height * width))
        rows, columns = int(factor * height / side), int(factor * width / side)
        if not rows:
            rows, columns = 1, min(width // height, self.most_tokens)
        if not columns:
            rows, columns = min(height // width, self.most_tokens), 1
        return ["<|image>", TokenGrid(max(rows, 1), max(columns, 1)), "<image|>"]


class Gemma4Tower(_BudgetedTower):
    def _configure(
        self, config: ConfigReader, preprocessor: ConfigReader, width: int, max_tokens: int | None
    ) -> None:
        vision = config.section("vision_config")
        self._read_sizes(vision, preprocessor, max_tokens)
        self.colours = tower.Colours(2 * self.colours.gain, 2 * self.colours.offset - 1)
        self._sizes = sizes = TowerSizes.read(
            vision, _DEFAULTS | {"hidden_act": vision.get("hidden_activation")}
        )
        vision.require("head_dim", sizes.head_dim, "heads that do not divide the hidden size")
        vision.require("num_key_value_heads", sizes.heads, "grouped queries in a tower")
        self._theta = tower.axial_theta(vision, sizes.head_dim, 100)
        self._clips = vision.flag("use_clipped_linears", False)

        reach = self.most_tokens * self.merge
        stored = vision.integer("position_embedding_size", 10_240, low=reach, high=2**20)
        table = Weight("patch_embedder.position_embedding_table", (2, stored, sizes.hidden))
        self.tables = [table.at(axis).rows(range(reach)) for axis in range(2)]

        self._positions, self._angles = InputRows(sizes.hidden), InputRows(sizes.head_dim)
        x = self._positions + self._embed_patches("patch_embedder.input_proj", sizes.hidden, bias=False)
        for layer in (f"encoder.layers.{index}" for index in range(sizes.layers)):
            attended = self._attention(self._norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn")
            x = x + self._norm(attended, f"{layer}.post_attention_layernorm")
            normed = self._norm(x, f"{layer}.pre_feedforward_layernorm")
            gate, up = (self._linear(normed, f"{layer}.mlp.{of}_proj", sizes.inner) for of in ("gate", "up"))
            out = self._linear(Activation(gate, sizes.activation) * up, f"{layer}.mlp.down_proj", x.width)
            x = x + self._norm(out, f"{layer}.post_feedforward_layernorm")
        x = MergeRows(x, self.merge**2, averages=True) * sizes.hidden**0.5
        if vision.flag("standardize", False):
            x = Standardize(x, Weight("std_bias", (x.width,)), Weight("std_scale", (x.width,)))
        self._record_projector(x, width)

    def position_inputs(self, grid: TokenGrid, tables: Tables) -> dict[Tensor, Floats]:
        y, x = self.patch_coordinates(grid)
        return {
            self._positions: tables[self.tables[0]][x] + tables[self.tables[1]][y],
            self._angles: tower.axial_angles(x, y, self._sizes.head_dim, self._theta),
        }

    def _attention(self, x: Tensor, path: str) -> Tensor:
        """Each axis turns pairs within its own half of a head. Swapping two quarters gives plain RoPE."""
        dim = self._sizes.head_dim
        order = np.arange(dim).reshape(2, 2, -1).swapaxes(0, 1).ravel().tolist()
        rows = [head + channel for head in range(0, x.width, dim) for channel in order]
        queries, keys = (self._linear(x, f"{path}.{of}_proj", x.width, rows) for of in "qk")
        query_norm, key_norm = (
            NormWeights(Weight(f"{path}.{of}_norm.weight", (dim,)).rows(order), self._eps) for of in "qk"
        )
        attended = PackedAttention(
            *(queries, keys, self._linear(x, f"{path}.v_proj", x.width), dim, 1.0, self._angles),
            query_norm=query_norm,
            key_norm=key_norm,
            value_norm=NormWeights(None, self._eps, group=dim),
        )
        return self._linear(attended, f"{path}.o_proj", x.width)

    def _linear(self, x: Tensor, path: str, outputs: int, rows: list[int] | None = None) -> Tensor:
        def clipped(x: Tensor, side: str) -> Tensor:
            low, high = (Weight(f"{path}.{side}_{end}", (1,)) for end in ("min", "max"))
            return Clip(x, low, high) if self._clips else x

        weights = linear_weights(f"{path}.linear", x.width, outputs)
        weights = select_outputs(weights, rows) if rows else weights
        return clipped(linear(clipped(x, "input"), weights), "output")

    def _norm(self, x: Tensor, path: str) -> Tensor:
        return Norm(x, NormWeights(Weight(f"{path}.weight", (x.width,)), self._eps))


class UnifiedTower(_BudgetedTower):
    def _configure(
        self, config: ConfigReader, preprocessor: ConfigReader, width: int, max_tokens: int | None
    ) -> None:
        vision = config.section("vision_config")
        self._read_sizes(vision, preprocessor, max_tokens)
        self.patch, self.merge = self.patch * self.merge, 1
        hidden = vision.integer("mm_embed_dim", 3840, high=decoder.MAX_HIDDEN_SIZE)
        stored = vision.integer("mm_posemb_size", _MOST_TOKENS, low=self.most_tokens, high=2**20)
        self.tables = [Weight("pos_embedding", (stored, 2, hidden))]
        self._positions, self.pixels = InputRows(hidden), InputRows(3 * self.patch**2)
        x = dense(layer_norm(self.pixels, "patch_ln1", 1e-5), "patch_dense", hidden)
        x = self._positions + layer_norm(x, "patch_ln2", 1e-5)
        self._record_projector(layer_norm(x, "pos_norm", 1e-5), width)

    def position_inputs(self, grid: TokenGrid, tables: Tables) -> dict[Tensor, Floats]:
        (y, x), table = self.patch_coordinates(grid), tables[self.tables[0]]
        return {self._positions: table[x, 0] + table[y, 1]}
