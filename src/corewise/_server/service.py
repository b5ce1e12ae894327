"""A loaded model as routes use it, whatever their dialect: one class of service for each kind of model."""

import time
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from contextlib import AbstractContextManager, suppress
from typing import Any, ClassVar, NamedTuple

from corewise._checkpoints.kinds import ModelKind
from corewise._engine.api.model import LoadedModel
from corewise._engine.api.prompts import EncodedPrompt
from corewise._engine.api.streams import Submit
from corewise._engine.engine import Engine, EngineLoad
from corewise._engine.request_options import picked
from corewise._errors import CorewiseError, EngineError
from corewise._runtime import system
from corewise._server.http.asgi import ApiError
from corewise._server.http.ignored import IgnoredFields
from corewise._server.http.routes import Admission
from corewise._server.metrics import ModelMetrics


class ServiceOptions(NamedTuple):
    """What a server's flags say of all its models, as JSON can hold it."""

    max_queue: int = 256
    defaults: Mapping[str, Any] | None = None
    """Sampling keywords for a request that gives none. They come before the model's own."""
    truncate: bool = False
    """Whether a text that is too long to embed or rerank is cut, for a request that does not say."""


class Service(ABC):
    """It is valid only under a lease from the `ModelPool`, which may close it afterwards."""

    kind: ClassVar[ModelKind]

    def __init__(self, name: str, context: int, metrics: ModelMetrics, admission: Admission) -> None:
        self.name, self.context, self.metrics, self._admission = name, context, metrics, admission

    @property
    def is_busy(self) -> bool:
        return self._admission.held > 0

    @property
    def failure(self) -> str | None:
        """Why `check` raises, for the operator, if the log does not say."""
        return None

    def engine_load(self) -> EngineLoad | None:
        return None

    def is_stuck(self) -> bool:
        """Whether it has requests and has done nothing for them since the last call."""
        return False

    def admitting(self, count: int) -> AbstractContextManager[None]:
        """Holds a request's slots in the queue, from before it is tokenized."""
        self.check()
        return self._admission.holding(count)

    @abstractmethod
    def check(self) -> None:
        """Raises an `EngineError` once the model is of no more use."""

    @abstractmethod
    def close(self) -> None:
        """Frees the model's memory. It may block."""


MAX_LOGPROBS = 4_000_000
"""In one answer. Each is a few Python objects until it has been sent."""


class GenerationRequest(NamedTuple):
    """A tokenized request, with the keywords of the Python API."""

    prompts: list[EncodedPrompt]
    keywords: Mapping[str, Any]
    caller: bytes
    """Only requests with the same API key and the same caller share cached prefixes."""
    n: int = 1


class GenerationService(Service):
    kind = "chat"

    def __init__(self, model: LoadedModel, name: str, metrics: ModelMetrics, options: ServiceOptions) -> None:
        capacity = model.engine.scheduler.limits.max_sequences + options.max_queue
        super().__init__(name, model.max_context, metrics, Admission(capacity, "samples"))
        self.model, self.engine, self.prompts = model, model.engine, model.prompts
        self.tokenizer, self.vocab_size = model.tokenizer, model.vocab_size
        self.defaults = options.defaults or {}
        self._liveness = EngineLiveness(self.engine, model.config.batch_window_ms / 1000)
        metrics.announce(name)
        self._warm_up()

    @property
    def failure(self) -> str | None:
        return self.engine.failure

    def engine_load(self) -> EngineLoad:
        return self.engine.load()

    def is_stuck(self) -> bool:
        return self._liveness.is_stuck()

    def check(self) -> None:
        self.engine.check()

    def close(self) -> None:
        self.model.close()

    def encode_prompts(self, given: Any, keywords: Mapping[str, Any]) -> list[EncodedPrompt]:
        return self.prompts.prompts(given, keywords, self.context)

    def encode_chat(
        self,
        messages: Any,
        tools: Any,
        keywords: Mapping[str, Any],
        ignored: IgnoredFields | None = None,
        *,
        limit: int | None = None,
    ) -> EncodedPrompt:
        """Hints that the model cannot follow are added to `ignored`. `limit` is the context by default."""
        keywords, dropped = self.prompts.followable(keywords)
        if ignored is not None:
            ignored.update(dropped)
        return self.prompts.chat(messages, tools, limit or self.context, keywords)

    def prepare(
        self, request: GenerationRequest, *, streams: bool, tenant: Hashable, started: float
    ) -> Submit:
        tenant = tenant, request.caller
        request = request._replace(keywords={**self.defaults, **picked(request.keywords, request.keywords)})
        submit = self.model.prepare(
            request.prompts, request.keywords, started=started, n=request.n, streams=streams, tenant=tenant
        )
        if (count := self._most_logprobs(request)) > MAX_LOGPROBS:
            raise ApiError(
                f"The answer could hold {count:,} log-probabilities, and the limit is {MAX_LOGPROBS:,}. "
                "Ask for fewer samples, tokens or alternatives.",
                param="logprobs",
            )
        return submit

    def _most_logprobs(self, request: GenerationRequest) -> int:
        top, limit = request.keywords.get("logprobs"), request.keywords.get("max_tokens")
        if top is None:
            return 0
        lengths = [len(prompt.tokens) for prompt in request.prompts]
        tokens = sum(
            min(self.context - length, self.context if limit is None else limit) for length in lengths
        )
        if request.keywords.get("prompt_logprobs") is not None:
            tokens += sum(lengths)
        return int(request.n * tokens * (1 + top))

    def _warm_up(self) -> None:
        """Indexing the vocabulary for a kind of grammar holds the GIL too long for a request to do it."""
        chat, tools, constraint = [{"role": "user", "content": "Hi"}], [{"name": "f"}], {"regex": "a"}
        with suppress(CorewiseError):  # whoever needs what failed will be told
            self.prompts.grammar(constraint)
            self.encode_chat(chat, None, constraint)
            self.encode_chat(chat, tools, {})


class EngineLiveness:
    """Detects a deadlock by the engine thread's CPU clock, which only Linux offers.

    It is not for ranks, whose engine sleeps while other processes compute.
    """

    def __init__(self, engine: Engine, batch_window_s: float) -> None:
        self._engine, self._window_s = engine, batch_window_s
        self._cpu_ns, self._active_at = 0, time.monotonic()
        self._clock = None
        with suppress(EngineError):  # which its next check reports
            self._clock = engine.between_steps(system.thread_cpu_clock)

    def is_stuck(self) -> bool:
        """Whether it has requests and has not run since the last call, nor is waiting for a batch to fill."""
        if self._clock is None:
            return False
        try:
            cpu_ns = self._clock()
        except OSError:  # the thread has ended
            return True
        load, now = self._engine.load(), time.monotonic()
        if cpu_ns != self._cpu_ns or not (load.running or load.waiting):
            self._cpu_ns, self._active_at = cpu_ns, now
        return now - self._active_at > self._window_s
