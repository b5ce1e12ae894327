"""Models of every kind behind one interface, for what handles them all alike: the server, `pull` and `list`.

To add a kind, subclass `OpenedModel`, have `open_model` recognise it, and extend the server's `SERVICES`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

from corewise._checkpoints import Checkpoint, open_checkpoint
from corewise._engine.api.loading import ModelSource, with_draft, within_memory
from corewise._engine.api.model import LoadedModel
from corewise._engine.config import EngineConfig
from corewise._engine.machine import this_machine
from corewise._engine.memory import MemoryRequirements, plan_share, require_memory, tokenizer_bytes
from corewise._engine.tower_runner import TowerSource
from corewise._errors import CorewiseError
from corewise._kernels import trusted_isa
from corewise._models.convert import WeightLoader
from corewise._models.convert.mixed_precision import NATIVE
from corewise._models.families import FAMILIES, record
from corewise._runtime.placement import place
from corewise._runtime.topology import detect_topology

ModelKind: TypeAlias = Literal["chat", "embedding", "reranker"]

Opener: TypeAlias = Callable[[Collection[str]], Checkpoint]
"""Opens one model, whose `model_type` must be among the families given."""


class ModelFacts(NamedTuple):
    family: str
    parameters: int
    format: str
    """Of its weights as they run, such as `int4`."""
    weight_bytes: int
    context: int
    capabilities: tuple[str, ...]
    """In Ollama's words: `completion`, `vision`, `embedding`, `rerank`."""


class MemoryPlan(NamedTuple):
    """For a model that shares a budget with others."""

    config: EngineConfig
    """With all that decides its size fixed."""
    context: int
    resident_bytes: int
    """The most that it holds once it has loaded, with its caches full."""
    loading_bytes: int
    """That, or the peak of its conversion if that is more."""


class OpenedModel(ABC):
    """A model of which only the small files have been read, with the options that it is to run with."""

    kind: ClassVar[ModelKind]

    def __init__(self, checkpoint: Checkpoint, config: EngineConfig) -> None:
        self.checkpoint, self.config = checkpoint, config

    @abstractmethod
    def facts(self) -> ModelFacts: ...

    @abstractmethod
    def plan(self, name: str, budget_bytes: int) -> MemoryPlan:
        """Raises `MemoryShortage`, which calls it `name`, if even alone it would not fit the budget."""

    def fit(self, name: str, budget_bytes: int) -> None:
        """As `plan`, but before its weights are downloaded. A model that nearly fits may pass."""
        self.plan(name, budget_bytes)

    def within_memory(self, memory_bytes: int, who: str) -> EngineConfig:
        """Its config for a process that has so much memory, and no other model."""
        return self.plan(f"{who} of {self.checkpoint.name}", memory_bytes).config

    def download(self) -> None:
        """All that a load or a request could need."""
        self.checkpoint.download()

    @abstractmethod
    def convert(self) -> None:
        """Fills the weight cache, if a load would."""

    @abstractmethod
    def load(self, config: EngineConfig) -> Any:
        """`config` is its own, or a plan's. The result is what the kind's service wraps."""


class ChatModel(OpenedModel):
    kind = "chat"

    def __init__(self, checkpoint: Checkpoint, config: EngineConfig) -> None:
        super().__init__(checkpoint, config)
        self.source = ModelSource(checkpoint, record(checkpoint.config, checkpoint)).with_vision(config)

    def facts(self) -> ModelFacts:
        return ModelFacts(
            self.checkpoint.config.family,
            self._parameters,
            self._loader.name,
            self._loader.weight_bytes,
            self.checkpoint.config.max_positions,
            ("completion", "vision") if self.source.vision else ("completion",),
        )

    def plan(self, name: str, budget_bytes: int) -> MemoryPlan:
        """`max_context` is only a limit here, since one config stands for models of many lengths."""
        longest, config = self.checkpoint.config.max_positions, self.config
        max_context = config.max_context and min(config.max_context, longest)
        config = replace(config, max_context=max_context, draft=config.draft or "off")
        needs: list[MemoryRequirements] = []
        working_bytes = 0
        for model in with_draft(self.source, config):
            loader = None if model.is_mtp else model.loader(config)
            least, vocab_size = model.memory_requirements(None, config), model.graph.vocab_size
            # A prompt whose log-probabilities are wanted touches the logits of a whole step.
            logit_rows = config.limits.max_sequences if needs else config.limits.max_tokens
            buffers = least.buffers + 4 * logit_rows * vocab_size + tokenizer_bytes(vocab_size) * bool(loader)
            needs.append(least._replace(weights=loader.weight_bytes if loader else 0, buffers=buffers))
            if loader and (loader.name == NATIVE or not loader.is_converted):
                working_bytes = max(working_bytes, loader.working_bytes)
        if tower := self._tower:  # it loads with the first image, when no plan is made
            needs[0] = needs[0]._replace(buffers=needs[0].buffers + tower.weight_bytes + tower.buffer_bytes)
        context, kv_bytes = plan_share(
            name,
            needs,
            budget_bytes,
            model_context=longest,
            max_context=max_context,
            kv_memory=config.kv_bytes,
        )
        converting = needs[0]._replace(weights=sum(each.weights for each in needs), buffers=working_bytes)
        require_memory(name, [converting], 0, budget_bytes)
        resident_bytes = sum(each.weights + each.buffers for each in needs) + kv_bytes
        config = replace(config, max_context=context, kv_memory=kv_bytes)
        return MemoryPlan(
            config, context, resident_bytes, max(resident_bytes, converting.weights + working_bytes)
        )

    def fit(self, name: str, budget_bytes: int) -> None:
        bits = self.checkpoint.least_bits  # sizing such a model exactly would download it
        weights = self._parameters * bits // 8 if bits else self._loader.weight_bytes
        require_memory(name, [MemoryRequirements(weights, buffers=0, page=0)], 0, budget_bytes)

    def within_memory(self, memory_bytes: int, who: str) -> EngineConfig:
        return within_memory(self.config, memory_bytes, who)

    def download(self) -> None:
        super().download()
        if tower := self._tower:
            tower.files.download()

    def convert(self) -> None:
        if self._loader.is_converted:
            return
        config = self.config
        placement = place(detect_topology(), cores=config.cores, numa=config.numa, threads=config.threads)
        with placement.applied(), this_machine().team(trusted_isa(), placement, config.threads) as team:
            self._loader.view(self.source.tokenizer, team)  # with one matrix in memory at a time

    def load(self, config: EngineConfig) -> LoadedModel:
        return LoadedModel(config, source=self.source)

    @property
    def _tower(self) -> TowerSource | None:
        """Text works beside a tower that does not, whose error comes with the first image."""
        with suppress(CorewiseError):
            return self.source.vision and self.source.vision.source
        return None

    @property
    def _parameters(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.source.graph.weights)

    @cached_property
    def _loader(self) -> WeightLoader:
        return self.source.loader(self.config)


def opener_of(config: EngineConfig) -> Opener:
    """For a model that its user has named, and which may therefore be downloaded."""
    return partial(_open_named, config)


def _open_named(config: EngineConfig, families: Collection[str]) -> Checkpoint:
    return open_checkpoint(config.model, config.revision, families=families)


def open_model(opener: Opener, config: EngineConfig) -> OpenedModel:
    return ChatModel(opener(FAMILIES), config)
