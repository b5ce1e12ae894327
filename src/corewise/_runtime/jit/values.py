"""Run-time values: arithmetic, mutable variables and control flow.

Python numbers and scalars broadcast, and types never mix silently. Python's own `for` and `if` act at trace
time, and so unroll; `loop`, `while_loop` and `when` act at run time.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn, TypeAlias

import numpy as np

from corewise._runtime.jit.tracing import TraceError, Type, boolean, current, f32, i64, target

Operand: TypeAlias = "Value | float"


def _arithmetic(**opcodes: str) -> Callable[["Value", Operand], "Value"]:
    def method(self: "Value", other: Operand) -> "Value":
        a, b = unify(self, other)
        opcode = opcodes.get(a.type.kind)
        if opcode is None:
            raise TraceError(f"there is no `{next(iter(opcodes.values()))}` for {a.type!r}")
        result = boolean[a.type.lanes] if "cmp" in opcode else a.type
        return instruction(result, f"{opcode} {a}, {b.ref}")

    return method


def _reflected(method: Callable[["Value", Operand], "Value"]) -> Callable[["Value", Operand], "Value"]:
    return lambda self, other: method(*unify(other, self))


class Value:
    """A scalar or vector that exists when the kernel runs.

    Integers wrap. `//` and `%` are for operands that are not negative. Floats follow IEEE 754 to the
    letter: nothing is fused or reordered unless the source says so, which is what keeps bits equal.
    """

    def __init__(self, type: Type, ref: str, *, everywhere: bool = False) -> None:
        self.type = type
        self._ref = ref
        self._block = 0 if everywhere or not ref.startswith("%") else current().blocks[-1]

    @property
    def ref(self) -> str:
        if self._block not in current().blocks:
            raise TraceError("a value is used outside the block that made it; carry it out in a `var`")
        return self._ref

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"

    def __bool__(self) -> NoReturn:
        raise TraceError("a run-time value has no truth while tracing; use `when`, `select`, `&` or `|`")

    __add__ = __radd__ = _arithmetic(float="fadd", int="add", uint="add")
    __sub__ = _arithmetic(float="fsub", int="sub", uint="sub")
    __mul__ = __rmul__ = _arithmetic(float="fmul", int="mul", uint="mul")
    __truediv__ = _arithmetic(float="fdiv")
    __floordiv__ = _arithmetic(int="udiv", uint="udiv")
    __mod__ = _arithmetic(int="urem", uint="urem")
    __lshift__ = _arithmetic(int="shl", uint="shl")
    __rshift__ = _arithmetic(int="ashr", uint="lshr")
    __and__ = _arithmetic(int="and", uint="and", bool="and")
    __or__ = _arithmetic(int="or", uint="or", bool="or")
    __xor__ = _arithmetic(int="xor", uint="xor", bool="xor")
    __lt__ = _arithmetic(float="fcmp olt", int="icmp slt", uint="icmp ult")
    __le__ = _arithmetic(float="fcmp ole", int="icmp sle", uint="icmp ule")
    __gt__ = _arithmetic(float="fcmp ogt", int="icmp sgt", uint="icmp ugt")
    __ge__ = _arithmetic(float="fcmp oge", int="icmp sge", uint="icmp uge")
    __eq__ = _arithmetic(float="fcmp oeq", int="icmp eq", uint="icmp eq")  # type: ignore[assignment]
    __ne__ = _arithmetic(float="fcmp une", int="icmp ne", uint="icmp ne")  # type: ignore[assignment]
    __rsub__ = _reflected(__sub__)
    __rfloordiv__ = _reflected(__floordiv__)
    __rtruediv__ = _reflected(__truediv__)

    def equals(self, other: Operand) -> "Value":
        """`==`, in a spelling that type checkers know to be a run-time value."""
        return self == other

    def __neg__(self) -> "Value":
        return instruction(self.type, f"fneg {self}") if self.type.kind == "float" else 0 - self

    def __invert__(self) -> "Value":
        return self ^ -1

    def __abs__(self) -> "Value":
        if self.type.kind == "float":
            return intrinsic(self.type, f"llvm.fabs.{self.type.suffix}", self)
        return maximum(self, -self)

    def to(self, scalar: Type) -> "Value":
        """Converts each lane between integer types, or an integer to `f32`."""
        source, result = self.type, scalar[self.type.lanes]
        if source == result:
            return self
        signed = source.kind == "int"
        if source.is_integer and scalar == f32:
            opcode = "sitofp" if signed else "uitofp"
        elif source.is_integer and scalar.is_integer:
            widen = "sext" if signed else "zext"
            opcode = (
                "bitcast" if source.bits == result.bits else widen if source.bits < result.bits else "trunc"
            )
        else:
            raise TraceError(f"no conversion from {source!r} to {scalar!r}; see round_to_int, widen, narrow")
        return instruction(result, f"{opcode} {self} to {result}")

    def view(self, scalar: Type) -> "Value":
        """The same bits, as lanes of another type."""
        result = scalar[self.type.bits * self.type.lanes // scalar.bits]
        return instruction(result, f"bitcast {self} to {result}")


def instruction(type: Type, text: str) -> Value:
    """Emits one line of IR, and returns its result."""
    trace = current()
    name = trace.name("%v")
    trace.emit(f"{name} = {text}")
    return Value(type, name)


def intrinsic(result: Type, name: str, *arguments: Value) -> Value:
    current().declare(f"{result} @{name}({', '.join(str(a.type) for a in arguments)})")
    return instruction(result, f"call {result} @{name}({', '.join(map(str, arguments))})")


def effect(name: str, *arguments: Value) -> None:
    """Calls an intrinsic that returns nothing."""
    current().declare(f"void @{name}({', '.join(str(a.type) for a in arguments)})")
    current().emit(f"call void @{name}({', '.join(map(str, arguments))})")


def _literal(type: Type, number: float) -> str:
    if type.kind == "float":  # LLVM spells a float as the double that equals it
        return "0x" + struct.pack(">d", np.float32(number)).hex()
    if not isinstance(number, int):
        raise TraceError(f"{number!r} is not a constant of {type!r}")
    half = 1 << (type.bits - 1)
    if not -half <= number < 2 * half:
        raise TraceError(f"{number} does not fit {type!r}")
    return str(number if number < half else number - 2 * half)


def constant(type: Type, numbers: float | Sequence[float]) -> Value:
    """One number in every lane, or one number per lane."""
    if type.lanes == 1:
        assert not isinstance(numbers, Sequence)
        return Value(type, _literal(type, numbers))
    if not isinstance(numbers, Sequence):
        return Value(type, f"splat ({type.scalar} {_literal(type, numbers)})")
    return Value(type, f"<{', '.join(f'{type.scalar} {_literal(type, number)}' for number in numbers)}>")


def coerce(operand: Operand, type: Type) -> Value:
    """`operand` as a `type`, broadcast if it is a number or a scalar."""
    if not isinstance(operand, Value):
        return constant(type, operand)
    if operand.type == type:
        return operand
    if operand.type != type.scalar:
        raise TraceError(f"expected {type!r}, got {operand.type!r}")
    first = instruction(type, f"insertelement {type} poison, {operand}, i32 0")
    return instruction(type, f"shufflevector {first}, {type} poison, <{type.lanes} x i32> zeroinitializer")


def unify(*operands: Operand) -> list[Value]:
    """The operands in their common type. Plain numbers alone make an `i64` or an `f32`."""
    types = [operand.type for operand in operands if isinstance(operand, Value)]
    plain = i64 if all(isinstance(operand, int) for operand in operands) else f32
    type = max(types, key=lambda type: type.lanes, default=plain)
    return [coerce(operand, type) for operand in operands]


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    a, b = unify(if_true, if_false)
    type = a.type[max(a.type.lanes, condition.type.lanes)]
    return instruction(type, f"select {condition}, {coerce(a, type)}, {coerce(b, type)}")


def minimum(a: Operand, b: Operand) -> Value:
    """`a if a < b else b`, so a NaN in `a` gives `b`."""
    a, b = unify(a, b)
    return select(a < b, a, b)


def maximum(a: Operand, b: Operand) -> Value:
    """`a if a > b else b`, so a NaN in `a` gives `b`."""
    a, b = unify(a, b)
    return select(a > b, a, b)


def clamp(x: Value, low: Operand, high: Operand) -> Value:
    """`x` within the bounds; a NaN becomes `low`."""
    return minimum(maximum(x, low), high)


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """`a * b + c`, rounded once where the instruction set can and twice, always, where it cannot."""
    a, b, c = unify(a, b, c)
    if not target().has_fma:
        return a * b + c
    return intrinsic(a.type, f"llvm.fma.{a.type.suffix}", a, b, c)


class Var(Value):
    """A mutable value, which can cross from one block or iteration to the next.

    Each use loads its latest content. `get` takes a snapshot.
    """

    def __init__(self, initial: Value) -> None:
        super().__init__(initial.type, current().stack_slot(initial.type))
        self.set(initial)

    @property
    def ref(self) -> str:
        return self.get().ref

    def get(self) -> Value:
        return instruction(self.type, f"load {self.type}, ptr {super().ref}")

    def set(self, value: Operand) -> None:
        current().emit(f"store {coerce(value, self.type)}, ptr {super().ref}")


def var(initial: Operand) -> Var:
    return Var(*unify(initial))


@contextmanager
def _branch(condition: Value, *, then_go_to: str | None = None) -> Iterator[None]:
    if condition.type != boolean:
        raise TraceError(f"a condition must be one truth value, not {condition.type!r}")
    trace = current()
    inside, after = trace.name("inside"), trace.name("after")
    trace.emit(f"br {condition}, label %{inside}, label %{after}\n{inside}:")
    with trace.block():
        yield
    trace.emit(f"br label %{then_go_to or after}\n{after}:")


@contextmanager
def when(condition: Value) -> Iterator[None]:
    """`with when(x < y):` is a run-time `if`."""
    with _branch(condition):
        yield


def while_loop(condition: Callable[[], Value]) -> Iterator[None]:
    """`for _ in repeat_while(lambda: x < y):` is a run-time `while`."""
    trace = current()
    head = trace.name("head")
    trace.emit(f"br label %{head}\n{head}:")
    with _branch(condition(), then_go_to=head):
        yield


def loop(stop: Value | int, *, start: Value | int = 0, step: int = 1) -> Iterator[Value]:
    """A run-time `range`, counting up in `i64`."""
    end = stop.get() if isinstance(stop, Var) else stop
    counter = var(coerce(start, i64))
    for _ in while_loop(lambda: counter < end):
        index = counter.get()
        yield index
        counter.set(instruction(i64, f"add nsw {index}, {step}"))


def buckets(count: Value, sizes: Sequence[int]) -> Iterator[int]:
    """Traces its body once per size. At run time, the smallest size that holds `count` runs, if any."""
    for below, size in zip([0, *sizes], sizes, strict=False):
        with when((count > below) & (count <= size)):
            yield size
