"""From images in any form to results in order, with decoding ahead of inference."""

import io
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from PIL import Image

from corewise import _checks as check
from corewise._errors import CorewiseError, EngineError
from corewise._files import user_path
from corewise._vision import images
from corewise._vision.model import Array, OnnxModel, Prediction
from corewise._vision.pool import DynamicBatcher

Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | Image.Image | Array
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


class _Pending(NamedTuple):
    file: str | None
    decoded: Future[Future[Array]]  # the inner one is the pool's


def read_sample(model: OnnxModel, source: Source) -> Array:
    return _reader(model, source)()


def predictions(model: OnnxModel, outputs: Future[Array], top_k: int) -> list[Prediction]:
    try:
        return model.top(outputs.result(), top_k)
    except CancelledError:
        raise EngineError(f"{model.name} was closed.") from None


def results(pool: DynamicBatcher, sources: Source | Iterable[Source], top_k: int) -> Iterator[Result]:
    """Threads decode ahead, far enough to keep every instance's next batch ready and no further."""
    model, (_, _, threads, instances, batch) = pool.model, pool.settings
    decoders = ThreadPoolExecutor(min(threads * instances, _MOST_DECODERS), "corewise-decode")
    ahead: deque[_Pending] = deque()

    def submit(read: Callable[[], Array]) -> Future[Array]:
        return pool.submit(read())

    try:
        for source in _listed(model, sources):
            for file, read in _readers(model, source):
                ahead.append(_Pending(file, decoders.submit(submit, read)))
                if len(ahead) > 2 * instances * batch + _MOST_DECODERS:
                    yield _result(model, ahead.popleft(), top_k)
        while ahead:
            yield _result(model, ahead.popleft(), top_k)
    finally:
        decoders.shutdown(cancel_futures=True)
        for _, decoded in ahead:
            if not decoded.cancelled() and not decoded.exception():
                decoded.result().cancel()


def _result(model: OnnxModel, pending: _Pending, top_k: int) -> Result:
    try:
        return Result(pending.file, predictions(model, pending.decoded.result(), top_k))
    except EngineError:
        raise
    except CorewiseError as error:
        return Result(pending.file, [], str(error))


def _listed(model: OnnxModel, sources: Any) -> Iterable[Source]:
    """Text, bytes, an open file and the array of one image can be iterated too, but list no images."""
    is_one = isinstance(sources, str | bytes | bytearray | io.IOBase) or not isinstance(sources, Iterable)
    if isinstance(sources, np.ndarray):
        is_one = sources.ndim <= len(model.sample.shape)
    return [sources] if is_one else sources


def _readers(model: OnnxModel, source: Source) -> list[tuple[str | None, Callable[[], Array]]]:
    """One for each image of a folder. What is wrong with a source is raised in its turn, by its reader."""
    file = None
    try:
        if not isinstance(source, str | os.PathLike):
            return [(None, _reader(model, source))]
        file = os.fspath(source)
        return [(str(path), partial(read_sample, model, path)) for path in images.find_images([source])]
    except CorewiseError as error:
        return [(file, partial(_raise, error))]


def _reader(model: OnnxModel, source: Source) -> Callable[[], Array]:
    """It may be called later, when a camera has refilled its buffer or the caller has closed an image."""
    if isinstance(source, str | os.PathLike):
        path = user_path("An image", source)
        return lambda: model.prepare(images.read(path), str(path))
    if isinstance(source, bytes | bytearray):
        data = bytes(source)
        return lambda: model.prepare(images.decode(data, "The image"))
    if isinstance(source, Image.Image):
        cleaned = images.clean(source, "The image")
        return partial(model.prepare, source.copy() if cleaned is source else cleaned)
    if isinstance(source, np.ndarray):
        return partial(model.prepare, source.copy())
    raise check.invalid("An image", source, "a path, bytes, a Pillow image or an array")


def _raise(error: CorewiseError) -> Array:
    raise error
