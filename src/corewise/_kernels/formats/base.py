"""The interface between a weight format and the matmul.

Every format stores a matrix in *panels* of sixteen rows, one row to a lane, so that a product needs no
horizontal sums. Along the inputs a panel is cut into *groups*, the unit that is unpacked at once. A group
unpacks to one vector for each *step*, which is 32 bits of input: one `f32`, two `bf16` or four `i8`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Literal, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from corewise._runtime.jit import LANES, Array, Index, Isa, Type, Value, Var, target
from corewise._runtime.memory import ArraySpec

PANEL = LANES

MatrixArrays: TypeAlias = dict[str, Array]
"""A matrix's arrays, inside a kernel. The first axis of each is the panel."""

Sums: TypeAlias = Sequence[Sequence[Var]]
"""Accumulators, `[token][panel]`."""


class GroupInputs(Protocol):
    """The inputs that one group of weights multiplies, each broadcast to a vector."""

    def word(self, token: int, step: int) -> Value:
        """The 32 bits that multiply the group's `step`-th vector."""

    def statistic(self, kind: Literal["totals", "scales", "sums"], token: int, subgroup: int = 0) -> Value:
        """The entry of `PackedInput.group_totals`, `group_scales` or `group_sums`."""


class WeightFormat(ABC):
    name: str

    group: ClassVar[int]
    """Inputs in a group."""

    input_type: ClassVar[Type]
    """A float type, or `i8` where inputs are quantized."""

    sum_type: ClassVar[Type]
    """The accumulators' type."""

    is_rotated: ClassVar[bool] = False
    """Whether weights and inputs get channel scales and a Hadamard rotation, and inputs a scale per token."""

    packs_codes: ClassVar[bool] = False
    """Whether `pack` takes a quantized checkpoint's codes instead of floats."""

    totals_per_group = 1
    """In a rotated format, each group's entries in `PackedInput.group_totals`."""

    def __repr__(self) -> str:
        return self.name

    def on(self, isa: Isa) -> "WeightFormat":
        """The format that multiplies these same arrays fastest on an instruction set."""
        return self

    def for_tokens(self, tokens: int) -> "WeightFormat":
        """The format that gives the same sums soonest when an unpacked vector meets only so many tokens."""
        return self

    def tile(self) -> tuple[int, int]:
        """`(tokens, panels)` of the largest tile of accumulators that the registers hold."""
        return target().tile

    @property
    def steps(self) -> int:
        """Vectors of weights in a group."""
        return self.group * self.input_type.size // 4

    @abstractmethod
    def layout(self, panels: int, width: int) -> dict[str, ArraySpec]:
        """The arrays of a matrix, each `[panel, ...]`. `codes` comes first, and holds the weights."""

    @abstractmethod
    def pack(self, stored: MatrixArrays, panel: Value, columns: Array) -> None:
        """Stores a panel, given as `f32[width, PANEL]`."""

    @abstractmethod
    def unpack(self, stored: MatrixArrays, panel: Index, group: Index) -> Iterator[Value]:
        """A group's vectors, in the order `multiply` takes them. Lazy, so that few are live at once."""

    @abstractmethod
    def multiply(self, sums: Sums, panels: Sequence[Iterator[Value]], inputs: GroupInputs) -> None:
        """Adds one group's products to `sums`."""

    @abstractmethod
    def finish(self, stored: MatrixArrays, panel: Index, sums: Value, total: Callable[[], Value]) -> Value:
        """A panel's finished sums as `f32`. `total()` is the sum of all the token's inputs."""

    @abstractmethod
    def dequantize(self, arrays: dict[str, NDArray[Any]]) -> NDArray[np.float32]:
        """The matrix in NumPy, `[panels * PANEL, width]`: the reference that kernels are tested against."""


class TableFormat(WeightFormat):
    """A format whose rows can also be read back singly, as an embedding's are."""

    @abstractmethod
    def element(self, stored: MatrixArrays, panel: Value, lane: Value, column: Value) -> Value:
        """One weight, as `f32`."""


def accumulate(
    dot: Callable[[Value, Value, Value], Value],
    sums: Sums,
    panels: Sequence[Iterator[Value]],
    inputs: GroupInputs,
) -> None:
    """`sum = dot(sum, weights, input)` for each step, token and panel, loading each operand once."""
    for step, weights in enumerate(zip(*panels, strict=True)):
        for token, row in enumerate(sums):
            x = inputs.word(token, step)
            for running, w in zip(row, weights, strict=True):
                running.set(dot(running, w, x))


def rows_of(panels: NDArray[Any]) -> NDArray[np.float32]:
    """From `[panel, step, PANEL * inputs per step]` to `f32[row, input]`."""
    by_lane = panels.reshape(*panels.shape[:2], PANEL, -1)
    return by_lane.transpose(0, 2, 1, 3).reshape(len(panels) * PANEL, -1).astype(np.float32)
