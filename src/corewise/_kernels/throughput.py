"""What a team really gets from memory, in the manner of STREAM, and from the matmul."""

from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corewise._jit import LANES, Array, f32, fma, lanes, loop, prefetch, var, zeros
from corewise._kernels.inputs import MatmulInput, PackedInput, packed_input_layout
from corewise._kernels.matmul import matmul
from corewise._quant import INT4, PANEL
from corewise._runtime import ArraySpec, Program, Team, ThreadContext, allocate, kernel

_TASK_FLOATS = 1 << 14
_TRIES, _LEAST_S = 3, 0.05


class Bandwidth(NamedTuple):
    """In bytes a second. As in STREAM, the read that a cache makes before a write is not counted."""

    read: float
    copy: float
    triad: float


def stream_arrays(size: int) -> NDArray[np.float32]:
    """Three of about `size` bytes each, touched by the calling thread."""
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
    """Operations a second for a square `int4` matrix, with the rotation and rounding of its inputs."""
    random, tokens, count = np.random.default_rng(0), max(token_counts), np.zeros(1, np.int64)
    weights = allocate(INT4.layout(width // PANEL, width))
    for array in weights.values():
        array[:] = 1
    source = MatmulInput(
        random.standard_normal((tokens, width), np.float32), channels=np.ones(width, np.float32)
    )
    prepared = PackedInput(**allocate(packed_input_layout(INT4, width, tokens=tokens, threads=team.size)))
    out: NDArray[Any] = ArraySpec(f32, (tokens, width + LANES)).allocate()[:, :width]
    arguments = out, source, prepared, count, weights, None, None
    program = Program([matmul.bind(team.isa, *arguments, format=INT4.on(team.isa), width=width)])
    rates = []
    for count[0] in token_counts:
        rates.append(2 * int(count[0]) * width * width / _best_s(team, program))
    return rates


def _best_s(team: Team, program: Program) -> float:
    """The least of several runs, since all that disturbs one makes it longer."""
    team.run(program)  # compiles it, and wakes the threads
    times: list[float] = []
    deadline = perf_counter() + _LEAST_S
    while len(times) < _TRIES or perf_counter() < deadline:
        start = perf_counter()
        team.run(program)
        times.append(perf_counter() - start)
    return min(times)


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
