"""Measures what the machine can do: memory bandwidth, peak int8 rate, and the matmul's own rate."""

from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corewise._kernels.formats import INT4, PANEL
from corewise._kernels.matmul import matmul
from corewise._kernels.matmul_input import MatmulInput, PackedInput, packed_input_layout
from corewise._runtime.jit import (
    CACHE_LINE,
    LANES,
    TILE_ROWS,
    Array,
    dot2,
    dot4,
    dot4_signed,
    f32,
    fma,
    i8,
    i16,
    i32,
    lanes,
    loop,
    prefetch,
    target,
    tiles,
    u8,
    var,
    zeros,
)
from corewise._runtime.memory import ArraySpec, allocate
from corewise._runtime.team import Program, Team
from corewise._runtime.thread_context import ThreadContext, kernel

_TASK_BYTES = 1 << 16
_ROUNDS = 1 << 19

_TASK_FLOATS = 1 << 14
_TRIES, _MIN_DURATION_S = 3, 0.05


class Roofline(NamedTuple):
    read_bytes_per_s: float
    int8_operations_per_s: float


def measure_roofline(team: Team, memory: NDArray[np.uint8]) -> Roofline:
    """The median of three runs. `memory` should be resident and much larger than the caches."""
    size = min(_TASK_BYTES, len(memory) // CACHE_LINE * CACHE_LINE)
    tasks = memory[: len(memory) // size * size].view(np.int32).reshape(-1, size // 4)
    sink, operations = np.zeros((team.size, TILE_ROWS * LANES), np.int32), np.zeros((team.size, 8), np.int64)
    calls = [_read.bind(team.isa, sink, tasks), _peak_int8.bind(team.isa, sink, operations)]
    seconds: NDArray[Any] = np.median([team.run_timed(Program(calls))[0] for _ in range(3)], axis=0)
    return Roofline(tasks.nbytes / seconds[0], operations.sum() / seconds[1])


class Bandwidth(NamedTuple):
    """In bytes a second. As in STREAM, write-allocate traffic is not counted."""

    read: float
    copy: float
    triad: float


def stream_arrays(size: int) -> NDArray[np.float32]:
    """STREAM's three arrays, of about `size` bytes each, first touched by the calling thread."""
    arrays = ArraySpec(f32, (3, max(1, size // (4 * _TASK_FLOATS)), _TASK_FLOATS)).allocate()
    arrays[:] = 1
    return arrays


def measure_bandwidth(team: Team, arrays: NDArray[np.float32]) -> Bandwidth:
    a, b, c = arrays
    sink = ArraySpec(f32, (team.size, 2 * LANES)).allocate()
    whole = arrays.reshape(-1, _TASK_FLOATS)
    calls = _sum.bind(team.isa, sink, whole), _copy.bind(team.isa, a, b), _triad.bind(team.isa, a, b, c)
    moved = 3 * a.nbytes, 2 * a.nbytes, 3 * a.nbytes
    return Bandwidth(
        *(size / _best_s(team, Program([call])) for call, size in zip(calls, moved, strict=True))
    )


def measure_matmul(team: Team, width: int, token_counts: list[int]) -> list[float]:
    """Operations a second at each token count, for a square `int4` matrix. Includes packing the input."""
    random, tokens, count = np.random.default_rng(0), max(token_counts), np.zeros(1, np.int64)
    weights = allocate(INT4.layout(width // PANEL, width))
    for array in weights.values():
        array[:] = 1
    source = MatmulInput(
        random.standard_normal((tokens, width), np.float32), channels=np.ones(width, np.float32)
    )
    packed_input = PackedInput(**allocate(packed_input_layout(INT4, width, tokens=tokens, threads=team.size)))
    out: NDArray[Any] = ArraySpec(f32, (tokens, width + LANES)).allocate()[:, :width]
    arguments = out, source, packed_input, count, weights, None, None
    program = Program([matmul.bind(team.isa, *arguments, format=INT4.on(team.isa), width=width)])
    rates = []
    for count[0] in token_counts:
        rates.append(2 * int(count[0]) * width * width / _best_s(team, program))
    return rates


def _best_s(team: Team, program: Program) -> float:
    """The minimum of several runs, since noise only ever adds time."""
    team.run(program)  # compiles it, and wakes the threads
    times: list[float] = []
    deadline = perf_counter() + _MIN_DURATION_S
    while len(times) < _TRIES or perf_counter() < deadline:
        start = perf_counter()
        team.run(program)
        times.append(perf_counter() - start)
    return min(times)


@kernel
def _read(team: ThreadContext, sink: Array, memory: Array) -> None:
    sums = var(zeros(i32))
    for task in team.parallel_for(memory.length):
        for start in loop(memory.width, step=LANES):
            prefetch(memory.address(task, start), 4096)
            sums.set(sums + memory[task, lanes(start)])
    sink[team.index, lanes(0)] = sums


@kernel
def _peak_int8(team: ThreadContext, sink: Array, operations: Array) -> None:
    """Independent chains of the instruction set's fastest int8 dot product, on registers alone."""
    isa, row = target(), sink.at(team.index)
    if isa.has_tiles:
        unit, rounds = tiles(), _ROUNDS // 16
        unit.configure()
        for _ in loop(rounds):
            for tile in range(4):
                unit.multiply(tile, 4 + tile // 2, 6 + tile % 2, i8)
        unit.store(0, row.base, CACHE_LINE)
        unit.release()
        operations[team.index, 0] = rounds * 4 * 2 * TILE_ROWS * TILE_ROWS * CACHE_LINE
        return
    x = row[lanes(0)].view(i8)
    chains = [var(row[lanes(LANES * (chain + 1))]) for chain in range(min(12, isa.vectors * 3 // 4))]
    for _ in loop(_ROUNDS):
        for chain in chains:
            if isa.prefers_dot2:
                chain.set((chain.view(i16) + dot2(chain.view(u8), x)).view(i32))
            else:
                chain.set(dot4_signed(chain, x, x) if isa.prefers_signed else dot4(chain, chain.view(u8), x))
    for index, chain in enumerate(chains):
        row[lanes(LANES * index)] = chain
    operations[team.index, 0] = _ROUNDS * len(chains) * 2 * CACHE_LINE


@kernel
def _sum(team: ThreadContext, sink: Array, a: Array) -> None:
    sums = [var(zeros(f32)) for _ in range(4)]
    for task in team.parallel_for(a.length):
        for start in loop(a.width, step=len(sums) * LANES):
            for index, each in enumerate(sums):
                prefetch(a.address(task, start + index * LANES), 4096)
                each.set(each + a[task, lanes(start + index * LANES)])
    sink[team.index, lanes(0)] = sums[0] + sums[1] + sums[2] + sums[3]


@kernel
def _copy(team: ThreadContext, a: Array, b: Array) -> None:
    for task in team.parallel_for(a.length):
        for start in loop(a.width, step=LANES):
            a[task, lanes(start)] = b[task, lanes(start)]


@kernel
def _triad(team: ThreadContext, a: Array, b: Array, c: Array) -> None:
    for task in team.parallel_for(a.length):
        for start in loop(a.width, step=LANES):
            a[task, lanes(start)] = fma(c[task, lanes(start)], zeros(f32) + 3.0, b[task, lanes(start)])
