"""Random weights in any format, made at the speed of a copy, for timing a shape that has no checkpoint.

A few panels of Gaussian rows are packed by the format's own kernel, so every code and scale is one that a
real model could have. Each matrix then repeats those panels, in a shuffled order.
"""

import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from corewise._kernels.formats import PANEL, WeightFormat
from corewise._models.convert.packing import pack_matrix
from corewise._models.graph import Graph, Matrix, PackedStack, PackedWeights, QuantSpecs
from corewise._models.graph.ops import LinearWeights
from corewise._models.graph.views import Weight
from corewise._models.graph.weights import resident, weight_layout
from corewise._runtime.memory import ArraySpec, allocate, carve, packed_size, reserve
from corewise._runtime.team import Team

_PANELS = 32
"""Enough that no two experts of a router share a row."""

_GAIN = 0.5
"""Each matrix's gain, for embeddings of unit variance. Activations then stay near 1 at any depth and tokens
stay distinct, without which they would all choose the same experts."""


def random_weights(graph: Graph, quant_specs: QuantSpecs, team: Team) -> PackedWeights:
    layout = weight_layout(graph, quant_specs)
    block = reserve(packed_size(resident(layout)))
    arrays = _zeros(layout) | carve(block, resident(layout))
    return _filled(PackedWeights(graph, quant_specs, arrays, block), graph, team)


def random_view(graph: Graph, quant_specs: QuantSpecs, team: Team) -> PackedWeights:
    """For a rank to copy its shard from. Like layers share memory, so no rank holds the whole model."""
    shared = cache(lambda _, spec: spec.allocate())
    layout = weight_layout(graph, quant_specs)

    def kind(name: str) -> tuple[str, ArraySpec | None]:
        """Includes the codes' shape, since group scales of one shape may belong to different bit widths."""
        return re.sub(r"\.\d+\.", ".", name), layout.get(f"{name.rpartition(':')[0]}:codes")

    arrays = _zeros(layout) | {name: shared(kind(name), spec) for name, spec in resident(layout).items()}
    return _filled(PackedWeights(graph, quant_specs, arrays), graph, team)


def _zeros(layout: Mapping[str, ArraySpec]) -> dict[str, NDArray[Any]]:
    """Arrays that take no memory, not even addresses, since a `RowTable` may be larger than the machine's."""
    return {name: np.broadcast_to(np.zeros((), type.dtype), shape) for name, (type, shape) in layout.items()}


def _filled(weights: PackedWeights, graph: Graph, team: Team) -> PackedWeights:
    random = np.random.default_rng(0)
    for vector in graph.vectors:
        weights.vector(vector)[:] = not vector.name.endswith("bias")

    @cache
    def sample(format: WeightFormat, width: int, is_table: bool) -> PackedStack:
        return _packed_noise(format, width, 1 if is_table else _GAIN / width**0.5, random, team)

    copies = []
    in_panels = (piece for stack in graph.stacks for piece in weights.pieces(stack) if piece.arrays)
    pieces = {id(piece.arrays["codes"]): piece for piece in in_panels}  # a `RowTable` stays untouched zeros
    for piece in pieces.values():
        source = sample(piece.format, piece.stack[0].width, piece.stack[0] in graph.tables)
        rounds = np.tile(np.arange(_PANELS), (-(-len(piece.arrays["codes"]) // _PANELS), 1))
        order = random.permuted(rounds, axis=1).ravel()
        copies += [(source.arrays[name], order[: len(array)], array) for name, array in piece.arrays.items()]
        if piece.channels is not None:
            piece.channels[:] = source.channels
    with ThreadPoolExecutor(team.size) as pool:
        list(pool.map(_copy, *zip(*copies, strict=True)))
    return weights


def _packed_noise(
    format: WeightFormat, width: int, deviation: float, random: np.random.Generator, team: Team
) -> PackedStack:
    matrix = Matrix((LinearWeights(Weight("noise", (_PANELS * PANEL, width))),))
    rows = random.standard_normal(matrix.padded_shape, np.float32)
    rows *= deviation
    rows[:, width:] = 0
    channels = np.empty(rows.shape[1], np.float32) if format.is_rotated else None
    packed = PackedStack(
        (matrix,), format, allocate(format.layout(_PANELS, rows.shape[1])), channels, None, None
    )
    pack_matrix(packed, rows, _no_tensor, None, team)
    return packed


def _copy(panels: NDArray[Any], order: NDArray[Any], out: NDArray[Any]) -> None:
    np.take(panels, order, axis=0, out=out, mode="clip")  # the default mode would go through a buffer


def _no_tensor(name: str, rows: slice = slice(None), /) -> NoReturn:
    raise AssertionError("only a bias is read, and this matrix has none")
