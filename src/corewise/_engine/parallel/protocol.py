"""What the driver and the ranks say to each other. A message is a list of buffers."""

import select
import socket
import struct
from collections.abc import Sequence
from itertools import accumulate, chain, islice, pairwise
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from corewise._models.graph import Batch, SequenceChunk

Bytes: TypeAlias = NDArray[np.uint8]

_LENGTH = struct.Struct("<I")


def pack(parts: Sequence[bytes | NDArray[Any]]) -> bytes:
    """Their number, their lengths, and themselves."""
    data = [part if isinstance(part, bytes) else part.tobytes() for part in parts]
    return b"".join([struct.pack(f"<{len(data) + 1}I", len(data), *map(len, data)), *data])


def unpack(message: Bytes) -> list[Bytes]:
    (count,) = _LENGTH.unpack_from(message.data)
    ends = accumulate(struct.unpack_from(f"<{count}I", message.data, 4), initial=4 * (count + 1))
    return [message[start:end] for start, end in pairwise(ends)]


class Channel:
    """Between the driver and rank 0. Raises `OSError` once the other has gone."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        connection.settimeout(None)  # a script's `setdefaulttimeout` would cut short a load, or an idle hour

    def send(self, message: bytes, rows: Sequence[NDArray[Any]] = ()) -> None:
        """The `rows` follow the message uncopied, for `fill` to take."""
        self.connection.sendall(_LENGTH.pack(len(message)) + message)
        for row in rows:
            self.connection.sendall(row.data)

    def receive(self) -> Bytes:
        (length,) = _LENGTH.unpack(self.fill(np.empty(_LENGTH.size, np.uint8)).data)
        return self.fill(np.empty(length, np.uint8))

    def fill(self, array: NDArray[Any]) -> NDArray[Any]:
        unfilled = array.view(np.uint8).data
        while unfilled:
            if not (count := self.connection.recv_into(unfilled)):
                raise ConnectionResetError
            unfilled = unfilled[count:]
        return array


def wait_for_hangup(connection: socket.socket) -> None:
    """Reads nothing, so another thread may go on using it."""
    watcher = select.poll()
    watcher.register(connection, select.POLLHUP)
    watcher.poll()


class StepMessage(NamedTuple):
    """One step, as the driver sends it. Its sampling arrays travel beside it."""

    model: int
    """0 for the target, 1 for the draft."""
    timed: bool
    batch: Batch
    copies: Sequence[Sequence[int]]
    """KV pages to copy first, as `(source, destination)`."""
    shortlists: Sequence[Sequence[int]]
    """`(draw, first entry, end entry)` for each draw that needs only every rank's top k."""
    whole_rows: Sequence[int]
    """The rows of logits that rank 0 needs in full."""
    wanted_rows: Sequence[int]
    """Those of `whole_rows` that go on to the driver."""

    def encode(self) -> NDArray[np.int32]:
        """A few numbers, and then lists, each after its length."""
        lists = [[*chain(*self.copies)], [*chain(*self.shortlists)], self.whole_rows, self.wanted_rows]
        words = [self.model, self.timed, len(self.batch)]
        for chunk in self.batch:
            words += chunk.position, chunk.logit_rows, chunk.rope_stage
            lists += chunk.tokens, chunk.block_table
        for each in lists:
            words += len(each), *each
        return np.array(words, np.int32)

    @classmethod
    def decode(cls, data: Bytes) -> Self:
        words = iter(data.view(np.int32).tolist())

        def following() -> list[int]:
            return list(islice(words, next(words)))

        model, timed, chunks = islice(words, 3)
        places = [tuple(islice(words, 3)) for _ in range(chunks)]
        copies, shortlists, whole, wanted = (following() for _ in range(4))
        batch = [
            SequenceChunk(following(), position, following(), rows, stage) for position, rows, stage in places
        ]
        return cls(model, bool(timed), batch, _rows(copies, 2), _rows(shortlists, 3), whole, wanted)

    def check(self, *, draws: int, entries: int, rows: int) -> None:
        """Kernels trust these numbers. The batch and the draws are checked where they are filled in."""
        if not all(0 <= draw < draws and 0 <= first < end <= entries for draw, first, end in self.shortlists):
            raise AssertionError("a shortlist is out of range")
        if not all(0 <= row < rows for row in self.whole_rows):
            raise AssertionError("a row of logits is out of range")


def _rows(words: list[int], width: int) -> list[list[int]]:
    return [words[start : start + width] for start in range(0, len(words), width)]
