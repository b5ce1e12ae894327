"""Collectives as kernels, so that a step stays one native call."""

from collections.abc import Iterator
from functools import reduce
from operator import add

from corewise._jit import LANES, Array, Index, Value, lanes, loop, minimum, select, var, when
from corewise._kernels.activations import UnaryOps, apply_unary
from corewise._kernels.links import CommField, CommHandle, transfer
from corewise._runtime import ThreadContext, kernel

_TASK_WIDTH = 512

_ONE_HOP_TOKENS = 8
"""Up to this many, a second wait costs more than the bytes that it saves."""


@kernel
def all_reduce(
    team: ThreadContext,
    out: Array,
    slots: Array,
    link: CommHandle[Array],
    count: Array,
    residual: Array | None,
    *,
    ranks: int,
    senders: int,
    unary_ops: UnaryOps,
) -> None:
    """`out[token] = effects(Σ slots[rank, token]) + residual[token]`, over the first `senders` in order.

    With few tokens, every rank fetches every term. With many, each sums a stretch of the tokens into a last
    slot and the sums go round, so that a rank's traffic does not grow with their number. The bits are equal.
    """
    tokens, capacity = count[0], slots.item_shape[0]

    def finish(terms: range) -> None:
        for token, start in _vectors(team, 0, tokens, out.width):
            place, result = (token, lanes(start)), apply_unary(unary_ops, _total(slots, terms, token, start))
            out[place] = result if residual is None else result + residual[place]

    def stretch(rank: Value, slot: Index) -> tuple[Value, Value]:
        first = rank * tokens // ranks
        return slot * capacity + first, (rank + 1) * tokens // ranks - first

    def everything(sender: Value, _: Value) -> tuple[Value, Value]:
        return sender * capacity, select(sender < senders, tokens, 0)

    is_many = var(tokens > (_ONE_HOP_TOKENS if senders > 2 else capacity))
    with when((tokens > 0) & ~is_many):
        transfer(team, link, slots, everything, ranks)
        finish(range(senders))
    if senders > 2:
        with when(is_many.get()):
            team.barrier()  # there may be only one split between two
            transfer(team, link, slots, lambda sender, receiver: stretch(receiver, sender), ranks)
            for token, start in _vectors(team, *stretch(link.words[CommField.RANK], 0), out.width):
                slots[ranks, token, lanes(start)] = _total(slots, range(senders), token, start)
            team.barrier()
            transfer(team, link, slots, lambda sender, _: stretch(sender, ranks), ranks)
            finish(range(ranks, ranks + 1))


@kernel
def gather(team: ThreadContext, slots: Array, link: CommHandle[Array], count: Array, *, ranks: int) -> None:
    """Brings the first `count[0]` rows of every rank's slot to rank 0."""

    def route(sender: Value, receiver: Value) -> tuple[Value, Value]:
        return sender * slots.item_shape[0], select(receiver.equals(0), count[0], 0)

    with when(count[0] > 0):
        transfer(team, link, slots, route, ranks)


def _total(slots: Array, terms: range, token: Value, start: Value) -> Value:
    return reduce(add, (slots[term, token, lanes(start)] for term in terms))


def _vectors(team: ThreadContext, first: Index, tokens: Value, width: int) -> Iterator[tuple[Value, Value]]:
    """This thread's share of some tokens' vectors. A row is cut up, so that even one is shared."""
    parts = -(-width // _TASK_WIDTH)
    for task in team.parallel_for(tokens * parts):
        begin = task % parts * _TASK_WIDTH
        for start in loop(minimum(begin + _TASK_WIDTH, width), start=begin, step=LANES):
            yield first + task // parts, start
