"""The kernel language and its compiler. The only package that imports llvmlite.

A kernel is a Python function that is run once, on stand-ins for its arrays, and writes LLVM IR as it goes.
"""

from corewise._jit.binding import Call, bind, context, trace
from corewise._jit.compiler import LLVM_VERSION, assembly
from corewise._jit.control import Var, buckets, loop, repeat_while, var, when
from corewise._jit.dots import (
    dot2,
    dot2_bf16,
    dot2_words,
    dot4,
    dot4_signed,
    dot8,
    in_order,
    look_up,
    split_bf16,
)
from corewise._jit.isa import ISAS, Isa, reported_features
from corewise._jit.machine import (
    atomic_add,
    atomic_load,
    atomic_swap,
    call,
    cpuid,
    prefetch,
    spin_hint,
    ticks,
)
from corewise._jit.maths import exp, log, log1p, narrow, nearest, rounded, sqrt, to_bf16, widen
from corewise._jit.memory import Array, Index, dense, lanes, scratch
from corewise._jit.tiles import TILE_ROWS, tiles
from corewise._jit.tracing import TraceError, target
from corewise._jit.types import (
    LANES,
    LINE,
    Type,
    bf16,
    f16,
    f32,
    i8,
    i16,
    i32,
    i64,
    pointer,
    u8,
    u16,
    u32,
    u64,
)
from corewise._jit.values import Value, clamp, constant, fma, maximum, minimum, select
from corewise._jit.vectors import (
    concat,
    iota,
    lane,
    lane_bits,
    largest,
    lowest_bit,
    resize,
    riffle,
    shuffle,
    smallest,
    splat,
    split,
    total,
    transpose,
    zeros,
)

__all__ = [
    "ISAS", "LANES", "LINE", "LLVM_VERSION", "TILE_ROWS", "Array", "Call", "Index", "Isa", "TraceError",
    "Type", "Value", "Var", "assembly", "atomic_add", "atomic_load", "atomic_swap", "bf16", "bind", "buckets",
    "call", "clamp", "concat", "constant", "context", "cpuid", "dense", "dot2", "dot2_bf16", "dot2_words",
    "dot4", "dot4_signed", "dot8", "exp", "f16", "f32", "fma", "i8", "i16", "i32", "i64", "in_order", "iota",
    "lane", "lane_bits", "lanes", "largest", "log", "log1p", "look_up", "loop", "lowest_bit", "maximum",
    "minimum", "narrow", "nearest", "pointer", "prefetch", "repeat_while", "reported_features", "resize",
    "riffle", "rounded", "scratch", "select", "shuffle", "smallest", "spin_hint", "splat", "split",
    "split_bf16", "sqrt", "target", "ticks", "tiles", "to_bf16", "total", "trace", "transpose", "u8", "u16",
    "u32", "u64", "var", "when", "widen", "zeros",
]  # fmt: skip
