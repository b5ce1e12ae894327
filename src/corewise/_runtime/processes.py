"""Child processes: the one way to start one, to stop it, and to learn how it ended."""

import os
import pickle
import re
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import repeat
from pathlib import Path
from typing import IO, Any

import psutil

from corewise._errors import CorewiseError

if sys.platform == "linux":
    import fcntl

KEYS_VARIABLE = "COREWISE_API_KEY"
"""The environment variable that holds a server's API keys."""

_PIPE_BYTES = 1 << 20
_SIGKILL, _SIGTERM = 9, 15  # Windows has no name for the first


def python_command(module: str, *arguments: str) -> list[str]:
    """Runs a module in this interpreter. `-P` keeps the working directory off `sys.path`."""
    return [sys.executable, "-P", "-m", module, *arguments]


def environment_without_keys() -> dict[str, str]:
    """This process's environment for a child, which has no use for the server's API keys."""
    return {name: value for name, value in os.environ.items() if name != KEYS_VARIABLE}


class ChildProcess(subprocess.Popen[bytes]):
    """A process that is asked to exit before it is made to, and that never outlives a `with` block.

    A child whose stdin is a pipe should exit at the end of its input, which also comes if the parent dies.
    """

    def __init__(
        self, command: Sequence[str], *, detached: bool = False, grace_s: float = 10, **options: Any
    ) -> None:
        """`options` are `Popen`'s, with stdin the null device by default.

        A `detached` child has its own process group, so the terminal's Ctrl-C reaches only the parent.
        `grace_s` is how long each stage of `stop` waits.
        """
        self._grace_s = grace_s
        if detached and sys.platform == "win32":
            options["creationflags"] = subprocess.CREATE_NEW_PROCESS_GROUP
        super().__init__(command, **{"stdin": subprocess.DEVNULL, "start_new_session": detached, **options})

    def wait_briefly(self) -> int | None:
        """The exit status, or None if the child is still running after the grace period."""
        with suppress(subprocess.TimeoutExpired):
            return self.wait(self._grace_s)
        return None

    def stop(self, *, at_once: bool = False) -> None:
        """Closes stdin, then sends SIGTERM, then SIGKILL, until the child exits. Safe from any thread.

        `at_once` skips the wait before SIGTERM.
        """
        if self.stdin:
            with suppress(OSError):
                self.stdin.close()
        if at_once or self.wait_briefly() is None:
            self.terminate()
        if self.wait_briefly() is None:
            self.kill()
            self.wait()

    def __exit__(self, kind: object, *details: object) -> None:
        """stderr stays open, since a thread may still be draining it."""
        self.stop(at_once=kind is not None or self.stdin is None)
        if self.stdout:
            self.stdout.close()

    @property
    def is_suspended(self) -> bool:
        """As by SIGSTOP. A process that a debugger holds has another status."""
        with suppress(psutil.Error):
            return psutil.Process(self.pid).status() == psutil.STATUS_STOPPED
        return False

    @property
    def was_killed(self) -> bool:
        """Whether a signal from outside ended it, and not a crash of its own."""
        return self.returncode in (-_SIGKILL, -_SIGTERM)

    def exit_reason(self) -> str:
        """Waits for the exit, and describes it as a predicate: "exited with status 1"."""
        if (status := self.wait()) >= 0:
            return f"exited with status {status}"
        hint = ", as happens when memory runs out" if status == -_SIGKILL else ""
        return f"was ended by signal {-status} ({signal.strsignal(-status)}){hint}"

    def exit_error(self, subject: str = "The model's process") -> CorewiseError:
        """For a child that has exited, or is about to, without giving its answer."""
        return CorewiseError(f"{subject} {self.exit_reason()}.")


class WorkerProcess(ChildProcess):
    """Runs a module that calls `serve_parent`, and exchanges pickles with it."""

    def __init__(self, module: str, **options: Any) -> None:
        super().__init__(python_command(module), stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options)
        assert self.stdin
        assert self.stdout
        self._requests, self._replies = self.stdin, self.stdout
        if sys.platform == "linux":
            for pipe in (self.stdin, self.stdout):
                with suppress(OSError):  # over the user's quota; the default size is only slower
                    fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    def send(self, message: object) -> None:
        """Raises `EOFError` if the child has gone, as `receive` does."""
        try:
            _dump(message, self._requests)
        except (OSError, ValueError):
            raise EOFError from None

    def receive(self) -> Any:
        try:
            return pickle.load(self._replies)
        except (OSError, pickle.UnpicklingError):
            raise EOFError from None


def serve_parent(answer: Callable[[Iterator[Any]], Iterator[object]]) -> None:
    """A `WorkerProcess`'s main loop. `answer` turns its requests into replies, until the parent hangs up."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # anything that a library prints goes to stderr, and not into the replies
    with suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        for reply in answer(map(pickle.load, repeat(sys.stdin.buffer))):
            _dump(reply, replies)


def _dump(message: object, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)  # which writes arrays without a copy
    pipe.flush()


def peak_rss_bytes(pid: int) -> int:
    """The sum of the peak RSS of a process and its descendants. Shared pages count once in each."""
    total = 0
    with suppress(psutil.Error):
        parent = psutil.Process(pid)
        for process in (parent, *parent.children(recursive=True)):
            with suppress(psutil.Error, OSError):
                total += _own_peak_rss_bytes(process)
    return total


def _own_peak_rss_bytes(process: psutil.Process) -> int:
    """Linux and Windows record the peak. Elsewhere the current RSS stands in, as an engine frees little."""
    if sys.platform == "linux":
        status = Path(f"/proc/{process.pid}/status").read_bytes()
        if kilobytes := re.search(rb"^VmHWM:\s*(\d+)", status, re.MULTILINE):
            return int(kilobytes[1]) * 1024
    memory = process.memory_info()
    return int(getattr(memory, "peak_wset", memory.rss))
