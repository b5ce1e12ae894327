"""Runs an encoder on a thread team, which it may share with other models."""

import threading
from collections.abc import Mapping, Sequence
from types import MappingProxyType

import numpy as np
from numpy.typing import NDArray

from corewise._models.graph import BatchCapacity, PackedWeights
from corewise._models.graph.encoder import EncoderGraph, LoweredEncoder
from corewise._models.graph.ops.base import Floats, Tensor
from corewise._runtime.team import Program, Team

_BRIEF_ROWS = 64
"""Up to this many rows, a step's kernels are shorter than a time slice."""


class EncoderRunner:
    """A step is one native call. Any thread may take one, and leads the team while it does."""

    def __init__(
        self, graph: EncoderGraph, weights: PackedWeights, capacity: BatchCapacity, team: Team
    ) -> None:
        self.capacity, self._team = capacity, team
        self._model = LoweredEncoder(graph, weights, capacity, team)
        self._program, self._lock = Program(self._model.calls), threading.Lock()

    def step(
        self,
        lengths: Sequence[int],
        tokens: NDArray[np.int64] | None = None,
        inputs: Mapping[Tensor, Floats] = MappingProxyType({}),
    ) -> list[Floats]:
        """Each of the graph's outputs, for sequences of these `lengths` whose rows lie end to end."""
        with self._lock:
            self._model.fill_packed(lengths, tokens, inputs)
            self._team.run(self._program, is_brief=sum(lengths) <= _BRIEF_ROWS)
            return [rows.copy() for rows in self._model.results()]
