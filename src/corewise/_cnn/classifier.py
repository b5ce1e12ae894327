"""`Classifier`, and its pipeline from images in any form to results in order."""

import io
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from PIL import Image

from corewise import _checks as check
from corewise._cnn import images
from corewise._cnn.batcher import DynamicBatcher
from corewise._cnn.engines import RawSession
from corewise._cnn.loading import Name, open_onnx_model
from corewise._cnn.model import Array, OnnxModel, Prediction
from corewise._cnn.settings import CnnOverrides, CnnSettings
from corewise._cnn.tuning_cache import apply_tuning, check_tuned
from corewise._errors import CorewiseError, EngineError
from corewise._files import user_path
from corewise._images import clean

Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | Image.Image | Array
"""An image's path or content, a Pillow image, uint8 [height, width, 3], or an array that the model takes."""

_MAX_DECODERS = 16


@dataclass(frozen=True)
class Result:
    """For one image: its predictions, the likeliest first, or why there are none."""

    file: str | None
    top: list[Prediction]
    error: str | None = None

    def _as_dict(self) -> dict[str, Any]:
        found = {"file": self.file, "top": [prediction._asdict() for prediction in self.top]}
        return found | {"error": self.error} if self.error else found


class _Pending(NamedTuple):
    file: str | None
    decoded: Future[Future[Array]]  # the decoder's future, which yields the batcher's


def read_sample(model: OnnxModel, source: Source) -> Array:
    return _reader(model, source)()


def _predictions(model: OnnxModel, outputs: Future[Array], top_k: int) -> list[Prediction]:
    try:
        return model.top(outputs.result(), top_k)
    except CancelledError:
        raise EngineError(f"{model.name} was closed.") from None


def classify_files(
    model: OnnxModel, settings: CnnSettings, files: Iterable[Path], top_k: int
) -> Generator[Result, None, None]:
    """`classify_stream` on engine instances of its own, which stop when the generator ends or is closed."""
    model.check_classifies()
    with DynamicBatcher(model, settings) as batcher:
        yield from classify_stream(batcher, files, top_k)


def classify_stream(
    batcher: DynamicBatcher, sources: Source | Iterable[Source], top_k: int
) -> Iterator[Result]:
    """Yields results in order. Threads prefetch just enough to keep each instance's next batch ready."""
    model, (_, _, threads, instances, batch) = batcher.model, batcher.settings
    decoders = ThreadPoolExecutor(min(threads * instances, _MAX_DECODERS), "corewise-decode")
    prefetched: deque[_Pending] = deque()

    def submit(read: Callable[[], Array]) -> Future[Array]:
        return batcher.submit(read())

    try:
        for source in _as_iterable(model, sources):
            for file, read in _readers(model, source):
                prefetched.append(_Pending(file, decoders.submit(submit, read)))
                if len(prefetched) > 2 * instances * batch + _MAX_DECODERS:
                    yield _result(model, prefetched.popleft(), top_k)
        while prefetched:
            yield _result(model, prefetched.popleft(), top_k)
    finally:
        decoders.shutdown(cancel_futures=True)
        for _, decoded in prefetched:
            if not decoded.cancelled() and not decoded.exception():
                decoded.result().cancel()


def _result(model: OnnxModel, pending: _Pending, top_k: int) -> Result:
    try:
        return Result(pending.file, _predictions(model, pending.decoded.result(), top_k))
    except EngineError:
        raise
    except CorewiseError as error:
        return Result(pending.file, [], str(error))


def _as_iterable(model: OnnxModel, sources: Any) -> Iterable[Source]:
    """Wraps a single source in a list. Text, bytes, a file and one image's array are iterable, yet single."""
    is_one = isinstance(sources, str | bytes | bytearray | io.IOBase) or not isinstance(sources, Iterable)
    if isinstance(sources, np.ndarray):
        is_one = sources.ndim <= len(model.sample.shape)
    return [sources] if is_one else sources


def _readers(model: OnnxModel, source: Source) -> list[tuple[str | None, Callable[[], Array]]]:
    """A (file, reader) for each image of a source. A bad source gets a reader that raises its error."""
    file = None
    try:
        if not isinstance(source, str | os.PathLike):
            return [(None, _reader(model, source))]
        file = os.fspath(source)
        return [(str(path), partial(read_sample, model, path)) for path in images.find_images([source])]
    except CorewiseError as error:
        return [(file, partial(_raise, error))]


def _reader(model: OnnxModel, source: Source) -> Callable[[], Array]:
    """A deferred read of the sample. A mutable source is copied now: the caller may reuse or close it."""
    if isinstance(source, str | os.PathLike):
        path = user_path("An image", source)
        return lambda: model.prepare(images.read(path), str(path))
    if isinstance(source, bytes | bytearray):
        data = bytes(source)
        return lambda: model.prepare(images.decode(data, "The image"))
    if isinstance(source, Image.Image):
        cleaned = clean(source, "The image")
        return partial(model.prepare, source.copy() if cleaned is source else cleaned)
    if isinstance(source, np.ndarray):
        return partial(model.prepare, source.copy())
    raise check.invalid("An image", source, "a path, bytes, a Pillow image or an array")


def _raise(error: CorewiseError) -> Array:
    raise error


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
        overrides = CnnOverrides(engine, precision, threads, instances, batch)
        overrides.checked()
        check_tuned(tuned)
        opened = open_onnx_model(model, revision=revision, labels=labels, preprocessor=preprocessor)
        self._configured = apply_tuning(opened, overrides, tuned)
        self._model, self._settings, _ = self._configured
        self._lock, self._is_closed = threading.Lock(), False
        self._batcher: DynamicBatcher | None = None
        self._raw_session: RawSession | None = None

    @property
    def labels(self) -> tuple[str, ...] | None:
        return self._model.labels

    @property
    def settings(self) -> dict[str, Any]:
        """The settings in use. `tuned` is the goal of the tuning that they came from, if any."""
        return self._configured.settings_dict()

    def classify(self, image: Source, *, top_k: int = 5) -> list[Prediction]:
        """The `top_k` likeliest classes of one image. Raises `CorewiseError` if it cannot be read."""
        top_k = check.integer("top_k", top_k, 1)
        return _predictions(self._model, self._get_batcher().submit(read_sample(self._model, image)), top_k)

    def classify_all(self, sources: Source | Iterable[Source], *, top_k: int = 5) -> Iterator[Result]:
        """Yields a `Result` for each image, in order. Folders are expanded, and a bad one stops no other."""
        top_k = check.integer("top_k", top_k, 1)
        return self._results(self._get_batcher(), sources, top_k)

    def run(self, inputs: Array | Mapping[str, Array]) -> dict[str, Array]:
        """The raw outputs of any model by name, for whole arrays, batch axis included."""
        with self._lock:
            self._require_open()
            self._raw_session = self._raw_session or RawSession(self._model, self._settings)
            return self._raw_session.run(inputs)

    def close(self) -> None:
        with self._lock:
            batcher, self._is_closed, self._batcher, self._raw_session = self._batcher, True, None, None
        if batcher:
            self._close_batcher()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _get_batcher(self) -> DynamicBatcher:
        with self._lock:
            self._require_open()
            if self._batcher is None:
                self._model.check_classifies()
                self._batcher = DynamicBatcher(self._model, self._settings)
                self._close_batcher = weakref.finalize(self, self._batcher.close)
            return self._batcher

    def _require_open(self) -> None:
        if self._is_closed:
            raise EngineError(f"{self._model.name} was closed.")

    def _results(
        self, batcher: DynamicBatcher, sources: Source | Iterable[Source], top_k: int
    ) -> Iterator[Result]:
        """The generator keeps `self` alive, since the batcher closes when the classifier is collected."""
        yield from classify_stream(batcher, sources, top_k)
