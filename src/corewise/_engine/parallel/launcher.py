"""Whether mpiexec or Slurm started this process, by the variables that they set."""

import os
from typing import NamedTuple

_VARIABLES = (
    ("PMI_RANK", "PMI_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)

_joined_size: int | None = None


class LauncherInfo(NamedTuple):
    rank: int = 0
    size: int = 1


def launched() -> LauncherInfo:
    for names in _VARIABLES:
        values = [os.environ.get(name, "") for name in names]
        if all(value.isdecimal() for value in values):
            return LauncherInfo(*map(int, values))
    return LauncherInfo()


def joined_size() -> int | None:
    """Of the launcher's job, once this process has joined it."""
    return _joined_size


def note_joining(ranks: int) -> None:
    """The variables go, so that a process which this one starts does not take itself for a rank."""
    global _joined_size
    _joined_size = ranks
    for _, size in _VARIABLES:
        os.environ.pop(size, None)
