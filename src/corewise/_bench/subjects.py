"""What is being measured, and how it is started."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from corewise._api.assembly import ModelSource
from corewise._bench.cases import DEFAULTS, Setup, Workload
from corewise._bench.local import all_settings
from corewise._bench.remote import RemoteTarget
from corewise._bench.targets import Target, start_target
from corewise._convert import WeightLoader
from corewise._engine import PagingSpec
from corewise._errors import CorewiseError
from corewise._graph import KVCache
from corewise._kernels import KV_FORMATS, PAGE_TOKENS


class Subject(ABC):
    record: dict[str, Any]
    """For the results. Its `name` is for people, and its `identity` tells it from any other."""

    @abstractmethod
    def start(self, setup: Setup) -> AbstractContextManager[Target]: ...

    def fitted(self, setup: Setup, workload: Workload) -> Setup:
        """With whatever else the workload needs. Raises `CorewiseError` if nothing can make it fit."""
        return setup


class RemoteModel(Subject):
    def __init__(self, remote: RemoteTarget) -> None:
        self._remote, model, address = remote, remote.endpoint.model, remote.endpoint.address
        self.record = {"name": model, "identity": f"{model} at {address}", "url": address}

    def start(self, setup: Setup) -> AbstractContextManager[Target]:
        return nullcontext(self._remote)


class LocalModel(Subject):
    def __init__(self, source: str, revision: str | None, *, stands_for: str | None = None) -> None:
        """If its weights are random, `stands_for` is the name of the model whose shape it has."""
        self._opening, self._model = (
            {"model": source, "revision": revision},
            ModelSource.open(source, revision),
        )
        self.record = {
            "name": stands_for or source,
            "identity": self._model.checkpoint.fingerprint,
            "revision": revision,
            "family": self._model.checkpoint.config.family,
            "random_weights": stands_for is not None,
        }

    @contextmanager
    def start(self, setup: Setup) -> Iterator[Target]:
        try:
            with start_target({**self._opening, **DEFAULTS, **setup}, self._model.graph.vocab_size) as child:
                if not (checkpoint := self._model.checkpoint).keeps_formats:  # so say what `auto` stood for
                    child.settings["weights"] = WeightLoader(
                        checkpoint, self._model.graph, child.settings["weights"]
                    ).name
                yield child
        except CorewiseError as error:  # random weights go by the name of a temporary folder
            raise CorewiseError(
                str(error).replace(self._model.checkpoint.name, self.record["name"])
            ) from None

    def fitted(self, setup: Setup, workload: Workload) -> Setup:
        """A load meets the defaults of `serve`. A batch gets the room to be in the engine all at once."""
        limit = setup.get("max_context") or self._model.checkpoint.config.max_positions
        if workload.context > limit:
            raise CorewiseError(f"It has {workload.context:,} tokens, and the context holds {limit:,}.")
        if not workload.batch:
            return setup
        context = setup.get("max_context", workload.context)
        kv_bytes = self._kv_bytes(setup, workload.context + PAGE_TOKENS) * workload.batch
        kv_bytes = max(kv_bytes, self._kv_bytes(setup, context))
        return {"max_context": context, "kv_memory": kv_bytes, "max_batch_sequences": workload.batch, **setup}

    def _kv_bytes(self, setup: Setup, tokens: int) -> int:
        settings = all_settings(setup)
        models = [self._model, ModelSource.open(setup["draft"])] if "draft" in setup else [self._model]
        return sum(
            KVCache.page_bytes(graph, KV_FORMATS[settings["kv"]])
            * PagingSpec(KVCache.group_windows(graph), settings["max_batch_tokens"]).footprint(tokens)
            for graph in (model.graph for model in models)
        )
