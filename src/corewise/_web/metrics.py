"""What every process that serves HTTP reports, with or without a model."""

from collections.abc import Iterable, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector

POLLED = ("/health", "/metrics")


class ProcessMetrics:
    """Only `routes` are counted by name. Any other path would let a client make up labels without end."""

    def __init__(self, routes: Iterable[str]) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._routes = {*routes, *POLLED}
        meaning = "HTTP requests. 499 is a client that hung up."
        self._requests = self.counter("requests", meaning, "route", "status")

    def counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(name, meaning, labels, "corewise", registry=self.registry)

    def histogram(
        self, name: str, meaning: str, buckets: Sequence[float], unit: str = "seconds"
    ) -> Histogram:
        return Histogram(name, meaning, (), "corewise", unit=unit, registry=self.registry, buckets=buckets)

    def count_request(self, path: str, status: int) -> None:
        self._requests.labels(path if path in self._routes else "other", status).inc()
