"""GPTQ and AWQ matrices."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, Literal, cast

import numpy as np
from numpy.typing import NDArray

from corewise._checkpoints.packed.bits import row_blocks, sorted_by_group, transposed, unpack
from corewise._checkpoints.packed.settings import GPTQ_BITS, Quantization
from corewise._checkpoints.shards import Shards
from corewise._checkpoints.tensors import GroupFactor, QuantizedTensor, QuantScheme, StoredFormat
from corewise._checks import quote

_AWQ_SHIFTS = 4 * np.array([0, 4, 1, 5, 2, 6, 3, 7], np.uint32)[:, None]
"""Where each of eight outputs is in its word: the even ones come first."""


class GroupedMatrix(ABC):
    """One module's weight in GPTQ or AWQ: `scale × (code - zero point)`, by groups of inputs.

                 GPTQ                            AWQ
        qweight  [inputs × bits / 32, outputs]   [inputs, outputs / 8]   32-bit words of codes
        qzeros   [groups, outputs × bits / 32]   [groups, outputs / 8]   32-bit words of zero points
        scales   [groups, outputs]               [groups, outputs]
        g_idx    [inputs]                                                the group of each input

    A Conv1D's weight is packed like any other, but stands for its transpose.
    """

    def __init__(self, shards: Shards, module: str, settings: Quantization, *, is_conv1d: bool) -> None:
        self._shards, self._module, self._settings, self._is_conv1d = shards, module, settings, is_conv1d
        names = (f"{module}.{part}" for part in ("qweight", "qzeros", "scales", "g_idx"))
        self.parts = [name for name in names if name in shards]
        words = shards.require(f"{module}.qweight", ["I32"], (None, None))
        zeros = shards.require(f"{module}.qzeros", ["I32"], (None, None))
        groups, outputs = shards.require(f"{module}.scales", ["F16", "BF16", "F32"], (zeros[0], None))

        self._bits = 32 * zeros[1] // outputs if settings.is_mixed else settings.bits
        inputs = self._inputs(words, outputs) if self._bits in GPTQ_BITS else 0
        self._span = inputs if settings.group_size == -1 else settings.group_size
        if inputs and settings.is_mixed and -(-inputs // self._span) != groups:
            self._span = inputs // groups
        if not inputs or 32 * zeros[1] != outputs * self._bits or not self._has_groups(inputs, groups):
            raise shards.inconsistent(
                f"the tensors of {quote(module)} do not have the shapes of {settings.method} with "
                f"{settings.bits} bits and a group size of {settings.group_size}"
            )
        self._width = inputs
        self.shape = (inputs, outputs) if is_conv1d else (outputs, inputs)

    @cached_property
    def storage(self) -> StoredFormat:
        order = self._order
        return StoredFormat(self._scheme, None if order is None else order.tobytes())

    def read(self, rows: slice) -> QuantizedTensor:
        scheme = self._scheme
        factors = {"scales": self._read("scales").T.astype(scheme.scale[0].dtype, order="C")}
        if not np.isfinite(factors["scales"]).all():
            raise self._shards.not_finite(f"{self._module}.scales")
        if scheme.offset:
            factors["zeros"] = -self._zero_points().astype(scheme.offset[1].dtype, order="C")
        whole = QuantizedTensor(scheme, self._codes(), factors, self.storage.order, self._is_conv1d)
        return whole if rows.indices(self.shape[0]) == (0, self.shape[0], 1) else whole[rows]

    @cached_property
    def _scheme(self) -> QuantScheme:
        bits, middle = cast("Literal[2, 3, 4, 8]", self._bits), 2 ** (self._bits - 1)
        name = f"{self._settings.method.removesuffix('_v2')}{bits}"
        is_half = self._shards[f"{self._module}.scales"].code == "F16"
        scale = GroupFactor("scales", "f16" if is_half else "f32", self._span)
        # The reference implementations use the stored zero points, even if the config says symmetric.
        if self._settings.is_symmetric and (self._zero_points() == middle).all():
            return QuantScheme(name, bits, (scale,), zero=middle)
        return QuantScheme(
            name, bits, (scale,), (scale, GroupFactor("zeros", "i16" if bits == 8 else "i8", self._span))
        )

    @cached_property
    def _order(self) -> NDArray[np.int32] | None:
        """The act-order permutation that sorts inputs by group. None if they are sorted already."""
        name, regular = f"{self._module}.g_idx", np.arange(self._width) // self._span
        is_act_order = self._settings.is_act_order and self._span < self._width
        if name not in self._shards and not is_act_order:
            return None
        self._shards.require(name, ["I32", "I64"], (self._width,))
        groups = self._read("g_idx")
        # Some packers leave it blank when they have not reordered anything.
        if np.array_equal(groups, regular) or not (groups.any() or is_act_order):
            return None
        if (order := sorted_by_group(groups, self._span)) is None:
            raise self._shards.inconsistent(f"{quote(name)} does not make groups of {self._span} inputs")
        return order

    def _has_groups(self, inputs: int, groups: int) -> bool:
        return self._span > 0 and inputs % 32 == self._span % 32 == 0 and -(-inputs // self._span) == groups

    def _read(self, part: str) -> NDArray[Any]:
        return self._shards.read(f"{self._module}.{part}")

    @abstractmethod
    def _inputs(self, words: tuple[int, ...], outputs: int) -> int:
        """The width that a `qweight` of this shape has, or 0 if it cannot be one."""

    @abstractmethod
    def _codes(self) -> NDArray[np.uint8]:
        """`[output, input]`, with the inputs in `_order`."""

    @abstractmethod
    def _zero_points(self) -> NDArray[np.uint8]:
        """`[output, group]`"""


class GptqMatrix(GroupedMatrix):
    def _inputs(self, words: tuple[int, ...], outputs: int) -> int:
        return 32 * words[0] // self._bits if words[1] == outputs and words[0] % self._bits == 0 else 0

    def _codes(self) -> NDArray[np.uint8]:
        return unpack(transposed(self._read("qweight")), self._bits, self._order)

    def _zero_points(self) -> NDArray[np.uint8]:
        words, bits = self._read("qzeros").view(np.uint32), self._bits
        if self._settings.method == "gptq_v2":
            return unpack(words, bits).T
        # GPTQ v1 stores zero points minus 1. GPTQModel subtracts that from whole words, so that a
        # zero point of 0 borrows from its neighbour, except at 3 bits, where codes straddle the words.
        if bits == 3:
            return ((unpack(words, bits) + np.uint8(1)) & np.uint8(7)).T
        return unpack(words + np.uint32(0xFFFF_FFFF // (2**bits - 1)), bits).T


class AwqMatrix(GroupedMatrix):
    def _inputs(self, words: tuple[int, ...], outputs: int) -> int:
        return words[0] if 8 * words[1] == outputs else 0

    def _codes(self) -> NDArray[np.uint8]:
        words = self._read("qweight")
        return _unpack_awq(words if self._order is None else words[self._order])

    def _zero_points(self) -> NDArray[np.uint8]:
        return _unpack_awq(self._read("qzeros"))


def _unpack_awq(packed: NDArray[np.int32]) -> NDArray[np.uint8]:
    """From `[n, outputs / 8]` to `[outputs, n]`."""
    words = transposed(packed).view(np.uint32)
    codes = np.empty((len(words), 8, words.shape[1]), np.uint8)
    for rows in row_blocks(codes):
        np.right_shift(words[rows, None], _AWQ_SHIFTS, out=codes[rows], casting="unsafe")
        codes[rows] &= 15
    return codes.reshape(-1, words.shape[1])
