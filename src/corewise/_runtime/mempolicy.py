"""Linux's NUMA memory policy calls, as in libnuma. Each raises OSError where the system refuses."""

import os
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corewise._runtime import system

_MASK_BITS = 1024  # the most nodes that Linux can be built for
_MODE_BITS = 0xFF  # mode flags occupy the higher bits
_MOVE_OWN_PAGES = 1 << 1


class PolicyMode(IntEnum):
    DEFAULT = 0
    PREFERRED = 1
    BIND = 2
    INTERLEAVE = 3


class MemoryPolicy(NamedTuple):
    """The nodes on which first touch allocates a page. Only `BIND` fails rather than use another node."""

    mode: int = PolicyMode.DEFAULT
    nodes: frozenset[int] = frozenset()

    @property
    def is_strict(self) -> bool:
        return self.mode & _MODE_BITS == PolicyMode.BIND

    @property
    def mask(self) -> NDArray[np.uint8]:
        return np.packbits([node in self.nodes for node in range(_MASK_BITS)], bitorder="little")


def thread_policy() -> MemoryPolicy:
    mode, mask = np.zeros(1, np.int32), MemoryPolicy().mask
    _call("get_mempolicy", mode, mask, _MASK_BITS + 1, 0, 0)
    return MemoryPolicy(
        int(mode[0]), frozenset(np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist())
    )


def set_thread_policy(policy: MemoryPolicy) -> None:
    """Sets the policy of the calling thread, which the threads that it starts inherit."""
    _call("set_mempolicy", policy.mode, policy.mask, _MASK_BITS + 1)  # the kernel reads one bit fewer


def bind(block: NDArray[Any], policy: MemoryPolicy) -> None:
    """Sets the policy of a contiguous array's pages. Pages that are already resident do not move."""
    start = block.ctypes.data - block.ctypes.data % os.sysconf("SC_PAGE_SIZE")
    _call(
        "mbind", start, block.ctypes.data + block.nbytes - start, policy.mode, policy.mask, _MASK_BITS + 1, 0
    )


def move_pages(addresses: NDArray[np.int64], nodes: NDArray[np.int32] | None = None) -> NDArray[np.int32]:
    """Migrates each page to its node, if `nodes` are given. Returns each page's node, or a negative errno."""
    assert nodes is None or nodes.shape == addresses.shape
    found = np.full(len(addresses), -1, np.int32)
    _call("move_pages", 0, len(addresses), addresses, 0 if nodes is None else nodes, found, _MOVE_OWN_PAGES)
    return found


def _call(name: str, *arguments: int | NDArray[Any]) -> None:
    """Arrays are passed by address."""
    assert all(each.flags.c_contiguous for each in arguments if isinstance(each, np.ndarray))
    system.syscall(name, *(each.ctypes.data if isinstance(each, np.ndarray) else each for each in arguments))
