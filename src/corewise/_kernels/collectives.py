"""All-reduce and gather as kernels, so that a tensor-parallel step stays one native call.

Every rank has an array `slots[slot, row, width]`, and a row has the same index on sender and receiver. In an
MPI shared window the arrays are the same memory, so ranks need only a barrier. Otherwise MPI moves the rows.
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
"""`(sender, receiver) -> (first row, row count)`, with rows numbered through all the slots."""

FLAG_WORDS = 16
"""Counters lie two cache lines apart."""

_SPINS = 1 << 7
_YIELDS = 1 << 12
"""A wait yields the core until this many tries, a few milliseconds, and then sleeps."""
_SLEEP_US = 50

_TASK_WIDTH = 512

_ONE_HOP_TOKENS = 8
"""Up to this many tokens, a second hop's latency costs more than the bytes that it saves."""


class CommField(IntEnum):
    """Indices in `CommHandle.words`: this rank, the addresses of C functions, and MPI's handles."""

    RANK = 0
    SCHED_YIELD = 1
    USLEEP = 2
    IALLTOALLV = 3
    TEST = 4
    COMMUNICATOR = 5
    ROW_TYPE = 6


class CommHandle(NamedTuple, Generic[A]):
    """A communicator as kernels see it. All are `i64`, and only a shared window has the last two."""

    words: A
    arrivals: A | None = None
    """`[rank, 0]`, in the window: how many barriers each rank has reached."""
    epochs: A | None = None
    """`[thread, 0]`: how many barriers each thread of this rank has reached."""


@kernel
def all_reduce(
    team: ThreadContext,
    out: Array,
    slots: Array,
    comm: CommHandle[Array],
    count: Array,
    residual: Array | None,
    *,
    ranks: int,
    unary_ops: UnaryOps,
) -> None:
    """`out[token] = unary_ops(Σ slots[rank, token]) + residual[token]`, over the ranks in order.

    With few tokens, every rank receives every term. With many, it is a reduce-scatter into the last slot and
    an all-gather, so that a rank's traffic does not grow with the number of ranks. Both give the same bits.
    """
    tokens, capacity = count[0], slots.item_shape[0]

    def finish(terms: range) -> None:
        for token, start in _parallel_vectors(team, 0, tokens, out.width):
            place = token, lanes(start)
            result = apply_unary(unary_ops, _sum_slots(slots, terms, token, start))
            out[place] = result if residual is None else result + residual[place]

    def token_range(rank: Value, slot: Index) -> tuple[Value, Value]:
        first = rank * tokens // ranks
        return slot * capacity + first, (rank + 1) * tokens // ranks - first

    def all_tokens(sender: Value, _: Value) -> tuple[Value, Value]:
        return sender * capacity, tokens

    is_two_hop = var(tokens > (_ONE_HOP_TOKENS if ranks > 2 else capacity))
    with when((tokens > 0) & ~is_two_hop):
        _transfer(team, comm, slots, all_tokens, ranks)
        finish(range(ranks))
    if ranks > 2:
        with when(is_two_hop.get()):
            team.barrier()  # only one `parallel_for` is allowed between barriers
            _transfer(team, comm, slots, lambda sender, receiver: token_range(receiver, sender), ranks)
            for token, start in _parallel_vectors(
                team, *token_range(comm.words[CommField.RANK], 0), out.width
            ):
                slots[ranks, token, lanes(start)] = _sum_slots(slots, range(ranks), token, start)
            team.barrier()
            _transfer(team, comm, slots, lambda sender, _: token_range(sender, ranks), ranks)
            finish(range(ranks, ranks + 1))


@kernel
def gather(team: ThreadContext, slots: Array, comm: CommHandle[Array], count: Array, *, ranks: int) -> None:
    """Brings the first `count[0]` rows of every rank's slot to rank 0."""

    def route(sender: Value, receiver: Value) -> tuple[Value, Value]:
        return sender * slots.item_shape[0], select(receiver.equals(0), count[0], 0)

    with when(count[0] > 0):
        _transfer(team, comm, slots, route, ranks)


def _sum_slots(slots: Array, terms: range, token: Value, start: Value) -> Value:
    return reduce(add, (slots[term, token, lanes(start)] for term in terms))


def _parallel_vectors(
    team: ThreadContext, first: Index, tokens: Value, width: int
) -> Iterator[tuple[Value, Value]]:
    """Yields this thread's `(token, column)` vectors. Rows are split, so that even one token is parallel."""
    parts = -(-width // _TASK_WIDTH)
    for task in team.parallel_for(tokens * parts):
        begin = task % parts * _TASK_WIDTH
        for start in loop(minimum(begin + _TASK_WIDTH, width), start=begin, step=LANES):
            yield first + task // parts, start


def _transfer(team: ThreadContext, comm: CommHandle[Array], slots: Array, route: Route, ranks: int) -> None:
    """Every thread calls this, after a team barrier. On return, the rows routed to this rank are readable."""
    if comm.arrivals is not None and comm.epochs is not None:
        _shared_barrier(team, comm.words, comm.arrivals, comm.epochs, ranks)
        return
    with when(team.index.equals(0)):
        _alltoallv(comm.words, slots, route, ranks)
    team.barrier()


def _shared_barrier(team: ThreadContext, words: Array, arrivals: Array, epochs: Array, ranks: int) -> None:
    """A barrier across ranks. Every thread polls the counters itself, which saves a team barrier."""
    epochs[team.index, 0] = epoch = epochs[team.index, 0] + 1
    with when(team.index.equals(0)):
        jit.atomic_swap(arrivals.address(words[CommField.RANK]), epoch)
    for rank in loop(ranks):
        _wait_while(lambda: jit.atomic_load(arrivals.address(rank)) < epoch, words)  # noqa: B023 (traced once)


def _alltoallv(words: Array, slots: Array, route: Route, ranks: int) -> None:
    """One `MPI_Ialltoallv` serves every route: it takes one hop and, unlike `MPI_Allreduce`, sums nothing.

    A handle is an `int` or a pointer, depending on the MPI. Either is passed as a 64-bit word.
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
    """Spins, then yields, then sleeps: the awaited rank may need this very core."""
    tries, functions = var(0), _functions(words)
    for _ in while_loop(condition):
        jit.spin_hint()
        with when((tries >= _SPINS) & (tries < _YIELDS)):
            jit.call(functions[CommField.SCHED_YIELD], returns_int=True)
        with when(tries >= _YIELDS):
            jit.call(functions[CommField.USLEEP], jit.constant(i32, _SLEEP_US), returns_int=True)
        tries.set(tries + 1)
