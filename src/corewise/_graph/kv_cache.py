"""The memory of the KV cache. Who holds which page is the engine's business."""

from typing import Any

from numpy.typing import NDArray

from corewise._graph.fusion import Attend, Graph
from corewise._kernels import KVFormat
from corewise._runtime import Spec, carve, packed_size, reserve


class KVCache:
    """Pages for a group of layers that share block tables.

    A page is contiguous across its layers and heads, so resident memory follows the pages in use and a
    page is copied in one piece.
    """

    def __init__(self, graph: Graph, format: KVFormat, pages: int) -> None:
        self.format, self.pages = format, pages
        self.windows: list[int | None] = [None]
        """Of each group of layers."""
        slots, specs = _page_layout(graph, format)
        self._memory = reserve(pages * self.page_bytes(graph, format)).reshape(pages, slots, -1)
        self._layers = {}
        for index, layer in enumerate(graph.attentions):
            heads = layer.heads.num_kv_heads
            self._layers[layer] = carve(self._memory[:, index * heads : (index + 1) * heads], specs)

    @staticmethod
    def page_bytes(graph: Graph, format: KVFormat) -> int:
        slots, specs = _page_layout(graph, format)
        return slots * packed_size(specs)

    def layer(self, layer: Attend) -> dict[str, NDArray[Any]]:
        """The format's arrays, each `[page, head, ...]`."""
        return self._layers[layer]

    def group(self, layer: Attend) -> int:
        return 0

    def copy(self, source: int, destination: int) -> None:
        self._memory[destination] = self._memory[source]


def _page_layout(graph: Graph, format: KVFormat) -> tuple[int, dict[str, Spec]]:
    (heads,) = {layer.heads for layer in graph.attentions}
    # With an even number of slots, one head's pages would all fall into the same few sets of the L2 cache.
    return len(graph.attentions) * heads.num_kv_heads | 1, format.layout(heads.padded_dim)
