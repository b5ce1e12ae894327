"""From a model's name to a running engine. All that can be refused is refused before any weight is read."""

import os
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

from corewise._checkpoints import Checkpoint, open_checkpoint
from corewise._engine.api.settings import EngineConfig
from corewise._engine.engine import Engine, EngineCore
from corewise._engine.memory import KVBudget, MemoryRequirements, plan_memory
from corewise._engine.pages import PagingSpec
from corewise._engine.runner import LocalRunner
from corewise._engine.tiering import ResidentModel, place_in_tiers
from corewise._errors import CorewiseError
from corewise._kernels import KV_FORMATS, trusted_isa
from corewise._models.convert import WeightLoader
from corewise._models.families import FAMILIES, record
from corewise._models.graph import BatchCapacity, Graph, KVCache, buffer_bytes
from corewise._runtime.placement import place
from corewise._runtime.team import Team
from corewise._runtime.topology import detect_topology
from corewise._text import Tokenizer


@dataclass(frozen=True)
class ModelSource:
    """A model of which only the small files have been read."""

    checkpoint: Checkpoint
    graph: Graph

    @classmethod
    def open(cls, name: str | os.PathLike[str], revision: str | None = None) -> Self:
        checkpoint = open_checkpoint(name, revision, families=FAMILIES)
        return cls(checkpoint, record(checkpoint.config))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.checkpoint.text)

    @property
    def missing_ids(self) -> list[int]:
        """The rows of the head, mostly padding, for which the tokenizer has no token."""
        return self.tokenizer.missing_ids(self.graph.vocab_size)

    def needs(self, loader: WeightLoader, settings: EngineConfig, ranks: int = 1) -> MemoryRequirements:
        buffers = buffer_bytes(self.graph, settings.limits.max_tokens, ranks)
        return MemoryRequirements(
            weights=loader.weight_bytes,
            buffers=max(buffers, loader.working_bytes),
            page=KVCache.page_bytes(self.graph, KV_FORMATS[settings.kv]),
            paging=PagingSpec(KVCache.group_windows(self.graph), settings.limits.max_tokens),
        )

    def capacity(self, budget: KVBudget, settings: EngineConfig) -> BatchCapacity:
        context = min(budget.context, self.checkpoint.config.max_positions)
        return BatchCapacity(settings.limits.max_tokens, settings.limits.max_sequences, context)


class Assembled(NamedTuple):
    engine: Engine
    weight_bytes: list[int]
    """In each rank."""
    digest: str
    """Of the target's config and weights."""


def models_to_run(
    target: ModelSource, draft: ModelSource | None, settings: EngineConfig
) -> list[ModelSource]:
    """The target, and the draft model if it will be used."""
    name, model_context = target.checkpoint.name, target.checkpoint.config.max_positions
    if settings.max_context and settings.max_context > model_context:
        raise CorewiseError(
            f"max_context is {settings.max_context:,}, but {name} holds {model_context:,} tokens. Lower it."
        )
    if draft and draft.tokenizer.fingerprint != target.tokenizer.fingerprint:
        raise CorewiseError(
            f"{draft.checkpoint.name} cannot draft for {name}, because their tokenizers differ. "
            "Choose a smaller model of the same series."
        )
    return [target, draft] if draft and settings.speculate != "off" else [target]


def plan_budget(
    name: str, context: int, needs: list[MemoryRequirements], memory_bytes: int, settings: EngineConfig
) -> KVBudget:
    """`context` is the longest that could be used. `needs` are the target's, and then any draft model's."""
    return plan_memory(
        name,
        needs[0],
        memory_bytes,
        draft=needs[1] if needs[1:] else None,
        model_context=context,
        max_context=settings.max_context,
        kv_memory=settings.kv_memory,
        max_sequences=settings.limits.max_sequences,
    )


def assemble(target: ModelSource, draft: ModelSource | None, settings: EngineConfig) -> Assembled:
    models = models_to_run(target, draft, settings)
    if settings.layout:
        from corewise._engine.api.distribution import distribute

        return distribute(models, settings)
    isa, limits = trusted_isa(), settings.limits
    placement = place(detect_topology(), cores=settings.cores, numa=settings.numa, threads=settings.threads)
    loaders = [WeightLoader(model.checkpoint, model.graph, settings.weights) for model in models]
    needs = [model.needs(loader, settings) for model, loader in zip(models, loaders, strict=True)]
    name, context = target.checkpoint.name, target.checkpoint.config.max_positions
    budget = plan_budget(name, context, needs, placement.topology.memory_bytes, settings)

    with placement.applied(), ExitStack() as on_failure:  # the threads that start here inherit it
        team = on_failure.enter_context(Team(isa, placement.topology, settings.threads))
        residents = []
        for model, loader, its_needs in zip(models, loaders, needs, strict=True):
            weights = loader.load(model.tokenizer, team)
            kv = KVCache(model.graph, KV_FORMATS[settings.kv], budget.pages_of(its_needs, needs[0]))
            runner = LocalRunner(
                model.graph, weights, kv, model.capacity(budget, settings), team, model.missing_ids
            )
            residents.append(ResidentModel(model.graph, weights, kv, runner))
        place_in_tiers(placement, residents)
        core = EngineCore(*(each.runner for each in residents), limits=limits, speculate=settings.speculate)
        engine = Engine(core, settings.batch_window_s)
        on_failure.pop_all()
    return Assembled(engine, [sum(each.weights for each in needs)], loaders[0].digest)
