"""What `/metrics` reports."""

from collections.abc import Callable

from prometheus_client import Gauge

from corewise._vision.pool import BatchStats
from corewise._web.metrics import ProcessMetrics

_TIMES_S = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_SIZES = (1, 2, 3, 4, 6, 8, 16, 32, 64, 128, 256)
_OUTCOMES = ("classified", "error", "cancelled")


class CnnMetrics(ProcessMetrics):
    def __init__(self, pending: Callable[[], int], waiting: Callable[[], int]) -> None:
        super().__init__(("/v1/classify", "/v1/models"))
        self._gauge("pending_images", "Images of the requests that are being answered.", pending)
        self._gauge("waiting_images", "Decoded images that wait for an instance.", waiting)
        images = self.counter("images", "Images of requests that were accepted.", "outcome")
        self.images = {outcome: images.labels(outcome) for outcome in _OUTCOMES}
        self.decode = self.histogram("decode", "Decoding and preprocessing one image.", _TIMES_S)
        self._queue = self.histogram("queue", "From being decoded to the start of the batch.", _TIMES_S)
        self._inference = self.histogram("inference", "Running one batch.", _TIMES_S)
        self._sizes = self.histogram("batch_size", "Images in a batch.", _SIZES, unit="")

    def observe(self, batch: BatchStats) -> None:
        self._sizes.observe(batch.size)
        self._inference.observe(batch.seconds)
        for wait_s in batch.waits_s:
            self._queue.observe(wait_s)

    def _gauge(self, name: str, meaning: str, read: Callable[[], int]) -> None:
        Gauge(name, meaning, (), "corewise", registry=self.registry).set_function(read)
