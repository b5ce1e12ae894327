"""Run-time control flow. Python's own `for`, `if` and `range` act at trace time, and so unroll."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from corewise._jit.tracing import TraceError, current
from corewise._jit.types import boolean, i64
from corewise._jit.values import Operand, Value, coerce, instruction, unify


class Var(Value):
    """A value that can change, and so cross from one block or iteration to the next.

    Each use reads its latest content; `get` keeps the present one.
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
