"""Perplexity, KL divergence and top-1 agreement on a text, by the method of llama-perplexity.

The text is cut into chunks that each start from an empty context, and the second half of each is scored.
Neighbouring tokens are alike, so every standard error is of the chunks' means.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from corewise._engine.api.model import LoadedModel, ScoringPass
from corewise._errors import CorewiseError
from corewise._measure.evaluate.logits import LogitsFile, run_passes
from corewise._measure.evaluate.metrics import Estimate, kl_divergence, log_softmax
from corewise._text import Tokenizer

Chunks = list[list[int]]

RowHook = Callable[[int, NDArray[np.float32]], None]
"""Takes a scored token's index among all scored tokens, and the logits that predict it."""

_CUT_MARGIN = 1024
"""Extra tokens to encode, since truncating a text may change its last few."""


class TextMetrics(NamedTuple):
    """All but the perplexity compare with a reference, and are None without one."""

    perplexity: Estimate
    perplexity_change: Estimate | None = None
    """As a share of the reference's, paired chunk by chunk."""
    kl: Estimate | None = None
    top1_agreement: Estimate | None = None


class ReferenceLogits(NamedTuple):
    logits: LogitsFile
    losses: NDArray[np.float64]

    @property
    def metrics(self) -> TextMetrics:
        return TextMetrics(_by_chunk(self.losses).exp())


def scored_positions(context: int) -> range:
    """The positions of a chunk whose logits are scored against the next token."""
    return range(context // 2, context - 1)


def cut_chunks(tokenizer: Tokenizer, text: str, name: str, context: int, limit: int | None) -> Chunks:
    """The first `limit` whole chunks. If the model expects a BOS, it replaces each one's first token."""
    enough = len(text) if limit is None else limit * context + _CUT_MARGIN
    characters = 5 * enough
    tokens = tokenizer.encode(text[:characters], add_special_tokens=True)
    while len(tokens) < enough and characters < len(text):
        characters *= 2
        tokens = tokenizer.encode(text[:characters], add_special_tokens=True)
    if len(tokens) < context:
        raise CorewiseError(
            f"{name} has {len(tokens) - len(tokenizer.prefix_ids):,} tokens, and a chunk takes {context:,}. "
            "Give a longer text, or lower --context."
        )
    starts, prefix = range(0, len(tokens) - context + 1, context)[:limit], tokenizer.prefix_ids
    return [(prefix + tokens[start + len(prefix) : start + context])[:context] for start in starts]


def record_reference(
    model: LoadedModel, chunks: Chunks, file: LogitsFile, description: str
) -> ReferenceLogits:
    return ReferenceLogits(file, _losses(model, chunks, file.__setitem__, description))


def measure(
    model: LoadedModel, chunks: Chunks, reference: ReferenceLogits | None, description: str
) -> TextMetrics:
    if reference is None:
        return TextMetrics(_by_chunk(_losses(model, chunks, lambda *_: None, description)).exp())
    kl, agrees = np.empty_like(reference.losses), np.empty_like(reference.losses)

    def compare(row: int, logits: NDArray[np.float32]) -> None:
        exact = reference.logits[row]
        kl.flat[row], agrees.flat[row] = kl_divergence(exact, logits), exact.argmax() == logits.argmax()

    losses = _losses(model, chunks, compare, description)
    ratio = _by_chunk(losses - reference.losses).exp()
    change = ratio._replace(value=ratio.value - 1)
    return TextMetrics(_by_chunk(losses).exp(), change, _by_chunk(kl), _by_chunk(agrees))


def _losses(model: LoadedModel, chunks: Chunks, on_row: RowHook, description: str) -> NDArray[np.float64]:
    """`[chunks, scored positions]` negative log-likelihoods."""
    scored = scored_positions(len(chunks[0]))
    losses = np.empty((len(chunks), len(scored)))

    def observe(index: int, position: int, logits: NDArray[np.float32]) -> None:
        row = index * len(scored) + position - scored.start
        losses.flat[row] = -log_softmax(logits)[chunks[index][position + 1]]
        on_row(row, logits)

    passes = []
    for index, chunk in enumerate(chunks):
        tokens = model.prompts.prompt(chunk, model.max_context, room=0).tokens
        passes.append(ScoringPass(tokens[:-1], scored.start, partial(observe, index)))
    run_passes(model, passes, [1] * len(passes), description)
    return losses


def _by_chunk(values: NDArray[np.float64]) -> Estimate:
    return Estimate.mean(values.mean(axis=1))
