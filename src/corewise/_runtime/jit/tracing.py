"""The kernel language's types, and the trace that collects a function's LLVM IR."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import count
from typing import Any, Literal

import numpy as np

from corewise._runtime.jit.isa import Isa

LANES = 16
"""Kernels think in vectors of sixteen 32-bit lanes on every CPU; LLVM splits them to fit its registers."""

CACHE_LINE = 64
"""Bytes in a cache line, and in a vector."""

ENTRY = "corewise_entry"

_current: ContextVar["Trace"] = ContextVar("trace")


@dataclass(frozen=True)
class Type:
    """A scalar or vector type. `half` and `bfloat` only convert to and from `f32`, and do no arithmetic."""

    kind: Literal["float", "half", "bfloat", "int", "uint", "bool", "pointer"]
    bits: int
    lanes: int = 1

    def __getitem__(self, lanes: int) -> "Type":
        """`f32[16]` is a vector of sixteen `f32`."""
        return Type(self.kind, self.bits, lanes)

    def __str__(self) -> str:
        """The type as LLVM spells it."""
        scalar = {"float": "float", "pointer": "ptr"}.get(self.kind, f"i{self.bits}")
        return scalar if self.lanes == 1 else f"<{self.lanes} x {scalar}>"

    @property
    def scalar(self) -> "Type":
        return self[1]

    @property
    def size(self) -> int:
        """Bytes in memory."""
        return self.bits * self.lanes // 8

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint", "bool")

    @property
    def suffix(self) -> str:
        """The type in the name of an overloaded intrinsic."""
        scalar = "f32" if self.kind == "float" else f"i{self.bits}"
        return scalar if self.lanes == 1 else f"v{self.lanes}{scalar}"

    @property
    def dtype(self) -> np.dtype[Any]:
        return _DTYPES[self.scalar]

    @staticmethod
    def of(dtype: np.dtype[Any]) -> "Type":
        return bf16 if dtype.name == "bfloat16" else _BY_DTYPE[dtype]


f32, f16, bf16 = Type("float", 32), Type("half", 16), Type("bfloat", 16)
i8, i16, i32, i64 = (Type("int", bits) for bits in (8, 16, 32, 64))
u8, u16, u32, u64 = (Type("uint", bits) for bits in (8, 16, 32, 64))
boolean, pointer = Type("bool", 1), Type("pointer", 64)

_BY_DTYPE: dict[np.dtype[Any], Type] = {
    np.dtype(np.float32): f32,
    np.dtype(np.float16): f16,
    np.dtype([("bfloat16", np.uint16)]): bf16,  # a stand-in, since ml_dtypes takes half a second to import
    **{np.dtype(f"{type.kind}{type.bits}"): type for type in (i8, i16, i32, i64, u8, u16, u32, u64)},
}
_DTYPES = {type: dtype for dtype, type in _BY_DTYPE.items()}


class TraceError(Exception):
    """A mistake in a kernel's source, found before any of it runs."""


class Trace:
    """The IR of one function, `void entry(ptr arguments, ptr scratch, ptr context)`, as it is written."""

    def __init__(self, isa: Isa) -> None:
        self.isa = isa
        self.blocks = [0]
        """The open blocks, outermost first. A value lives until the block that made it closes."""
        self._numbers = count(1)
        self._declarations: dict[str, None] = {}
        self._constants: dict[bytes, str] = {}
        self._slots: list[str] = []
        self._body: list[str] = []
        self.scratch_bytes = 0

    def name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def emit(self, line: str) -> None:
        self._body.append(line)

    def declare(self, signature: str) -> None:
        self._declarations[f"declare {signature}"] = None

    def constant_bytes(self, data: bytes) -> str:
        """The address of read-only data, which the module holds once however often it is asked for."""
        if data not in self._constants:
            self._constants[data] = name = self.name("@constant")
            text = "".join(f"\\{byte:02X}" for byte in data)
            self._declarations[f'{name} = private constant [{len(data)} x i8] c"{text}", align 64'] = None
        return self._constants[data]

    def stack_slot(self, type: Type) -> str:
        """An `alloca` in the entry block, where LLVM's mem2reg promotes it to a register."""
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

    def module(self, tune_cpu: str, platform_attributes: str = "") -> str:
        # Nothing may turn into a library call: there is no libc, libm or compiler-rt to link against.
        width = self.isa.register_bits
        attributes = (
            f'nounwind "no-builtins" {platform_attributes} "tune-cpu"="{tune_cpu}" '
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
