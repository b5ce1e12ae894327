"""The memory of the paged KV cache. The engine decides which sequence holds which page."""

from collections import defaultdict
from typing import Any

from numpy.typing import NDArray

from corewise._kernels import KVFormat
from corewise._models.graph.fusion import Graph
from corewise._models.graph.ops import PagedAttention
from corewise._runtime.memory import ArraySpec, carve, packed_size, reserve, round_up

_MOST_PADDING = 0.1


class KVCache:
    """A pool of equal pages, each of which holds `PAGE_TOKENS` tokens of any one KV group.

    A KV group is some layers with the same sliding window, which share a block table. A page is contiguous
    across its layers and heads, so only pages in use are resident, and a page is copied in one piece.
    """

    def __init__(self, graph: Graph, format: KVFormat, pages: int) -> None:
        self.format, self.pages = format, pages
        self.windows = self.group_windows(graph)
        slots, specs = _page_layout(graph, format)
        self.memory = reserve(pages * self.page_bytes(graph, format)).reshape(pages, slots, -1)
        self._layers, self._groups = {}, {}
        for group, layers in enumerate(_layer_groups(graph)):
            for index, layer in enumerate(layers):
                heads = layer.heads.num_kv_heads
                self._layers[layer] = carve(self.memory[:, index * heads : (index + 1) * heads], specs)
                self._groups[layer] = group

    @staticmethod
    def page_bytes(graph: Graph, format: KVFormat) -> int:
        slots, specs = _page_layout(graph, format)
        return slots * packed_size(specs)

    @staticmethod
    def group_windows(graph: Graph) -> list[int | None]:
        return [layers[0].output.window for layers in _layer_groups(graph)]

    def layer(self, layer: PagedAttention) -> dict[str, NDArray[Any]]:
        """The format's arrays, each `[page, head, ...]`."""
        return self._layers[layer]

    def group(self, layer: PagedAttention) -> int:
        return self._groups[layer]

    def copy(self, source: int, destination: int) -> None:
        self.memory[destination] = self.memory[source]


def group_size(counts: list[int]) -> int:
    """The layers in a KV group, given how many layers have each window.

    Each group costs a block table in every step, and a group that is short of layers wastes page space.
    """
    return max(
        size
        for size in range(1, max(counts) + 1)
        if all(round_up(count, size) - count < _MOST_PADDING * count for count in counts)
    )


def _layer_groups(graph: Graph) -> list[list[PagedAttention]]:
    kinds: defaultdict[int | None, list[PagedAttention]] = defaultdict(list)
    for layer in graph.attentions:
        kinds[layer.output.window].append(layer)
    size = group_size([len(layers) for layers in kinds.values()])
    return [
        layers[start : start + size] for layers in kinds.values() for start in range(0, len(layers), size)
    ]


def _page_layout(graph: Graph, format: KVFormat) -> tuple[int, dict[str, ArraySpec]]:
    (heads,) = {layer.heads for layer in graph.attentions}
    layers = max(map(len, _layer_groups(graph)))
    # With an even number of slots, one head's pages would all fall into the same few sets of the L2 cache.
    return layers * heads.num_kv_heads | 1, format.layout(heads.padded_dim)
