"""The engine's thread: takes requests from any other, and steps them together until they finish."""

import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from time import monotonic, perf_counter
from typing import Any, NamedTuple, TypeVar

from corewise._engine.costs import DecodeCost, Pacer
from corewise._engine.drafter import Drafter
from corewise._engine.profile import Profile
from corewise._engine.request import Request
from corewise._engine.runner import Runner
from corewise._engine.sampling import Draw
from corewise._engine.scheduler import Limits, Scheduler
from corewise._engine.speculation import Speculator
from corewise._errors import CorewiseError
from corewise._graph import Span

T = TypeVar("T")

_log = logging.getLogger("corewise")


class _Entry(NamedTuple):
    """A request's part in a step. Its rows of logits are first the prompt's, then one for each draw."""

    request: Request
    length: int
    """Of the pending tokens that it computes."""
    drafts: list[int]
    first_row: int
    prompt_rows: int
    draws: list[Draw]

    @property
    def span(self) -> Span:
        request, start = self.request, self.request.computed
        tokens = request.tokens[start : start + self.length] + self.drafts
        return Span(tokens, start, request.pages, self.prompt_rows + len(self.draws))


class Engine:
    """Only its own thread touches the scheduler and the kernels, so Ctrl-C in a caller harms neither."""

    def __init__(
        self,
        runner: Runner,
        draft: Runner | None = None,
        *,
        limits: Limits,
        window_s: float,
        speculate: str | int,
    ) -> None:
        self.runner, self._draft = runner, draft
        self.profile: Profile | None = None
        self.scheduler: Scheduler[Request] = Scheduler(runner.pool, limits)
        self._window_s = window_s
        self._cost = DecodeCost()
        self._pacer = Pacer(self._cost, runner.doubling_position)
        self._speculator = None
        if speculate != "off":
            drafter = Drafter(draft, runner.vocab_size) if draft else None
            self._speculator = Speculator(
                speculate if isinstance(speculate, int) else None, self._cost, drafter
            )

        self._changed = threading.Condition()
        self._arrived: list[Request] = []
        self._cancelled: list[Request] = []
        self._errands: list[tuple[Callable[[], Any], Future[Any]]] = []
        self._refusal: str | None = None
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name="corewise-engine", daemon=True)
        self._thread.start()

    def submit(self, requests: Iterable[Request]) -> None:
        with self._open():
            self._arrived += requests

    def cancel(self, requests: Iterable[Request]) -> None:
        """Those that have not finished by the end of the present step end as `cancelled`."""
        if os.getpid() == self._pid:
            with self._changed:
                self._cancelled += (request for request in requests if not request.closed)
                self._changed.notify()

    def between_steps(self, function: Callable[[], T]) -> T:
        """Calls a function on the engine's thread, once the present step is over."""
        result: Future[T] = Future()
        with self._open():
            self._errands.append((function, result))
        return result.result()

    def close(self) -> None:
        """Cancels what is unfinished and ends the threads."""
        if os.getpid() != self._pid:
            return
        with self._changed:
            self._refusal = self._refusal or "This LLM is closed. Create another."
            self._changed.notify()
        if threading.current_thread() is not self._thread:  # the collector may finalize an LLM on any thread
            self._thread.join()

    @contextmanager
    def _open(self) -> Iterator[None]:
        if os.getpid() != self._pid:
            raise CorewiseError("An LLM's threads do not survive a fork. Create it in the child process.")
        with self._changed:
            if self._refusal:
                raise CorewiseError(self._refusal)
            yield
            self._changed.notify()

    def _run(self) -> None:
        self.runner.team.pin_leader()
        failure = None
        try:
            while self._take_mail():
                if not self.scheduler.is_idle:
                    self._step()
        except BaseException as error:
            _log.exception("The engine has failed.")
            failure = f"The engine has failed ({type(error).__name__}: {error}). Create another LLM."
        with self._changed:
            self._refusal = failure or self._refusal
            unfinished = [*self.scheduler.running, *self.scheduler.waiting, *self._arrived]
        for _, result in self._errands:
            result.set_exception(CorewiseError(self._refusal))
        for request in unfinished:
            if failure:
                request.fail(CorewiseError(failure))
            else:
                request.finish_reason = "cancelled"
                request.report()
        self.runner.team.close()

    def _take_mail(self) -> bool:
        """Waits until there is something to do. False once the engine is closed."""
        with self._changed:
            if self.scheduler.is_idle:
                self._changed.wait_for(lambda: self._arrived or self._errands or self._refusal)
                deadline = monotonic() + self._window_s * bool(self._arrived)
                while not self._batch_is_full() and not self._refusal and monotonic() < deadline:
                    self._changed.wait(deadline - monotonic())
            if self._refusal:
                return False
            arrived, cancelled = self._arrived, self._cancelled
            self._arrived, self._cancelled = [], []
        for request in arrived:
            self.scheduler.add(request)
        for request in cancelled:
            if not request.closed:
                request.finish_reason = "cancelled"
                self._retire(request)
                request.report()
        while self._errands:
            function, result = self._errands[0]
            result.set_result(function())
            del self._errands[0]
        return True

    def _batch_is_full(self) -> bool:
        return len(self._arrived) >= self.scheduler.limits.max_sequences

    def _step(self) -> None:
        began, draft_began, profile = perf_counter(), self._draft_s(), self.profile
        streams = sum(request.job.streams and request.pending == 1 for request in self.scheduler.running)
        scheduled = self.scheduler.schedule(self._pacer.allowance(streams) if streams else None)
        if not (entries := self._entries(scheduled)):
            return
        spans, draws = [entry.span for entry in entries], [draw for entry in entries for draw in entry.draws]
        start = perf_counter()
        drawn = iter(self.runner.step(spans, draws, timed=profile is not None))
        if prefills := any(entry.length > 1 for entry in entries):
            self._pacer.observe([(span.position, len(span.tokens)) for span in spans], perf_counter() - start)
        else:
            self._cost.observe(sum(len(span.tokens) for span in spans), perf_counter() - start)
        for entry in entries:
            tokens = [next(drawn) for _ in entry.draws]
            with self._alone_at_fault(entry.request):
                self._commit(entry, tokens)
        if profile and self.runner.times:
            spent = {"step_s": perf_counter() - began, "draft_s": self._draft_s() - draft_began}
            profile._record(
                "prefill" if prefills else "decode", spans, self.runner.work, self.runner.times, **spent
            )

    def _draft_s(self) -> float:
        return self._draft.native_s if self._draft else 0.0

    def _entries(self, scheduled: list[tuple[Request, int]]) -> list[_Entry]:
        proposals = self._propose(scheduled)
        entries, row = [], 0
        for request, count in scheduled:
            end = request.computed + count
            samples = end == len(request.tokens) and request.remaining > 0
            prompt_rows = max(0, end - request.first_logit - samples)
            drafts = proposals.get(request, [])
            if drafts and not self.runner.pool.grow(request, end + len(drafts)):
                drafts = []
            with self._alone_at_fault(request):
                draws = list(request.draws(row + prompt_rows, drafts)) if samples else []
                entries.append(_Entry(request, count, drafts[: len(draws) - 1], row, prompt_rows, draws))
                row += prompt_rows + len(draws)
        return entries

    def _propose(self, scheduled: list[tuple[Request, int]]) -> dict[Request, list[int]]:
        decoding = [request for request, _ in scheduled if request.pending == 1 and request.generated]
        if not self._speculator or not decoding:
            return {}
        room = self.scheduler.limits.max_tokens - sum(count for _, count in scheduled)
        return self._speculator.propose(decoding, room, beside_prompts=len(decoding) < len(scheduled))

    def _commit(self, entry: _Entry, drawn: list[int]) -> None:
        request, logits = entry.request, self.runner.logits[entry.first_row :]
        for row in range(entry.prompt_rows):
            request.observe_prompt(request.first_logit + row, logits[row])
        ends_prompt = request.computed < len(request.job.prompt) <= request.computed + entry.length
        kept = request.accept(drawn, entry.drafts, logits[entry.prompt_rows :]) if drawn else 0
        self.scheduler.advance(request, entry.length + max(kept - 1, 0))
        if not request.pending:  # nothing was to be generated
            request.finish_reason = "length"
        if self._speculator and kept:
            self._speculator.observe(request, request.tokens[-kept:])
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
    def _alone_at_fault(self, request: Request) -> Iterator[None]:
        """A grammar that cannot go on, or logits that cannot be drawn from, end one request and no other."""
        try:
            yield
        except CorewiseError as error:
            self._retire(request)
            request.fail(error)
