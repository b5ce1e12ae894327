"""The engine: its core takes one step at a time, and its thread feeds the core requests from any other."""

import logging
import os
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from itertools import islice
from time import monotonic, perf_counter
from typing import Any, NamedTuple, TypeVar

from corewise._engine.drafting import DraftModel
from corewise._engine.images import ImageEncoder, overlapping
from corewise._engine.pages import PagePool
from corewise._engine.profile import Profile
from corewise._engine.request import Request
from corewise._engine.runner import ModelRunner
from corewise._engine.sampling import SampleRequest
from corewise._engine.scheduler import BatchLimits, DecodeCostModel, PrefillChunker, Scheduler
from corewise._engine.speculation import Speculator
from corewise._errors import CorewiseError, EngineError
from corewise._models.graph import SequenceChunk
from corewise._models.graph.batch import ImageRows

T = TypeVar("T")

_log = logging.getLogger("corewise")

_TOWER_TURN_S = 0.25
"""How long a vision tower runs before the engine looks for new and cancelled requests."""


class _StepEntry(NamedTuple):
    """A request's part in a step. Its rows of logits are first the prompt's, then one for each draw."""

    request: Request
    length: int
    """How many of its pending tokens the step computes."""
    drafts: list[int]
    first_row: int
    first_draw: int
    prompt_rows: int
    draws: list[SampleRequest]
    images: Sequence[ImageRows]

    def chunk(self, pool: PagePool) -> SequenceChunk:
        request, start = self.request, self.request.num_computed_tokens
        tokens = request.tokens[start : start + self.length] + self.drafts
        chunk = pool.chunk(request, tokens, self.prompt_rows + len(self.draws))
        if not request.images:
            return chunk
        savings = sum(image.grid.rope_savings for image in request.images if image.stop <= start)
        return chunk._replace(images=self.images, rope_savings=savings)


class EngineCore:
    """One step: schedule, draft, run the model, and give each request the tokens that it sampled."""

    def __init__(
        self,
        runner: ModelRunner,
        draft: DraftModel | None = None,
        *,
        limits: BatchLimits,
        speculate: str | int,
    ) -> None:
        self.runner, self._draft = runner, draft
        self.scheduler: Scheduler[Request] = Scheduler(runner.pool, limits)
        self.profile: Profile | None = None
        self.images, self._cost = ImageEncoder(), DecodeCostModel()
        self._chunker = PrefillChunker(self._cost, runner.attention_breakeven_len, runner.paging.windows)
        self._speculator = None
        if speculate != "off":
            self._speculator = Speculator(
                speculate if isinstance(speculate, int) else None, self._cost, draft
            )

    def cancel(self, request: Request) -> None:
        if not request.closed:
            request.finish_reason = "cancelled"
            self._retire(request)
            request.report()

    def step(self) -> None:
        began, draft_began, profile = perf_counter(), self._draft_s(), self.profile
        streams = sum(request.spec.streams and request.pending == 1 for request in self.scheduler.running)
        scheduled = self.scheduler.schedule(self._chunker.token_budget(streams) if streams else None)
        scheduled, images = self._with_images(scheduled, streams)
        if not (entries := self._entries(scheduled, images)):
            return
        chunks = [entry.chunk(self.runner.pool) for entry in entries]
        draws = [draw for entry in entries for draw in entry.draws]
        start = perf_counter()
        drawn = iter(self.runner.step(chunks, draws, timed=profile is not None))
        model_s = perf_counter() - start
        if prefills := any(entry.length > 1 for entry in entries):
            self._chunker.observe([(chunk.position, len(chunk.tokens)) for chunk in chunks], model_s)
        else:
            self._cost.observe(sum(len(chunk.tokens) for chunk in chunks), model_s)
        row = 0
        for entry, chunk in zip(entries, chunks, strict=True):
            request, tokens = entry.request, [next(drawn) for _ in entry.draws]
            with self._isolating_errors(request):
                self._commit(entry, tokens)
            if self._draft and not request.closed and request.remaining > 1:
                self._draft.follow(request, row, request.num_computed_tokens - chunk.position)
            row += len(chunk.tokens)
        if profile and self.runner.times:
            spent = {"step_s": perf_counter() - began, "draft_s": self._draft_s() - draft_began}
            profile._record(
                "prefill" if prefills else "decode", chunks, self.runner.work, self.runner.times, **spent
            )

    def _draft_s(self) -> float:
        return self._draft.runner.native_s if self._draft else 0.0

    def _with_images(
        self, scheduled: list[tuple[Request, int]], streams: int
    ) -> tuple[list[tuple[Request, int]], dict[Request, list[ImageRows]]]:
        """Gives the tower its turn. A chunk whose images are not ready waits, with all after it."""
        deadline = perf_counter() + (self._chunker.gap_s(streams) if streams else _TOWER_TURN_S)
        ready, images = [], {}
        for request, count in scheduled:
            start = request.num_computed_tokens
            if spans := overlapping(request.images, start, start + count):
                with self._isolating_errors(request):
                    if (rows := self.images.rows(request.namespace, spans, deadline)) is None:
                        break
                    images[request] = rows
            if not request.closed:
                ready.append((request, count))
        return ready, images

    def _entries(
        self, scheduled: list[tuple[Request, int]], images: Mapping[Request, Sequence[ImageRows]]
    ) -> list[_StepEntry]:
        proposals = self._propose(scheduled)
        entries, row, draw = [], 0, 0
        for request, count in scheduled:
            end = request.num_computed_tokens + count
            samples = end == len(request.tokens) and request.remaining > 0
            prompt_rows = max(0, end - request.first_logit - samples)
            drafts = proposals.get(request, [])[: self.runner.pool.room_in_stage(request)]
            if drafts and not self.runner.pool.grow(request, end + len(drafts)):
                drafts = []
            with self._isolating_errors(request):
                draws = list(request.draws(row + prompt_rows, drafts)) if samples else []
                drafts = drafts[: len(draws) - 1]
                entries.append(
                    _StepEntry(request, count, drafts, row, draw, prompt_rows, draws, images.get(request, ()))
                )
                row, draw = row + prompt_rows + len(draws), draw + len(draws)
        return entries

    def _propose(self, scheduled: list[tuple[Request, int]]) -> dict[Request, list[int]]:
        decoding = [request for request, _ in scheduled if request.pending == 1 and request.generated]
        if not self._speculator or not decoding:
            return {}
        room = self.scheduler.limits.max_tokens - sum(count for _, count in scheduled)
        return self._speculator.propose(decoding, room, beside_prompts=len(decoding) < len(scheduled))

    def _commit(self, entry: _StepEntry, drawn: list[int]) -> None:
        request, logits = entry.request, self.runner.logits[entry.first_row :]
        for row in range(entry.prompt_rows):
            request.observe_prompt(request.first_logit + row, logits[row])
        ends_prompt = 0 < len(request.spec.prompt) - request.num_computed_tokens <= entry.length
        kept = request.accept(drawn, entry.drafts, logits[entry.prompt_rows :]) if drawn else 0
        self.scheduler.advance(request, entry.length + max(kept - 1, 0))
        if not request.pending:  # nothing was to be generated
            request.finish_reason = "length"
        if self._speculator and kept:
            self._speculator.observe(
                request, kept, entry.drafts, lambda depth: self.runner.top_tokens(entry.first_draw + depth)
            )
        if request.finish_reason:
            self._retire(request)
        else:
            self.runner.pool.publish(request, partial=ends_prompt)
        request.report()

    def _retire(self, request: Request) -> None:
        self.scheduler.remove(request)
        if self._speculator:
            self._speculator.forget(request)

    @contextmanager
    def _isolating_errors(self, request: Request) -> Iterator[None]:
        """A grammar that cannot go on, or logits that cannot be drawn from, end one request and no other."""
        try:
            yield
        except CorewiseError as error:
            self._retire(request)
            request.fail(error)


class EngineLoad(NamedTuple):
    running: int
    waiting: int
    kv_share: float
    """The share of KV pages that running sequences hold. Cached prefixes can be evicted, so do not count."""
    preemptions: int


class Engine:
    """Only its own thread touches the scheduler and the kernels, so Ctrl-C in a caller harms neither."""

    def __init__(self, core: EngineCore, window_s: float, resources: ExitStack) -> None:
        """`resources` are the threads or ranks that run its kernels. They are closed after its last step."""
        self._resources = resources
        self.core, self.runner, self.scheduler = core, core.runner, core.scheduler
        self._window_s = window_s
        self._changed = threading.Condition()
        self._arrived: list[Request] = []
        self._cancelled: list[Request] = []
        self._requests: weakref.WeakSet[Request] = weakref.WeakSet()  # a crash may leave one in no list
        self._pending_calls: list[tuple[Callable[[], Any], Future[Any]]] = []
        self._closed_reason: str | None = None
        self.failure: str | None = None
        """What `fail` was told."""
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name="corewise-engine", daemon=True)
        self._thread.start()

    def check(self) -> None:
        """Raises what a request would, if the engine has failed or is closed."""
        if os.getpid() != self._pid:
            raise EngineError("An LLM's threads do not survive a fork. Create it in the child process.")
        if self._closed_reason:
            raise EngineError(self._closed_reason)

    def load(self) -> EngineLoad:
        """Read without waiting for the step, so the figures may be from different moments of it."""
        scheduler, pool = self.scheduler, self.runner.pool
        waiting = len(scheduler.waiting) + len(self._arrived)
        return EngineLoad(
            len(scheduler.running), waiting, 1 - pool.available / pool.size, scheduler.preemptions
        )

    def submit(self, requests: Collection[Request]) -> None:
        with self._inbox():
            self._arrived += requests
            self._requests.update(requests)

    def cancel(self, requests: Iterable[Request]) -> None:
        """Those that have not finished by the end of the present step end as `cancelled`."""
        if os.getpid() == self._pid:
            with self._changed:
                self._cancelled += (request for request in requests if not request.closed)
                self._changed.notify()

    def between_steps(self, function: Callable[[], T]) -> T:
        """Calls a function on the engine's thread, once the present step is over."""
        result: Future[T] = Future()
        with self._inbox():
            self._pending_calls.append((function, result))
        return result.result()

    def fail(self, error: EngineError) -> None:
        """From any thread that learns that no further step can succeed."""
        with self._changed:
            if not self._closed_reason:
                self._closed_reason = self.failure = str(error)
                self._changed.notify()

    def close(self) -> None:
        """Cancels what is unfinished and ends the threads."""
        if os.getpid() != self._pid:
            return
        with self._changed:
            self._closed_reason = self._closed_reason or "This LLM is closed. Create another."
            self._changed.notify()
        # The collector may finalize an LLM on any thread, even on one of ours that closing waits for.
        if not threading.current_thread().name.startswith("corewise-"):
            self._thread.join()

    @contextmanager
    def _inbox(self) -> Iterator[None]:
        self.check()  # after a fork, the lock may be held for ever
        with self._changed:
            self.check()
            yield
            self._changed.notify()

    def _run(self) -> None:
        self.runner.lead()
        failure = None
        try:
            while self._drain_inbox():
                if not self.scheduler.is_idle:
                    self._stamp_admissions()
                    self.core.step()
        except EngineError as error:
            self.fail(error)
        except BaseException as error:
            _log.exception("The engine has failed.")
            failure = f"The engine has failed ({type(error).__name__}: {error}). Create another LLM."
        with self._changed:
            failure = failure or self.failure
            self._closed_reason = failure or self._closed_reason
            unfinished = [request for request in self._requests if not request.closed]
        for _, result in self._pending_calls:
            result.set_exception(EngineError(self._closed_reason))
        for request in unfinished:
            if failure:
                request.fail(EngineError(failure))
            else:
                request.finish_reason = "cancelled"
                request.report()
        self._resources.close()

    def _drain_inbox(self) -> bool:
        """Waits until there is something to do. False once the engine is closed."""
        with self._changed:
            if self.scheduler.is_idle:
                self._changed.wait_for(lambda: self._arrived or self._pending_calls or self._closed_reason)
                deadline = monotonic() + self._window_s * bool(self._arrived)
                while not self._batch_is_full() and not self._closed_reason and monotonic() < deadline:
                    self._changed.wait(deadline - monotonic())
            if self._closed_reason:
                return False
            arrived, cancelled = self._arrived, self._cancelled
            self._arrived, self._cancelled = [], []
        for request in arrived:
            self.scheduler.add(request)
        for request in cancelled:
            self.core.cancel(request)
        while self._pending_calls:
            function, result = self._pending_calls[0]
            result.set_result(function())
            del self._pending_calls[0]
        return True

    def _stamp_admissions(self) -> None:
        """Stamps each request that this step could admit. The last stamp that it gets ends its `queue_s`."""
        now = perf_counter()
        for request in islice(self.scheduler.waiting, self.scheduler.limits.max_sequences):
            if request.cached_tokens is None:
                request.admitted_at = now

    def _batch_is_full(self) -> bool:
        return len(self._arrived) >= self.scheduler.limits.max_sequences
