"""What `/metrics` reports. Tokens and times are counted when a sample ends, however it ends."""

from collections.abc import Callable, Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from corewise._engine import EngineLoad, Stats
from corewise._web.metrics import ProcessMetrics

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
