"""A vision tower: from a picture to the rows that stand for it in a decoder.

A picture is scaled into one or more *views*, which the tower encodes apart. A view is cut into square
*patches*, and each square of `merge` by `merge` patches becomes one token. Patches are ordered token by
token, as `MergeRows` needs them. Tensors are named as `_checkpoints.towers` shows them.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from corewise._checks import ConfigReader
from corewise._errors import CorewiseError
from corewise._models.families import decoder
from corewise._models.families.blocks import linear, linear_weights
from corewise._models.graph import Graph
from corewise._models.graph.batch import TokenGrid
from corewise._models.graph.ops import Activation, Norm, NormWeights, Tensor, nodes_of
from corewise._models.graph.ops.base import Floats
from corewise._models.graph.ops.hidden import InputRows
from corewise._models.graph.views import Weight

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PATCH, MAX_MERGE, MAX_SIDE = 64, 8, 8192
MAX_PATCHES = 2**16
"""In one view."""

Tables = Mapping[Weight, Floats]
"""The values of a tower's `tables`."""


class TowerSizes(NamedTuple):
    hidden: int
    inner: int
    layers: int
    heads: int
    eps: float
    activation: str

    @classmethod
    def read(cls, config: ConfigReader, defaults: Mapping[str, object]) -> Self:
        config = ConfigReader({**defaults, **config.members}, config.source)
        hidden = config.integer("hidden_size", high=decoder.MAX_HIDDEN_SIZE)
        heads = config.integer("num_attention_heads", high=decoder.MAX_HEADS)
        if hidden % heads or hidden // heads > decoder.MAX_HEAD_DIM:
            raise config.invalid("num_attention_heads", f"a divisor of the hidden size, {hidden}")
        return cls(
            hidden,
            config.integer("intermediate_size", high=decoder.MAX_INTERMEDIATE_SIZE),
            config.integer("num_hidden_layers", high=decoder.MAX_LAYERS),
            heads,
            config.number("layer_norm_eps", 1e-6, low=1e-30, high=1),
            decoder.ACTIVATIONS[config.choice("hidden_act", decoder.ACTIVATIONS, "gelu_pytorch_tanh")],
        )

    @property
    def head_dim(self) -> int:
        return self.hidden // self.heads


class Colours(NamedTuple):
    """A byte of each channel becomes `byte * gain + offset`."""

    gain: Floats
    offset: Floats

    @classmethod
    def read(cls, preprocessor: ConfigReader, *, normalizes: bool = True) -> Self:
        gain, mean, deviation = 1.0, np.zeros(3), np.ones(3)
        if preprocessor.flag("do_rescale", True):
            gain = preprocessor.number("rescale_factor", 1 / 255, low=1e-9, high=1e4)
        if preprocessor.flag("do_normalize", normalizes):
            mean = np.array(preprocessor.numbers("image_mean", 3, low=-1e4, high=1e4))
            deviation = np.array(preprocessor.numbers("image_std", 3, low=1e-4, high=1e4))
        return cls((gain / deviation).astype(np.float32), (-mean / deviation).astype(np.float32))


class Tower(ABC):
    """A recorded encoder, and how pictures are prepared for it."""

    default_resample: ClassVar[int]
    """As Pillow numbers its filters."""
    unused: ClassVar[tuple[str, ...]] = ()
    """The prefixes of stored tensors that play no part."""

    patch: int
    """A patch's side, in pixels."""
    merge: int
    most_tokens: int
    """Of one view."""
    colours: Colours

    pixels: InputRows
    """`[patch, (row, column, channel)]`"""
    projected: Sequence[Tensor]
    """`[token, the decoder's hidden size]`, for each of the decoder's `ImageInputs.targets`."""
    tables: Sequence[Weight] = ()
    """The weights that NumPy reads, and no kernel."""

    def __init__(
        self, config: ConfigReader, preprocessor: ConfigReader, width: int, max_tokens: int | None
    ) -> None:
        """`config` is the whole model's, and `width` the decoder's. `max_tokens` is for a whole picture."""
        preprocessor.require("do_resize", True, "images at their own size")
        self.resample = preprocessor.integer("resample", self.default_resample, low=0, high=5)
        self._configure(config, preprocessor, width, max_tokens)
        if (patches := self.most_tokens * self.merge**2) > MAX_PATCHES:
            raise CorewiseError(
                f"{config.source}: an image could have {patches:,} patches, and the limit is "
                f"{MAX_PATCHES:,}. Lower max_image_tokens."
            )

    @abstractmethod
    def _configure(
        self, config: ConfigReader, preprocessor: ConfigReader, width: int, max_tokens: int | None
    ) -> None:
        """Sets the attributes above."""

    @abstractmethod
    def layout(self, width: int, height: int) -> list[str | TokenGrid]:
        """What replaces the template's marker for a picture of this size: text, and each view's tokens."""

    @abstractmethod
    def position_inputs(self, grid: TokenGrid, tables: Tables) -> dict[Tensor, Floats]:
        """The encoder's inputs other than `pixels`."""

    def views(self, picture: "Image") -> list["Image"]:
        """One for each grid of `layout`."""
        (grid,) = (each for each in self.layout(*picture.size) if isinstance(each, TokenGrid))
        side = self.patch * self.merge
        return [picture.resize((grid.width * side, grid.height * side), self.resample)]

    def patches(self, view: NDArray[np.uint8]) -> Floats:
        """`pixels`, from `[row, column, channel]`."""
        merge, patch, side = self.merge, self.patch, self.patch * self.merge
        cut = view.reshape(len(view) // side, merge, patch, -1, merge, 3 * patch).transpose(0, 3, 1, 4, 2, 5)
        rows = cut.astype(np.float32, order="C").reshape(-1, 3 * patch**2)
        rows *= np.tile(self.colours.gain, patch**2)
        rows += np.tile(self.colours.offset, patch**2)
        return rows

    def patch_coordinates(self, grid: TokenGrid) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The row and the column of each of `patches`."""
        y, x, down, across = np.indices((*grid, self.merge, self.merge)).reshape(4, -1)
        return y * self.merge + down, x * self.merge + across

    def _embed_patches(self, path: str, width: int, *, bias: bool = True) -> Tensor:
        self.pixels = InputRows(3 * self.patch**2)
        return dense(self.pixels, path, width, bias=bias)


def dense(x: Tensor, path: str, outputs: int, *, bias: bool = True) -> Tensor:
    return linear(x, linear_weights(path, x.width, outputs, bias=bias))


def mlp(x: Tensor, paths: tuple[str, str], inner: int, outputs: int, activation: str) -> Tensor:
    return dense(Activation(dense(x, paths[0], inner), activation), paths[1], outputs)


def layer_norm(x: Tensor, path: str, eps: float) -> Tensor:
    weight, bias = (Weight(f"{path}.{part}", (x.width,)) for part in ("weight", "bias"))
    return Norm(x, NormWeights(weight, eps, subtract_mean=True, bias=bias))


def axial_angles(first: NDArray[np.int64], second: NDArray[np.int64], head_dim: int, theta: float) -> Floats:
    """2-D RoPE, as `[patch, cosines and then sines]`. Each coordinate turns half of a head's pairs."""
    frequencies = (theta ** -(np.arange(0, head_dim // 2, 2) / (head_dim // 2))).astype(np.float32)
    angles = np.hstack([np.outer(each.astype(np.float32), frequencies) for each in (first, second)])
    return np.hstack([np.cos(angles), np.sin(angles)])


def axial_theta(config: ConfigReader, head_dim: int, default: float) -> float:
    if head_dim % 4:
        raise config.invalid("hidden_size", "such that 2-D RoPE finds heads of whole pairs for both axes")
    return config.section("rope_parameters").number("rope_theta", default, low=1, high=1e12)


def too_few_tokens(config: ConfigReader, max_tokens: int, least: int) -> CorewiseError:
    return CorewiseError(
        f"max_image_tokens is {max_tokens:,}, but by {config.source} an image takes at least {least:,}."
    )


def layer_inputs(graph: Graph, count: int) -> tuple[Tensor, ...]:
    """A decoder's residual stream as it enters each of its first layers."""
    normed = {
        node.by.weight.name: node.x
        for node in nodes_of(graph.logits)
        if isinstance(node, Norm) and node.by.weight
    }
    return tuple(normed[f"model.layers.{index}.input_layernorm.weight"] for index in range(count))
