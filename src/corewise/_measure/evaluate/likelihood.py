"""Log-likelihoods of many continuations, from as few tokens as can give them.

The sequences, less their last tokens, form a trie. Each node is computed once, and its logits serve every
continuation that goes through it. A *branch* is a run of nodes that one pass computes. What comes before the
branch is in the prefix cache, provided that its parent ran in an earlier step.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from heapq import heappop, heappush
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from corewise._engine.api.model import LoadedModel, ScoringPass
from corewise._engine.prefix_tree import common_length
from corewise._errors import ContextError, CorewiseError
from corewise._measure.evaluate.logits import run_passes
from corewise._measure.evaluate.metrics import log_softmax

Pair = tuple[list[int], list[int]]
"""The tokens of a context and of its continuation."""


class Likelihoods(NamedTuple):
    logprobs: list[float]
    greedy: list[bool]
    """Whether every token of the continuation was the likeliest."""
    computed_tokens: int


@dataclass(eq=False)
class Branch:
    tokens: list[int]
    start: int
    """The position at which it diverges from its parent."""
    parent: "Branch | None"
    children: list[int] = field(default_factory=list)
    targets: dict[int, list[tuple[int, int]]] = field(default_factory=partial(defaultdict, list))
    """By position, the pairs that are scored there, each with its next token."""

    @property
    def cost(self) -> int:
        return len(self.tokens) - self.start


def likelihoods(model: LoadedModel, pairs: Sequence[Pair], description: str = "Scoring") -> Likelihoods:
    for context, continuation in pairs:
        _check(model, context, continuation)
    terms: list[list[float]] = [[] for _ in pairs]
    greedy = [True] * len(pairs)

    def observe(branch: Branch, position: int, logits: NDArray[np.float32]) -> None:
        logprobs, best = log_softmax(logits), int(logits.argmax())
        for pair, token in branch.targets[position]:
            terms[pair].append(float(logprobs[token]))
            greedy[pair] &= token == best

    scheduler = model.engine.scheduler
    order = list(_spaced(branches(pairs, scheduler.pool.rope_stage), scheduler.limits.max_tokens))
    places: dict[Branch | None, int] = {branch: place for place, branch in enumerate(order)}
    passes = [ScoringPass(b.tokens, min(b.targets), partial(observe, b), places.get(b.parent)) for b in order]
    computed = run_passes(model, passes, [branch.cost for branch in order], description)
    return Likelihoods([math.fsum(each) for each in terms], greedy, computed)


def branches(pairs: Sequence[Pair], rope_stage: Callable[[int], int]) -> list[Branch]:
    """The trie, depth first. Sequences whose lengths give them different RoPE frequencies share nothing."""
    inputs = {place: (context + rest)[:-1] for place, (context, rest) in enumerate(pairs) if rest}
    found: list[Branch] = []
    owners: list[Branch] = []  # of each position of the last branch
    # The end sorts last, so a sequence follows those that extend it and needs no branch of its own.
    for place in sorted(inputs, key=lambda place: [rope_stage(len(inputs[place])), *inputs[place], math.inf]):
        tokens, (context, continuation) = inputs[place], pairs[place]
        same_stage = found and rope_stage(len(found[-1].tokens)) == rope_stage(len(tokens))
        shared = common_length(found[-1].tokens, tokens) if same_stage else 0
        if shared < len(tokens):
            if parent := owners[shared - 1] if shared else None:
                parent.children.append(len(found))
            found.append(Branch(tokens, shared, parent))
            owners[shared:] = [found[-1]] * found[-1].cost
        for position, token in enumerate(continuation, len(context) - 1):
            owners[position].targets[position].append((place, token))
    return found


def _spaced(trie: list[Branch], step_tokens: int) -> Iterator[Branch]:
    """Orders the branches with a step's worth of other tokens between each and its children.

    A child must wait for its parent's KV, and would otherwise cut the step short. Apart from that the order
    is depth first, so that a prefix is reused before it is evicted.
    """
    ready = [index for index, branch in enumerate(trie) if branch.parent is None]
    resting: deque[tuple[int, Branch]] = deque()
    clock = 0
    while ready or resting:
        if ready and not (resting and resting[0][0] <= clock):
            yield (branch := trie[heappop(ready)])
            clock += branch.cost
            resting.append((clock + step_tokens, branch))
        else:
            for child in resting.popleft()[1].children:
                heappush(ready, child)


def _check(model: LoadedModel, context: list[int], continuation: list[int]) -> None:
    if not context:
        raise CorewiseError(
            "A context has no tokens, so nothing predicts its continuation. Give it some text."
        )
    if (length := len(context) + len(continuation) - 1) > model.max_context:
        raise ContextError(
            f"An item needs a context of {length:,} tokens, and the model's holds {model.max_context:,}. "
            "Use fewer examples, or raise max_context if you have lowered it."
        )
    model.prompts.prompt(context + continuation, length + 1, room=0)
