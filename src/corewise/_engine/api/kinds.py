"""Models of every kind behind one interface, for what handles them all alike: the server, `pull` and `list`.

To add a kind, subclass `OpenedModel`, have `open_model` recognise it, and extend the server's `SERVICES`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeAlias

from corewise._checkpoints import Checkpoint, open_checkpoint
from corewise._checkpoints.kinds import KINDS, ModelKind
from corewise._engine.api.loading import ModelSource, with_draft, within_memory
from corewise._engine.api.model import LoadedModel
from corewise._engine.config import EngineConfig
from corewise._engine.embedding.config import ENCODER_FORMATS, ENCODER_OPTIONS, EncoderConfig
from corewise._engine.embedding.model import LoadedEncoder
from corewise._engine.embedding.source import EncoderPlan, EncoderSource
from corewise._engine.machine import this_machine
from corewise._engine.memory import MemoryRequirements, plan_share, require_memory, tokenizer_bytes
from corewise._engine.tower_runner import TowerSource
from corewise._errors import CorewiseError
from corewise._kernels import trusted_isa
from corewise._models.convert import WeightLoader
from corewise._models.convert.mixed_precision import NATIVE
from corewise._models.families import FAMILIES, record
from corewise._models.families.encoders import ENCODERS
from corewise._runtime.placement import place
from corewise._runtime.team import Team
from corewise._runtime.topology import detect_topology

Opener: TypeAlias = Callable[[Collection[str], Collection[ModelKind]], Checkpoint]
"""Opens one model, which must be of one of the families and one of the kinds given."""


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

    def __init__(self, checkpoint: Checkpoint, config: EngineConfig) -> None:
        self.checkpoint, self.config, self.kind = checkpoint, config, checkpoint.kind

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

    @contextmanager
    def _team(self) -> Iterator[Team]:
        config = self.config
        placement = place(detect_topology(), cores=config.cores, numa=config.numa, threads=config.threads)
        with placement.applied(), this_machine().team(trusted_isa(), placement, config.threads) as team:
            yield team


class ChatModel(OpenedModel):
    def __init__(self, checkpoint: Checkpoint, config: EngineConfig) -> None:
        super().__init__(checkpoint, config)
        self.source = ModelSource(checkpoint, record(checkpoint.config, checkpoint)).with_vision(config)

    def facts(self) -> ModelFacts:
        return ModelFacts(
            self.checkpoint.config.family,
            self.source.graph.parameter_count,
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
        weights = self.source.graph.parameter_count * bits // 8 if bits else self._loader.weight_bytes
        require_memory(name, [MemoryRequirements(weights, buffers=0, page=0)], 0, budget_bytes)

    def within_memory(self, memory_bytes: int, who: str) -> EngineConfig:
        return within_memory(self.config, memory_bytes, who)

    def download(self) -> None:
        super().download()
        if tower := self._tower:
            tower.files.download()

    def convert(self) -> None:
        if not self._loader.is_converted:
            with self._team() as team:
                self._loader.view(self.source.tokenizer, team)  # with one matrix in memory at a time

    def load(self, config: EngineConfig) -> LoadedModel:
        return LoadedModel(config, source=self.source)

    @property
    def _tower(self) -> TowerSource | None:
        """Text works beside a tower that does not, whose error comes with the first image."""
        with suppress(CorewiseError):
            return self.source.vision.source if self.source.vision else None
        return None

    @cached_property
    def _loader(self) -> WeightLoader:
        return self.source.loader(self.config)


class EncoderModel(OpenedModel):
    """An embedding model or a reranker. Options for the KV cache, batching and speculation pass it by."""

    def __init__(self, checkpoint: Checkpoint, config: EngineConfig, *, is_shared: bool) -> None:
        self.source = EncoderSource(checkpoint)
        if name := next((name for name in _OF_CHAT_MODELS if getattr(config, name)), None):
            raise CorewiseError(f"{checkpoint.name} does not generate text, so it cannot have {name}.")
        if is_shared:
            config = replace(
                config,
                weights=config.weights if config.weights in ENCODER_FORMATS else "auto",
                max_context=config.max_context and min(config.max_context, self.source.context),
            )
        super().__init__(checkpoint, config)

    def facts(self) -> ModelFacts:
        return ModelFacts(
            self.checkpoint.config.family,
            self.source.graph.parameter_count,
            self._plan.loader.weights,
            self._plan.loader.weight_bytes,
            self.source.context,
            ("embedding" if self.kind == "embedding" else "rerank",),
        )

    def plan(self, name: str, budget_bytes: int) -> MemoryPlan:
        loader, buffer_bytes = self._plan.loader, self._plan.buffer_bytes
        peak = MemoryRequirements(loader.weight_bytes, max(buffer_bytes, loader.working_bytes), page=0)
        require_memory(name, [peak], 0, budget_bytes)
        return MemoryPlan(
            self.config, self._plan.inputs.context, peak.weights + buffer_bytes, peak.weights + peak.buffers
        )

    def download(self) -> None:
        self.source.download()

    def convert(self) -> None:
        if self._plan.loader.is_cached_format:
            with self._team() as team:
                self._plan.loader.load(team)

    def load(self, config: EngineConfig) -> LoadedEncoder:
        return LoadedEncoder(_encoder_config(config), self.source)

    @cached_property
    def _plan(self) -> EncoderPlan:
        return self.source.plan(_encoder_config(self.config))


_OF_CHAT_MODELS = ("lora", "template", "mmproj", "ranks", "nodes")


def _encoder_config(config: EngineConfig) -> EncoderConfig:
    shared = {name: value for name, value in config.as_dict().items() if name in ENCODER_OPTIONS}
    return EncoderConfig(config.model, **shared)


def opener_of(config: EngineConfig) -> Opener:
    """For a model that its user has named, and which may therefore be downloaded."""
    return partial(_open_named, config)


def _open_named(config: EngineConfig, families: Collection[str], kinds: Collection[ModelKind]) -> Checkpoint:
    return open_checkpoint(config.model, config.revision, families=families, kinds=kinds)


def open_model(opener: Opener, config: EngineConfig, *, is_shared: bool = False) -> OpenedModel:
    """A config that `is_shared` stands for many models, so an encoder takes only what suits it."""
    checkpoint = opener({**ENCODERS, **FAMILIES}, KINDS)
    if checkpoint.kind == "chat":
        return ChatModel(checkpoint, config)
    return EncoderModel(checkpoint, config, is_shared=is_shared)
