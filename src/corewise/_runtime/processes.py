"""A child process, and what the system can tell of it and of its own children."""

import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from corewise._errors import CorewiseError

KEYS_VARIABLE = "COREWISE_API_KEY"
"""Holds a server's API keys, which no child process needs."""

_GRACE_S = 10
_SIGKILL = 9  # which Windows has no name for


@contextmanager
def python_process(arguments: Sequence[str], **options: Any) -> Iterator["subprocess.Popen[bytes]"]:
    """It ends with the block: by itself once its input closes, if it has any, or else by a signal."""
    process = subprocess.Popen([sys.executable, "-P", "-m", *arguments], **options)
    try:
        yield process
        if process.stdin:
            with suppress(OSError, subprocess.TimeoutExpired):
                process.stdin.close()
                process.wait(_GRACE_S)
    finally:
        process.terminate()
        try:
            process.wait(_GRACE_S)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
        for pipe in filter(None, (process.stdin, process.stdout)):
            with suppress(OSError):
                pipe.close()


def death(process: "subprocess.Popen[bytes]") -> CorewiseError:
    if (status := process.wait()) >= 0:
        return CorewiseError(f"The model's process ended with status {status}.")
    hint = ", as happens when memory runs out" * (status == -_SIGKILL)
    return CorewiseError(f"The model's process was ended by signal {-status}{hint}.")


def peak_rss_bytes(pid: int) -> int:
    """The sum of each process's own peak, so memory that several share counts in all of them."""
    total = 0
    with suppress(psutil.Error):
        parent = psutil.Process(pid)
        for process in (parent, *parent.children(recursive=True)):
            with suppress(psutil.Error, OSError):
                total += _peak(process)
    return total


def _peak(process: psutil.Process) -> int:
    """Linux and Windows keep it. Elsewhere the present size stands in, as an engine gives little back."""
    if sys.platform == "linux":
        status = Path(f"/proc/{process.pid}/status").read_bytes()
        if kilobytes := re.search(rb"^VmHWM:\s*(\d+)", status, re.MULTILINE):
            return int(kilobytes[1]) * 1024
    memory = process.memory_info()
    return int(getattr(memory, "peak_wset", memory.rss))
