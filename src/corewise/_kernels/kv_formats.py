"""The KV cache's formats: the layout of one head in a page, and the two products of attention on it.

Both products broadcast 32 bits of a query or of its probabilities against vectors of the page:

    keys    [step of the head's dimension, vector of 16 tokens]
    values  [step of the page's tokens,    vector of 16 dimensions]

A *step* is what 32 bits hold: one float, or four bytes.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import NamedTuple, TypeAlias

from corewise._kernels.formats import TINY, ZERO_POINT
from corewise._kernels.rows import hadamard, rotate, rotation_block, to_bytes
from corewise._runtime.jit import (
    CACHE_LINE,
    LANES,
    Array,
    Index,
    Type,
    Value,
    bf16,
    concat,
    constant,
    dot4,
    dot4_widened,
    exp,
    f16,
    f32,
    fma,
    i8,
    i16,
    i32,
    lanes,
    loop,
    maximum,
    narrow,
    reduce_max,
    reduce_sum,
    rough_exp,
    round_to_int,
    scratch,
    shuffle,
    split,
    target,
    transpose,
    u8,
    u32,
    widen,
    widen_bytes,
)
from corewise._runtime.memory import ArraySpec

PAGE_TOKENS = 64
PAGE_VECTORS = PAGE_TOKENS // LANES

Page: TypeAlias = dict[str, Array]


class EncodedRow(NamedTuple):
    """A query, or a page's probabilities, encoded as the broadcast operand of a product."""

    words: Sequence[Value]
    scale: Value
    """Multiplies the finished sums."""
    start: Value
    """The accumulators' initial value, which cancels the keys' zero point."""
    is_signed: bool = True


class KVFormat(ABC):
    name: str
    word: Type
    """The type of an encoded row's words, and of the accumulators."""
    step: int
    """Elements in a word."""

    def __repr__(self) -> str:
        return self.name

    @abstractmethod
    def layout(self, dim: int) -> dict[str, ArraySpec]:
        """One head's part of a page. `dim` is a multiple of `LANES`."""

    @abstractmethod
    def store_key(self, page: Page, slot: Value, key: Sequence[Value]) -> None:
        """Stores only finite numbers, as `store_value` does, so that a masked stale slot adds zero."""

    @abstractmethod
    def store_value(self, page: Page, slot: Value, value: Sequence[Value]) -> None: ...

    @abstractmethod
    def encode_query(self, query: Sequence[Value]) -> EncodedRow: ...

    @abstractmethod
    def encode_probabilities(self, page: Page, probabilities: Sequence[Value]) -> EncodedRow: ...

    @abstractmethod
    def multiply(self, sums: Value, vector: Value, words: Sequence[Value]) -> Value:
        """`sums` plus the product of a vector of keys or values and a step's broadcast word of each plane."""

    def exp(self, scores: Value) -> Value:
        """Of scores less their maximum, as precisely as `encode_probabilities` will hold the result."""
        return exp(scores)

    def planes(self) -> int:
        """Into how many words `split` turns each, for the target being traced."""
        return 1

    def split(self, words: Value, is_signed: bool) -> list[Value]:
        """Prepares an encoded row for `multiply`, once for all the vectors that it meets."""
        return [words]

    @abstractmethod
    def scores(self, page: Page, vector: Index, sums: Value) -> Value:
        """Dequantizes the finished sums for one vector of 16 keys to `f32`."""

    @abstractmethod
    def keys_as_values(self, page: Page) -> Page:
        """The page's keys, transposed into scratch. A weighted sum of them needs `restore_key`."""

    @abstractmethod
    def restore_key(self, key: Array) -> None:
        """Undoes, in place, any rotation that `store_key` applies."""


def _steps(keys: Array) -> int:
    assert isinstance(keys.length, int)
    return keys.length


def _scatter(keys: Array, slot: Value, vectors: Sequence[Value]) -> None:
    """Writes a key, given as vectors of steps, into its lane of `keys[step, vector, lane]`."""
    count = vectors[0].type.lanes
    steps = scratch(keys.type, count * len(vectors))
    for index, vector in enumerate(vectors):
        steps[lanes(index * count, count)] = vector
    for first in loop(steps.width, step=count):
        for i in range(count):
            keys[first + i, slot // LANES, slot % LANES] = steps[first + i]


class FloatKV(KVFormat):
    word, step = f32, 1

    def __init__(self, name: str, type: Type) -> None:
        self.name, self._type = name, type

    def layout(self, dim: int) -> dict[str, ArraySpec]:
        return {
            "keys": ArraySpec(self._type, (dim, PAGE_VECTORS, LANES)),
            "values": ArraySpec(self._type, (PAGE_TOKENS, dim // LANES, LANES)),
        }

    def store_key(self, page: Page, slot: Value, key: Sequence[Value]) -> None:
        _scatter(page["keys"], slot, [narrow(vector, self._type) for vector in key])

    def store_value(self, page: Page, slot: Value, value: Sequence[Value]) -> None:
        for index, vector in enumerate(value):
            page["values"][slot, index, :] = narrow(vector, self._type)

    def encode_query(self, query: Sequence[Value]) -> EncodedRow:
        return EncodedRow(query, constant(f32, 1.0), constant(f32, 0.0))

    def encode_probabilities(self, page: Page, probabilities: Sequence[Value]) -> EncodedRow:
        return self.encode_query(probabilities)

    def multiply(self, sums: Value, vector: Value, words: Sequence[Value]) -> Value:
        return fma(widen(vector), words[0], sums)

    def scores(self, page: Page, vector: Index, sums: Value) -> Value:
        return sums

    def keys_as_values(self, page: Page) -> Page:
        keys = page["keys"]
        values = scratch(self._type, PAGE_TOKENS, _steps(keys) // LANES, LANES)
        for dims in loop(values.item_shape[0]):
            for tokens in loop(PAGE_VECTORS):
                for i, row in enumerate(transpose([keys[dims * LANES + i, tokens, :] for i in range(LANES)])):
                    values[tokens * LANES + i, dims, :] = row
        return {"values": values}

    def restore_key(self, key: Array) -> None:
        """Floats are stored as they are."""


class Int8KV(KVFormat):
    """Symmetric int8 with one scale per token and head, multiplied as integers and never dequantized.

    Queries and keys get the same Hadamard rotation, which keeps their products and spreads their outliers.
    Probabilities are multiplied by their values' scales and quantized to `u8` a page at a time; with one
    scale for a whole long row, most of them would round to zero.
    """

    name, word, step = "int8", i32, 4

    def layout(self, dim: int) -> dict[str, ArraySpec]:
        return {
            "key_scales": ArraySpec(f32, (PAGE_TOKENS,)),
            "keys": ArraySpec(u8, (dim // 4, PAGE_VECTORS, CACHE_LINE)),
            "value_scales": ArraySpec(f32, (PAGE_TOKENS,)),
            "values": ArraySpec(i8, (PAGE_TOKENS // 4, dim // LANES, CACHE_LINE)),
        }

    def store_key(self, page: Page, slot: Value, key: Sequence[Value]) -> None:
        codes, scale = to_bytes(hadamard(key))
        page["key_scales"][slot] = narrow(scale, f32)
        _scatter(page["keys"].view(i32), slot, [(vector ^ ZERO_POINT).view(i32) for vector in codes])

    def store_value(self, page: Page, slot: Value, value: Sequence[Value]) -> None:
        codes, scale = to_bytes(value)
        page["value_scales"][slot] = narrow(scale, f32)
        words, shift = page["values"].view(u32), (slot % 4 * 8).to(u32)
        others = ~(constant(u32, 0xFF) << shift)
        for index, vector in enumerate(codes):
            words[slot // 4, index, :] = (words[slot // 4, index, :] & others) | (
                vector.view(u8).to(u32) << shift
            )

    def encode_query(self, query: Sequence[Value]) -> EncodedRow:
        codes, scale = to_bytes(hadamard(query))
        start = reduce_sum(reduce(add, (vector.to(i32) for vector in codes))) * -ZERO_POINT
        return EncodedRow(
            [vector.view(i32) for vector in codes], scale / rotation_block(LANES * len(query)), start
        )

    def encode_probabilities(self, page: Page, probabilities: Sequence[Value]) -> EncodedRow:
        scaled = [w * page["value_scales"][lanes(i * LANES)] for i, w in enumerate(probabilities)]
        top = maximum(reduce_max(reduce(maximum, scaled)), TINY)
        inverse = 255.0 / top
        codes = concat([round_to_int(w * inverse).to(u8) for w in scaled])
        return EncodedRow([codes.view(i32)], top * (1 / 255), constant(i32, 0), is_signed=False)

    def exp(self, scores: Value) -> Value:
        return rough_exp(scores)

    def planes(self) -> int:
        return 2 if target().prefers_dot2 else 1

    def split(self, words: Value, is_signed: bool) -> list[Value]:
        """Without VNNI, full-range bytes are multiplied as 16-bit numbers."""
        if self.planes() == 1:
            return [words]
        return [half.view(i32) for half in widen_bytes(words.view(i8 if is_signed else u8))]

    def multiply(self, sums: Value, vector: Value, words: Sequence[Value]) -> Value:
        if len(words) > 1:
            return dot4_widened(sums, widen_bytes(vector), [word.view(i16) for word in words])
        if vector.type.scalar == u8:  # keys are the unsigned side of their product, values the signed one
            return dot4(sums, vector, words[0].view(i8))
        return dot4(sums, words[0].view(u8), vector)

    def scores(self, page: Page, vector: Index, sums: Value) -> Value:
        return sums.to(f32) * page["key_scales"][lanes(vector * LANES)]

    def keys_as_values(self, page: Page) -> Page:
        """Sixteen bytes hold four tokens by four dimensions either way, so only such squares are turned."""
        keys = page["keys"]
        values = scratch(i8, PAGE_TOKENS // 4, _steps(keys) // 4, CACHE_LINE)
        turned = [byte - byte % 16 + byte % 4 * 4 + byte % 16 // 4 for byte in range(CACHE_LINE)]
        for dims in loop(values.item_shape[0]):
            for tokens in loop(PAGE_VECTORS):
                squares = [split(keys[4 * dims + step, tokens, :], 4) for step in range(4)]
                for i, four in enumerate(zip(*squares, strict=True)):
                    values[4 * tokens + i, dims, :] = (shuffle(concat(four), turned) ^ ZERO_POINT).view(i8)
        return {"values": values, "value_scales": page["key_scales"]}

    def restore_key(self, key: Array) -> None:
        rotate(key)
        for start in loop(key.width, step=LANES):
            key[lanes(start)] = key[lanes(start)] * (1 / rotation_block(key.width))


KV_FORMATS: dict[str, KVFormat] = {
    format.name: format
    for format in (Int8KV(), FloatKV("fp16", f16), FloatKV("bf16", bf16), FloatKV("fp32", f32))
}
