"""A stand-in for a kernel with several nodes, for machines that have one."""

import mmap

import numpy as np

from corewise._runtime.topology import NumaNode


def tiers_of(*sizes):
    """One node to a tier, with room for this many bytes."""
    return tuple(
        (NumaNode(id, frozenset(), {}, size, int(size / 0.9) + 1, True, None, None, 0),)
        for id, size in enumerate(sizes)
    )


class FakeNodes:
    """Every page begins on node 0."""

    def __init__(self):
        self.pages, self.moves = {}, []

    def move_pages(self, addresses, nodes=None):
        pages = (addresses // mmap.PAGESIZE).tolist()
        if nodes is not None:
            self.pages.update(zip(pages, nodes.tolist(), strict=True))
            self.moves.append(int(nodes[0]))
        return np.array([self.pages.get(page, 0) for page in pages], np.int32)

    def of(self, array):
        """The node of an array's middle."""
        return self.pages.get((array.ctypes.data + array.nbytes // 2) // mmap.PAGESIZE, 0)
