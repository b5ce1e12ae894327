"""Portable wrappers for system calls, sockets, file locks and limits. Only the standard library is imported.

Code outside `_runtime` never tests `sys.platform`: it calls these, or asks for a capability.
"""

import ctypes
import errno
import io
import os
import platform
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

HAS_UNIX_SOCKETS = sys.platform != "win32"
CAN_REPLACE_OPEN_FILES = sys.platform != "win32"

_SYSCALL_NUMBERS = {  # from asm/unistd.h
    "arch_prctl": {"x86_64": 158},
    "get_mempolicy": {"x86_64": 239, "aarch64": 236},
    "mbind": {"x86_64": 237, "aarch64": 235},
    "move_pages": {"x86_64": 279, "aarch64": 239},
    "perf_event_open": {"x86_64": 298, "aarch64": 241},
    "set_mempolicy": {"x86_64": 238, "aarch64": 237},
}


class Processors(NamedTuple):
    """What Windows or macOS says of its CPUs. The fields mean what `Topology`'s do, and 0 is unknown."""

    name: str
    cores: tuple[tuple[int, ...], ...]
    l1_bytes: int
    l2_bytes: int
    slow_cpus: frozenset[int] = frozenset()
    sockets: tuple[frozenset[int], ...] = ()
    l3_groups: tuple[frozenset[int], ...] = ()
    groups: tuple[frozenset[int], ...] = ()


@cache
def libc() -> ctypes.CDLL:
    """The C library, with `errno` kept for `ctypes.get_errno`. Not for Windows."""
    return ctypes.CDLL(None, use_errno=True)


def syscall(name: str, *arguments: int) -> int:
    """A Linux system call that libc has no wrapper for. Raises OSError on failure, and on other systems."""
    if sys.platform != "linux" or (number := _SYSCALL_NUMBERS[name].get(platform.machine())) is None:
        raise OSError(errno.ENOSYS, f"{name}: not on this system")
    if (result := int(libc().syscall(*map(ctypes.c_long, (number, *arguments))))) < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def release_free_memory() -> None:
    """Has glibc's allocator return what it has freed. Others do so unasked."""
    if sys.platform == "linux" and (trim := getattr(libc(), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


def is_ours(status: os.stat_result) -> bool:
    """Whether this user owns a file. Windows reports no owner, so every file there counts."""
    return sys.platform == "win32" or status.st_uid == os.geteuid()


def others_can_write(status: os.stat_result) -> bool:
    """By the owner and the mode, which say nothing on Windows."""
    return sys.platform != "win32" and (not is_ours(status) or bool(status.st_mode & 0o022))


def thread_cpu_clock() -> Callable[[], int] | None:
    """A reader of the calling thread's CPU time in ns, for any thread to call. None except on Linux.

    The reader raises OSError once the thread has ended.
    """
    if sys.platform != "linux":
        return None
    return partial(time.clock_gettime_ns, time.pthread_getcpuclockid(threading.get_ident()))


def configure_listener(listener: socket.socket, stalled_s: int) -> None:
    """Lets a restarted server bind its port at once and, on Linux, drops peers that stop acknowledging."""
    if sys.platform != "win32":  # there it would allow two servers on one port
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if sys.platform == "linux":
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, stalled_s * 1000)


def raise_open_file_limit(wanted: int) -> int:
    """Raises the soft limit, often 1,024, towards `wanted`. Returns how many may be open, up to `wanted`."""
    if sys.platform == "win32":  # where sockets are not files
        return wanted
    import resource

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, hard = (wanted if limit == resource.RLIM_INFINITY else min(limit, wanted) for limit in limits)
    if soft < hard:
        with suppress(OSError, ValueError):  # macOS has a further limit
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, limits[1]))
            return hard
    return soft


def try_lock(file: io.FileIO) -> bool:
    """Takes an exclusive lock without waiting. It holds under any name of the file, until that is closed."""
    try:
        if sys.platform == "win32":
            import msvcrt

            file.seek(2**31 - 2)  # Windows locks bytes against readers too, so this one is far from the start
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True
