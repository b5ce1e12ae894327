"""A budget for reasoning. Once it is spent, the token mask allows only the text that closes the block.

The mask depends on nothing but the tokens so far, so batching, preemption and drafts cannot change it.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from corewise._text.masks import TokenTrie
from corewise._text.tokenizer import Tokenizer


class ReasoningBudget(NamedTuple):
    tokens: int
    open: bytes
    """The tag with which a reply may begin to reason. Empty if the prompt has written it."""
    ends: tuple[bytes, ...]
    """The markers at which the reasoning is over."""
    closing: bytes
    """What is forced: the closing tag, after any whitespace that the model was trained to put there."""


class _Progress(NamedTuple):
    spent: int | None
    """Tokens since the opening tag, or None before it."""
    tail: bytes = b""
    """Enough of the latest text to find a marker that spans tokens."""


class BudgetTracker:
    """One sequence's use of its budget, with rollback."""

    def __init__(self, budget: ReasoningBudget, tokenizer: Tokenizer, trie: TokenTrie) -> None:
        self._budget, self._tokenizer, self._trie = budget, tokenizer, trie
        self._tail_bytes = max(map(len, (*budget.ends, budget.closing)))
        self._history: list[_Progress | None] = [_Progress(None if budget.open else 0)]  # None: it is over

    def advance(self, token: int) -> None:
        progress = self._history[-1]
        self._history.append(progress and self._after(progress, self._tokenizer.token_bytes(token)))

    def rollback(self, count: int) -> None:
        del self._history[len(self._history) - count :]

    def restrict(self, mask: NDArray[np.int32]) -> NDArray[np.int32]:
        progress, closing = self._history[-1], self._budget.closing
        if progress is None or progress.spent is None or progress.spent < self._budget.tokens:
            return mask
        rests = (  # the model, or an earlier mask, may have begun the tag
            text[written:]
            for written in reversed(range(len(closing)))
            for text in (closing, closing.lstrip())
            if progress.tail.endswith(text[:written])
        )
        word, bit = divmod(self._trie.native.tokenize_bytes(next(rests))[0], 32)
        forced = np.zeros_like(mask)
        forced.view(np.uint32)[word] = mask.view(np.uint32)[word] & np.uint32(1 << bit)
        return forced if forced[word] else mask  # a character that is half written must be finished first

    def _after(self, progress: _Progress, data: bytes) -> _Progress | None:
        text, opening = progress.tail + data, self._budget.open
        if progress.spent is None:
            text = text.lstrip(b" \t\r\n")
            if not text.startswith(opening):
                return _Progress(None, text) if opening.startswith(text) else None
            text = text.removeprefix(opening)
        if any(end in text for end in self._budget.ends):
            return None
        return _Progress(0 if progress.spent is None else progress.spent + 1, text[-self._tail_bytes :])
