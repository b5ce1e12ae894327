"""Linux's calls that say on which nodes memory lies. Each raises OSError where the system refuses."""

import os
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corewise._runtime import system

_MASK_BITS = 1024  # the most nodes that Linux can be built for
_MODE_BITS = 0xFF  # flags lie above them
_MOVE_OWN_PAGES = 1 << 1


class PolicyMode(IntEnum):
    DEFAULT = 0
    PREFERRED = 1
    BIND = 2
    INTERLEAVE = 3


class MemoryPolicy(NamedTuple):
    """Where a page goes when it is first touched. Only `BIND` fails rather than use another node."""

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
    """For the calling thread, and those that it starts from now on."""
    _call("set_mempolicy", policy.mode, policy.mask, _MASK_BITS + 1)  # the kernel reads one bit fewer


def bind(block: NDArray[Any], policy: MemoryPolicy) -> None:
    """For the pages of a contiguous array, whichever thread touches them. Those in use stay put."""
    start = block.ctypes.data - block.ctypes.data % os.sysconf("SC_PAGE_SIZE")
    _call(
        "mbind", start, block.ctypes.data + block.nbytes - start, policy.mode, policy.mask, _MASK_BITS + 1, 0
    )


def move_pages(addresses: NDArray[np.int64], nodes: NDArray[np.int32] | None = None) -> NDArray[np.int32]:
    """Moves each page to its node, if `nodes` are given. Returns where each is, or less than 0 if unknown."""
    assert nodes is None or nodes.shape == addresses.shape
    found = np.full(len(addresses), -1, np.int32)
    _call("move_pages", 0, len(addresses), addresses, 0 if nodes is None else nodes, found, _MOVE_OWN_PAGES)
    return found


def _call(name: str, *arguments: int | NDArray[Any]) -> None:
    """Arrays are passed by address."""
    assert all(each.flags.c_contiguous for each in arguments if isinstance(each, np.ndarray))
    system.syscall(name, *(each.ctypes.data if isinstance(each, np.ndarray) else each for each in arguments))
