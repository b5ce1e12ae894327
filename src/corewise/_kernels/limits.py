"""Kernels that do nothing but read, or nothing but multiply: the limits that the others are held against."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corewise._jit import (
    CACHE_LINE,
    LANES,
    TILE_ROWS,
    Array,
    dot2,
    dot4,
    dot4_signed,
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
from corewise._runtime import Program, Team, ThreadContext, kernel

_TASK_BYTES = 1 << 16
_ROUNDS = 1 << 19


class Roofline(NamedTuple):
    read_bytes_per_s: float
    int8_operations_per_s: float


def measure_roofline(team: Team, memory: NDArray[np.uint8]) -> Roofline:
    """The median of a few tries. `memory` should be in use and much larger than the caches."""
    size = min(_TASK_BYTES, len(memory) // CACHE_LINE * CACHE_LINE)
    tasks = memory[: len(memory) // size * size].view(np.int32).reshape(-1, size // 4)
    sink, operations = np.zeros((team.size, TILE_ROWS * LANES), np.int32), np.zeros((team.size, 8), np.int64)
    calls = [_read.bind(team.isa, sink, tasks), _multiply.bind(team.isa, sink, operations)]
    seconds: NDArray[Any] = np.median([team.run_timed(Program(calls))[0] for _ in range(3)], axis=0)
    return Roofline(tasks.nbytes / seconds[0], operations.sum() / seconds[1])


@kernel
def _read(team: ThreadContext, sink: Array, memory: Array) -> None:
    sums = var(zeros(i32))
    for task in team.parallel_for(memory.length):
        for start in loop(memory.width, step=LANES):
            prefetch(memory.address(task, start), 4096)
            sums.set(sums + memory[task, lanes(start)])
    sink[team.index, lanes(0)] = sums


@kernel
def _multiply(team: ThreadContext, sink: Array, operations: Array) -> None:
    """Independent chains of the instruction set's fastest byte product, on registers alone."""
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
