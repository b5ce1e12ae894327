"""From a model's name to a running engine. All that can be refused is refused before any weight is read."""

import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

from corewise._checkpoints import Checkpoint, open_checkpoint
from corewise._engine.api.draft_search import draft_on_disk, known_draft
from corewise._engine.api.vision import Vision
from corewise._engine.config import EngineConfig, StrPath
from corewise._engine.drafting import DraftModel, MtpDraft
from corewise._engine.engine import Engine, EngineCore
from corewise._engine.layer_split import SplitPlanner, plan_split
from corewise._engine.machine import Machine
from corewise._engine.memory import KVBudget, MemoryRequirements, plan_memory, require_memory
from corewise._engine.pages import PagingSpec
from corewise._engine.prompt_cache import prompt_cache
from corewise._engine.runner import DraftRunner, LocalRunner
from corewise._engine.split_runner import SplitRunner
from corewise._engine.tiering import ResidentModel, place_in_tiers
from corewise._engine.tower_runner import TowerHost
from corewise._errors import CorewiseError
from corewise._kernels import KV_FORMATS, trusted_isa
from corewise._models.convert import WeightLoader
from corewise._models.convert.lora import with_adapter
from corewise._models.families import FAMILIES, record
from corewise._models.graph import (
    BatchCapacity,
    CacheLayout,
    Graph,
    KVCache,
    PackedWeights,
    buffer_bytes,
)
from corewise._models.graph.images import ImageInputs, lower_decoder
from corewise._runtime.placement import place
from corewise._runtime.team import Team
from corewise._runtime.topology import detect_topology
from corewise._text import Tokenizer

_log = logging.getLogger("corewise")

_KV_HEADROOM = 1.5
"""A draft model that nobody has named must leave memory for so many whole contexts."""

_tokenizers = WeakKeyDictionary[Checkpoint, Tokenizer]()
"""One can take a second to build, and a checkpoint with an MTP head has several `ModelSource`s."""


@dataclass(frozen=True)
class ModelSource:
    """A model of which only the small files have been read."""

    checkpoint: Checkpoint
    graph: Graph
    is_mtp: bool = False
    """Whether `graph` is the checkpoint's MTP head, whose weights are loaded with its model's."""
    is_optional: bool = False
    """Whether it is a draft model that nobody has named, which is left out if it does not fit or load."""
    vision: Vision | None = None
    """Set by `with_vision`."""

    @classmethod
    def open(cls, name: StrPath, revision: str | None = None, lora: StrPath | None = None) -> Self:
        checkpoint = open_checkpoint(name, revision, families=FAMILIES)
        if lora is not None:
            checkpoint = with_adapter(checkpoint, lora)
        return cls(checkpoint, record(checkpoint.config, checkpoint))

    @classmethod
    def of(cls, config: EngineConfig) -> Self:
        return cls.open(config.model, config.revision, config.lora)

    @property
    def tokenizer(self) -> Tokenizer:
        if self.checkpoint not in _tokenizers:
            _tokenizers[self.checkpoint] = Tokenizer.load(self.checkpoint.text)
        return _tokenizers[self.checkpoint]

    @property
    def image_inputs(self) -> ImageInputs | None:
        return self.vision.inputs if self.vision else None

    def with_vision(self, config: EngineConfig) -> Self:
        return replace(self, vision=Vision.of(self.checkpoint, self.graph, config))

    @property
    def banned_ids(self) -> list[int]:
        """Never sampled: the head's rows that have no token, mostly padding, and suppressed tokens."""
        missing = self.tokenizer.missing_ids(self.graph.vocab_size)
        return sorted({*missing, *self.checkpoint.generation.suppress_tokens})

    def loader(self, config: EngineConfig) -> WeightLoader:
        return WeightLoader(self.checkpoint, self.graph, config.weights)

    def cache_layout(self, config: EngineConfig) -> CacheLayout:
        return CacheLayout(self.graph, KV_FORMATS[config.kv])

    def memory_requirements(
        self, loader: WeightLoader | None, config: EngineConfig, ranks: int = 1
    ) -> MemoryRequirements:
        """Without a `loader`, its weights are counted elsewhere."""
        buffers, layout = buffer_bytes(self.graph, config.limits.max_tokens, ranks), self.cache_layout(config)
        return MemoryRequirements(
            weights=loader.weight_bytes if loader else 0,
            buffers=max(buffers, loader.working_bytes if loader else 0),
            page=layout.page_bytes,
            paging=PagingSpec.of(layout, config.limits.max_tokens),
        )

    def capacity(self, budget: KVBudget, config: EngineConfig) -> BatchCapacity:
        context = min(budget.context, self.checkpoint.config.max_positions)
        return BatchCapacity(config.limits.max_tokens, config.limits.max_sequences, context)


class StartedEngine(NamedTuple):
    engine: Engine
    weight_bytes: list[int]
    """In each rank."""
    digest: str
    """Of the target's config and weights."""


def with_draft(target: ModelSource, config: EngineConfig) -> list[ModelSource]:
    """The target, and then what drafts for it, if anything: a named model, its MTP head, or a model found."""
    name, model_context = target.checkpoint.name, target.checkpoint.config.max_positions
    named = (
        None if config.draft is None or config.draft in ("auto", "off") else ModelSource.open(config.draft)
    )
    if config.max_context and config.max_context > model_context:
        raise CorewiseError(
            f"max_context is {config.max_context:,}, but {name} holds {model_context:,} tokens. Lower it."
        )
    if named and named.tokenizer.fingerprint != target.tokenizer.fingerprint:
        raise CorewiseError(
            f"{named.checkpoint.name} cannot draft for {name}, because their tokenizers differ. "
            "Choose a smaller model of the same series."
        )
    if config.speculate == "off":
        return [target]
    if not named and target.graph.mtp and not config.layout:
        return [
            replace(target, graph=target.graph.feeding_mtp()),
            replace(target, graph=target.graph.mtp, is_mtp=True, vision=None),
        ]
    draft = named or _found_draft(target, config)
    return [target, draft] if draft else [target]


def _found_draft(target: ModelSource, config: EngineConfig) -> ModelSource | None:
    if config.draft == "auto":
        return draft_on_disk(target, config) or known_draft(target, config)
    # Other nodes have other caches, and a fixed `kv_memory` was reckoned without a draft model's share.
    if config.draft is None and config.speculate == "auto" and not (config.layout or config.kv_memory):
        return draft_on_disk(target, config)
    return None


def plan_budget(
    name: str, context: int, needs: list[MemoryRequirements], memory_bytes: int, config: EngineConfig
) -> KVBudget:
    """`context` is the longest that could be used. `needs` are the target's, and then any draft model's."""
    return plan_memory(
        name,
        needs[0],
        memory_bytes,
        draft=needs[1] if needs[1:] else None,
        model_context=context,
        max_context=config.max_context,
        kv_memory=config.kv_bytes,
        max_sequences=config.limits.max_sequences,
    )


def within_memory(config: EngineConfig, memory_bytes: int, who: str) -> EngineConfig:
    """Fixes `max_context` and `kv_memory` at what a load would choose on a machine with only that much.

    `who` is named in the message if it is too little.
    """
    target = ModelSource.of(config)
    config = replace(config, draft=config.draft or "off")  # as with any fixed `kv_memory`, none is looked for
    models = with_draft(target, config)
    _, needs = _loaders_and_needs(models, config)
    if _lacks_room(models, needs, memory_bytes, config):
        config, needs = replace(config, draft="off"), needs[:1]
    name, context = f"{who} of {target.checkpoint.name}", target.checkpoint.config.max_positions
    budget = plan_budget(name, context, needs, memory_bytes, config)
    kv_bytes = sum(each.page * budget.pages_of(each, needs[0]) for each in needs)
    return replace(config, max_context=budget.context, kv_memory=kv_bytes)


def start_in_process(models: list[ModelSource], config: EngineConfig, machine: Machine) -> StartedEngine:
    """`models` are the target and any draft model."""
    isa, checkpoint = trusted_isa(), models[0].checkpoint
    placement = place(detect_topology(), cores=config.cores, numa=config.numa, threads=config.threads)
    _refuse_if_too_large(models[0], config, placement.topology.memory_bytes)
    loaders, needs = _loaders_and_needs(models, config)

    with placement.applied(), ExitStack() as resources:  # the threads that start here inherit the placement
        with machine.memory.planning:
            available = machine.memory.available_bytes(placement.topology.memory_bytes)
            if _lacks_room(models, needs, available, config):
                models, loaders, needs = models[:1], loaders[:1], needs[:1]
            budget = plan_budget(checkpoint.name, checkpoint.config.max_positions, needs, available, config)
            promised = sum(each.weights + each.buffers for each in needs) + (config.kv_bytes or 0)
            reservation = resources.enter_context(machine.memory.reserving(promised))
        team = resources.enter_context(machine.team(isa, placement, config.threads))
        split = None
        if config.gpu_layers:
            target = checkpoint.name, models[0].graph, loaders[0].quant_specs, models[0].image_inputs
            split = plan_split(SplitPlanner(*target, config), budget, team, resources)
        if split:
            models, budget = [replace(models[0], graph=split.share.graph), *models[1:]], split.budget
        residents: list[ResidentModel] = []
        for model, loader, its_needs in zip_longest(models, loaders, needs):
            layout = split.share.layout if split and not residents else model.cache_layout(config)
            kv, capacity = (
                KVCache(layout, budget.pages_of(its_needs, needs[0])),
                model.capacity(budget, config),
            )
            try:
                weights = _load(model, loader, kv, capacity, team) if loader else residents[0].weights
            except CorewiseError as error:
                if not model.is_optional:
                    raise
                _log.warning(f"{checkpoint.name} runs without a draft model. {error}")
                models, needs = models[:1], needs[:1]
                break
            arguments = model.graph, weights, kv, capacity, team, (model if loader else models[0]).banned_ids
            runner: LocalRunner
            if residents:
                runner = DraftRunner(*arguments)
            elif split:
                runner = SplitRunner(*arguments, model.image_inputs, split.kernels)
            else:
                runner = LocalRunner(*arguments, model.image_inputs)
            residents.append(ResidentModel(model.graph, weights, kv, runner))
        place_in_tiers(placement, residents[: len(loaders)])
        if config.prompt_cache:
            resources.enter_context(prompt_cache(config, residents, loaders[0].digest, isa))
        runners = [each.runner for each in residents]
        # A KV cache of the default size is only a ceiling, so it is promised nothing.
        pools = [(each.runner.pool, each.kv.layout.page_bytes) for each in residents if config.kv_bytes]
        tower = TowerHost(machine, isa, placement, config.threads)
        if vision := models[0].vision:
            vision.host = tower
        reservation.untouched_bytes = lambda: (
            sum(pool.untouched * page_bytes for pool, page_bytes in pools) + tower.untouched_bytes()
        )
        core = EngineCore(
            runners[0], _draft_model(models, runners), limits=config.limits, speculate=config.speculate
        )
        engine = Engine(core, config.batch_window_ms / 1000, resources.pop_all())
    return StartedEngine(engine, [sum(each.weights for each in needs)], loaders[0].digest)


def _load(
    model: ModelSource, loader: WeightLoader, kv: KVCache, capacity: BatchCapacity, team: Team
) -> PackedWeights:
    """Compiles the model's kernels during any conversion. An error there recurs when the runner is built."""

    def compile_kernels() -> None:
        untouched = PackedWeights(model.graph, loader.quant_specs)
        lower_decoder(model.graph, untouched, kv, capacity, team, model.image_inputs)

    with ThreadPoolExecutor(1) as background:
        if team.size > 1 and not loader.is_converted:
            background.submit(compile_kernels)
        return loader.load(model.tokenizer, team)


def _loaders_and_needs(
    models: list[ModelSource], config: EngineConfig
) -> tuple[list[WeightLoader], list[MemoryRequirements]]:
    """An MTP head has no loader."""
    loaders = [model.loader(config) for model in models if not model.is_mtp]
    return loaders, [
        model.memory_requirements(loader, config) for model, loader in zip_longest(models, loaders)
    ]


def _lacks_room(
    models: list[ModelSource], needs: list[MemoryRequirements], memory_bytes: int, config: EngineConfig
) -> bool:
    """Whether the last model is optional, and with it the target might not load, or lose context."""
    if not models[-1].is_optional:
        return False
    context = config.max_context or models[0].checkpoint.config.max_positions
    kv_bytes = sum(each.page * each.paging.footprint(context) for each in needs)
    with suppress(CorewiseError):
        spare_bytes = require_memory("", needs, config.kv_bytes or 0, memory_bytes)
        if kv_bytes <= (config.kv_bytes or spare_bytes / _KV_HEADROOM):
            return False
    _log.log(
        logging.WARNING if config.draft == "auto" else logging.INFO,
        f"There is too little memory to draft with {models[-1].checkpoint.name}. Lower max_context.",
    )
    return True


def _draft_model(models: list[ModelSource], runners: list[LocalRunner]) -> DraftModel | None:
    if len(models) == 1:
        return None
    if models[1].is_mtp:
        _log.info(f"{models[0].checkpoint.name} drafts with its MTP head.")
        return MtpDraft(runners[1], runners[0])
    _log.info(f'{models[0].checkpoint.name} drafts with {models[1].checkpoint.name}. draft="off" loads none.')
    return DraftModel(runners[1], runners[0].vocab_size)


def _refuse_if_too_large(model: ModelSource, config: EngineConfig, memory_bytes: int) -> None:
    """Sizing a GPTQ model exactly reads its tensors, and so downloads them. A lower bound does not."""
    if bits := model.checkpoint.least_bits:
        weights = model.graph.parameter_count * bits // 8
        least = MemoryRequirements(weights, buffers=0, page=0)
        require_memory(model.checkpoint.name, [least], config.kv_bytes or 0, memory_bytes)
