"""FP8, ModelOpt and compressed-tensors weights: elements in the weight's own order, and scales beside them.

    NAME               E4M3 or I8 [..., rows, inputs], or ModelOpt's U8 [..., rows, inputs / 2] of E2M1 pairs
    NAME_packed        in its place: E2M1 pairs, or I32 words of integers plus 2^(bits - 1), lowest first
    NAME_scale         [..., blocks of rows, blocks of inputs]; transformers calls it NAME_scale_inv
    NAME_zero_point    I8 like the scales, or I32 with the rows packed
    NAME_g_idx         [inputs], the group of each input under act-order
    NAME_shape         the weight's
    NAME_scale_2       what multiplies all of NVFP4's scales; NAME_global_scale divides them

A third axis, in front, runs through the experts. The pieces of a table, MODULE.shard_N.weight, may share the
parts of MODULE.weight.
"""

import math
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corewise._checkpoints.packed.bits import sorted_by_group, unpack
from corewise._checkpoints.packed.specs import FP8_ROWS, GLOBAL_SCALE, MAX_EXPONENT, WeightSpec
from corewise._checkpoints.shards import Shards
from corewise._checkpoints.tensors import FactorKind, QuantizedTensor, QuantScheme, StoredFormat, consecutive
from corewise._checks import quote

_FLOATS: dict[str, FactorKind] = {"F32": "f32", "F16": "f16", "BF16": "bf16"}
_EXPONENTS: dict[str, FactorKind] = {"U8": "e8m0", "F8_E8M0": "e8m0"}
_SCALE_KINDS: dict[str, dict[str, FactorKind]] = {
    "int": _FLOATS,
    "fp8": _FLOATS | _EXPONENTS,
    "mxfp4": _EXPONENTS,
    "nvfp4": {"F8_E4M3": "half e4m3"},
}
_ELEMENTS = {"F8_E4M3": ("fp8",), "I8": ("int",), "I32": ("int",), "U8": ("nvfp4", "mxfp4")}
"""What a tensor of each type may hold."""
_OTHER_PARTS = ("_zero_point", "_g_idx", "_shape", "_scale_2", "_global_scale")
_PIECE = re.compile(r"\.shard_\d+(?=\.weight$)")


def scaled_names(shards: Shards) -> Iterator[str]:
    """The weights that are stored in this way."""
    for name in shards:
        weight = name.removesuffix("_packed")
        if shards[name].code in _ELEMENTS and _find(shards, weight, "_scale", "_scale_inv") in shards:
            yield weight


def _find(shards: Shards, weight: str, *suffixes: str) -> str:
    """The first of these parts of a weight that is stored. If none is, the name of the last."""
    names = (owner + suffix for owner in (weight, _PIECE.sub("", weight)) for suffix in suffixes)
    return next(filter(shards.__contains__, names), weight + suffixes[-1])


class ScaledTensor:
    """Nothing is checked until it is asked for, since a model may hold weights that it does not use."""

    def __init__(self, shards: Shards, name: str, specs: Sequence[WeightSpec]) -> None:
        self._shards, self._name, self._specs = shards, name, specs
        self._elements = self._part("_packed", "")
        self._scales = self._part("_scale", "_scale_inv")
        others = map(self._part, _OTHER_PARTS)
        self.parts = [self._elements, self._scales, *filter(shards.__contains__, others)]

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return self._shape_as(self._spec)

    @cached_property
    def storage(self) -> StoredFormat:
        return StoredFormat(self._scheme, None if self._order is None else self._order.tobytes())

    def read(self, rows: slice) -> QuantizedTensor:
        scheme, span = self._scheme, consecutive(rows, self.shape[0])
        scales = self._per_row(self._scales, span)
        factors = {"scales": scales.view(scheme.scale[0].dtype)}
        if scheme.offset:
            factors["zeros"] = -self._zero_points(span).astype(scheme.offset[1].dtype)
        elif self._has("_zero_point") and self._read("_zero_point").astype(np.float32).any():
            raise self._shards.inconsistent(f"{quote(self._name)} is in floats, but has zero points")
        if GLOBAL_SCALE in scheme.scale:
            factors[GLOBAL_SCALE.array] = self._global_scales(span)
        if scheme.scale[0].bias and factors["scales"].max(initial=0) > MAX_EXPONENT:
            raise self._shards.not_finite(self._scales)
        return QuantizedTensor(scheme, self._codes(rows), factors, self.storage.order)

    @cached_property
    def _scheme(self) -> QuantScheme:
        spec = self._spec
        if spec.element == "int" and self._has("_zero_point"):  # they count, whatever the config says
            spec = spec._replace(is_symmetric=False)
        return spec.scheme(_SCALE_KINDS[spec.element][self._shards[self._scales].code])

    @cached_property
    def _spec(self) -> WeightSpec:
        """The declared way of quantizing that the tensors' types and shapes fit."""
        fitting = list(filter(self._fits, self._specs))
        if not fitting and math.prod(self._shards[self._scales].shape) == 1:  # a table among FP8 blocks
            fitting = list(filter(self._fits, [FP8_ROWS]))
        if len(set(map(self._shape_as, fitting))) > 1:  # 4 bits in groups of 128 look like 8 in groups of 64
            self._shards.require(self._part("_shape"), ["I64", "I32"], (None,))
            shape = tuple(self._read("_shape").tolist())
            fitting = [spec for spec in fitting if self._shape_as(spec) == shape]
        if len(set(map(self._block_as, fitting))) != 1:
            elements, scales = self._shards[self._elements], self._shards[self._scales]
            raise self._shards.inconsistent(
                f"{quote(self._elements)} is {elements.code} {list(elements.shape)} with scales of "
                f"{scales.code} {list(scales.shape)}, which fits {'several' if fitting else 'none'} of the "
                "quantizations that it declares"
            )
        # Of those that mean the same, the widest holds any element, and the others ask for no missing tensor.
        return min(fitting, key=lambda spec: (-spec.bits, not spec.is_symmetric, spec.is_act_order))

    def _fits(self, spec: WeightSpec) -> bool:
        elements, scales = self._shards[self._elements], self._shards[self._scales]
        return (
            spec.element in _ELEMENTS.get(elements.code, ())
            and scales.code in _SCALE_KINDS[spec.element]
            and len(elements.shape) in (2, 3)
            and all(elements.shape)
            and (spec.element != "int" or self._shape_as(spec)[-1] % 32 == 0)  # their code 0 is no padding
            and self._block_as(spec)[0] is not None
        )

    def _block_as(self, spec: WeightSpec) -> tuple[int | None, int]:
        """The rows and inputs that would share a scale."""
        shape = self._shape_as(spec)
        rows = _block_rows(self._shards[self._scales].shape, shape, spec.block)
        return rows and min(rows, shape[-2]), min(spec.span, shape[-1])

    def _shape_as(self, spec: WeightSpec) -> tuple[int, ...]:
        info = self._shards[self._elements]
        per_item = {"I32": 32 // spec.bits, "U8": 2}.get(info.code, 1)
        return (*info.shape[:-1], info.shape[-1] * per_item)

    def _codes(self, rows: slice) -> NDArray[np.uint8]:
        stored, bits, order = self._shards.read(self._elements, rows), self._spec.bits, self._order
        if stored.dtype == np.int8:
            stored = stored.view(np.uint8) + np.uint8(2 ** (bits - 1))
            if stored.max(initial=0) >> bits:
                raise self._shards.inconsistent(f"{quote(self._elements)} has values of over {bits} bits")
            bits = 8
        if bits == 8 and order is None:
            return stored.view(np.uint8)
        codes = unpack(stored.reshape(-1, stored.shape[-1]), bits, order)
        return codes.reshape(*stored.shape[:-1], self.shape[-1])

    def _per_row(self, name: str, span: range, *, is_global: bool = False) -> NDArray[Any]:
        """A run of the first axis of scales or zero points, repeated to be `[..., row, block of inputs]`."""
        block, shape = None if is_global else self._spec.block, self._shards[name].shape
        if (height := _block_rows(shape, self.shape, block)) is None:
            raise self._shards.inconsistent(
                f"{quote(name)} has the shape {list(shape)}, which fits no blocks"
            )
        *stack, rows, width = self.shape
        columns = -(-width // block[1]) if block else 1
        if not stack:
            # A table is read a few rows at a time, so only their scales are, if its first axis allows.
            wanted = slice(span.start // height, -(-span.stop // height))
            is_by_block = shape[:1] == (-(-rows // height),)
            stored = self._shards.read(name, wanted if is_by_block else slice(None)).reshape(-1, columns)
            return stored[np.arange(span.start, span.stop) // height - wanted.start * is_by_block]
        if math.prod(shape) == 1:
            return np.tile(self._shards.read(name).reshape(()), (len(span), rows, 1))
        stored = self._shards.read(name, slice(span.start, span.stop))
        return stored.reshape(len(span), -(-rows // height), columns).take(np.arange(rows) // height, axis=1)

    def _global_scales(self, span: range) -> NDArray[np.float32]:
        name = self._part("_global_scale", "_scale_2")
        self._require_type(name, list(_FLOATS))
        scales = self._per_row(name, span, is_global=True).astype(np.float32)
        with np.errstate(divide="ignore", over="ignore"):  # packing refuses infinities
            return np.reciprocal(scales) if name.endswith("_global_scale") else scales

    def _zero_points(self, span: range) -> NDArray[Any]:
        name, bits = self._part("_zero_point"), self._spec.bits
        if self._require_type(name, ["I8", "I32"]) == "I8":
            return self._per_row(name, span)
        *stack, rows, width = self.shape
        groups = -(-width // self._spec.span)
        self._shards.require(name, ["I32"], (*stack, -(-rows * bits // 32), groups))
        words = np.ascontiguousarray(self._shards.read(name).swapaxes(-1, -2))
        points = unpack(words.reshape(-1, words.shape[-1]), bits)[:, :rows].reshape(*stack, groups, rows)
        wanted = points.swapaxes(-1, -2)[span.start : span.stop]
        return wanted.astype(np.int16, order="C") - np.int16(2 ** (bits - 1))

    @cached_property
    def _order(self) -> NDArray[np.int32] | None:
        """The act-order permutation that sorts inputs by group. None if they are sorted already."""
        name, width, span = self._part("_g_idx"), self.shape[-1], self._spec.span
        if name not in self._shards and not (self._spec.is_act_order and span < width):
            return None
        self._shards.require(name, ["I32", "I64"], (width,))
        groups = self._read("_g_idx")
        if (groups == -1).all():  # never set
            return None
        if (order := sorted_by_group(groups, span)) is None:
            raise self._shards.inconsistent(f"{quote(name)} does not make groups of {span} inputs")
        return None if (np.diff(order) == 1).all() else order

    def _require_type(self, name: str, codes: Sequence[str]) -> str:
        self._shards.require(name, codes, self._shards[name].shape if name in self._shards else ())
        return self._shards[name].code

    def _has(self, suffix: str) -> bool:
        return self._part(suffix) in self._shards

    def _part(self, *suffixes: str) -> str:
        return _find(self._shards, self._name, *suffixes)

    def _read(self, suffix: str) -> NDArray[Any]:
        return self._shards.read(self._part(suffix))


def _block_rows(scales: Sequence[int], weight: Sequence[int], block: tuple[int, int] | None) -> int | None:
    """How many rows share each scale, if scales of this shape suit the weight. Axes of one do not count."""
    *stack, rows, width = weight

    def has_shape(*lengths: int) -> bool:
        return [n for n in scales if n != 1] == [n for n in lengths if n != 1]

    if stack and math.prod(scales) > 1 and scales[0] != stack[0]:
        return None
    if block:
        return block[0] if has_shape(*stack, -(-rows // block[0]), -(-width // block[1])) else None
    if has_shape():
        return rows
    # A stack of fused gate and up matrices may have a scale for each half.
    counts = (1, rows, 2) if stack and rows % 2 == 0 else (1, rows)
    return next((rows // count for count in counts if has_shape(*stack, count)), None)
