"""Talking to the machine itself: prefetches, atomics, clocks and calls out of the kernel."""

from corewise._jit.memory import Index
from corewise._jit.tracing import current, target
from corewise._jit.types import i32, i64, pointer, u32
from corewise._jit.values import Value, coerce, constant, effect, instruction, intrinsic


def prefetch(address: Value, offset: Index = 0) -> None:
    """Asks for the cache line `offset` bytes past `address`. Never faults."""
    line = instruction(pointer, f"getelementptr i8, {address}, {coerce(offset, i64)}")
    for_reading, keep_close, is_data = (constant(i32, flag) for flag in (0, 3, 1))
    effect("llvm.prefetch.p0", line, for_reading, keep_close, is_data)


def atomic_load(address: Value) -> Value:
    """Like the other atomics, works on an `i64` and is sequentially consistent."""
    return instruction(i64, f"load atomic i64, {address} seq_cst, align 8")


def atomic_add(address: Value, amount: Index) -> Value:
    """Returns the earlier content."""
    return instruction(i64, f"atomicrmw add {address}, {coerce(amount, i64)} seq_cst, align 8")


def atomic_swap(address: Value, value: Index) -> Value:
    return instruction(i64, f"atomicrmw xchg {address}, {coerce(value, i64)} seq_cst, align 8")


def spin_hint() -> None:
    """Idles for some tens of cycles, in which a sibling thread has the core."""
    if target().is_x86:
        effect("llvm.x86.sse2.pause")
    elif target().is_arm:  # `yield` does nothing on most cores
        effect("llvm.aarch64.isb", constant(i32, 15))


def ticks() -> Value:
    """A counter that rises at some steady rate."""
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
