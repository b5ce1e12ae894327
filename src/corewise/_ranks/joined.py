"""Ranks that the user's own mpiexec or Slurm has started. Rank 0 is also the driver, in another thread."""

import atexit
import signal
import socket
import sys
import threading
from contextlib import suppress

from corewise._errors import CorewiseError
from corewise._parallel import World
from corewise._ranks.launcher import launched, note_joining
from corewise._ranks.layout import RankLayout
from corewise._ranks.service import dismiss, follow, lead
from corewise._ranks.wire import Channel

_joined: "JoinedRanks | None" = None
"""MPI can be initialized only once in a process."""


def joined() -> "JoinedRanks | None":
    return _joined


def join(layout: RankLayout | None = None) -> None:
    """If a launcher started several processes, only rank 0 returns. The others serve it, and then exit."""
    global _joined
    if not _joined and (size := launched().size) > 1:
        _joined = JoinedRanks(_as_rank_zero(size))
    if _joined and layout and layout.ranks != _joined.size:
        raise CorewiseError(
            f"The model is to have {layout.ranks} ranks, but the launcher started {_joined.size}. "
            "Make them agree."
        )


def _as_rank_zero(size: int) -> World:
    if (world := World(sys.stderr)).size != size:
        world.leave()
        raise CorewiseError(
            f"The launcher started {size} processes, but MPI sees {world.size}. Use the mpiexec of the MPI "
            "that mpi4py loads or, with Slurm, `srun --mpi=pmi2`. With ranks=1, a process works alone."
        )
    note_joining(size)
    if world.rank:
        with suppress(ValueError):  # only the main thread may
            for number in (signal.SIGINT, signal.SIGTERM):  # a launcher sends them to all, and rank 0 decides
                signal.signal(number, signal.SIG_IGN)
        follow(world)
        sys.exit(0)
    return world


def _lead(world: World, connection: socket.socket) -> None:
    with connection:
        lead(world, Channel(connection))


class DriverSession:
    """Rank 0's thread, for one model."""

    def __init__(self, world: World) -> None:
        self.connection, far_end = socket.socketpair()
        self.thread = threading.Thread(target=_lead, args=(world, far_end), name="corewise-rank", daemon=True)
        self.thread.start()

    def end(self) -> None:
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)
        self.thread.join()

    def explain(self) -> str:
        """Any other end of a rank takes this process with it."""
        return "This process is exiting, and has dismissed its ranks."


class JoinedRanks:
    """Rank 0's hold on the job. It serves one model at a time, and dismisses the others when it exits."""

    def __init__(self, world: World) -> None:
        self._world, self.size = world, world.size
        self._session: DriverSession | None = None
        atexit.register(self._dismiss)

    def session(self) -> DriverSession:
        if self._session and self._session.thread.is_alive():
            raise CorewiseError("The launcher's ranks already hold a model. Close that LLM first.")
        self._session = DriverSession(self._world)
        return self._session

    def _dismiss(self) -> None:
        if self._session:
            self._session.end()
        dismiss(self._world)
