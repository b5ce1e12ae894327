"""Starting ranks through mpiexec, or joining those that the user's own mpiexec or Slurm started."""

import atexit
import os
import re
import shutil
import signal
import socket
import sys
import sysconfig
import tempfile
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from time import monotonic

import psutil

from corewise._engine.parallel.launcher import launched, note_joining
from corewise._engine.parallel.mpi import World, require_mpi
from corewise._engine.parallel.protocol import Channel
from corewise._engine.parallel.worker import dismiss, follow, lead
from corewise._engine.rank_layout import RankLayout
from corewise._errors import CorewiseError
from corewise._runtime.processes import ChildProcess, environment_without_keys, python_command

START_S = 60
_END_S = 4
_CREDENTIAL = re.compile(r"(?:\A|_)(?:TOKEN|KEY|SECRET|PASSWORD|CREDENTIALS|JWT)\Z", re.IGNORECASE)


class SpawnedRanks:
    """Its socket lies in a folder that only this user may enter, and only until rank 0 has come."""

    def __init__(self, layout: RankLayout) -> None:
        require_mpi()
        self._layout = layout
        with ExitStack() as starting, ExitStack() as on_failure:
            folder = starting.enter_context(tempfile.TemporaryDirectory(prefix="corewise-"))
            listener = starting.enter_context(_listen(address := str(Path(folder, "driver"))))
            self._output = on_failure.enter_context(tempfile.TemporaryFile())
            # Detached, since the caller may catch a Ctrl-C and go on.
            self._process = ChildProcess(
                command(layout, address),
                detached=True,
                grace_s=_END_S,
                stdout=self._output,
                env=_environment(layout),
            )
            on_failure.callback(self.end)
            on_failure.callback(self._process.terminate)
            self.connection = self._accept(listener)
            on_failure.pop_all()

    def explain(self) -> str:
        """Why the ranks have gone, or never came: in a rank's own words, or else in mpiexec's."""
        status = self._process.wait_briefly()
        text = os.pread(self._output.fileno(), 1 << 16, 0).decode(errors="replace")
        if refusal := re.search(r"^error: (.+)", text, re.MULTILINE):
            return refusal[1]
        who = re.search(r"PID (\d+) RUNNING AT (\S+)", text)
        how = re.search(r"EXIT STRING: (.+)", text) or re.search(r"(EXIT CODE: \d+)", text)
        if who and how:
            return (
                f"A rank has died (process {who[1]} on {who[2]}: {how[1].strip().lower()}), and the others "
                "were ended. Check that machine for lack of memory, and load the model again."
            )
        ending = "do not all answer" if status is None else f"have ended (mpiexec gave status {status})"
        return f"The ranks {ending}. {_advice(self._layout)}"

    def end(self) -> None:
        """The ranks leave once the driver has hung up. mpiexec takes along any that do not."""
        self._process.stop()
        self._output.close()

    def _accept(self, listener: socket.socket) -> socket.socket:
        """Until all have started MPI, mpiexec would not notice a death."""
        deadline, address = monotonic() + START_S, listener.getsockname()
        seen: set[int] = set()
        while self._process.poll() is None and monotonic() < deadline:
            with suppress(TimeoutError):
                return listener.accept()[0]
            if not seen <= (alive := self._local_ranks(address)):
                break
            seen = alive
        raise CorewiseError(self.explain())

    def _local_ranks(self, address: str) -> set[int]:
        """mpiexec starts a proxy, and that the ranks."""
        ranks = set()
        with suppress(psutil.Error):
            for proxy in psutil.Process(self._process.pid).children():
                for child in proxy.children():
                    with suppress(psutil.Error):
                        ranks |= {child.pid} if address in child.cmdline() else set()
        return ranks


def _listen(address: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise CorewiseError(f"Cannot make the socket {address} ({error}). Set TMPDIR to /tmp.") from None
    listener.listen()
    listener.settimeout(0.1)
    return listener


def command(layout: RankLayout, address: str) -> list[str]:
    """For MPICH's mpiexec. It binds nothing, since ranks pin themselves."""
    folders = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    if not (mpiexec := shutil.which("mpiexec", path=folders)):
        raise CorewiseError(
            "There is no mpiexec. Install it with `pip install '.[mpi]'` in a clone of corewise."
        )
    first = layout.nodes[0].host or "localhost"
    hosts = ",".join(f"{node.host or first}:{node.ranks}" for node in layout.nodes)
    if layout.nodes[1:]:  # the others must know this machine by the name that it was given
        where = [] if first == "localhost" else ["-localhost", first]
    else:
        where = ["-launcher", "fork"] if first == "localhost" else []
    program = python_command("corewise._engine.parallel", address)
    return [mpiexec, *where, "-bind-to", "none", "-hosts", hosts, "-n", str(layout.ranks), *program]


def _environment(layout: RankLayout) -> dict[str, str]:
    """mpiexec sends it to other machines unencrypted, so credentials stay behind."""
    inherited = environment_without_keys()
    if layout.nodes[1:]:
        return {name: value for name, value in inherited.items() if not _CREDENTIAL.search(name)}
    return {"UCX_TLS": "self,sm"} | inherited  # so MPI's transport does not listen on the network


def _advice(layout: RankLayout) -> str:
    if not layout.nodes[1:]:
        return "See any lines above, and load the model again."
    return f"Check that every node is up, takes ssh without a password, and has {sys.executable}."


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
