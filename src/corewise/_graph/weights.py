"""A model's weights as kernels read them: one block of memory, laid out by the graph and the formats."""

from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from corewise._errors import CorewiseError
from corewise._graph.fusion import Graph
from corewise._graph.steps import Matrix, Stack
from corewise._graph.views import Weight
from corewise._jit import f32, i32
from corewise._quant import FP32, PANEL, WeightFormat
from corewise._runtime import Spec, carve, packed_size, reserve

_MAX_INTEGER_WIDTH = 1 << 17
"""So many products of 128 and 127 still fit 32 bits."""


class Form(NamedTuple):
    format: WeightFormat
    order: bytes | None = None
    """As in `Storage`."""


Forms: TypeAlias = Callable[[Matrix, Weight], Form]
"""How each part of each matrix is to be held."""


class Packed(NamedTuple):
    """A stack in one format. The first axis of every array runs through all of its matrices."""

    stack: Stack
    format: WeightFormat
    arrays: dict[str, NDArray[Any]]
    channels: NDArray[Any] | None
    """`[matrix, input]`: for a rotated format, what each input is multiplied by first."""
    order: NDArray[Any] | None
    """`[matrix, column]`: the input that each column meets."""
    bias: NDArray[Any] | None

    def at(self, index: int) -> "Packed":
        def share(array: Any) -> Any:
            return None if array is None else array.reshape(len(self.stack), -1, *array.shape[1:])[index]

        arrays = {name: share(array) for name, array in self.arrays.items()}
        return Packed((self.stack[index],), self.format, arrays, *map(share, self[3:]))


class _Piece(NamedTuple):
    stack: Stack
    format: WeightFormat
    specs: dict[str, Spec]


class Weights:
    """Zeros, until conversion or the cache fills `block`."""

    def __init__(self, graph: Graph, forms: Forms) -> None:
        pieces = {stack: list(_pieces(stack, forms)) for stack in graph.stacks}
        vectors = {str(index): Spec(f32, vector.shape) for index, vector in enumerate(graph.vectors)}
        layouts = [vectors, *(piece.specs for each in pieces.values() for piece in each)]
        self.block = reserve(sum(map(packed_size, layouts)))
        self._unused = self.block
        self._vectors = dict(zip(graph.vectors, self._carve(vectors).values(), strict=True))
        self._packed = {stack: [*map(self._pack, each)] for stack, each in pieces.items()}

    @staticmethod
    def size(graph: Graph, forms: Forms) -> int:
        vectors = sum(packed_size({"": Spec(f32, vector.shape)}) for vector in graph.vectors)
        return vectors + sum(packed_size(p.specs) for stack in graph.stacks for p in _pieces(stack, forms))

    def vector(self, weight: Weight) -> NDArray[Any]:
        return self._vectors[weight]

    def pieces(self, stack: Stack) -> list[Packed]:
        """One, unless a file gave its parts different formats, as Q4_K_M does keys and values."""
        return self._packed[stack]

    def _carve(self, specs: dict[str, Spec]) -> dict[str, NDArray[Any]]:
        arrays, self._unused = carve(self._unused, specs), self._unused[packed_size(specs) :]
        return arrays

    def _pack(self, piece: _Piece) -> Packed:
        arrays = self._carve(piece.specs)
        extras = [arrays.pop(name, None) for name in ("channels", "order", "bias")]
        return Packed(piece.stack, piece.format, arrays, *extras)


def _pieces(stack: Stack, forms: Forms) -> Iterator[_Piece]:
    def forms_of(part: int) -> list[Form]:
        each = [forms(matrix, matrix.parts[part].weight) for matrix in stack]
        # One kernel serves a whole stack, and only floats hold the values of two formats.
        return each if len({form.format for form in each}) == 1 else [Form(FP32)]

    for shared, run in groupby(range(len(stack[0].parts)), forms_of):
        parts = list(run)
        piece = tuple(matrix.only(slice(parts[0], parts[-1] + 1)) for matrix in stack)
        yield _Piece(piece, shared[0].format, _layout(piece, shared))


def _layout(stack: Stack, forms: list[Form]) -> dict[str, Spec]:
    format, count, (rows, width) = forms[0].format, len(stack), stack[0].padded_shape
    specs = format.layout(count * rows // PANEL, width)
    if format.is_rotated:
        if width > _MAX_INTEGER_WIDTH:
            raise CorewiseError(
                f"{stack[0].parts[0].weight.name} has {width:,} inputs, and {format.name} sums hold "
                f"{_MAX_INTEGER_WIDTH:,}. Use bf16 weights."
            )
        specs["channels"] = Spec(f32, (count, width))
    if any(form.order for form in forms):
        specs["order"] = Spec(i32, (count, width))
    if any(part.bias for part in stack[0].parts):
        specs["bias"] = Spec(f32, (count * rows,))
    return specs
