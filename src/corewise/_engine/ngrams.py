"""Drafts from the context: what followed the last time that the latest tokens appeared."""

from collections.abc import Sequence
from itertools import cycle, islice
from typing import NamedTuple

MATCH_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 20)

_CODE_POINTS = 0x110000


class NgramProposal(NamedTuple):
    matched: int
    """How many of the latest tokens had appeared before, in this order."""
    tokens: list[int]


class NgramIndex:
    """Holds the tokens as the characters of a string, whose search runs in C and needs no upkeep."""

    def __init__(self) -> None:
        self._text = ""

    def propose(self, tokens: Sequence[int], depth: int) -> NgramProposal:
        """`tokens` must begin with those of the call before."""
        self._text += "".join([chr(token % _CODE_POINTS) for token in tokens[len(self._text) :]])
        matched, end = 0, len(tokens) - 1
        for length in MATCH_LENGTHS:
            start = self._text.rfind(self._text[-length:], 0, end)
            if start < 0:
                break
            matched, end = length, start + length
        # A match so near that what follows it runs into the present is a loop, which is taken to go on.
        return NgramProposal(
            matched, list(islice(cycle(tokens[end : end + depth]), depth)) if matched else []
        )
