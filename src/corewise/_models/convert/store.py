"""Reads and writes packed weights in a `Container`, each array under its name in `weight_layout`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from corewise._checkpoints.container import ALIGNMENT, Container, ContainerWriter, Shapes, Visitor
from corewise._checkpoints.random_access import RandomAccess
from corewise._checks import quote
from corewise._models.graph import Graph, PackedStack, PackedWeights, QuantSpecs
from corewise._models.graph.ops import Stack
from corewise._models.graph.ops.row_table import RowTable
from corewise._models.graph.views import Weight
from corewise._models.graph.weights import RecordSource, RowReader, resident, row_tables, weight_layout
from corewise._runtime.memory import ArraySpec, reserve, round_up

_KINDS = {"float": "F", "half": "F", "bfloat": "BF", "int": "I", "uint": "U"}


class StoredWeights:
    """A container whose arrays are checked to be exactly those of the graph, since kernels trust shapes."""

    def __init__(self, container: Container, graph: Graph, quant_specs: QuantSpecs) -> None:
        self._container, self._graph, self._quant_specs = container, graph, quant_specs
        self._layout = weight_layout(graph, quant_specs)
        _check_layout(container, self._layout)

    def load(self, threads: int) -> PackedWeights:
        """One pass: the threads read chunks straight into one block of huge pages, and checksum each."""
        container, layout, (visit, records) = self._container, resident(self._layout), self._records()
        offsets = {name: container.tensors[name].offset - container.start for name in layout}
        block = reserve(round_up(max(offsets[name] + layout[name].nbytes for name in layout), ALIGNMENT))
        container.copy(block, threads, visit)
        arrays = _placeholders(self._layout) | _array_views(block, layout, offsets.__getitem__)
        return PackedWeights(self._graph, self._quant_specs, arrays, block, records)

    def view(self, threads: int) -> "LazyWeights":
        """Verifies the file, and keeps none of it in memory."""
        visit, records = self._records()
        return LazyWeights(self._graph, self._quant_specs, self._container.reader(threads, visit), records)

    def _records(self) -> tuple[Visitor, RecordSource] | tuple[None, None]:
        """Only a model with a `RowTable` keeps its file open."""
        if not row_tables(self._graph):
            return None, None
        file = RandomAccess(self._container)
        return file.note, file.read


class LazyWeights:
    """A `WeightSource` that holds nothing in memory. Each call reads new arrays from the file."""

    def __init__(
        self,
        graph: Graph,
        quant_specs: QuantSpecs,
        read: Callable[[str], NDArray[np.uint8]],
        records: RecordSource | None,
    ) -> None:
        placeholders = _placeholders(weight_layout(graph, quant_specs))
        self._placeholders = PackedWeights(graph, quant_specs, placeholders, np.empty(0, np.uint8), records)
        self._names, self._read = {id(array): name for name, array in placeholders.items()}, read

    def vector(self, weight: Weight) -> NDArray[Any]:
        return self._fetch(self._placeholders.vector(weight))

    def pieces(self, stack: Stack) -> list[PackedStack]:
        return [piece.map(self._fetch) for piece in self._placeholders.pieces(stack)]

    def row_reader(self, table: RowTable) -> RowReader:
        return self._placeholders.row_reader(table)

    def _fetch(self, placeholder: NDArray[Any]) -> NDArray[Any]:
        return self._read(self._names[id(placeholder)]).view(placeholder.dtype).reshape(placeholder.shape)


def _placeholders(layout: Mapping[str, ArraySpec]) -> dict[str, NDArray[Any]]:
    """Arrays of these types and shapes that take no memory."""
    return {name: np.broadcast_to(np.empty((), type.dtype), shape) for name, (type, shape) in layout.items()}


def _check_layout(container: Container, layout: Mapping[str, ArraySpec]) -> None:
    for name, spec in layout.items():
        if (info := container.tensors.get(name)) is None:
            raise container.damaged(f"it lacks the tensor {quote(name)}")
        if (info.code, info.shape) != (_dtype_name(spec), spec.shape):
            raise container.damaged(
                f"the tensor {quote(name)} is {info.code} {list(info.shape)}, "
                f"but its config implies {_dtype_name(spec)} {list(spec.shape)}"
            )
    if others := [name for name in container.tensors if ":" in name and name not in layout]:
        raise container.damaged(f"its config has no place for the tensor {quote(others[0])}")


def write(
    file: BinaryIO,
    graph: Graph,
    quant_specs: QuantSpecs,
    fill: Callable[[PackedWeights], None],
    *,
    metadata: Mapping[str, str],
    attachments: Mapping[str, bytes] = MappingProxyType({}),
    threads: int,
) -> None:
    """`fill` gets weights that hold nothing in memory: what it puts into them goes to the file.

    `attachments` are `U8` tensors that are not weights, such as the tokenizer.
    """
    writer = ContainerWriter(file, shapes(graph, quant_specs, attachments), metadata)
    for name, data in attachments.items():
        writer.write(writer.offset(name), data)
    fill(_FileBackedWeights(graph, quant_specs, writer))
    writer.finish(threads)


def shapes(graph: Graph, quant_specs: QuantSpecs, attachments: Mapping[str, bytes]) -> Shapes:
    """The type and shape of every tensor that `write` would store."""
    arrays = {
        name: (_dtype_name(spec), spec.shape) for name, spec in weight_layout(graph, quant_specs).items()
    }
    return arrays | {name: ("U8", (len(data),)) for name, data in attachments.items()}


class _FileBackedWeights(PackedWeights):
    """Its arrays are read-only views of the file being written, and serve only to give offsets."""

    def __init__(self, graph: Graph, quant_specs: QuantSpecs, writer: ContainerWriter) -> None:
        block, self._writer = writer.map(), writer
        super().__init__(
            graph, quant_specs, _array_views(block, weight_layout(graph, quant_specs), writer.offset), block
        )

    def put(self, array: NDArray[Any], values: NDArray[Any]) -> None:
        assert (array.dtype, array.shape) == (values.dtype, values.shape)
        self._writer.write(array.ctypes.data - self.block.ctypes.data, values.reshape(-1).view(np.uint8).data)

    @contextmanager
    def _filling(self, array: NDArray[Any]) -> Iterator[NDArray[Any]]:
        blank = reserve(array.nbytes).view(array.dtype).reshape(array.shape)
        yield blank
        self.put(array, blank)


def _array_views(
    block: NDArray[np.uint8], layout: Mapping[str, ArraySpec], offset: Callable[[str], int]
) -> dict[str, NDArray[Any]]:
    return {
        name: block[offset(name) :][: spec.nbytes].view(spec.type.dtype).reshape(spec.shape)
        for name, spec in layout.items()
    }


def _dtype_name(spec: ArraySpec) -> str:
    """As safetensors spells it."""
    return f"{_KINDS[spec.type.kind]}{spec.type.bits}"
