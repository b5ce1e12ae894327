"""The keywords `ranks` and `nodes`, checked."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from corewise import _checks as check
from corewise._errors import CorewiseError

MAX_RANKS = 1024

_NODE = re.compile(r"([A-Za-z0-9_][\w.-]{0,252})(?::([1-9]\d{0,3}))?(?:=(\d{1,9}(?:\.\d{1,9})?))?", re.ASCII)
_SPELLING = "a list of HOST[:RANKS][=WEIGHT], such as a,b or a:2,b:2=1.5"


class HostSlots(NamedTuple):
    host: str | None
    """None for this machine, or for wherever a launcher has put the ranks."""
    ranks: int
    weight: float
    """Its part of the model, relative to the others'."""


class RankLayout(NamedTuple):
    nodes: tuple[HostSlots, ...]

    @property
    def ranks(self) -> int:
        return sum(node.ranks for node in self.nodes)

    @property
    def shares(self) -> list[float]:
        return [node.weight / node.ranks for node in self.nodes for _ in range(node.ranks)]


def check_layout(ranks: int | None, nodes: object) -> RankLayout | None:
    """None for a model that stays in this process."""
    if nodes is None:
        return RankLayout((HostSlots(None, ranks, ranks),)) if ranks and ranks > 1 else None
    hosts, stated, weights = zip(*_entries(nodes), strict=True)
    if len(set(map(str.lower, hosts))) < len(hosts):
        raise CorewiseError("nodes names a host twice. Name it once, as HOST:RANKS.")
    counts = _counts(stated, ranks)
    if not 1 < sum(counts) <= MAX_RANKS:
        raise CorewiseError(f"nodes must hold from 2 to {MAX_RANKS:,} ranks in all, not {sum(counts):,}.")
    if any(weights) and not all(weights):
        raise CorewiseError("nodes gives only some hosts a weight. Weights are relative, so give each one.")
    return RankLayout(tuple(map(HostSlots, hosts, counts, weights if all(weights) else counts)))


def _entries(nodes: object) -> list[tuple[str, int, float]]:
    """Zero stands for a number that was left out."""
    texts = nodes.split(",") if isinstance(nodes, str) else nodes
    if not isinstance(texts, Sequence) or not 0 < len(texts) <= MAX_RANKS:
        raise check.invalid("nodes", nodes, _SPELLING)
    entries = []
    for text in texts:
        match = _NODE.fullmatch(text.strip()) if isinstance(text, str) else None
        if not match or (match[3] and not float(match[3])):
            raise check.invalid("nodes", nodes, _SPELLING)
        entries.append((match[1], int(match[2] or 0), float(match[3] or 0)))
    return entries


def _counts(stated: Sequence[int], total: int | None) -> list[int]:
    """Hosts that state no count divide the rest of the ranks evenly."""
    from corewise._models.graph.sharding import apportion  # which loads NumPy

    free = stated.count(0)
    rest = free if total is None else total - sum(stated)
    if rest < free or (rest and not free):
        raise CorewiseError(
            f"ranks is {total}, but nodes holds {'at least ' * bool(free)}{sum(stated) + free}. "
            "Leave ranks out, or make them agree."
        )
    even = map(len, apportion(rest, [1] * free))
    return [count or next(even) for count in stated]
