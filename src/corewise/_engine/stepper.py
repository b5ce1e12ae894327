"""One step: schedule, draft, run the model, and give each request what it drew."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import NamedTuple

from corewise._engine.costs import DecodeCostModel, PrefillChunker
from corewise._engine.drafter import DraftModel
from corewise._engine.profile import Profile
from corewise._engine.request import Request
from corewise._engine.runner import ModelRunner
from corewise._engine.sampling import SampleRequest
from corewise._engine.scheduler import BatchLimits, Scheduler
from corewise._engine.speculation import Speculator
from corewise._errors import CorewiseError
from corewise._graph import SequenceChunk


class _StepEntry(NamedTuple):
    """A request's part in a step. Its rows of logits are first the prompt's, then one for each draw."""

    request: Request
    length: int
    """Of the pending tokens that it computes."""
    drafts: list[int]
    first_row: int
    prompt_rows: int
    draws: list[SampleRequest]

    @property
    def span(self) -> SequenceChunk:
        request, start = self.request, self.request.num_computed_tokens
        tokens = request.tokens[start : start + self.length] + self.drafts
        return SequenceChunk(
            tokens, start, request.block_table, self.prompt_rows + len(self.draws), request.rope_stage
        )


class EngineCore:
    def __init__(
        self,
        runner: ModelRunner,
        draft: ModelRunner | None = None,
        *,
        limits: BatchLimits,
        speculate: str | int,
    ) -> None:
        self.runner, self._draft = runner, draft
        self.scheduler: Scheduler[Request] = Scheduler(runner.pool, limits)
        self.profile: Profile | None = None
        self._cost = DecodeCostModel()
        self._chunker = PrefillChunker(self._cost, runner.attention_breakeven_len, runner.paging.windows)
        self._speculator = None
        if speculate != "off":
            drafter = DraftModel(draft, runner.vocab_size) if draft else None
            self._speculator = Speculator(
                speculate if isinstance(speculate, int) else None, self._cost, drafter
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
        if not (entries := self._entries(scheduled)):
            return
        spans, draws = [entry.span for entry in entries], [draw for entry in entries for draw in entry.draws]
        start = perf_counter()
        drawn = iter(self.runner.step(spans, draws, timed=profile is not None))
        if prefills := any(entry.length > 1 for entry in entries):
            self._chunker.observe(
                [(span.position, len(span.tokens)) for span in spans], perf_counter() - start
            )
        else:
            self._cost.observe(sum(len(span.tokens) for span in spans), perf_counter() - start)
        for entry in entries:
            tokens = [next(drawn) for _ in entry.draws]
            with self._alone_at_fault(entry.request):
                self._commit(entry, tokens)
        if profile and self.runner.times:
            spent = {"step_s": perf_counter() - began, "draft_s": self._draft_s() - draft_began}
            work = zip(self.runner.work, self.runner.work_windows, strict=True)
            profile._record("prefill" if prefills else "decode", spans, work, self.runner.times, **spent)

    def _draft_s(self) -> float:
        return self._draft.native_s if self._draft else 0.0

    def _entries(self, scheduled: list[tuple[Request, int]]) -> list[_StepEntry]:
        proposals = self._propose(scheduled)
        entries, row = [], 0
        for request, count in scheduled:
            end = request.num_computed_tokens + count
            samples = end == len(request.tokens) and request.remaining > 0
            prompt_rows = max(0, end - request.first_logit - samples)
            drafts = proposals.get(request, [])[: self.runner.pool.room_in_stage(request)]
            if drafts and not self.runner.pool.grow(request, end + len(drafts)):
                drafts = []
            with self._alone_at_fault(request):
                draws = list(request.draws(row + prompt_rows, drafts)) if samples else []
                entries.append(_StepEntry(request, count, drafts[: len(draws) - 1], row, prompt_rows, draws))
                row += prompt_rows + len(draws)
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
        ends_prompt = (
            request.num_computed_tokens
            < len(request.spec.prompt)
            <= request.num_computed_tokens + entry.length
        )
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
