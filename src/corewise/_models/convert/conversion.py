"""Fills a model's weights from its tensors, a matrix at a time."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

import numpy as np

from corewise._checkpoints import Checkpoint
from corewise._errors import CorewiseError
from corewise._kernels.formats import FP32, WeightFormat
from corewise._models.convert.calibration import (
    BuiltIn,
    CalibrationState,
    Sequences,
    calibration_sequences,
    directed_weights,
    summarize_inputs,
)
from corewise._models.convert.packing import RANK, pack_matrix, read_rows, read_vector
from corewise._models.graph import Graph, Matrix, PackedStack, PackedWeights, QuantSpecs
from corewise._models.graph.views import Read
from corewise._progress import progress
from corewise._runtime.team import Team
from corewise._text import ChatTemplate, Tokenizer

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
    tokenizer: Tokenizer,
    team: Team,
    title: str,
    calibration: CalibrationState | None = None,
) -> None:
    """`out` may be a file on its way to disk."""
    calibration = calibration or CalibrationState()
    pieces = [piece for stack in graph.stacks for piece in out.pieces(stack)]
    matrices = [piece.at(index) for piece in pieces for index in range(len(piece.stack))]
    calibrated = sum(_size(each) for each in matrices if _needs_calibration(each.stack[0], each.format))
    to_run = calibrated if calibration.inputs is None else 0
    checkpoint.download()  # here, as our progress bar would hide the download's own
    with progress(title, sum(map(_size, matrices)) + _CALIBRATION_COST * to_run) as advance:
        for vector in graph.vectors:
            out.put(out.vector(vector), read_vector(read, vector))
        if to_run and (sequences := calibration.sequences or built_in_sequences(checkpoint, tokenizer)):
            check_ids(checkpoint, sequences)
            calibration.inputs = summarize_inputs(
                graph, read, sequences, team, lambda weights: advance(_CALIBRATION_COST * weights)
            )
        inputs = calibration.inputs or {}
        # Floats are only copied, but codes are taken apart in NumPy, which is worth a few threads.
        readers = min(team.size, _MAX_READERS) * any(each.format.packs_codes for each in pieces)
        for each, rows in _ahead(lambda each: read_rows(each, read), matrices, readers):
            with out.filling(each) as blank:
                pack_matrix(blank, rows, read, inputs.get(each.stack[0].parts[0].weight), team)
            advance(_size(each))
            del rows, blank


def is_calibrated(graph: Graph, quant_specs: QuantSpecs) -> bool:
    return any(
        _needs_calibration(matrix, quant_specs(matrix, part.weight).format)
        for matrix in graph.matrices
        for part in matrix.parts
    )


def working_bytes(graph: Graph, quant_specs: QuantSpecs, *, keeps_formats: bool) -> int:
    """About the most that `convert` needs beside its result: a few copies of each matrix under way."""

    def per_weight(format: WeightFormat) -> int:
        if format.packs_codes:
            return 3  # as the file has it, as a byte a code, and rearranged
        return 4 if keeps_formats and format is not FP32 else 8

    formats = [
        [quant_specs(matrix, part.weight).format for part in matrix.parts] for matrix in graph.matrices
    ]
    sizes = [
        math.prod(matrix.padded_shape) * max(map(per_weight, each))
        for matrix, each in zip(graph.matrices, formats, strict=True)
    ]
    readers = _MAX_READERS * any(format.packs_codes for each in formats for format in each)
    directions = sum(weight.shape[1] for weight in directed_weights(graph)) * RANK * 4
    return int(np.convolve(sizes, [1] * (readers + 1)).max()) + directions * is_calibrated(graph, quant_specs)


def _needs_calibration(matrix: Matrix, format: WeightFormat) -> bool:
    return format.is_rotated and matrix.role == "layer"


def _size(packed: PackedStack) -> int:
    return math.prod(packed.stack[0].padded_shape)


def _ahead(work: Callable[[T], U], items: Iterable[T], threads: int) -> Iterator[tuple[T, U]]:
    """Each item with its result, of which so many are under way while the caller has one."""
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


def built_in_sequences(
    checkpoint: Checkpoint, tokenizer: Tokenizer, text: BuiltIn = "calibration"
) -> list[list[int]]:
    """With the model's own template, whichever the user chose, since the cached result serves them all."""
    template = None
    with suppress(CorewiseError):
        template = ChatTemplate.load(checkpoint.text)
    return calibration_sequences(tokenizer, template, checkpoint.config.max_positions, text)


def check_ids(checkpoint: Checkpoint, sequences: Sequences) -> None:
    if (largest := max(map(max, sequences), default=0)) >= checkpoint.config.vocab_size:
        raise CorewiseError(
            f"{checkpoint.name} is inconsistent: its tokenizer gives the id {largest:,}, but the model has "
            f"only {checkpoint.config.vocab_size:,} tokens. Check that all of its files come from one model."
        )
