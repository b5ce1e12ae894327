"""A language model as the routes see it: admission, prompts, the engine, and its metrics."""

import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from corewise._engine.api.model import LoadedModel
from corewise._engine.api.prompts import EncodedPrompt
from corewise._engine.api.streams import Submit
from corewise._engine.engine import Engine, EngineLoad
from corewise._engine.outputs import Stats
from corewise._errors import CorewiseError, EngineError
from corewise._runtime import system
from corewise._server.http.access_log import ProcessMetrics
from corewise._server.http.asgi import ApiError
from corewise._server.http.routes import Admission, check_model

ROUTES = (
    "/", "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/models", "/tokenize", "/detokenize",
)  # fmt: skip

_WAITS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500)
_STEPS_S = (0.0025, 0.005, 0.01, 0.015, 0.025, 0.035, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5)


class GenerationMetrics(ProcessMetrics):
    def __init__(self, load: Callable[[], EngineLoad]) -> None:
        super().__init__(ROUTES)
        self.registry.register(_EngineCollector(load))
        counter, histogram = self.counter, self.histogram
        self._samples = counter("samples", "Samples that have ended.", "finish_reason")
        self._prompt = counter("prompt_tokens", "Tokens of prompts that were begun.")
        self._cached = counter("cached_tokens", "Prompt tokens that came from the prefix cache.")
        self._generated = counter("generated_tokens", "Tokens that were generated.")
        self._drafted = counter("drafted_tokens", "Tokens that speculation proposed.")
        self._accepted = counter("accepted_tokens", "Drafted tokens that were kept.")
        self._queue = histogram("queue", "From reaching the engine to the prompt's first step.", _WAITS_S)
        self._ttft = histogram("ttft", "From a request's arrival to its first token.", _WAITS_S)
        self._tpot = histogram("tpot", "A sample's mean time per token after the first.", _STEPS_S)

    def observe(self, stats: Stats, finish_reason: str, *, is_first_sample: bool) -> None:
        self._samples.labels(finish_reason).inc()
        if is_first_sample and stats.queue_s is not None:  # the others share its prompt
            self._prompt.inc(stats.prompt_tokens)
            self._cached.inc(stats.cached_tokens)
        self._generated.inc(stats.generated_tokens)
        self._drafted.inc(stats.drafted_tokens)
        self._accepted.inc(round(stats.drafted_tokens * (stats.acceptance_rate or 0)))
        times = {self._queue: stats.queue_s, self._ttft: stats.ttft_s, self._tpot: stats.tpot_s}
        for histogram, seconds in times.items():
            if seconds is not None:
                histogram.observe(seconds)


class _EngineCollector(Collector):
    def __init__(self, load: Callable[[], EngineLoad]) -> None:
        self._load = load

    def collect(self) -> Iterator[Metric]:
        load = self._load()
        yield GaugeMetricFamily("corewise_running_samples", "Samples in the batch.", load.running)
        yield GaugeMetricFamily("corewise_waiting_samples", "Samples that wait to join it.", load.waiting)
        yield GaugeMetricFamily(
            "corewise_kv_usage_ratio", "KV pages that running samples hold.", load.kv_share
        )
        yield CounterMetricFamily(
            "corewise_preemptions", "Samples sent back for lack of pages.", load.preemptions
        )


class EngineWatch:
    """Not for ranks, whose engine sleeps while other processes compute. Only Linux has the thread's clock."""

    def __init__(self, engine: Engine, batch_window_s: float) -> None:
        self._engine, self._window_s = engine, batch_window_s
        self._cpu_ns, self._active_at = 0, time.monotonic()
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


MAX_LOGPROBS = 4_000_000
"""In one answer. Each is a few Python objects until it has been sent."""


class GenerationRequest(NamedTuple):
    """A request, in the terms of the Python API."""

    prompts: list[EncodedPrompt]
    keywords: Mapping[str, Any]
    caller: bytes
    """Only requests with the same API key and the same caller share cached prefixes."""
    n: int = 1


class GenerationService:
    def __init__(self, model: LoadedModel, name: str, *, max_queue: int) -> None:
        self.name, self.context, self._model = name, model.max_context, model
        self.engine, self.encoder = model.engine, model.prompts
        self.tokenizer, self.vocab_size = model.tokenizer, model.vocab_size
        self.metrics = GenerationMetrics(self.engine.load)
        self._admission = Admission(self.engine.scheduler.limits.max_sequences + max_queue, "samples")
        self._warm_up()

    def check(self) -> None:
        """Raises once the engine has failed, in words for the operator."""
        try:
            self.engine.check()
        except EngineError:
            cause = self.engine.failure or "The log has the cause."
            raise EngineError(f"The engine has failed, so this process ends. {cause}") from None

    def check_model(self, name: str | None) -> None:
        check_model(name, self.name)

    def admitting(self, samples: int) -> AbstractContextManager[None]:
        """Holds places for a request, from before it is tokenized."""
        self.engine.check()
        return self._admission.holding(samples)

    def encode_prompts(self, given: Any, keywords: Mapping[str, Any]) -> list[EncodedPrompt]:
        return self.encoder.prompts(given, keywords, self.context)

    def encode_chat(self, messages: Any, tools: Any, keywords: Mapping[str, Any]) -> EncodedPrompt:
        return self.encoder.chat(messages, tools, self.context, keywords)

    def prepare(self, order: GenerationRequest, *, streams: bool, tenant: Hashable, started: float) -> Submit:
        tenant = tenant, order.caller
        submit = self._model.prepare(
            order.prompts, order.keywords, started=started, n=order.n, streams=streams, tenant=tenant
        )
        if (count := self._most_logprobs(order)) > MAX_LOGPROBS:
            raise ApiError(
                f"The answer could hold {count:,} log-probabilities, and the limit is {MAX_LOGPROBS:,}. "
                "Ask for fewer samples, tokens or alternatives.",
                param="logprobs",
            )
        return submit

    def _most_logprobs(self, order: GenerationRequest) -> int:
        top, limit = order.keywords.get("logprobs"), order.keywords.get("max_tokens")
        if top is None:
            return 0
        lengths = [len(prompt.tokens) for prompt in order.prompts]
        tokens = sum(
            min(self.context - length, self.context if limit is None else limit) for length in lengths
        )
        if order.keywords.get("prompt_logprobs") is not None:
            tokens += sum(lengths)
        return int(order.n * tokens * (1 + top))

    def _warm_up(self) -> None:
        """Indexing the vocabulary for a kind of grammar holds the GIL too long for a request to do it."""
        chat, tools, constraint = [{"role": "user", "content": "Hi"}], [{"name": "f"}], {"regex": "a"}
        with suppress(CorewiseError):  # whoever needs what failed will be told
            self.encoder.grammar(constraint)
            self.encode_chat(chat, None, constraint)
            self.encode_chat(chat, tools, {})
