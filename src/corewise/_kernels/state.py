"""What every recurrent kernel shares: where its state lies, and the walk through a step's tokens.

A layer's state is cut into *tiles* that evolve independently, such as some channels of a convolution. A task
is one tile of one sequence, and takes that sequence's tokens one at a time. So a row's bits do not depend on
how the sequence was chunked, and the tile stays in L1 for the whole chunk.

Each *update* reads one state and writes another, or the same. Resuming from a snapshot and leaving one behind
therefore cost no copy. A draft token updates only the thread's scratch, and its input is logged. The next
step replays the logged rows that were accepted, so a rollback costs nothing either.
"""

from collections.abc import Iterator
from typing import Generic, NamedTuple, TypeVar

from corewise._runtime.jit import (
    CACHE_LINE,
    LANES,
    Array,
    Index,
    Value,
    dense,
    f32,
    lanes,
    loop,
    maximum,
    prefetch,
    scratch,
    select,
    when,
)
from corewise._runtime.thread_context import ThreadContext

A = TypeVar("A")

LOG_SLOTS = 8
"""How many sequences of a recurrent model can have drafts at once."""
LOG_ROWS = 16
"""The most draft tokens in a sequence's log."""

SCRATCH = -1
"""As a state: the task's own scratch. A sequence that starts from it starts from zeros."""


class StateMetadata(NamedTuple, Generic[A]):
    """A step's updates, the same for all layers. All are `i64`."""

    spans: A
    """`[sequence, (first update, update count)]`"""
    updates: A
    """`[update, (input, source state, target state)]`. An input `i < 0` is row `~i` of the log."""
    pages: A
    """`[state, page]`: the ids of the pages that hold each state."""
    logged: A
    """`[draft token, (row of the step, row of the log)]`"""
    sizes: A
    """`[2]`: the numbers of sequences and of draft tokens."""


class LayerState(NamedTuple, Generic[A]):
    memory: A
    """`f32[page, float]`: all the pages of the cache."""
    places: A
    """`i64[tile, (which of a state's pages, offset in it)]`"""
    log: A
    """`f32[LOG_SLOTS * LOG_ROWS, input channel]`"""


class Update(NamedTuple):
    """One token's effect on one tile."""

    tile: Value
    x: Array
    """The token's whole input row."""
    old: Array
    new: Array
    """May be `old` itself."""
    out: Array
    """The token's whole output row."""


def updates(
    team: ThreadContext,
    out: Array,
    x: Array,
    metadata: StateMetadata[Array],
    state: LayerState[Array],
    tile_shape: tuple[int, int],
) -> Iterator[Update]:
    """Yields the updates of this thread's tasks, in order. Afterwards, it logs the drafts' inputs."""
    own, discarded = scratch(f32, *tile_shape), scratch(f32, out.width)
    for task in team.parallel_for(metadata.sizes[0] * state.places.length):
        sequence, tile = task // state.places.length, task % state.places.length
        first, count = metadata.spans[sequence, 0], metadata.spans[sequence, 1]
        page, offset = state.places[tile, 0], state.places[tile, 1]
        with when(metadata.updates[first, 1].equals(SCRATCH)):
            for row in loop(own.length):
                for column in range(0, own.width, LANES):
                    own[row, lanes(column)] = 0.0
        for index in loop(first + count, start=first):
            row, *states = (metadata.updates[index, field] for field in range(3))
            stored = (state.memory.address(metadata.pages[maximum(each, 0), page], offset) for each in states)
            old, new = (
                dense(select(each.equals(SCRATCH), own.base, address), f32, *tile_shape)
                for each, address in zip(states, stored, strict=True)
            )
            source = dense(select(row < 0, state.log.address(-1 - row), x.address(row)), f32, x.width)
            target = dense(select(row < 0, discarded.base, out.address(row)), f32, out.width)
            yield Update(tile, source, old, new, target)

    with when(metadata.sizes[1] > 0):
        team.barrier()  # other threads may still be replaying the rows that these replace
        for index in team.parallel_for(metadata.sizes[1]):
            row, log_row = metadata.logged[index, 0], metadata.logged[index, 1]
            for start in loop(state.log.width, step=LANES):
                state.log[log_row, lanes(start)] = x[row, lanes(start)]


def prefetch_ahead(row: Array, rows: Array, start: Index, count: int) -> None:
    """Prefetches `count` floats of the second row after `row`. Rows lie too far apart for the hardware."""
    for offset in range(0, count * f32.size, CACHE_LINE):
        prefetch(row.address(start), 2 * rows.strides[0] + offset)
