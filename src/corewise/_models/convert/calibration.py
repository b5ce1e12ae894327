"""Calibration: runs the unquantized model on a short text, and collects each matrix's input statistics."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from corewise import _kernels as kernels
from corewise._kernels.formats import FP32, PANEL
from corewise._models.convert.calibration_data import Sequences
from corewise._models.convert.packing import (
    InputStatistics,
    PrincipalDirections,
    check_activations,
    float_rows,
    padded,
    principal_directions,
)
from corewise._models.graph import Graph, NumpyReference
from corewise._models.graph.views import Read, Weight
from corewise._runtime.jit import f32
from corewise._runtime.memory import ArraySpec, allocate, round_up
from corewise._runtime.team import Program, Team

_PRIOR_TOKENS = 8
_BATCH_TOKENS = 8192
"""A batch holds a few arrays of tokens × the width of an MLP, and reads every weight again."""


@dataclass
class CalibrationState:
    """Conversions of one model that share this calibrate only once."""

    sequences: Sequences | None = None
    """None means the built-in text."""
    inputs: dict[Weight, InputStatistics] | None = None


def token_count(sequences: Sequences) -> int:
    return sum(map(len, sequences))


def batches(sequences: Sequences, limit: int) -> Iterator[Sequences]:
    """Consecutive whole sequences, with up to `limit` tokens unless one alone has more."""
    start, tokens = 0, 0
    for end, sequence in enumerate(sequences):
        if tokens and tokens + len(sequence) > limit:
            yield sequences[start:end]
            start, tokens = end, 0
        tokens += len(sequence)
    yield sequences[start:]


def summarize_inputs(
    graph: Graph, read: Read, sequences: Sequences, team: Team, advance: Callable[[float], None]
) -> dict[Weight, InputStatistics]:
    """The statistics for each weight that is multiplied. `advance` counts parameters as they are used."""
    from threadpoolctl import threadpool_limits

    observer, head = _Observer(feedback_weights(graph)), graph.head_node
    outputs = [each.head_node.x for each in graph.with_mtp]
    for batch in batches(sequences, _BATCH_TOKENS):
        share = token_count(batch) / token_count(sequences)
        # Idle BLAS threads spin, and would take the team's cores.
        with threadpool_limits(1, "blas"), np.errstate(all="ignore"):
            for node, value in _TeamReference(read, batch, team, observer).walk(*outputs):
                if node.inputs:  # a table is only looked up
                    advance(
                        share * sum(math.prod(weight.shape) for weight in node.weights if weight.shape[1:])
                    )
                if node is head.x:
                    observer.observe(value, head.weight)
        check_activations(observer.energies.values(), graph, read)
    for stack in graph.stacks:
        if len(stack) > 1:
            observer.smooth_experts([matrix.parts[0].weight for matrix in stack])
    return {
        weight: InputStatistics(sums, observer.directions.get(weight))
        for weight, sums in observer.energies.items()
    }


def feedback_weights(graph: Graph) -> set[Weight]:
    """The first weight of each matrix that gets error feedback. Experts see too few tokens for it."""
    return {
        stack[0].parts[0].weight for stack in graph.stacks if len(stack) == 1 and stack[0].role == "layer"
    }


class _Observer:
    def __init__(self, with_feedback: set[Weight]) -> None:
        self._with_feedback = with_feedback
        self._tokens_seen: Counter[Weight] = Counter()
        self.energies: dict[Weight, NDArray[np.float64]] = {}
        self.directions: dict[Weight, PrincipalDirections] = {}

    def observe(self, x: NDArray[np.float32], weight: Weight) -> None:
        """The running sum goes in as a first row times one, so batch boundaries change no bit."""
        factors = [x, x]
        if (earlier := self.energies.get(weight)) is not None:
            factors = [np.vstack([first, x], dtype=np.float32) for first in (earlier, np.ones_like(earlier))]
        self.energies[weight] = np.einsum("tc,tc->c", *factors).astype(np.float64)
        self._tokens_seen[weight] += len(x)
        if weight in self._with_feedback:
            self.directions[weight] = principal_directions(x, self.directions.get(weight))

    def smooth_experts(self, experts: Sequence[Weight]) -> None:
        """An expert may see few tokens or none, so each also gets `_PRIOR_TOKENS` of its layer's average."""
        total = sum(self.energies.get(expert, 0) for expert in experts)
        prior = np.asarray(total) * _PRIOR_TOKENS / sum(self._tokens_seen[expert] for expert in experts)
        self.energies |= {expert: self.energies.get(expert, 0) + prior for expert in experts}


class _TeamReference(NumpyReference):
    """Multiplies with our own kernel: it honours `threads`, and gives the same bits on any number of them."""

    def __init__(self, read: Read, sequences: Sequences, team: Team, observer: _Observer) -> None:
        super().__init__(read, sequences)
        self._team, self._observer = team, observer

    def multiply(self, x: NDArray[np.float32], weight: Weight) -> NDArray[np.float32]:
        self._observer.observe(x, weight)
        matrix = float_rows(weight.read(self.read))
        (outputs, width), isa = matrix.shape, self._team.isa
        shape = round_up(outputs, kernels.BLOCK_ROWS), round_up(width, kernels.WIDTH_MULTIPLE)
        packed = allocate(FP32.layout(shape[0] // PANEL, shape[1]))
        packed_input = kernels.PackedInput(
            **allocate(kernels.packed_input_layout(FP32, width, tokens=len(x), threads=self._team.size))
        )
        source, count = kernels.MatmulInput(np.ascontiguousarray(x)), np.array([len(x)], np.int64)
        out = ArraySpec(f32, (len(x), shape[0])).allocate()
        calls = [
            kernels.pack.bind(isa, packed, padded(matrix, shape), None, format=FP32),
            kernels.matmul.bind(
                isa, out, source, packed_input, count, packed, None, None, format=FP32, width=width
            ),
        ]
        self._team.run(Program(calls))
        return out[:, :outputs]
