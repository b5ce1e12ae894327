"""The caller's end of submitted requests: pieces arrive from the engine, and cancelling goes back."""

import queue
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Self, TypeAlias

from corewise._engine import Output, Piece

Deliver: TypeAlias = Callable[[int, Piece | Exception], None]
"""Takes a request's place among those submitted together, and its news."""

Submit: TypeAlias = Callable[[Deliver], tuple[int, Callable[[], None]]]
"""Starts the requests. Returns how many there are, and a function that cancels them."""


class _Receiver:
    _open = 0
    """Requests whose last piece has not been taken."""

    def _start(self, submit: Submit, deliver: Deliver) -> None:
        self._open, self._cancel = submit(deliver)

    def cancel(self) -> None:
        """Stops the work, from any thread. Unfinished samples end with a `cancelled` piece."""
        if self._open:
            self._cancel()

    def close(self) -> None:
        """Stops the work and drops what has not been read."""
        self.cancel()
        self._open = 0

    def __del__(self) -> None:
        self.cancel()

    def _take(self, news: Piece | Exception) -> Piece:
        if isinstance(news, Exception):
            raise news
        self._open -= news.finish_reason is not None
        return news


class Stream(_Receiver):
    """An iterator of pieces. Closing it, dropping it or leaving its `with` block stops the work."""

    def __init__(self, submit: Submit) -> None:
        self._news: queue.SimpleQueue[tuple[int, Piece | Exception]] = queue.SimpleQueue()
        put = self._news.put  # the engine must not hold the stream, or it could never be dropped
        self._start(submit, lambda place, news: put((place, news)))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Piece:
        if not self._open:
            raise StopIteration
        return self._receive()[1]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _receive(self) -> tuple[int, Piece]:
        try:
            place, news = self._news.get()
            return place, self._take(news)
        except BaseException:  # Ctrl-C included
            self.close()
            raise

    def _outputs(self) -> list[Output]:
        return _in_order([self._receive() for _ in range(self._open)])


class AsyncStream(_Receiver):
    """`Stream`, for `async for`. Cancelling the task that awaits it stops the work too."""

    def __init__(self, submit: Submit) -> None:
        import asyncio

        self._news: asyncio.Queue[tuple[int, Piece | Exception]] = asyncio.Queue()
        loop, put = asyncio.get_running_loop(), self._news.put_nowait

        def deliver(place: int, news: Piece | Exception) -> None:
            with suppress(RuntimeError):  # the loop has closed, and nobody is listening
                loop.call_soon_threadsafe(put, (place, news))

        self._start(submit, deliver)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Piece:
        if not self._open:
            raise StopAsyncIteration
        return (await self._receive())[1]

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    async def aclose(self) -> None:
        self.close()

    async def _receive(self) -> tuple[int, Piece]:
        try:
            place, news = await self._news.get()
            return place, self._take(news)
        except BaseException:
            self.close()
            raise

    async def _outputs(self) -> list[Output]:
        return _in_order([await self._receive() for _ in range(self._open)])


def _in_order(last_pieces: Sequence[tuple[int, Piece]]) -> list[Output]:
    """A request that does not stream has one piece, which holds its whole output."""
    return [as_output(piece) for _, piece in sorted(last_pieces, key=lambda item: item[0])]


def as_output(piece: Piece) -> Output:
    assert piece.finish_reason
    assert piece.stats
    return Output(
        text=piece.text,
        token_ids=piece.token_ids,
        finish_reason=piece.finish_reason,
        stats=piece.stats,
        logprobs=piece.logprobs,
        prompt_logprobs=piece.prompt_logprobs,
    )
