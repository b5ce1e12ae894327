"""What a saved file says of its arrays: each matrix's format, and which rows of the checkpoint it holds.

A reader works the same description out from its own graph and compares. So a release that fuses or orders
rows differently cannot misread a file whose shapes happen to fit.
"""

from typing import Any

import numpy as np

from corewise._checkpoints import SavedCheckpoint
from corewise._checkpoints.fields import quote
from corewise._errors import CorewiseError
from corewise._graph import Graph, QuantSpec, QuantSpecs
from corewise._graph.steps import Stack
from corewise._graph.views import Weight
from corewise._graph.weights import piece_formats, view_name
from corewise._kernels import rotation_block
from corewise._quant import FORMATS, WeightFormat

Json = dict[str, Any]


def describe(graph: Graph, quant_specs: QuantSpecs) -> dict[str, Json]:
    pieces = piece_formats(graph, quant_specs).items()
    return {
        "vectors": {view_name(vector): _view(vector) for vector in graph.vectors},
        "matrices": {view_name(stack[0].parts[0].weight): _piece(stack, format) for stack, format in pieces},
    }


def stored_quant_specs(checkpoint: SavedCheckpoint, graph: Graph) -> QuantSpecs:
    """None has an order, so no array of a saved file is ever used as an index."""
    by_weight: dict[Weight, QuantSpec] = {}
    for stack in graph.stacks:
        for index, format in enumerate(_part_formats(checkpoint, stack)):
            by_weight |= {matrix.parts[index].weight: QuantSpec(format) for matrix in stack}

    def quant_specs(_: object, weight: Weight) -> QuantSpec:
        return by_weight[weight]

    for kind, expected in describe(graph, quant_specs).items():
        stored = checkpoint.fields(kind).members
        if differing := [name for name in {**expected, **stored} if expected.get(name) != stored.get(name)]:
            raise _rearranged(checkpoint, differing[0])
    return quant_specs


def _part_formats(checkpoint: SavedCheckpoint, stack: Stack) -> list[WeightFormat]:
    formats: list[WeightFormat] = []
    while len(formats) < len(parts := stack[0].parts):
        name = view_name(parts[len(formats)].weight)
        match checkpoint.fields("matrices").get(name):
            case {"format": str(format), "parts": [_, *others]}:
                if format not in FORMATS:
                    raise CorewiseError(
                        f"{checkpoint.location} holds {name} as {quote(format)}, a format that this release "
                        "does not know. Upgrade corewise, or quantize the original model again."
                    )
                formats += [FORMATS[format]] * (1 + len(others))
            case _:
                raise _rearranged(checkpoint, name)
    return formats[: len(parts)]


def _rearranged(checkpoint: SavedCheckpoint, name: str) -> CorewiseError:
    return CorewiseError(
        f"{checkpoint.location} does not hold {quote(name)} as this release arranges it for its config. "
        "Upgrade corewise, or quantize the original model again."
    )


def _piece(stack: Stack, format: WeightFormat) -> Json:
    """A stack goes by its first matrix. The others are the same views of the later experts."""
    first = stack[0]
    parts = [_view(weight) | ({"bias": _view(bias)} if bias else {}) for weight, bias in first.parts]
    rotation = {"rotation": rotation_block(first.padded_shape[1])} if format.is_rotated else {}
    return {"format": format.name, "count": len(stack), "gated": first.gated, "parts": parts, **rotation}


def _view(weight: Weight) -> Json:
    changes = {
        "stacked": weight.index is not None,
        "transposed": weight.is_transposed,
        "rows": weight.selection and _runs(np.frombuffer(weight.selection, np.int32).tolist()),
        "plus": weight.addend,
        "unit_rows": weight.has_unit_rows,
    }
    return {"name": weight.name, "shape": list(weight.shape)} | {k: v for k, v in changes.items() if v}


def _runs(rows: list[int]) -> list[list[int]]:
    """As `[first, count, step]`, each as long as it can be."""
    runs: list[list[int]] = []
    for row in rows:
        if runs and runs[-1][1] == 1:
            runs[-1][1:] = 2, row - runs[-1][0]
        elif runs and row == runs[-1][0] + runs[-1][1] * runs[-1][2]:
            runs[-1][1] += 1
        else:
            runs.append([row, 1, 1])
    return runs
