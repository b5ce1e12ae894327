"""The public face of CNN inference."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np
from PIL import Image

from corewise import _checks as check
from corewise._errors import CorewiseError, EngineError
from corewise._vision import images
from corewise._vision.engines import Session, explaining, load_whole
from corewise._vision.model import Array, Model, Prediction, as_type
from corewise._vision.onnx_files import Port
from corewise._vision.pool import Pool
from corewise._vision.settings import Wishes
from corewise._vision.sources import Name, open_model
from corewise._vision.winners import check_tuned, choose

Source: TypeAlias = str | os.PathLike[str] | bytes | Image.Image | Array
"""An image's path or content, a Pillow image, uint8 [height, width, 3], or an array that the model takes."""

_MOST_DECODERS = 16


@dataclass(frozen=True)
class Result:
    """For one image: its predictions, the likeliest first, or why there are none."""

    file: str | None
    top: list[Prediction]
    error: str | None = None

    def _record(self) -> dict[str, Any]:
        found = {"file": self.file, "top": [prediction._asdict() for prediction in self.top]}
        return found | {"error": self.error} if self.error else found


class Classifier:
    """A CNN on this CPU. Any number of threads may share one.

    `model` is an ONNX file, or a hub id or folder in the transformers format. Settings that are left out come
    from the latest `corewise vision bench --tune`, if `tuned` allows and there was one.
    """

    def __init__(
        self,
        model: Name,
        *,
        revision: str | None = None,
        labels: Name | Sequence[str] | None = None,
        preprocessor: Name | Mapping[str, Any] | None = None,
        tuned: str = "auto",
        engine: str | None = None,
        precision: str | None = None,
        threads: int | None = None,
        instances: int | None = None,
        batch: int | None = None,
    ) -> None:
        (wishes := Wishes(engine, precision, threads, instances, batch)).checked()
        check_tuned(tuned)
        opened = open_model(model, revision=revision, labels=labels, preprocessor=preprocessor)
        self._model, self._settings, self._goal = choose(opened, wishes, tuned)
        self._lock, self._is_closed = threading.Lock(), False
        self._pool: Pool | None = None
        self._whole: Session | None = None

    @property
    def labels(self) -> tuple[str, ...] | None:
        return self._model.labels

    @property
    def settings(self) -> dict[str, Any]:
        """Those in use, and as `tuned` the goal of the tuning that they came from, if any."""
        return self._settings._asdict() | {"tuned": self._goal}

    def classify(self, image: Source, *, top_k: int = 5) -> list[Prediction]:
        """The likeliest classes of one image, which raises if it cannot be read."""
        top_k = check.integer("top_k", top_k, 1)
        return self._top(self._started().submit(read_sample(self._model, image)), top_k)

    def classify_all(self, sources: Source | Iterable[Source], *, top_k: int = 5) -> Iterator[Result]:
        """Results in order, as they come. A folder stands for its images, and a bad one stops no other."""
        top_k = check.integer("top_k", top_k, 1)
        return self._results(self._started(), _expanded(self._listed(sources)), top_k)

    def run(self, inputs: Array | Mapping[str, Array]) -> dict[str, Array]:
        """The raw outputs of any model by name, for whole arrays, batch axis included."""
        feeds = _checked_feeds(self._model, inputs)
        with self._lock:
            self._require_open()
            self._whole = self._whole or load_whole(self._model, self._settings)
            with explaining(self._settings.engine, "run", self._model):
                outputs = self._whole(feeds)
        return {port.name: output for port, output in zip(self._model.outputs, outputs, strict=True)}

    def close(self) -> None:
        with self._lock:
            pool, self._is_closed, self._pool, self._whole = self._pool, True, None, None
        if pool:
            self._close_pool()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _started(self) -> Pool:
        with self._lock:
            self._require_open()
            if self._pool is None:
                self._model.check_classifies()
                self._pool = Pool(self._model, self._settings)
                self._close_pool = weakref.finalize(self, self._pool.close)
            return self._pool

    def _require_open(self) -> None:
        if self._is_closed:
            raise EngineError(f"{self._model.name} was closed.")

    def _listed(self, sources: Any) -> Iterable[Source]:
        """Text, bytes and the array of one image can be iterated too, but are not lists of images."""
        is_one = isinstance(sources, str | bytes) or not isinstance(sources, Iterable)
        if isinstance(sources, np.ndarray):
            is_one = sources.ndim <= len(self._model.sample.shape)
        return [sources] if is_one else sources

    def _results(self, pool: Pool, sources: Iterable[Source], top_k: int) -> Iterator[Result]:
        """Threads decode ahead, far enough to keep every instance's next batch ready and no further."""
        _, _, threads, instances, batch = self._settings
        decoders = ThreadPoolExecutor(min(threads * instances, _MOST_DECODERS), "corewise-decode")
        ahead: deque[tuple[Source, Future[Future[Array]]]] = deque()

        def submit(source: Source) -> Future[Array]:
            return pool.submit(read_sample(self._model, source))

        try:
            for source in sources:
                ahead.append((source, decoders.submit(submit, source)))
                if len(ahead) > 2 * instances * batch + _MOST_DECODERS:
                    yield self._result(*ahead.popleft(), top_k)
            while ahead:
                yield self._result(*ahead.popleft(), top_k)
        finally:
            decoders.shutdown(cancel_futures=True)
            for _, decoded in ahead:
                if not decoded.cancelled() and not decoded.exception():
                    decoded.result().cancel()

    def _result(self, source: Source, decoded: Future[Future[Array]], top_k: int) -> Result:
        file = os.fspath(source) if isinstance(source, str | os.PathLike) else None
        try:
            return Result(file, self._top(decoded.result(), top_k))
        except EngineError:
            raise
        except CorewiseError as error:
            return Result(file, [], str(error))

    def _top(self, outputs: Future[Array], top_k: int) -> list[Prediction]:
        try:
            return self._model.top(outputs.result(), top_k)
        except CancelledError:
            raise EngineError(f"{self._model.name} was closed.") from None


def read_sample(model: Model, source: Source) -> Array:
    if isinstance(source, str | os.PathLike):
        return model.prepare(images.read(Path(source)), os.fspath(source))
    if isinstance(source, bytes):
        return model.prepare(images.decode(source, "The image"))
    if isinstance(source, Image.Image):
        return model.prepare(images.clean(source, "The image"))
    if isinstance(source, np.ndarray):
        return model.prepare(source)
    raise check.refusal("An image", source, "a path, bytes, a Pillow image or an array")


def _expanded(sources: Iterable[Source]) -> Iterator[Source]:
    """A camera fills the same array again, so decoding, which comes later, gets a copy."""
    for source in sources:
        if isinstance(source, str | os.PathLike):
            yield from images.find_images([source])
        else:
            yield source.copy() if isinstance(source, np.ndarray) else source


def _checked_feeds(model: Model, inputs: object) -> dict[str, Array]:
    names = [port.name for port in model.inputs]
    feeds = inputs if isinstance(inputs, Mapping) else dict.fromkeys(names[:1], inputs)
    if set(feeds) != set(names):
        raise CorewiseError(f"{model.name} takes arrays named {', '.join(names)}, and no others.")
    return {port.name: _fitted(feeds[port.name], port) for port in model.inputs}


def _fitted(array: object, port: Port) -> Array:
    if not isinstance(array, np.ndarray):
        raise check.refusal(port.name, array, f"an array of {port}")
    if port.shape is not None:
        pairs = zip(port.shape, array.shape, strict=False)
        if (
            array.ndim != len(port.shape)
            or not array.size
            or any(want not in (None, got) for want, got in pairs)
        ):
            raise CorewiseError(f"{port.name} must be {port}, not {list(array.shape)}.")
    return as_type(array, port.dtype, port.name)
