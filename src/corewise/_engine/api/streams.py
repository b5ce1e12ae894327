"""The caller's end of submitted requests: pieces arrive from the engine, and cancelling goes back."""

import os
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from typing import Self, TypeAlias

from corewise._engine.outputs import Output, Piece
from corewise._errors import CorewiseError, EngineError

Deliver: TypeAlias = Callable[[int, Piece | Exception], None]
"""Takes a request's index among those submitted together, and its next piece or its error."""

Started: TypeAlias = tuple[int, Callable[[], None]]
"""How many requests there are, and a function that cancels them."""

Submit: TypeAlias = Callable[[Deliver], Started]


class _Receiver:
    _open = 0
    """Requests whose last piece has not been taken."""
    _cancel: Callable[[], None]

    def __init__(self) -> None:
        self._pid, self._closed = os.getpid(), False

    def cancel(self) -> None:
        """Stops the work, from any thread. Unfinished samples end with a `cancelled` piece."""
        if self._has_more:
            self._cancel()

    def close(self) -> None:
        """Stops the work and drops what has not been read."""
        self.cancel()
        self._closed = True

    def __del__(self) -> None:
        self.cancel()

    @property
    def _has_more(self) -> bool:
        return self._open > 0 and not self._closed

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise EngineError("A stream does not survive a fork. Read it in the process that opened it.")

    def _take(self, update: Piece | Exception) -> Piece:
        if isinstance(update, Exception):
            raise update
        self._open -= update.finish_reason is not None
        return update

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:  # Ctrl-C and a cancelled task included
            self.close()
            raise


class Stream(_Receiver):
    """An iterator of pieces. Closing it, dropping it or leaving its `with` block stops the work.

    Several threads may read it. Each piece goes to one of them.
    """

    def __init__(self, submit: Submit) -> None:
        super().__init__()
        self._reading = threading.Lock()  # or a second reader would wait for a piece after the last
        self._updates: queue.SimpleQueue[tuple[int, Piece | Exception]] = queue.SimpleQueue()
        put = self._updates.put  # the engine must not hold the stream, or it could never be dropped
        self._open, self._cancel = submit(lambda index, update: put((index, update)))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Piece:
        self._check_process()
        with self._reading:
            if not self._has_more:
                raise StopIteration
            return self._receive()[1]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _receive(self) -> tuple[int, Piece]:
        with self._closing_on_error():
            index, update = self._next_update()
            return index, self._take(update)

    def _gather(self, take: Deliver) -> None:
        """For requests that do not stream: each has one piece, which holds its whole output, or an error."""
        with self._closing_on_error():
            while self._has_more:
                index, end = self._next_update()
                self._open -= 1
                take(index, end)

    def _outputs(self) -> list[Output]:
        ends = sorted((self._receive() for _ in range(self._open)), key=lambda end: end[0])
        return [as_output(piece) for _, piece in ends]

    def _next_update(self) -> tuple[int, Piece | Exception]:
        """Wakes now and then, since on Windows Ctrl-C does not interrupt a wait."""
        while True:
            with suppress(queue.Empty):
                return self._updates.get(timeout=0.2)


class AsyncStream(_Receiver):
    """`Stream`, for `async for`. Cancelling the task that awaits it stops the work too."""

    def __init__(self, prepare: Callable[[], Submit]) -> None:
        """Tokenizing or compiling a grammar would hold up the event loop, so a thread calls `prepare`."""
        import asyncio

        from corewise._engine.api.relay import relayed

        super().__init__()
        self._loop, self._reading = asyncio.get_running_loop(), asyncio.Lock()
        self._updates: asyncio.Queue[tuple[int, Piece | Exception]] = asyncio.Queue()
        deliver = relayed(self._updates.put_nowait)
        started: Future[Started] = Future()
        started.set_running_or_notify_cancel()  # a thread cannot be stopped, so `_cancel` waits for it
        self._starting: Future[Started] | None = started
        self._open, self._cancel = 1, partial(started.add_done_callback, _cancel_started)
        self._loop.run_in_executor(None, _start, started, prepare, deliver)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Piece:
        await self._started()
        async with self._reading:
            if not self._has_more:
                raise StopAsyncIteration
            return (await self._receive())[1]

    async def __aenter__(self) -> Self:
        await self._started()
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    async def aclose(self) -> None:
        self.close()

    async def _started(self) -> None:
        """Waits until the requests are submitted, and raises what was wrong with them."""
        import asyncio

        self._check_process()
        if asyncio.get_running_loop() is not self._loop:
            raise CorewiseError(
                "This stream belongs to another event loop. Read it in the one that opened it."
            )
        if self._starting and self._has_more:
            with self._closing_on_error():
                count, _ = await asyncio.wrap_future(self._starting)
            if self._starting:
                self._starting, self._open = None, count

    async def _receive(self) -> tuple[int, Piece]:
        with self._closing_on_error():
            index, update = await self._updates.get()
            return index, self._take(update)

    async def _receive_all(self) -> list[tuple[int, Piece]]:
        """At least one piece, and any others that have arrived. Empty once the last has been taken."""
        pieces = [await self._receive()] if self._has_more else []
        while self._has_more and not self._updates.empty():
            pieces.append(await self._receive())
        return pieces

    async def _gather(self, take: Deliver) -> None:
        with self._closing_on_error():
            while self._has_more:
                index, end = await self._updates.get()
                self._open -= 1
                take(index, end)


def _start(started: Future[Started], prepare: Callable[[], Submit], deliver: Deliver) -> None:
    try:
        started.set_result(prepare()(deliver))
    except BaseException as error:
        started.set_exception(error)


def _cancel_started(started: Future[Started]) -> None:
    if not started.exception():
        started.result()[1]()


def as_output(piece: Piece) -> Output:
    assert piece.finish_reason
    assert piece.stats
    return Output(
        text=piece.text,
        reasoning=piece.reasoning,
        tool_calls=piece.tool_calls,
        token_ids=piece.token_ids,
        finish_reason=piece.finish_reason,
        stats=piece.stats,
        logprobs=piece.logprobs,
        prompt_logprobs=piece.prompt_logprobs,
    )
