"""What a server of language models counts. Every series of a model has the label `model`."""

from collections.abc import Callable, Iterator, Mapping

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from corewise._engine.engine import EngineLoad
from corewise._engine.outputs import Stats
from corewise._server.http.access_log import ProcessMetrics

_WAIT_BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500)
_TPOT_BUCKETS_S = (0.0025, 0.005, 0.01, 0.015, 0.025, 0.035, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5)


class ModelMetrics(ProcessMetrics):
    """A model's counters outlive its stay in memory, so they never fall."""

    def __init__(self, loads: Callable[[], Mapping[str, EngineLoad]]) -> None:
        """`loads` gives those of the engines that run now, by their models' names."""
        super().__init__()
        self.registry.register(_EngineCollector(loads))
        counter, histogram = self.counter, self.histogram
        self._samples = counter("samples", "Samples that have ended.", "model", "finish_reason")
        self._prompt = counter("prompt_tokens", "Tokens of prompts that were begun.", "model")
        self._cached = counter("cached_tokens", "Prompt tokens that came from the prefix cache.", "model")
        self._generated = counter("generated_tokens", "Tokens that were generated.", "model")
        self._drafted = counter("drafted_tokens", "Tokens that speculation proposed.", "model")
        self._accepted = counter("accepted_tokens", "Drafted tokens that were kept.", "model")
        self._encoded = counter("encoded_texts", "Texts that were embedded or reranked.", "model")
        self._queue = histogram(
            "queue", "From reaching the engine to the prompt's first step.", _WAIT_BUCKETS_S, "model"
        )
        self._ttft = histogram(
            "ttft", "From a request's arrival to its first token.", _WAIT_BUCKETS_S, "model"
        )
        self._tpot = histogram(
            "tpot", "A sample's mean time per token after the first.", _TPOT_BUCKETS_S, "model"
        )

    def announce(self, model: str) -> None:
        """Its series start at zero, so that a rate counts its first request."""
        counters = self._prompt, self._cached, self._generated, self._drafted, self._accepted
        for metric in (*counters, self._queue, self._ttft, self._tpot):
            metric.labels(model)

    def observe_encoded(self, model: str, texts: int, tokens: int) -> None:
        """For an embedding model or a reranker, which has only these two series."""
        self._encoded.labels(model).inc(texts)
        self._prompt.labels(model).inc(tokens)

    def observe(self, model: str, stats: Stats, finish_reason: str, *, is_first_sample: bool) -> None:
        self._samples.labels(model, finish_reason).inc()
        if is_first_sample and stats.queue_s is not None:  # the others share its prompt
            self._prompt.labels(model).inc(stats.prompt_tokens)
            self._cached.labels(model).inc(stats.cached_tokens)
        self._generated.labels(model).inc(stats.generated_tokens)
        self._drafted.labels(model).inc(stats.drafted_tokens)
        self._accepted.labels(model).inc(round(stats.drafted_tokens * (stats.acceptance_rate or 0)))
        times = {self._queue: stats.queue_s, self._ttft: stats.ttft_s, self._tpot: stats.tpot_s}
        for histogram, seconds in times.items():
            if seconds is not None:
                histogram.labels(model).observe(seconds)


class _EngineCollector(Collector):
    def __init__(self, loads: Callable[[], Mapping[str, EngineLoad]]) -> None:
        self._loads = loads

    def collect(self) -> Iterator[Metric]:
        loads = self._loads()
        for family_type, name, field, meaning in (
            (GaugeMetricFamily, "running_samples", "running", "Samples in the batch."),
            (GaugeMetricFamily, "waiting_samples", "waiting", "Samples that wait to join it."),
            (GaugeMetricFamily, "kv_usage_ratio", "kv_share", "KV pages that running samples hold."),
            (CounterMetricFamily, "preemptions", "preemptions", "Samples sent back for lack of pages."),
        ):
            family = family_type(f"corewise_{name}", meaning, labels=["model"])
            for model, load in loads.items():
                family.add_metric([model], getattr(load, field))
            yield family
