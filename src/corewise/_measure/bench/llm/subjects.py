"""The model under test, local or remote, and how to start a target for it."""

import json
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

from corewise._checkpoints import RANDOM_WEIGHTS, PretrainedConfig
from corewise._engine.api.loading import ModelSource, with_draft
from corewise._engine.config import EngineConfig
from corewise._engine.pages import PagingSpec
from corewise._errors import CorewiseError
from corewise._kernels import PAGE_TOKENS
from corewise._measure.bench.llm.load_generator import OpenAIEndpoint
from corewise._measure.bench.llm.targets import RemoteTarget, Target, start_target
from corewise._measure.bench.llm.workloads import DEFAULTS, Setup, Workload
from corewise._measure.plan.shapes import MODEL_PRESETS, open_shape
from corewise._models.convert import WeightLoader
from corewise._models.graph import CacheLayout
from corewise._text.backend import BYTE_LEVEL_ALPHABET, bytes_to_unicode


class Subject(ABC):
    record: dict[str, Any]
    """The JSON's `model`. `name` is for display, and `identity` is what `--resume` compares."""

    @abstractmethod
    def start(self, setup: Setup) -> AbstractContextManager[Target]: ...

    def sized_for(self, setup: Setup, workload: Workload) -> Setup:
        """`setup`, with any limits that the workload needs. Raises `CorewiseError` if it cannot fit."""
        return setup


class RemoteModel(Subject):
    def __init__(self, remote: RemoteTarget) -> None:
        self._remote, model, address = remote, remote.endpoint.model, remote.endpoint.address
        self.record = {"name": model, "identity": f"{model} at {address}", "url": address}

    def start(self, setup: Setup) -> AbstractContextManager[Target]:
        return nullcontext(self._remote)


class LocalModel(Subject):
    def __init__(self, source: str, revision: str | None, *, shape_name: str | None = None) -> None:
        """If its weights are random, `shape_name` is the name of the model whose shape it has."""
        self._arguments = {"model": source, "revision": revision}
        self._model = ModelSource.open(source, revision)
        self.record = {
            "name": shape_name or source,
            "identity": self._model.checkpoint.fingerprint,
            "revision": revision,
            "family": self._model.checkpoint.config.family,
            "random_weights": shape_name is not None,
        }

    @contextmanager
    def start(self, setup: Setup) -> Iterator[Target]:
        try:
            with start_target(self._options(setup), self._model.graph.vocab_size) as child:
                if not (
                    checkpoint := self._model.checkpoint
                ).keeps_formats:  # record the format that `auto` chose
                    child.settings["weights"] = WeightLoader(
                        checkpoint, self._model.graph, child.settings["weights"]
                    ).name
                yield child
        except CorewiseError as error:  # name the model, and not the random weights' temporary folder
            raise CorewiseError(
                str(error).replace(self._model.checkpoint.name, self.record["name"])
            ) from None

    def sized_for(self, setup: Setup, workload: Workload) -> Setup:
        """Clients and rates get the defaults of `serve`. A batch gets limits that hold all of it at once."""
        limit = setup.get("max_context") or self._model.checkpoint.config.max_positions
        if workload.context > limit:
            raise CorewiseError(f"It has {workload.context:,} tokens, and the context holds {limit:,}.")
        if not workload.batch:
            return setup
        context = setup.get("max_context", workload.context)
        config = EngineConfig(
            **{name: value for name, value in self._options(setup).items() if name != "instances"}
        )
        layouts = [model.cache_layout(config) for model in with_draft(self._model, config)]
        kv_bytes = _kv_bytes(layouts, config, workload.context + PAGE_TOKENS) * workload.batch
        kv_bytes = max(kv_bytes, _kv_bytes(layouts, config, context))
        return {"max_context": context, "kv_memory": kv_bytes, "max_batch_sequences": workload.batch, **setup}

    def _options(self, setup: Setup) -> dict[str, Any]:
        """A result must not depend on what else is on disk, so a draft model is used only if asked for."""
        no_search = {"draft": "off"} if setup.get("speculate") == "auto" else {}
        return {**self._arguments, **DEFAULTS, **no_search, **setup}


def _kv_bytes(layouts: list[CacheLayout], config: EngineConfig, tokens: int) -> int:
    return sum(
        layout.page_bytes * PagingSpec.of(layout, config.max_batch_tokens).footprint(tokens)
        for layout in layouts
    )


def open_remote(url: str, key: str | None, model: str) -> Subject:
    """An empty `model` means the first that the server lists."""
    return RemoteModel(RemoteTarget(OpenAIEndpoint(url, key), model))


@contextmanager
def open_local(model: str, revision: str | None, *, random_weights: bool) -> Iterator[Subject]:
    if random_weights:
        shape = open_shape(model, revision)
        with random_weights_folder(shape.config) as folder:
            yield LocalModel(folder, None, shape_name=shape.name)
    elif model.lower() in MODEL_PRESETS and not Path(model).exists():
        raise CorewiseError(f"{model} is only a shape. Add --random-weights, or name a model.")
    else:
        yield LocalModel(model, revision)


@contextmanager
def random_weights_folder(config: PretrainedConfig) -> Iterator[str]:
    """A folder that opens as a model of this shape, with random weights made at every load.

    Since it is a path, ranks and instances load it as they would any model.
    """
    with tempfile.TemporaryDirectory(prefix="corewise-random-") as folder:
        Path(folder, RANDOM_WEIGHTS).write_text(json.dumps({**config.members, "model_type": config.family}))
        Path(folder, "tokenizer.json").write_text(json.dumps(_tokenizer(config)))
        yield folder


def _tokenizer(config: PretrainedConfig) -> dict[str, Any]:
    """Every id has some text, so that detokenizing and streaming cost what they would with a real model."""
    words = (bytes_to_unicode(b" %x" % number) for number in count())
    tokens = islice(chain(BYTE_LEVEL_ALPHABET, words), config.vocab_size)
    bytes_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    return {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": bytes_level,
        "decoder": bytes_level,
        "model": {"type": "BPE", "vocab": {token: id for id, token in enumerate(tokens)}, "merges": []},
    }
