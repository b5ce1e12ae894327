"""Classifies uploads: admission control, decoding threads, the dynamic batcher, and their metrics."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Self

import numpy as np
from PIL.Image import Image
from prometheus_client import Gauge

from corewise import _images
from corewise._cnn import images
from corewise._cnn.batcher import BatchStats, DynamicBatcher
from corewise._cnn.classifier import Result
from corewise._cnn.model import Array, OnnxModel
from corewise._cnn.settings import CnnSettings
from corewise._errors import CorewiseError
from corewise._server.cnn.uploads import Upload
from corewise._server.http.access_log import ProcessMetrics
from corewise._server.http.asgi import ApiError
from corewise._server.http.routes import Admission

_DEFAULT_BATCH = 8
_MAX_DECODERS = 8
_LARGE_PIXELS = 16_000_000
"""Larger images take turns on one thread. A file of a few kilobytes may decode to a gigabyte."""

_TIME_BUCKETS_S = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_SIZE_BUCKETS = (1, 2, 3, 4, 6, 8, 16, 32, 64, 128, 256)
_OUTCOMES = ("classified", "error", "cancelled")

_log = logging.getLogger("corewise")


class CnnMetrics(ProcessMetrics):
    def __init__(self, pending: Callable[[], int], waiting: Callable[[], int]) -> None:
        super().__init__(("/v1/classify", "/v1/models"))
        self._gauge("pending_images", "Images of the requests that are being answered.", pending)
        self._gauge("waiting_images", "Decoded images that wait for an instance.", waiting)
        images = self.counter("images", "Images of requests that were accepted.", "outcome")
        self.images = {outcome: images.labels(outcome) for outcome in _OUTCOMES}
        self.decode = self.histogram("decode", "Decoding and preprocessing one image.", _TIME_BUCKETS_S)
        self._queue = self.histogram(
            "queue", "From being decoded to the start of the batch.", _TIME_BUCKETS_S
        )
        self._inference = self.histogram("inference", "Running one batch.", _TIME_BUCKETS_S)
        self._sizes = self.histogram("batch_size", "Images in a batch.", _SIZE_BUCKETS, unit="")

    def observe(self, batch: BatchStats) -> None:
        self._sizes.observe(batch.size)
        self._inference.observe(batch.seconds)
        for wait_s in batch.waits_s:
            self._queue.observe(wait_s)

    def _gauge(self, name: str, meaning: str, read: Callable[[], int]) -> None:
        Gauge(name, meaning, (), "corewise", registry=self.registry).set_function(read)


class ClassifyService:
    """`may_batch` says that the settings' batch size is only a default, to be raised if the model allows."""

    def __init__(
        self,
        model: OnnxModel,
        settings: CnnSettings,
        *,
        window_s: float,
        max_queue: int,
        may_batch: bool = False,
    ) -> None:
        model.check_classifies()
        self.model, self.window_s, self._is_warm = model, window_s, False
        self._batcher = (
            self._start_batched(settings) if may_batch and not model.fixed_batch else self._start(settings)
        )
        self.settings = self._batcher.settings
        running = self.settings.instances * self.settings.batch
        decoders = min(settings.instances * settings.threads + 1, _MAX_DECODERS)
        self._decoders = ThreadPoolExecutor(decoders, "corewise-decode")
        self._large_decoder = ThreadPoolExecutor(1, "corewise-decode-large")
        self._prefetch_slots = asyncio.Semaphore(2 * running + decoders)  # keeps each next batch ready
        self.admission = Admission(running + max_queue, "images")
        self.metrics = CnnMetrics(lambda: self.admission.held, lambda: self._batcher.waiting)
        self._is_warm = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._decoders.shutdown(cancel_futures=True)
        self._large_decoder.shutdown(cancel_futures=True)
        self._batcher.close()

    async def classify(self, uploads: list[Upload], top_k: int) -> list[Result]:
        """A result for each upload, in order. Cancelling it drops the work that has not started."""
        with self.admission.holding(len(uploads)):
            tasks = [asyncio.create_task(self._result(upload, top_k)) for upload in uploads]
            for task in tasks:
                task.add_done_callback(self._count)
            try:
                return await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()

    async def _result(self, upload: Upload, top_k: int) -> Result:
        try:
            async with self._prefetch_slots:
                sample = await asyncio.wrap_future(self._decoders.submit(self._decode, upload))
                outputs = await self._infer(sample)
            return Result(upload.file, self.model.top(outputs, top_k))
        except ApiError:
            raise
        except CorewiseError as error:
            return Result(upload.file, [], str(error))

    def _decode(self, upload: Upload) -> Array:
        name = upload.file or "The image"
        with self.metrics.decode.time():
            picture = images.open_picture(upload.data, name)
            if isinstance(picture, np.ndarray):
                return self.model.prepare(picture, name)
            if picture.width * picture.height <= _LARGE_PIXELS:
                return self._prepare(picture, name)
            return self._large_decoder.submit(self._prepare, picture, name).result()

    def _prepare(self, image: Image, name: str) -> Array:
        with closing(image):  # frees its pixels before the next image's turn
            return self.model.prepare(_images.clean(image, name), name)

    async def _infer(self, sample: Array) -> Array:
        """The image was prepared and checked, so a failure here is the model's and not the client's."""
        try:
            return await asyncio.wrap_future(self._batcher.submit(sample))
        except CorewiseError as error:
            _log.error(error)
            message = "The model has failed on this request's batch. The server's log has the cause."
            raise ApiError(message, status=500, code="model_error") from None

    def _count(self, task: asyncio.Task[Result]) -> None:
        if task.cancelled():
            self.metrics.images["cancelled"].inc()
        else:
            self.metrics.images["error" if task.exception() or task.result().error else "classified"].inc()

    def _observe(self, batch: BatchStats) -> None:
        if self._is_warm:
            self.metrics.observe(batch)

    def _start_batched(self, settings: CnnSettings) -> DynamicBatcher:
        """Falls back on a batch of 1: some files declare a dynamic batch, yet hard-code 1 in a Reshape."""
        try:
            return self._start(settings._replace(batch=_DEFAULT_BATCH))
        except CorewiseError:
            batcher = self._start(settings)
        _log.warning(f"{self.model.name} fails on batches, so it runs one image at a time.")
        return batcher

    def _start(self, settings: CnnSettings) -> DynamicBatcher:
        """Warms up with a batch for each instance, which also finds faults before any request does."""
        batcher = DynamicBatcher(self.model, settings, window_s=self.window_s, on_batch=self._observe)
        try:
            sample = self.model.noise(1)[0]
            for future in [batcher.submit(sample) for _ in range(settings.instances * settings.batch)]:
                self.model.top(np.zeros_like(future.result()), 1)  # checks the number of labels
        except BaseException:
            batcher.close()
            raise
        return batcher
