"""A model's weights as kernels read them: one block of memory, laid out by the graph and the recipe."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

from corewise._errors import CorewiseError
from corewise._graph.fusion import Graph, Matrix
from corewise._graph.views import Weight
from corewise._jit import f32
from corewise._quant import PANEL, Recipe, WeightFormat
from corewise._runtime import Spec, carve, packed_size, reserve

_MAX_INTEGER_WIDTH = 1 << 17
"""So many products of 128 and 127 still fit 32 bits."""


class Packed(NamedTuple):
    format: WeightFormat
    arrays: dict[str, NDArray[Any]]
    channels: NDArray[Any] | None
    """For a quantized format, what each input is multiplied by before it is rotated."""
    bias: NDArray[Any] | None


class Weights:
    """Zeros, until conversion or the cache fills `block`."""

    def __init__(self, graph: Graph, recipe: Recipe) -> None:
        self.recipe = recipe
        specs = _layout(graph, recipe)
        self.block = reserve(packed_size(specs))
        self._arrays = carve(self.block, specs)

    @staticmethod
    def size(graph: Graph, recipe: Recipe) -> int:
        return packed_size(_layout(graph, recipe))

    def gain(self, weight: Weight) -> NDArray[Any]:
        return self._arrays[weight.name]

    def matrix(self, matrix: Matrix) -> Packed:
        arrays = {name: self._arrays[f"{matrix.name}/{name}"] for name in _matrix_layout(matrix, self.recipe)}
        channels, bias = arrays.pop("channels", None), arrays.pop("bias", None)
        return Packed(_format(matrix, self.recipe), arrays, channels, bias)


def _format(matrix: Matrix, recipe: Recipe) -> WeightFormat:
    return recipe.vocabulary if matrix.is_vocabulary else recipe.layers


def _matrix_layout(matrix: Matrix, recipe: Recipe) -> dict[str, Spec]:
    format, (rows, width) = _format(matrix, recipe), matrix.padded_shape
    specs = format.layout(rows // PANEL, width)
    if format.is_quantized:
        if width > _MAX_INTEGER_WIDTH:
            raise CorewiseError(
                f"{matrix.name} has {width:,} inputs, and {format.name} sums hold {_MAX_INTEGER_WIDTH:,}. "
                "Use bf16 weights."
            )
        specs["channels"] = Spec(f32, (width,))
    if any(matrix.biases):
        specs["bias"] = Spec(f32, (rows,))
    return specs


def _layout(graph: Graph, recipe: Recipe) -> dict[str, Spec]:
    specs = {gain.name: Spec(f32, gain.shape) for gain in graph.gains}
    for matrix in graph.matrices:
        specs |= {f"{matrix.name}/{name}": spec for name, spec in _matrix_layout(matrix, recipe).items()}
    return specs
