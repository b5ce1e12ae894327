"""SigLIP's vision transformer, which takes square views of one size."""

from collections.abc import Mapping

from corewise._checks import ConfigReader
from corewise._models.families.vision import tower
from corewise._models.families.vision.tower import Tables, Tower, TowerSizes, dense, layer_norm
from corewise._models.graph.batch import TokenGrid
from corewise._models.graph.ops import Tensor
from corewise._models.graph.ops.base import Floats
from corewise._models.graph.ops.hidden import InputRows
from corewise._models.graph.ops.packed_attention import PackedAttention
from corewise._models.graph.views import Weight


class SiglipTower(Tower):
    unused = ("head.",)

    def _read_sizes(self, vision: ConfigReader, defaults: Mapping[str, int]) -> None:
        self._sizes = TowerSizes.read(vision, defaults)
        self.patch = vision.integer("patch_size", defaults["patch_size"], high=tower.MAX_PATCH)
        self._side = vision.integer("image_size", 224, low=self.patch, high=tower.MAX_SIDE)

    def _record_encoder(self, vision: ConfigReader, merge: int) -> Tensor:
        sizes, (tokens, rest) = self._sizes, divmod(self._side, self.patch * merge)
        if rest:
            raise vision.invalid("image_size", f"a multiple of a token's side, {self.patch * merge}")
        self.merge, self._grid, self.most_tokens = merge, TokenGrid(tokens, tokens), tokens**2
        self.tables = [Weight("embeddings.position_embedding.weight", ((tokens * merge) ** 2, sizes.hidden))]
        self._positions = InputRows(sizes.hidden)
        x = self._positions + self._embed_patches("embeddings.patch_embedding", sizes.hidden)
        for layer in (f"encoder.layers.{index}" for index in range(sizes.layers)):
            normed = layer_norm(x, f"{layer}.layer_norm1", sizes.eps)
            q, k, v = (dense(normed, f"{layer}.self_attn.{of}_proj", sizes.hidden) for of in "qkv")
            attended = PackedAttention(q, k, v, sizes.head_dim, sizes.head_dim**-0.5)
            x = x + dense(attended, f"{layer}.self_attn.out_proj", sizes.hidden)
            normed = layer_norm(x, f"{layer}.layer_norm2", sizes.eps)
            paths = f"{layer}.mlp.fc1", f"{layer}.mlp.fc2"
            x = x + tower.mlp(normed, paths, sizes.inner, sizes.hidden, sizes.activation)
        return layer_norm(x, "post_layernorm", sizes.eps)

    def position_inputs(self, grid: TokenGrid, tables: Tables) -> dict[Tensor, Floats]:
        y, x = self.patch_coordinates(grid)
        return {self._positions: tables[self.tables[0]][y * grid.width * self.merge + x]}
