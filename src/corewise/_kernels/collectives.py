"""Collectives as kernels, so that a step stays one native call.

Every rank has an array of the same shape, and a row keeps its place as it travels. In a shared window the
arrays are the same memory, so ranks need only wait for each other. Otherwise MPI moves the rows.
"""

from collections.abc import Callable, Iterator
from enum import IntEnum
from functools import reduce
from operator import add
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from corewise._kernels.elementwise import UnaryOps, apply_unary
from corewise._runtime import jit
from corewise._runtime.jit import (
    LANES,
    Array,
    Index,
    Value,
    i32,
    i64,
    lanes,
    loop,
    minimum,
    pointer,
    scratch,
    select,
    var,
    when,
    while_loop,
)
from corewise._runtime.thread_context import ThreadContext, kernel

A = TypeVar("A")

Route: TypeAlias = Callable[[Value, Value], tuple[Index, Index]]
"""From a sender and a receiver, the first row and the number of rows, counting through all the slots."""

FLAG_WORDS = 16
"""Counters lie two cache lines apart."""

_SPINS = 1 << 7
_YIELDS = 1 << 12
"""A few milliseconds, in which any other thread that wants the core may have it."""
_NAP_MICROSECONDS = 50


class CommField(IntEnum):
    """Addresses of C functions, and MPI's handles."""

    RANK = 0
    SCHED_YIELD = 1
    USLEEP = 2
    IALLTOALLV = 3
    TEST = 4
    COMMUNICATOR = 5
    ROW_TYPE = 6


class CommHandle(NamedTuple, Generic[A]):
    """All are `i64`. Only a shared window has the last two."""

    words: A
    arrivals: A | None = None
    """`[rank, 0]`, in the window: how many times each rank has come to a transfer."""
    turns: A | None = None
    """`[thread, 0]`: the same, as each thread of this rank counts it."""


def transfer(team: ThreadContext, link: CommHandle[Array], slots: Array, route: Route, ranks: int) -> None:
    """Every thread calls this, after a barrier. On return it may read what the route brings to its rank."""
    if link.arrivals is not None and link.turns is not None:
        _meet(team, link.words, link.arrivals, link.turns, ranks)
        return
    with when(team.index.equals(0)):
        _send(link.words, slots, route, ranks)
    team.barrier()


def _meet(team: ThreadContext, words: Array, arrivals: Array, turns: Array, ranks: int) -> None:
    """Each thread watches for itself, which saves the team a barrier."""
    turns[team.index, 0] = turn = turns[team.index, 0] + 1
    with when(team.index.equals(0)):
        jit.atomic_swap(arrivals.address(words[CommField.RANK]), turn)
    for rank in loop(ranks):
        _wait_while(lambda: jit.atomic_load(arrivals.address(rank)) < turn, words)  # noqa: B023 (traced once)


def _send(words: Array, slots: Array, route: Route, ranks: int) -> None:
    """One `MPI_Ialltoallv` serves every route: it takes a single hop, and adds nothing up in its own order.

    A handle is an `int` or a pointer, depending on the MPI. Either is passed as a whole word.
    """
    rank, functions = words[CommField.RANK], _functions(words)
    sides = scratch(i32, 2, 2, ranks)  # [out or in, counts or displacements, peer]
    for peer in loop(ranks):
        for side, (first, count) in enumerate((route(rank, peer), route(peer, rank))):
            sides[side, 0, peer] = jit.select(peer.equals(rank), 0, count).to(i32)
            sides[side, 1, peer] = var(first).to(i32)
    request, status, is_done = scratch(i64, 1), scratch(i64, 8), scratch(i32, 1)
    out, in_ = (
        (slots.base, sides.address(i, 0), sides.address(i, 1), words[CommField.ROW_TYPE]) for i in range(2)
    )
    jit.call(
        functions[CommField.IALLTOALLV],
        *out,
        *in_,
        words[CommField.COMMUNICATOR],
        request.base,
        returns_int=True,
    )

    def is_pending() -> Value:
        jit.call(functions[CommField.TEST], request.base, is_done.base, status.base, returns_int=True)
        return is_done[0].equals(0)

    _wait_while(is_pending, words)


def _functions(words: Array) -> Array:
    return words.first(len(CommField)).view(pointer)


def _wait_while(condition: Callable[[], Value], words: Array) -> None:
    """Spins, then yields, then naps: the awaited rank may need this very core."""
    tries, functions = var(0), _functions(words)
    for _ in while_loop(condition):
        jit.spin_hint()
        with when((tries >= _SPINS) & (tries < _YIELDS)):
            jit.call(functions[CommField.SCHED_YIELD], returns_int=True)
        with when(tries >= _YIELDS):
            jit.call(functions[CommField.USLEEP], jit.constant(i32, _NAP_MICROSECONDS), returns_int=True)
        tries.set(tries + 1)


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
