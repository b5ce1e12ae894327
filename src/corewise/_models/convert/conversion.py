"""Checks a checkpoint's tensors against the graph, and converts them a matrix at a time."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from corewise._checkpoints import Checkpoint, PretrainedConfig, QuantizedTensor, Tensors
from corewise._errors import CorewiseError
from corewise._kernels.formats import FP32, WeightFormat
from corewise._models.convert.calibration import (
    CalibrationEffort,
    CalibrationState,
    feedback_weights,
    summarize_inputs,
)
from corewise._models.convert.calibration_data import (
    built_in_sequences,
    check_ids,
)
from corewise._models.convert.lora import MergedTensors
from corewise._models.convert.packing import pack_matrix, read_rows, read_vector
from corewise._models.convert.placed_tensors import Place, PlacedTensors, find_elsewhere
from corewise._models.convert.row_tables import BLOCK_WEIGHTS, convert_rows
from corewise._models.families import FAMILIES, record
from corewise._models.families.decoder import MAX_LAYERS
from corewise._models.families.family import Family
from corewise._models.graph import Graph, Matrix, PackedStack, PackedWeights, QuantSpecs
from corewise._models.graph.ops.row_table import RowTable
from corewise._models.graph.views import Read
from corewise._models.graph.weights import row_tables
from corewise._progress import progress
from corewise._runtime.team import Team
from corewise._text import Tokenizer

_COMPARED_ROWS = 4096

T = TypeVar("T")
U = TypeVar("U")

_CALIBRATION_COST = 2
"""About how much longer a weight takes to calibrate than to pack, which keeps the progress bar even."""

_MAX_READERS = 4


def convert(
    checkpoint: Checkpoint,
    read: Read,
    graph: Graph,
    out: PackedWeights,
    tokenizer: Tokenizer | None,
    team: Team,
    title: str,
    calibration: CalibrationState | None = None,
) -> None:
    """Calibrates if a format needs it, and fills `out`, which may be backed by a file.

    The `tokenizer` is for the built-in text, if `calibration` has no sequences.
    """
    calibration = calibration or CalibrationState()
    pieces = [piece for stack in graph.stacks for piece in out.pieces(stack)]
    matrices = [piece.at(index) for piece in pieces for index in range(len(piece.stack))]
    calibrated = sum(_size(each) for each in matrices if _needs_calibration(each.stack[0], each.format))
    to_run = calibrated if calibration.inputs is None else 0
    checkpoint.download()  # here, as our progress bar would hide the download's own
    with progress(title, sum(map(_size, matrices)) + _CALIBRATION_COST * to_run) as advance:
        for vector in graph.vectors:
            out.put(out.vector(vector), read_vector(read, vector))
        effort, sequences = CalibrationEffort.of(each.format for each in pieces), calibration.sequences
        if to_run and tokenizer and not sequences:
            sequences = [
                ids for text in effort.texts for ids in built_in_sequences(checkpoint, tokenizer, text)
            ]
        if to_run and sequences:
            check_ids(checkpoint, sequences)
            calibration.inputs = summarize_inputs(
                graph,
                read,
                sequences,
                effort.feedback_rank,
                team,
                lambda weights: advance(_CALIBRATION_COST * weights),
                calibration.rows,
            )
        inputs = calibration.inputs or {}
        # Floats are only copied, but quantized tensors are unpacked in NumPy, which is worth a few threads.
        has_codes = any(each.format.packs_codes for each in pieces)
        readers = min(team.size, _MAX_READERS) if has_codes else min(team.size - 1, 1)
        in_panels = [each for each in matrices if not isinstance(each.stack[0], RowTable)]
        for each, rows in _prefetched(lambda each: read_rows(each, read), in_panels, readers):
            with out.filling(each) as blank:
                pack_matrix(blank, rows, read, inputs.get(each.stack[0].parts[0].weight), team)
            advance(_size(each))
            del rows, blank
        for table in row_tables(graph):
            for weights in convert_rows(table, read, out, team):
                advance(weights)


def is_calibrated(graph: Graph, quant_specs: QuantSpecs) -> bool:
    """Whether converting to these formats runs calibration."""
    return any(
        _needs_calibration(matrix, quant_specs(matrix, part.weight).format)
        for matrix in graph.matrices
        for part in matrix.parts
    )


def working_bytes(graph: Graph, quant_specs: QuantSpecs, *, keeps_formats: bool) -> int:
    """About the peak memory of `convert` besides its result: matrices in flight, and calibration's sums."""

    def per_weight(format: WeightFormat) -> int:
        if format.packs_codes:
            return 3  # as the file has it, as a byte a code, and rearranged
        return 4 if keeps_formats and format is not FP32 else 8

    def at_once(matrix: Matrix) -> int:
        weights = math.prod(matrix.padded_shape)
        return min(weights, BLOCK_WEIGHTS) if isinstance(matrix, RowTable) else weights

    formats = [
        [quant_specs(matrix, part.weight).format for part in matrix.parts] for matrix in graph.matrices
    ]
    sizes = [
        at_once(matrix) * max(map(per_weight, each))
        for matrix, each in zip(graph.matrices, formats, strict=True)
    ]
    readers = _MAX_READERS if any(format.packs_codes for each in formats for format in each) else 1
    rank = CalibrationEffort.of(format for each in formats for format in each).feedback_rank
    directions = sum(weight.shape[1] for weight in feedback_weights(graph)) * rank * 4
    energies = sum(matrix.width * len(matrix.parts) for matrix in graph.matrices) * 8  # one per expert, too
    statistics = (directions + energies) * is_calibrated(graph, quant_specs)
    return int(np.convolve(sizes, [1] * (readers + 1)).max()) + statistics


def _needs_calibration(matrix: Matrix, format: WeightFormat) -> bool:
    return format.is_rotated and matrix.role == "layer"


def _size(packed: PackedStack) -> int:
    return math.prod(packed.stack[0].padded_shape)


def _prefetched(work: Callable[[T], U], items: Iterable[T], threads: int) -> Iterator[tuple[T, U]]:
    """Yields `(item, work(item))` in order, with up to `threads` later items in flight."""
    if not threads:
        yield from ((item, work(item)) for item in items)
        return
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[tuple[T, Future[U]]] = deque()
        for item in items:
            pending.append((item, pool.submit(work, item)))
            if len(pending) > threads:
                yield pending[0][0], pending.popleft()[1].result()
        while pending:
            yield pending[0][0], pending.popleft()[1].result()


def checked_tensors(
    checkpoint: Checkpoint, graph: Graph, family: Family | None = None, stored: Tensors | None = None
) -> Tensors:
    """The checkpoint's tensors under the graph's names, with shapes and tied copies checked."""
    if base := checkpoint.base:
        own = record(base.config, base)
        return MergedTensors(checkpoint, graph, checked_tensors(base, own), own)
    tensors, family = stored or checkpoint.tensors(), family or FAMILIES[checkpoint.config.family]
    find = cache(lambda name: family.find(name, tensors))
    places, shapes = {}, {}
    copies: dict[str, str] = {}
    moes = (op for each in graph.with_mtp for op in each.moes)
    counts = {part.weight: len(op.ups) for op in moes for each in op.moe.experts for part in each}
    for weight in graph.weights:
        found = list(filter(None, map(find, (weight.name, *weight.copies))))
        place = Place(found[0]) if found else find_elsewhere(weight.name, find)
        if family.may_transpose_experts:
            place = place.oriented(weight.stored_shape, counts.get(weight, 1), tensors)
        places[weight.name] = place, weight.stored_shape
        shapes[place.name] = place.stored_shape(weight.stored_shape, counts.get(weight, 1))
        copies |= dict.fromkeys(found[1:], place.name)
    heads = _mtp_layers(checkpoint.config)
    known = {*copies, *_checked_constants(tensors, family.constants(checkpoint.config), find)}
    tensors.check(
        shapes, ignorable=lambda name: name in known or family.ignores(name) or name.startswith(heads)
    )
    for copy, original in copies.items():
        if not _are_equal(tensors, copy, original):
            raise CorewiseError(
                f"{checkpoint.name} is inconsistent: its config ties {copy} to {original}, but they differ. "
                "Set tie_word_embeddings to false in its config.json."
            )
    return PlacedTensors(tensors, places)


def _mtp_layers(config: PretrainedConfig) -> tuple[str, ...]:
    """The prefixes of MTP heads that are stored as more layers after the last, as in DeepSeek V3 and GLM."""
    if not (heads := config.integer("num_nextn_predict_layers", 0, low=0, high=MAX_LAYERS)):
        return ()
    first = config.integer("num_hidden_layers", high=MAX_LAYERS)
    return tuple(f"model.layers.{index}." for index in range(first, first + heads))


def _checked_constants(
    tensors: Tensors, constants: Mapping[str, Sequence[int]], find: Callable[[str], str | None]
) -> Iterator[str]:
    """The names of those that are stored."""
    for own, values in constants.items():
        if name := find(own):
            if tensors[name].shape != (len(values),) or np.asarray(tensors.read(name)).tolist() != [*values]:
                raise tensors.inconsistent(f"{name} differs from the values that its config implies")
            yield name


def _are_equal(tensors: Tensors, first: str, second: str) -> bool:
    """A block of rows at a time, as a vocabulary can be the largest matrix by far."""

    def block(name: str, start: int) -> NDArray[np.float32]:
        return tensors.read(name, slice(start, start + _COMPARED_ROWS)).astype(np.float32)

    shape = tensors[first].shape
    return shape == tensors[second].shape and all(
        np.array_equal(block(first, start), block(second, start), equal_nan=True)
        for start in range(0, shape[0], _COMPARED_ROWS)
    )


class ChecksummedReads:
    """Reads tensors, on any thread, and keeps a checksum of the values that does not depend on the order."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._digests: set[bytes] = set()

    @property
    def checksum(self) -> str:
        return xxhash.xxh3_128_hexdigest(b"".join(sorted(self._digests)))

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any] | QuantizedTensor:
        values = self._tensors.read(name, rows)
        arrays = [values.codes, *values.factors.values()] if isinstance(values, QuantizedTensor) else [values]
        digest = xxhash.xxh3_128(f"{name} {rows}".encode())
        for array in arrays:
            digest.update(array.ravel().view(np.uint8).data)
        self._digests.add(digest.digest())
        return values
