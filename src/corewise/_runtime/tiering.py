"""Memory tiering: keeps the hottest data on the fastest NUMA nodes, by migrating huge pages."""

import mmap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corewise._runtime import mempolicy as binding
from corewise._runtime.placement import Tier

FRAME_BYTES = 2 << 20
"""The unit of migration: one huge page, which the kernel moves whole in any case."""

_USABLE_SHARE = 0.9  # of a node's available memory; the rest is for activations and new KV pages
_HYSTERESIS = 1.25  # how much hotter a frame must be than one that it displaces
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples modulo 1 are a low-discrepancy sequence


class MemoryRegion(NamedTuple):
    """A contiguous array, divided into parts with their own access frequencies."""

    memory: NDArray[Any]
    starts: NDArray[np.int64]  # each part's offset in bytes, rising from 0
    heat: Callable[[], NDArray[np.float64]]  # each part's current access frequency, above 0


class Tiering:
    """Ranks frames by their hottest part, and fills the tiers in that order."""

    def __init__(self, tiers: Sequence[Tier], regions: Sequence[MemoryRegion]) -> None:
        self._tiers, self._regions = tiers, regions
        self._edges = [_frame_edges(region.memory) for region in regions]
        self._starts = np.concatenate([edges[:-1] for edges in self._edges])
        self._stops = np.concatenate([edges[1:] for edges in self._edges])
        self._limits = _USABLE_SHARE * np.cumsum([sum(n.available_bytes for n in tier) for tier in tiers])
        self._tier_of = np.full(1 + max(node.id for tier in tiers for node in tier) + 1, len(tiers))
        for index, tier in enumerate(tiers):
            self._tier_of[[node.id for node in tier]] = index

    @property
    def spills(self) -> bool:
        """Whether some of the memory will have to lie outside the fastest tier."""
        return bool(self._tiers[1:] and (self._stops - self._starts).sum() > self._limits[0])

    def rebalance(self, max_frames: int | None = None) -> None:
        """Demotes the coldest misplaced frames, which makes room, and then promotes the hottest."""
        nodes = binding.move_pages(self._starts)
        present = self._tier_of[np.clip(nodes, -1, len(self._tier_of) - 1)]  # the last is for unknown nodes
        order = np.argsort(-self._heat() / _HYSTERESIS**present, kind="stable")
        wanted = np.searchsorted(self._limits[:-1], np.cumsum((self._stops - self._starts)[order]))
        change = np.where(nodes[order] < 0, 0, wanted - present[order])  # an untouched frame has no node
        down, up = np.flatnonzero(change > 0)[::-1], np.flatnonzero(change < 0)
        for rank in (*down[:max_frames], *up[:max_frames]):
            self._move(order[rank], self._tiers[wanted[rank]])

    def _heat(self) -> NDArray[np.float64]:
        """Each frame's access frequency: that of the hottest part that overlaps it."""
        frames = []
        for region, edges in zip(self._regions, self._edges, strict=True):
            offsets, heat = edges - edges[0], region.heat()
            first = np.searchsorted(region.starts, offsets[:-1], side="right") - 1
            last = np.searchsorted(region.starts, offsets[1:]) - 1
            frames.append(np.maximum(np.maximum.reduceat(heat, first), heat[last]))
        return np.concatenate(frames)

    def _move(self, frame: int, tier: Tier) -> None:
        """Frames are spread over a tier's nodes in proportion to their free memory."""
        free_bytes = np.cumsum([node.available_bytes for node in tier])
        node = tier[np.searchsorted(free_bytes, frame * _GOLDEN_RATIO % 1 * free_bytes[-1])]
        start = self._starts[frame] // mmap.PAGESIZE * mmap.PAGESIZE
        pages = np.arange(start, self._stops[frame], mmap.PAGESIZE, dtype=np.int64)
        binding.move_pages(pages, np.full(len(pages), node.id, np.int32))


def _frame_edges(memory: NDArray[Any]) -> NDArray[np.int64]:
    assert memory.flags.c_contiguous
    start, stop = memory.ctypes.data, memory.ctypes.data + memory.nbytes
    return np.array([start, *range(start - start % FRAME_BYTES + FRAME_BYTES, stop, FRAME_BYTES), stop])
