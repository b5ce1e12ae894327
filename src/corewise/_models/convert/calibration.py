"""Calibration: runs the model on a short text, and collects each matrix's input statistics."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from corewise import _kernels as kernels
from corewise._kernels.formats import FP32, INT3, PANEL, WeightFormat
from corewise._kernels.formats.two_level import UnsearchedFormat
from corewise._models.convert.calibration_data import BuiltIn, Sequences
from corewise._models.convert.packing import (
    InputStatistics,
    PrincipalDirections,
    check_activations,
    float_rows,
    padded,
    principal_directions,
    random_signs,
)
from corewise._models.graph import Graph, NumpyReference
from corewise._models.graph.ops.base import Floats, Tensor
from corewise._models.graph.views import Read, Weight
from corewise._runtime.jit import f32
from corewise._runtime.memory import ArraySpec, allocate, round_up
from corewise._runtime.team import Program, Team

_PRIOR_TOKENS = 8
_BATCH_TOKENS = 8192
"""A batch holds a few arrays of tokens × the width of an MLP, and reads every weight again."""

_QUICK_FORMAT, _QUICK_WEIGHTS = UnsearchedFormat(6), 1 << 20
"""A matrix of this many weights is multiplied in six bits, which is far faster and barely moves a statistic.

Smaller ones would not repay the longer compilation.
"""


class CalibrationEffort(NamedTuple):
    texts: tuple[BuiltIn, ...]
    """Those that are run if the user gives none."""
    feedback_rank: int
    """How many principal directions of a matrix's inputs error feedback uses."""

    @classmethod
    def of(cls, formats: Iterable[WeightFormat]) -> "CalibrationEffort":
        """Only `int3` loses enough to repay a conversion that takes over three times as long."""
        return cls(("calibration", "supplement"), 192) if INT3 in formats else cls(("calibration",), 64)


@dataclass
class CalibrationState:
    """Conversions of one model that share this calibrate only once."""

    sequences: Sequences | None = None
    """None means the built-in text."""
    inputs: dict[Weight, InputStatistics] | None = None
    rows: Mapping[Tensor, Floats] = field(default_factory=dict)
    """The value of each of an encoder's `InputRows`, for all of the sequences."""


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
    graph: Graph,
    read: Read,
    sequences: Sequences,
    feedback_rank: int,
    team: Team,
    advance: Callable[[float], None],
    rows: Mapping[Tensor, Floats] = MappingProxyType({}),
) -> dict[Weight, InputStatistics]:
    """The statistics for each weight that is multiplied. `advance` counts parameters as they are used."""
    from threadpoolctl import threadpool_limits

    head, done = graph.head_node, 0
    outputs = [each.head_node.x for each in graph.with_mtp if each.head_node] or graph.outputs
    with (
        threadpool_limits(1, "blas"),  # idle BLAS threads spin, and would take the team's cores
        np.errstate(all="ignore"),
        ThreadPoolExecutor(1) if team.size > 1 else nullcontext() as background,
    ):
        observer = _Observer(feedback_weights(graph) if head else set(), feedback_rank, background)
        for batch in batches(sequences, _BATCH_TOKENS):
            share = token_count(batch) / token_count(sequences)
            own = {node: values[done : done + token_count(batch)] for node, values in rows.items()}
            done += token_count(batch)
            for node, value in _TeamReference(read, batch, own, team, observer).walk(*outputs):
                if node.inputs:  # a table is only looked up
                    advance(
                        share * sum(math.prod(weight.shape) for weight in node.weights if weight.shape[1:])
                    )
                if head and node is head.x:
                    observer.observe(value, head.weight)
            check_activations(observer.energies.values(), graph, read)
        observer.wait()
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
    """The forward pass needs no principal directions, so a `background` thread may find them."""

    def __init__(self, with_feedback: set[Weight], rank: int, background: Executor | None) -> None:
        self._with_feedback, self._rank, self._background = with_feedback, rank, background
        self._pending: Future[None] | None = None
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
            self.wait()  # so that only one input is kept alive
            if self._background:
                self._pending = self._background.submit(self._update_directions, x, weight)
            else:
                self._update_directions(x, weight)

    def wait(self) -> None:
        if self._pending:
            self._pending.result()

    def _update_directions(self, x: NDArray[np.float32], weight: Weight) -> None:
        with np.errstate(all="ignore"):
            self.directions[weight] = principal_directions(x, self._rank, self.directions.get(weight))

    def smooth_experts(self, experts: Sequence[Weight]) -> None:
        """An expert may see few tokens or none, so each also gets `_PRIOR_TOKENS` of its layer's average."""
        total = sum(self.energies.get(expert, 0) for expert in experts)
        prior = np.asarray(total) * _PRIOR_TOKENS / sum(self._tokens_seen[expert] for expert in experts)
        self.energies |= {expert: self.energies.get(expert, 0) + prior for expert in experts}


class _TeamReference(NumpyReference):
    """Multiplies with our own kernel: it honours `threads`, and gives the same bits on any number of them."""

    def __init__(
        self, read: Read, sequences: Sequences, rows: Mapping[Tensor, Floats], team: Team, observer: _Observer
    ) -> None:
        super().__init__(read, sequences, rows)
        self._team, self._observer = team, observer

    def multiply(self, x: NDArray[np.float32], weight: Weight) -> NDArray[np.float32]:
        self._observer.observe(x, weight)
        matrix = float_rows(weight.read(self.read))
        (outputs, width), isa = matrix.shape, self._team.isa
        shape = round_up(outputs, kernels.BLOCK_ROWS), round_up(width, kernels.WIDTH_MULTIPLE)
        format = _QUICK_FORMAT if matrix.size >= _QUICK_WEIGHTS else FP32
        signs = random_signs(shape[1]) if format.is_rotated else None
        channels = None if signs is None else signs / kernels.rotation_block(shape[1])
        packed = allocate(format.layout(shape[0] // PANEL, shape[1]))
        packed_input = kernels.PackedInput(
            **allocate(kernels.packed_input_layout(format, width, tokens=len(x), threads=self._team.size))
        )
        source = kernels.MatmulInput(np.ascontiguousarray(x), channels=channels)
        out = ArraySpec(f32, (len(x), shape[0])).allocate()
        operands = out, source, packed_input, np.array([len(x)], np.int64), packed, None, None
        calls = [
            kernels.pack.bind(isa, packed, padded(matrix, shape), signs, format=format),
            kernels.matmul.bind(isa, *operands, format=format, width=width, streams=False),
        ]
        self._team.run(Program(calls))
        return out[:, :outputs]
