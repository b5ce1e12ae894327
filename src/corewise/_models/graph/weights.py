"""A model's weights as kernels read them: named arrays, laid out by the graph and the formats."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import chain, groupby
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from corewise._errors import CorewiseError
from corewise._kernels.formats import FP32, PANEL, WeightFormat
from corewise._models.graph.fusion import Graph
from corewise._models.graph.ops import Matrix, Stack
from corewise._models.graph.ops.row_table import RowTable
from corewise._models.graph.views import Weight
from corewise._runtime.jit import f32, i32, u8
from corewise._runtime.memory import ArraySpec, carve, packed_size, reserve

_MAX_INTEGER_WIDTH = 1 << 17
"""The most int8 products whose sum is sure to fit in an int32."""

_VECTOR, _RECORDS = "values", "records"


class QuantSpec(NamedTuple):
    """How one weight is held."""

    format: WeightFormat
    order: bytes | None = None
    """GPTQ's act-order: the input channel of each column, as `int32`."""


QuantSpecs: TypeAlias = Callable[[Matrix, Weight], QuantSpec]
"""The spec of each part of each matrix."""

RowReader: TypeAlias = Callable[[NDArray[np.int64], NDArray[np.uint8]], None]
"""Copies the records of these ids, from one `RowTable`, to the rows of the second array."""

RecordSource: TypeAlias = Callable[[str, NDArray[np.int64], NDArray[np.uint8]], None]
"""A `RowReader` for the array that its first argument names."""


class PackedStack(NamedTuple):
    """A stack in one format. The first axis of every array runs through all of its matrices."""

    stack: Stack
    format: WeightFormat
    arrays: dict[str, NDArray[Any]]
    """Empty for a `RowTable`."""
    channels: NDArray[Any] | None
    """`[matrix, input]`: for a rotated format, the scale of each input channel before the rotation."""
    order: NDArray[Any] | None
    """`[matrix, column]`: with act-order, the input channel of each column."""
    bias: NDArray[Any] | None

    def at(self, index: int) -> "PackedStack":
        shares = self.map(lambda array: array.reshape(len(self.stack), -1, *array.shape[1:])[index])
        return shares._replace(stack=(self.stack[index],))

    def map(self, change: Callable[[NDArray[Any]], NDArray[Any]]) -> "PackedStack":
        arrays = {name: change(array) for name, array in self.arrays.items()}
        extras = (None if array is None else change(array) for array in self[3:])
        return PackedStack(self.stack, self.format, arrays, *extras)


class _Piece(NamedTuple):
    stack: Stack
    format: WeightFormat
    specs: dict[str, ArraySpec]
    """By the array's role: `codes`, `scales`, `bias` and so on."""


class PackedWeights:
    """All of a model's packed arrays. They are zeros for conversion to fill, unless `arrays` are given."""

    def __init__(
        self,
        graph: Graph,
        quant_specs: QuantSpecs,
        arrays: Mapping[str, NDArray[Any]] | None = None,
        block: NDArray[np.uint8] | None = None,
        record_source: RecordSource | None = None,
    ) -> None:
        """`arrays` follow `weight_layout`. Each must be aligned, and readable to the end of a cache line.

        With a `record_source`, the arrays of `RowTable`s are never read.
        """
        pieces = _all_pieces(graph, quant_specs)
        layout = _named_specs(graph, pieces)
        if arrays is None:
            block = reserve(packed_size(resident(layout)))
            arrays = carve(block, resident(layout))
            arrays |= {name: spec.allocate() for name, spec in layout.items() if name not in arrays}
        for name, spec in layout.items():
            assert (arrays[name].dtype, arrays[name].shape) == (spec.type.dtype, spec.shape), name
        self.arrays = {name: arrays[name] for name in layout}
        if block is None:
            block = (
                arrays[max(resident(layout), key=lambda name: layout[name].nbytes)].reshape(-1).view(np.uint8)
            )
        self.block, self._record_source = block, record_source
        """`block` holds all the resident arrays, or is the largest if they were allocated apart."""
        self._packed = {stack: [*map(self._pack, each)] for stack, each in pieces.items()}
        self._vectors = {vector: arrays[_array_name(vector, _VECTOR)] for vector in graph.vectors}

    @staticmethod
    def size(graph: Graph, quant_specs: QuantSpecs) -> int:
        """The bytes that a loaded model keeps in memory."""
        return packed_size(resident(weight_layout(graph, quant_specs)))

    def vector(self, weight: Weight) -> NDArray[Any]:
        return self._vectors[weight]

    def pieces(self, stack: Stack) -> list[PackedStack]:
        """One piece for each run of parts in one format. Q4_K_M, for one, gives K and V different formats."""
        return self._packed[stack]

    def records(self, table: RowTable) -> NDArray[np.uint8]:
        """`[row, byte of its record]`, for conversion to `put`."""
        return self.arrays[_array_name(table.parts[0].weight, _RECORDS)]

    def row_reader(self, table: RowTable) -> RowReader:
        """It keeps no other weights alive."""
        if self._record_source:
            return partial(self._record_source, _array_name(table.parts[0].weight, _RECORDS))
        records = self.records(table)
        return lambda ids, out: np.copyto(out, records[ids])

    def put(self, array: NDArray[Any], values: NDArray[Any]) -> None:
        """Sets one array. Conversion writes only by this and `filling`, so a subclass can write a file."""
        array[:] = values

    @contextmanager
    def filling(self, packed: PackedStack) -> Iterator[PackedStack]:
        """Yields writable arrays for one matrix, which are stored when the `with` block ends."""
        with ExitStack() as stack:
            yield packed.map(lambda array: stack.enter_context(self._filling(array)))

    def copy_to(self, other: "PackedWeights") -> None:
        for name, array in self.arrays.items():
            other.put(other.arrays[name], array)

    def _filling(self, array: NDArray[Any]) -> AbstractContextManager[NDArray[Any]]:
        return nullcontext(array)

    def _pack(self, piece: _Piece) -> PackedStack:
        first = piece.stack[0].parts[0].weight
        arrays = {role: self.arrays[_array_name(first, role)] for role in resident(piece.specs)}
        extras = [arrays.pop(role, None) for role in ("channels", "order", "bias")]
        return PackedStack(piece.stack, piece.format, arrays, *extras)


def weight_layout(graph: Graph, quant_specs: QuantSpecs) -> dict[str, ArraySpec]:
    """Every array of a model's weights, in order, under the name that files know it by."""
    return _named_specs(graph, _all_pieces(graph, quant_specs))


def resident(layout: Mapping[str, ArraySpec]) -> dict[str, ArraySpec]:
    """All but the records of `RowTable`s, which stay in their file."""
    return {name: spec for name, spec in layout.items() if name.rpartition(":")[2] != _RECORDS}


def row_tables(graph: Graph) -> list[RowTable]:
    return [matrix for matrix in graph.matrices if isinstance(matrix, RowTable)]


def stack_bytes(stack: Stack, quant_specs: QuantSpecs) -> int:
    """Of its resident arrays."""
    return sum(packed_size(resident(piece.specs)) for piece in _pieces(stack, quant_specs))


def piece_formats(graph: Graph, quant_specs: QuantSpecs) -> dict[Stack, WeightFormat]:
    """What `PackedWeights.pieces` would give for all of the stacks, without the arrays."""
    return {piece.stack: piece.format for each in _all_pieces(graph, quant_specs).values() for piece in each}


def view_name(weight: Weight) -> str:
    """The checkpoint's own name. The views of a fused tensor are told apart by their first rows."""
    first = np.frombuffer(weight.selection, np.int32)[0] if weight.selection else 0
    first += weight.span.start if weight.span else 0
    return f"{weight.name}@{first}" if first else weight.name


def _array_name(first: Weight, role: str) -> str:
    return f"{view_name(first)}:{role}"


def _named_specs(graph: Graph, pieces: Mapping[Stack, list[_Piece]]) -> dict[str, ArraySpec]:
    specs = [(_array_name(vector, _VECTOR), ArraySpec(f32, vector.shape)) for vector in graph.vectors]
    for piece in chain.from_iterable(pieces.values()):
        first = piece.stack[0].parts[0].weight
        specs += [(_array_name(first, role), spec) for role, spec in piece.specs.items()]
    assert len(dict(specs)) == len(specs), "two views of a tensor begin at the same row"
    return resident(dict(specs)) | dict(specs)  # records come last, so that a load can stop before them


def _all_pieces(graph: Graph, quant_specs: QuantSpecs) -> dict[Stack, list[_Piece]]:
    return {stack: list(_pieces(stack, quant_specs)) for stack in graph.stacks}


def _pieces(stack: Stack, quant_specs: QuantSpecs) -> Iterator[_Piece]:
    def specs_of(part: int) -> list[QuantSpec]:
        each = [quant_specs(matrix, matrix.parts[part].weight) for matrix in stack]
        # One kernel serves a whole stack, so experts in different formats are all held in fp32.
        return each if len({spec.format for spec in each}) == 1 else [QuantSpec(FP32)]

    for shared, run in groupby(range(len(stack[0].parts)), specs_of):
        parts = list(run)
        piece = tuple(matrix.only(slice(parts[0], parts[-1] + 1)) for matrix in stack)
        yield _Piece(piece, shared[0].format, _layout(piece, shared))


def _layout(stack: Stack, quant_specs: list[QuantSpec]) -> dict[str, ArraySpec]:
    format, count, (rows, width) = quant_specs[0].format, len(stack), stack[0].padded_shape
    specs = format.layout(count * rows // PANEL, width)
    if isinstance(stack[0], RowTable):
        specs = {_RECORDS: ArraySpec(u8, (stack[0].rows, stack[0].record(format).itemsize))}
    if format.is_rotated:
        if width > _MAX_INTEGER_WIDTH:
            raise CorewiseError(
                f"{stack[0].parts[0].weight.name} has {width:,} inputs, and {format.name} sums hold "
                f"{_MAX_INTEGER_WIDTH:,}. Use bf16 weights."
            )
        specs["channels"] = ArraySpec(f32, (count, width))
    if any(spec.order for spec in quant_specs):
        specs["order"] = ArraySpec(i32, (count, width))
    if any(part.bias for part in stack[0].parts):
        specs["bias"] = ArraySpec(f32, (count * rows,))
    return specs
