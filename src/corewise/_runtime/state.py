"""A team's state in memory: a row of words for each thing that is shared, then a row for each thread."""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from corewise._jit import i64
from corewise._runtime.memory import ArraySpec

ROW_WORDS = 32
_FAR = 16
"""Words that different threads write lie this far apart: two cache lines, which are fetched as a pair."""

STOP = -1
"""The program length that sends the workers home."""


class Shared(IntEnum):
    """Rows, of which only the first word is used."""

    ARRIVALS = 0
    RELEASED = 1
    SLEEPERS = 2
    PROGRAM = 3
    PROGRAM_LENGTH = 4
    SPINS = 5
    ACQUIRE = 6
    RELEASE = 7


class Own(IntEnum):
    """Words of a thread's row. Other threads touch only those from `CLAIMED` on."""

    INDEX = 0
    TEAM_SIZE = 1
    PHASE = 2
    SCRATCH = 3
    CLOCKS = 4  # while profiling, the address of [kernel, (ticks in all, ticks at barriers)]
    WAITED = 5
    CLAIMED = _FAR  # two counters, used in turn, so that one can be cleared while the other is read
    ASLEEP = _FAR + 2
    LOCK = _FAR + 3


def new_state(size: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The shared words, and the threads' rows. A kernel finds both from the address of its thread's row."""
    rows = ArraySpec(i64, (len(Shared) + size, ROW_WORDS)).allocate()
    members = rows[len(Shared) :]
    members[:, Own.INDEX], members[:, Own.TEAM_SIZE] = range(size), size
    return rows[: len(Shared), 0], members
