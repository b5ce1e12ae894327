"""An instance's process, from outside.

It reads its order from stdin, so that no command line shows a secret, and ends as soon as stdin does, so that
it never outlives the front. On stdout it reports, as one JSON array `[kind, value]` a line.
"""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import psutil

from corewise._instances.orders import ReplicaConfig
from corewise._web.access import KEYS_VARIABLE

COMMAND = [sys.executable, "-P", "-m", "corewise._instances"]
_EXIT_S = 5


class InstanceProcess:
    def __init__(self, order: ReplicaConfig) -> None:
        self.token, self._folder = secrets.token_urlsafe(32), tempfile.mkdtemp(prefix="corewise-")
        try:
            # In a group of its own it gets no Ctrl-C, which is for the front to act on.
            self._popen = subprocess.Popen(
                COMMAND,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={name: value for name, value in os.environ.items() if name != KEYS_VARIABLE},
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        except OSError:
            shutil.rmtree(self._folder)
            raise
        assert self._popen.stdin
        assert self._popen.stdout
        self.pid, self._stdin, self._stdout = self._popen.pid, self._popen.stdin, self._popen.stdout
        self._first_line = json.dumps([order, self.token, self._folder]).encode() + b"\n"

    def reports(self) -> Iterator[tuple[str, Any]]:
        """Gives the order, and then yields until the process ends."""
        with suppress(OSError, ValueError):  # it has ended already, or been stopped
            self._stdin.write(self._first_line)
            self._stdin.flush()
        with self._stdout:
            for line in self._stdout:
                with suppress(ValueError):  # cut short by its end
                    yield json.loads(line)

    def stop(self) -> None:
        """Abandons its requests. Any thread may call this, at any time."""
        with suppress(OSError):
            self._stdin.close()
        try:
            self._popen.wait(_EXIT_S)
        except subprocess.TimeoutExpired:
            self._popen.kill()
            self._popen.wait()
        shutil.rmtree(self._folder, ignore_errors=True)

    def kill(self) -> None:
        self._popen.kill()

    @property
    def is_stopped(self) -> bool:
        """As by SIGSTOP. A process that a debugger holds has another status."""
        with suppress(psutil.Error):
            return psutil.Process(self.pid).status() == psutil.STATUS_STOPPED
        return False

    @property
    def was_killed(self) -> bool:
        return sys.platform != "win32" and self._popen.returncode in (-signal.SIGKILL, -signal.SIGTERM)

    @property
    def ending(self) -> str:
        status = self._popen.returncode
        if status >= 0:
            return f"It exited with status {status}."
        return f"It was ended by signal {-status} ({signal.strsignal(-status)})."
