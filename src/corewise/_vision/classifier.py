"""The public face of CNN inference."""

import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from corewise import _checks as check
from corewise._errors import EngineError
from corewise._vision.model import Array, Prediction
from corewise._vision.pipeline import Result, Source, predictions, read_sample, results
from corewise._vision.pool import DynamicBatcher
from corewise._vision.settings import CnnOverrides
from corewise._vision.sources import Name, open_onnx_model
from corewise._vision.whole import RawSession
from corewise._vision.winners import apply_tuning, check_tuned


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
        (wishes := CnnOverrides(engine, precision, threads, instances, batch)).checked()
        check_tuned(tuned)
        opened = open_onnx_model(model, revision=revision, labels=labels, preprocessor=preprocessor)
        self._model, self._settings, self._goal = apply_tuning(opened, wishes, tuned)
        self._lock, self._is_closed = threading.Lock(), False
        self._pool: DynamicBatcher | None = None
        self._whole: RawSession | None = None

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
        return predictions(self._model, self._started().submit(read_sample(self._model, image)), top_k)

    def classify_all(self, sources: Source | Iterable[Source], *, top_k: int = 5) -> Iterator[Result]:
        """Results in order, as they come. A folder stands for its images, and a bad one stops no other."""
        top_k = check.integer("top_k", top_k, 1)
        return self._results(self._started(), sources, top_k)

    def run(self, inputs: Array | Mapping[str, Array]) -> dict[str, Array]:
        """The raw outputs of any model by name, for whole arrays, batch axis included."""
        with self._lock:
            self._require_open()
            self._whole = self._whole or RawSession(self._model, self._settings)
            return self._whole.run(inputs)

    def close(self) -> None:
        with self._lock:
            pool, self._is_closed, self._pool, self._whole = self._pool, True, None, None
        if pool:
            self._close_pool()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _started(self) -> DynamicBatcher:
        with self._lock:
            self._require_open()
            if self._pool is None:
                self._model.check_classifies()
                self._pool = DynamicBatcher(self._model, self._settings)
                self._close_pool = weakref.finalize(self, self._pool.close)
            return self._pool

    def _require_open(self) -> None:
        if self._is_closed:
            raise EngineError(f"{self._model.name} was closed.")

    def _results(
        self, pool: DynamicBatcher, sources: Source | Iterable[Source], top_k: int
    ) -> Iterator[Result]:
        """It holds on to the classifier, whose pool would close once the caller had dropped it."""
        yield from results(pool, sources, top_k)
