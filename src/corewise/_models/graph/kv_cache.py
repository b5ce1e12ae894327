"""The memory of the cache: pages of keys and values, and of recurrent states. The engine allocates them."""

from collections import defaultdict
from collections.abc import Sequence, Set
from itertools import accumulate, cycle
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corewise._kernels import PAGE_TOKENS, KVFormat
from corewise._models.graph.batch import Batch
from corewise._models.graph.fusion import Graph
from corewise._models.graph.ops import Tensor
from corewise._models.graph.ops.base import KVSpec
from corewise._runtime.jit import CACHE_LINE, f32
from corewise._runtime.memory import carve, packed_size, reserve, round_up

_MOST_PADDING = 0.1
_MOST_STATE_PAGES = 256
"""Pages are made larger where a state would need more, since Python handles each page's id in every step."""

_UNUSED, _STATE = -1, -2


class CacheLayout:
    """How the caches that a graph's ops declare fit into pages of one size.

    A page holds `PAGE_TOKENS` tokens of any one KV group, or a part of one sequence's recurrent state. So one
    pool and one budget serve both. A KV group is some layers with the same sliding window, which share a
    block table. A model with no attention has one empty group, whose pages only mark its cached prefixes.
    """

    def __init__(self, graph: Graph, format: KVFormat, remote: Set[Tensor] = frozenset()) -> None:
        """The `remote` layers keep their part of each page on another device."""
        self.format = format
        self.groups = _kv_groups({op.output: op.kv for op in graph.fused_ops if op.kv}) or [{}]
        self.windows = tuple(next((kv.window for kv in group.values()), None) for group in self.groups)
        self.remote_groups: list[dict[Tensor, KVSpec]] = []
        if remote:
            layers = {node: kv for group in self.groups for node, kv in group.items()}
            self.remote_groups = _dealt(
                {node: kv for node, kv in layers.items() if node in remote}, self.windows
            )
            self.groups = _dealt(
                {node: kv for node, kv in layers.items() if node not in remote}, self.windows
            )
        states = {op.output: op.state for op in graph.fused_ops if op.state}
        state_bytes = sum(state.nbytes for state in states.values())
        tile_bytes = [state.tile_floats * f32.size for state in states.values()]
        self.page_bytes = max(
            [CACHE_LINE, self._kv_bytes(), *tile_bytes, round_up(state_bytes // _MOST_STATE_PAGES, 4096)]
        )

        self.places: dict[Tensor, NDArray[np.int64]] = {}
        """For each recurrent layer, `[tile, (which of a state's pages, offset in floats)]`."""
        page, used = 0, 0
        for node, state in states.items():
            self.places[node] = np.empty((state.tiles, 2), np.int64)
            for tile in range(state.tiles):
                if (used + state.tile_floats) * f32.size > self.page_bytes:
                    page, used = page + 1, 0
                self.places[node][tile] = page, used
                used += state.tile_floats
        self.state_pages = page + 1 if states else 0
        """How many pages hold one sequence's state in all the recurrent layers."""

    def head_bytes(self, kv: KVSpec) -> int:
        return packed_size(kv.layout(self.format))

    def _kv_bytes(self) -> int:
        if not (heads := [self.head_bytes(kv) for group in self.groups for kv in group.values()]):
            return 0
        size = max(sum(kv.heads * self.head_bytes(kv) for kv in group.values()) for group in self.groups)
        # With an even number of heads, one head's pages would all fall into a few sets of the L2 cache.
        return (-(-size // min(heads)) | 1) * min(heads)


class KVCache:
    """A page is contiguous across its layers and heads, so only pages in use are resident."""

    def __init__(self, layout: CacheLayout, pages: int) -> None:
        self.layout, self.format, self.pages = layout, layout.format, pages
        self.memory = reserve(pages * layout.page_bytes).reshape(pages, -1)
        self._layers, self._groups = {}, {}
        for index, group in enumerate(layout.groups):
            start = 0
            for node, kv in group.items():
                stop = start + kv.heads * layout.head_bytes(kv)
                heads = self.memory[:, start:stop].reshape(pages, kv.heads, -1)
                self._layers[node], self._groups[node], start = (
                    carve(heads, kv.layout(self.format)),
                    index,
                    stop,
                )
        layouts = {tuple(kv.layout(self.format).items()) for group in layout.groups for kv in group.values()}
        is_uniform = len(layouts) == 1 and not layout.state_pages
        self._contents = None if is_uniform else np.full(pages, _UNUSED)  # or a KV group, or `_STATE`

    def layer(self, node: Tensor) -> dict[str, NDArray[Any]]:
        """The arrays of the op with this output, each `[page, head, ...]`."""
        return self._layers[node]

    def group(self, node: Tensor) -> int:
        return self._groups[node]

    def state(self, node: Tensor) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        """All pages as floats, and where the tiles of the op with this output lie in a state's pages."""
        return self.memory.view(np.float32), self.layout.places[node]

    def copy(self, source: int, destination: int) -> None:
        self.memory[destination] = self.memory[source]
        if self._contents is not None:
            self._contents[destination] = self._contents[source]

    def relabel(self, page: int, group: int | None) -> None:
        """For a page that was filled outside a step: with a KV group's keys and values, or else a state."""
        if self._contents is not None:
            self._contents[page] = _STATE if group is None else group

    def claim(self, batch: Batch) -> None:
        """Clears each page that the batch begins to fill, if it last held data of another layout.

        Attention multiplies a page's unwritten slots by zero, and foreign bytes could read as NaN.
        """
        if self._contents is None:
            return
        groups = len(self.layout.groups)
        for chunk in batch:
            first, last = (-(-end // PAGE_TOKENS) for end in (chunk.position, chunk.end))
            for entry in range(first * groups, last * groups):
                page, group = chunk.block_table[entry], entry % groups
                if self._contents[page] not in (_UNUSED, group) and self.layout.groups[group]:
                    self.memory[page] = 0
                self._contents[page] = group
            for saved in chunk.state.saves if chunk.state else ():
                self._contents[list(saved.pages)] = _STATE


def group_capacity(kinds: Sequence[Sequence[int]]) -> int:
    """The size of a KV group, given the size of each layer of each window.

    Each group costs a block table in every step, and a group that is short of layers wastes page space.
    """
    largest = max(map(max, kinds))

    def is_tight(capacity: int) -> bool:
        return all(
            len(_runs(sizes, capacity)) * capacity < (1 + _MOST_PADDING) * sum(sizes) for sizes in kinds
        )

    candidates = {total for sizes in kinds for total in accumulate(sizes) if total >= largest}
    return max(filter(is_tight, candidates), default=largest)


def _runs(sizes: Sequence[int], capacity: int) -> list[slice]:
    """Consecutive sizes, as many at a time as fit."""
    runs, start, used = [], 0, 0
    for index, size in enumerate(sizes):
        if used + size > capacity:
            runs.append(slice(start, index))
            start, used = index, 0
        used += size
    return [*runs, slice(start, len(sizes))]


def _kv_groups(layers: dict[Tensor, KVSpec]) -> list[dict[Tensor, KVSpec]]:
    kinds: defaultdict[int | None, list[tuple[Tensor, KVSpec]]] = defaultdict(list)
    for node, kv in layers.items():
        kinds[kv.window].append((node, kv))
    sizes = [[kv.channels for _, kv in kind] for kind in kinds.values()]
    capacity = group_capacity(sizes) if sizes else 0
    return [
        dict(kind[run])
        for kind, own in zip(kinds.values(), sizes, strict=True)
        for run in _runs(own, capacity)
    ]


def _dealt(layers: dict[Tensor, KVSpec], windows: Sequence[int | None]) -> list[dict[Tensor, KVSpec]]:
    """One device's layers, dealt in turn to the groups of their window, so that its pages are small."""
    groups: list[dict[Tensor, KVSpec]] = [{} for _ in windows]
    turns = {window: cycle([i for i, own in enumerate(windows) if own == window]) for window in windows}
    for node, kv in layers.items():
        groups[next(turns[kv.window])][node] = kv
    return groups
