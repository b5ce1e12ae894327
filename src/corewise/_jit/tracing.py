"""The text of the LLVM function that a Python function writes while it is traced."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count

from corewise._jit.isa import Isa
from corewise._jit.types import CACHE_LINE, Type

ENTRY = "corewise_entry"

_current: ContextVar["Trace"] = ContextVar("trace")


class TraceError(Exception):
    """A mistake in a kernel's source, found before any of it runs."""


class Trace:
    """One function, `void entry(ptr arguments, ptr scratch, ptr context)`."""

    def __init__(self, isa: Isa) -> None:
        self.isa = isa
        self.blocks = [0]
        """The open blocks, outermost first. A value lives until the block that made it closes."""
        self._numbers = count(1)
        self._declarations: dict[str, None] = {}
        self._slots: list[str] = []
        self._body: list[str] = []
        self.scratch_bytes = 0

    def name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def emit(self, line: str) -> None:
        self._body.append(line)

    def declare(self, signature: str) -> None:
        self._declarations[f"declare {signature}"] = None

    def stack_slot(self, type: Type) -> str:
        """Slots go at the top of the function, where LLVM turns them into registers."""
        slot = self.name("%slot")
        self._slots.append(f"{slot} = alloca {type}")
        return slot

    def reserve_scratch(self, size: int) -> str:
        name = self.name("%scratch")
        self._slots.append(f"{name} = getelementptr i8, ptr %scratch, i64 {self.scratch_bytes}")
        self.scratch_bytes += -(-size // CACHE_LINE) * CACHE_LINE
        return name

    @contextmanager
    def block(self) -> Iterator[None]:
        self.blocks.append(next(self._numbers))
        yield
        self.blocks.pop()

    @contextmanager
    def recording(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)
        if len(self.blocks) > 1:
            raise TraceError("a run-time loop was left by `break` or `return`, which act only on the trace")

    def module(self, tune_cpu: str) -> str:
        # Nothing may turn into a library call: there is no libc, libm or compiler-rt to link against.
        width = self.isa.register_bits
        attributes = (
            f'nounwind "no-builtins" "no-stack-arg-probe" "tune-cpu"="{tune_cpu}" '
            f'"prefer-vector-width"="{width}" "min-legal-vector-width"="{width}"'
        )
        return "\n".join(
            [
                *self._declarations,
                f"define void @{ENTRY}(ptr %arguments, ptr %scratch, ptr %context) {attributes} {{",
                *self._slots,
                *self._body,
                "ret void",
                "}",
            ]
        )


def current() -> Trace:
    try:
        return _current.get()
    except LookupError:
        raise TraceError("the kernel language works only inside a function that is being traced") from None


def target() -> Isa:
    """The instruction set that the kernel being traced is for."""
    return current().isa
