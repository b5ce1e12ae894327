"""One sample on its way through the engine: what it has produced, and whether it is done."""

from collections.abc import Callable, Iterator
from collections.abc import Sequence as Tokens
from dataclasses import dataclass
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from corewise._engine.images import ImageSpan
from corewise._engine.outputs import FinishReason, Logprob, Piece, Stats
from corewise._engine.pages import CacheNamespace
from corewise._engine.request_options import SamplingParams
from corewise._engine.sampling import SampleRequest, SamplerState
from corewise._engine.scheduler import ScheduledSequence
from corewise._errors import CorewiseError, WeightsError
from corewise._kernels import NO_TOKEN
from corewise._text import Grammar, IncrementalDetokenizer

LogitsHook = Callable[[int, NDArray[np.float32]], None]
"""Takes a position and its logits, which are valid only during the call."""


@dataclass(frozen=True, kw_only=True)
class RequestSpec:
    """A prompt and its checked options. Its `n` samples share it."""

    prompt: list[int]
    sampling: SamplingParams
    seed: int
    max_tokens: int
    """No more than the context has room for."""
    end_tokens: frozenset[int]
    namespace: CacheNamespace
    boundaries: Tokens[int] = ()
    """In a guarded namespace: the lengths at which a message or the prompt ends."""
    images: Tokens[ImageSpan] = ()
    started: float
    grammar: Grammar | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    streams: bool = False
    """Whether to deliver a piece per step, or only the last one, which then holds everything."""
    on_logits: LogitsHook | None = None
    first_logit: int
    """The first position of the prompt whose logits are wanted. Those before it may come from the cache."""


class Request(ScheduledSequence):
    def __init__(
        self,
        spec: RequestSpec,
        index: int,
        text: IncrementalDetokenizer,
        deliver: Callable[[Piece | Exception], None],
    ) -> None:
        super().__init__(
            list(spec.prompt),
            spec.namespace,
            spec.boundaries,
            images=spec.images,
            first_logit=spec.first_logit,
        )
        self.spec, self.index = spec, index
        self.sampler_state = SamplerState(spec.sampling, spec.seed, index, spec.prompt, spec.end_tokens)
        self.finish_reason: FinishReason | None = None
        self.closed = False
        """Whether the caller has had its last piece, or an error."""
        self.admitted_at = self._submitted_at = perf_counter()
        self._text, self._deliver = text, deliver
        self._matcher = spec.grammar.matcher() if spec.grammar else None
        self._first_token_at = self._last_token_at = 0.0
        self._drafted = self._accepted = 0
        self._delivered = len(spec.prompt)
        self._new_text: list[str] = []
        self._new_logprobs: list[Logprob] = []
        self._prompt_logprobs: list[Logprob | None] = [None]

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.spec.prompt)

    @property
    def remaining(self) -> int:
        return self.spec.max_tokens - self.generated

    def draws(self, first_row: int, drafts: Tokens[int]) -> Iterator[SampleRequest]:
        """A draw for the next token, and one after each draft, as far as the grammar allows the drafts."""
        position, reads = len(self.tokens), bool(self.spec.on_logits) or self.spec.logprobs is not None
        for depth in range(len(drafts) + 1):
            yield SampleRequest(
                first_row + depth, self.sampler_state, position + depth, drafts[:depth], self._mask(), reads
            )
            if self._matcher and (depth == len(drafts) or not self._matcher.try_advance(drafts[depth])):
                self._matcher.rollback(depth)
                return

    def observe_prompt(self, position: int, logits: NDArray[np.float32]) -> None:
        """Takes the logits of a position whose next token, if there is one, is already known."""
        if not np.isfinite(logits).all():
            raise WeightsError(_NOT_FINITE)
        if self.spec.on_logits:
            self.spec.on_logits(position, logits)
        if self.spec.prompt_logprobs is not None and position + 1 < len(self.tokens):
            self._prompt_logprobs.append(
                Logprob._of(logits, self.tokens[position + 1], self.spec.prompt_logprobs)
            )

    def accept(self, drawn: Tokens[int], drafts: Tokens[int], logits: NDArray[np.float32]) -> int:
        """Keeps the drawn tokens up to the first that differs from its draft. Returns how many that is."""
        self._last_token_at = perf_counter()
        self._first_token_at = self._first_token_at or self._last_token_at
        self._drafted += len(drafts)
        for depth, token in enumerate(drawn):
            self._append(token, logits[depth])
            as_drafted = depth < len(drafts) and token == drafts[depth]
            self._accepted += as_drafted
            if self.finish_reason or not as_drafted:
                break
        return depth + 1

    def report(self) -> None:
        """Hands the caller whatever is new."""
        if is_last := self.finish_reason is not None:
            self._new_text.append(self._text.flush())
        elif not self.spec.streams or self._delivered == len(self.tokens):
            return
        with_prompt = self.spec.prompt_logprobs is not None and (
            is_last or self._delivered == len(self.spec.prompt)
        )
        piece = Piece(
            text="".join(self._new_text),
            token_ids=self.tokens[self._delivered :],
            index=self.index,
            logprobs=None if self.spec.logprobs is None else self._new_logprobs,
            finish_reason="stop" if self._text.stopped else self.finish_reason,
            stats=self._stats() if is_last else None,
            stop_string=self._text.stop_string,
            prompt_logprobs=self._prompt_logprobs if with_prompt else None,
        )
        self._delivered, self._new_text, self._new_logprobs = len(self.tokens), [], []
        self._deliver(piece)
        self.closed = is_last

    def fail(self, error: Exception) -> None:
        self.closed = True
        self._deliver(error)

    def _mask(self) -> NDArray[np.int32] | None:
        return self._matcher.mask() if self._matcher else None

    def _append(self, token: int, logits: NDArray[np.float32]) -> None:
        if token == NO_TOKEN:
            raise CorewiseError(_ALL_RULED_OUT) if np.isfinite(logits).all() else WeightsError(_NOT_FINITE)
        if self.spec.on_logits:
            self.spec.on_logits(len(self.tokens) - 1, logits)
        if self.spec.logprobs is not None:
            self._new_logprobs.append(Logprob._of(logits, token, self.spec.logprobs))
        self.tokens.append(token)
        self.sampler_state.record(token)
        if self._matcher:
            self._matcher.advance(token)
        if token in self.spec.end_tokens:
            self.finish_reason = "stop"
            return
        self._new_text.append(self._text.push(token))
        if self._text.stopped or (self._matcher and self._matcher.finished):
            self.finish_reason = "stop"
        elif not self.remaining:
            self.finish_reason = "length"

    def _stats(self) -> Stats:
        decode_s = self._last_token_at - self._first_token_at
        tpot_s = decode_s / (self.generated - 1) if decode_s else None
        return Stats(
            prompt_tokens=len(self.spec.prompt),
            cached_tokens=self.cached_tokens or 0,
            generated_tokens=self.generated,
            drafted_tokens=self._drafted,
            queue_s=None if self.cached_tokens is None else self.admitted_at - self._submitted_at,
            ttft_s=self._first_token_at - self.spec.started if self.generated else None,
            tpot_s=tpot_s,
            tokens_per_s=1 / tpot_s if tpot_s else None,
            acceptance_rate=self._accepted / self._drafted if self._drafted else None,
        )


_NOT_FINITE = "The model's logits are NaN or infinite, so its weights are probably damaged. Fetch it again."
_ALL_RULED_OUT = "logit_bias and the output constraint together rule out every token. Loosen one of them."
