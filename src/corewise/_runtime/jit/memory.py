"""Memory as kernels see it (arrays, scratch, prefetches and atomics), and calls out of a kernel."""

import math
from dataclasses import dataclass, replace
from typing import TypeAlias

from corewise._runtime.jit.tracing import LANES, TraceError, Type, current, i32, i64, pointer, target, u32
from corewise._runtime.jit.values import Operand, Value, coerce, constant, effect, instruction, intrinsic

Index: TypeAlias = Value | int


@dataclass(frozen=True, eq=False)
class Lanes:
    start: Index
    count: int


def lanes(start: Index, count: int = LANES) -> Lanes:
    """As a last index, a vector: `x[row, lanes(i)]` is sixteen elements from `i`."""
    return Lanes(start, count)


Key: TypeAlias = Index | Lanes | slice | tuple[Index | Lanes | slice, ...]


@dataclass(frozen=True, eq=False)
class Array:
    """Typed memory. Indexing with every axis loads or stores; `:` as the last index is that whole axis.

    The length of the first axis may be a run-time value. All else about the layout is compiled in.
    """

    base: Value
    type: Type
    length: Index
    item_shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes, for every axis."""

    @property
    def width(self) -> int:
        """The length of the last axis."""
        width = self.item_shape[-1] if self.item_shape else self.length
        if isinstance(width, Value):
            raise TraceError("this array's width is known only at run time; use `length`")
        return width

    def address(self, *indices: Index) -> Value:
        """Where an element or row starts. Forming an address past the end is harmless."""
        address = self.base
        for index, stride in zip(indices, self.strides[: len(indices)], strict=True):
            address = instruction(pointer, f"getelementptr i8, {address}, {coerce(index * stride, i64)}")
        return address

    def at(self, *indices: Index) -> "Array":
        """The subarray at these leading indices, as NumPy's `x[i, j]`."""
        self._check(indices, 1)
        length, *item_shape = self.item_shape[len(indices) - 1 :]
        return Array(
            self.address(*indices), self.type, length, tuple(item_shape), self.strides[len(indices) :]
        )

    def first(self, length: Index) -> "Array":
        """`x[:length]`"""
        return replace(self, length=length)

    def after(self, start: Index) -> "Array":
        """`x[start:]`"""
        return replace(self, base=self.address(start), length=self.length - start)

    def as_rows(self, width: int) -> "Array":
        """`x.reshape(-1, width)`, for a flat array."""
        return dense(self.base, self.type, self.length // width, width)

    def view(self, type: Type) -> "Array":
        """The same bytes, with the last axis reinterpreted as elements of another type."""
        width = self.width * self.type.size // type.size
        viewed = replace(self, type=type, strides=(*self.strides[:-1], type.size))
        if not self.item_shape:
            return replace(viewed, length=width)
        return replace(viewed, item_shape=(*self.item_shape[:-1], width))

    def __getitem__(self, key: Key) -> Value:
        address, type = self._locate(key)
        return instruction(type, f"load {type}, {address}, align {self.type.size}")

    def __setitem__(self, key: Key, value: Operand) -> None:
        address, type = self._locate(key)
        current().emit(f"store {coerce(value, type)}, {address}, align {self.type.size}")

    def _locate(self, key: Key) -> tuple[Value, Type]:
        *outer, last = key if isinstance(key, tuple) else (key,)
        if isinstance(last, slice) and last == slice(None):
            last = Lanes(0, self.width)
        start, count = (last.start, last.count) if isinstance(last, Lanes) else (last, 1)
        indices = tuple(index for index in (*outer, start) if isinstance(index, Value | int))
        if not len(indices) == len(outer) + 1 == len(self.strides):
            raise TraceError(f"an array of {len(self.strides)} axes needs that many plain indices")
        self._check(indices, count)
        return self.address(*indices), self.type[count]

    def _check(self, indices: tuple[Index, ...], count: int) -> None:
        """Bounds are checked wherever both sides are known at trace time."""
        reaches = [1] * (len(indices) - 1) + [count]
        for index, reach, size in zip(indices, reaches, (self.length, *self.item_shape), strict=False):
            if isinstance(index, int) and isinstance(size, int) and not 0 <= index <= size - reach:
                raise TraceError(f"index {index} (of {reach} elements) is outside an axis of {size}")


def dense(base: Value, type: Type, length: Index, *item_shape: int) -> Array:
    """A row-major array at `base`."""
    strides = tuple(type.size * math.prod(item_shape[axis:]) for axis in range(len(item_shape) + 1))
    return Array(base, type, length, item_shape, strides)


def scratch(type: Type, *shape: int) -> Array:
    """Uninitialized thread-local memory, aligned to a cache line."""
    name = current().reserve_scratch(type.size * math.prod(shape))
    return dense(Value(pointer, name, everywhere=True), type, *shape)


def prefetch(address: Value, offset: Index = 0, *, level: int = 1) -> None:
    """Prefetches the cache line `offset` bytes past `address` into that level of cache. Never faults."""
    line = instruction(pointer, f"getelementptr i8, {address}, {coerce(offset, i64)}")
    for_reading, locality, is_data = (constant(i32, flag) for flag in (0, 4 - level, 1))
    effect("llvm.prefetch.p0", line, for_reading, locality, is_data)


def atomic_load(address: Value) -> Value:
    """Like the other atomics, works on an `i64` and is sequentially consistent."""
    return instruction(i64, f"load atomic i64, {address} seq_cst, align 8")


def atomic_add(address: Value, amount: Index) -> Value:
    """Fetch-and-add: returns the previous value."""
    return instruction(i64, f"atomicrmw add {address}, {coerce(amount, i64)} seq_cst, align 8")


def atomic_swap(address: Value, value: Index) -> Value:
    return instruction(i64, f"atomicrmw xchg {address}, {coerce(value, i64)} seq_cst, align 8")


def spin_hint() -> None:
    """The pause instruction of a spin-wait loop, which yields the core to an SMT sibling."""
    if target().is_x86:
        effect("llvm.x86.sse2.pause")
    elif target().is_arm:  # `yield` does nothing on most cores
        effect("llvm.aarch64.isb", constant(i32, 15))


def ticks() -> Value:
    """The CPU's cycle counter, which has a constant but unspecified rate."""
    return intrinsic(i64, "llvm.readcyclecounter")


def cpuid(leaf: Value, subleaf: Value) -> list[Value]:
    """EAX, EBX, ECX and EDX, on x86."""
    four, result = "{i32, i32, i32, i32}", current().name("%cpuid")
    constraints = "={ax},={bx},={cx},={dx},{ax},{cx}"
    current().emit(f'{result} = call {four} asm "cpuid", "{constraints}"({leaf}, {subleaf})')
    return [instruction(u32, f"extractvalue {four} {result}, {index}") for index in range(4)]


def call(function: Value, *arguments: Value, returns_int: bool = False) -> Value | None:
    """Calls a C function pointer that returns nothing, or an `int`."""
    listed = ", ".join(map(str, arguments))
    if returns_int:
        return instruction(i32, f"call i32 {function.ref}({listed})")
    current().emit(f"call void {function.ref}({listed})")
    return None
