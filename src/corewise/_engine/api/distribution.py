"""From opened models to an engine whose steps run on ranks."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from corewise._engine.api.loading import ModelSource, StartedEngine, plan_budget
from corewise._engine.config import EngineConfig
from corewise._engine.drafting import DraftModel
from corewise._engine.engine import Engine, EngineCore
from corewise._engine.machine import Machine
from corewise._engine.memory import KVBudget, MemoryRequirements
from corewise._engine.parallel.driver import Driver, RemoteRunner
from corewise._engine.parallel.worker import ModelSpec
from corewise._errors import CorewiseError
from corewise._kernels import trusted_isa
from corewise._models.convert import WeightLoader
from corewise._models.graph import KernelWork, PackedWeights
from corewise._models.graph.sharding import Shard, staging_bytes, table_bytes
from corewise._runtime.placement import place
from corewise._runtime.topology import detect_topology

_log = logging.getLogger("corewise")


def start_on_ranks(models: list[ModelSource], config: EngineConfig, machine: Machine) -> StartedEngine:
    """`models` are the target and any draft model."""
    assert config.layout
    loaders = [model.loader(config) for model in models]
    shares = config.layout.shares
    needs = [
        [_needs(model, loader, config, shares, rank) for model, loader in zip(models, loaders, strict=True)]
        for rank in range(len(shares))
    ]
    with ExitStack() as resources:
        driver = Driver(config.layout, cores=config.cores, numa=config.numa, threads=config.threads)
        resources.callback(driver.close)
        if any(info.oversubscribed for info in driver.rank_infos):
            _log.warning("The ranks have more threads than cores, which is slow. Use fewer of either.")
        budget = _plan(models[0], needs, driver, config)
        _convert(models, loaders, config, machine)
        specs = [
            _model_spec(model, budget.pages_of(its, needs[0][0]), budget, config)
            for model, its in zip(models, needs[0], strict=True)
        ]
        digests = driver.ask("load", models=specs, weights=config.weights, kv=config.kv, shares=shares)
        _check_same(digests, [loader.digest for loader in loaders], driver)
        works = [[KernelWork(*each) for each in work] for work in driver.ask("bind")[0]]
        runners = [
            RemoteRunner(
                model.graph,
                model.cache_layout(config),
                specs[index],
                works[index],
                driver,
                index,
                model.banned_ids,
            )
            for index, model in enumerate(models)
        ]
        draft = DraftModel(runners[1], runners[0].vocab_size) if runners[1:] else None
        if draft:
            _log.info(f"{models[0].checkpoint.name} drafts with {models[1].checkpoint.name}.")
        core = EngineCore(runners[0], draft, limits=config.limits, speculate=config.speculate)
        engine = Engine(core, config.batch_window_ms / 1000, resources.pop_all())
    driver.watch(engine.fail)
    return StartedEngine(engine, [sum(each.weights for each in its) for its in needs], loaders[0].digest)


def _needs(
    model: ModelSource, loader: WeightLoader, config: EngineConfig, shares: list[float], rank: int
) -> MemoryRequirements:
    shard = Shard(model.graph, loader.quant_specs, shares, rank)
    needs = replace(model, graph=shard).memory_requirements(loader, config, len(shares))
    return needs._replace(
        weights=PackedWeights.size(shard, shard.quant_specs) + table_bytes(model.graph, loader.quant_specs),
        buffers=max(needs.buffers, staging_bytes(model.graph, loader.quant_specs)),
    )


def _plan(
    target: ModelSource, needs: list[list[MemoryRequirements]], driver: Driver, config: EngineConfig
) -> KVBudget:
    """One scheduler hands out the pages of all ranks, so each has as many as the one with the least room."""
    name, context, pages = target.checkpoint.name, target.checkpoint.config.max_positions, []
    for rank, (own, info) in enumerate(zip(needs, driver.rank_infos, strict=True)):
        try:
            context, count = plan_budget(name, context, own, info.memory_bytes, config)
        except CorewiseError as error:
            raise CorewiseError(f"{driver.name(rank)}: {error}") from None
        pages.append(count)
    return KVBudget(context, min(pages))


def _convert(
    models: list[ModelSource], loaders: list[WeightLoader], config: EngineConfig, machine: Machine
) -> None:
    """Here, where the user sees the progress. The ranks of this machine then find the result in the cache."""
    placement = place(detect_topology(), cores=config.cores, numa=config.numa)
    with placement.applied(), machine.team(trusted_isa(), placement, None) as team:
        for model, loader in zip(models, loaders, strict=True):
            loader.view(model.tokenizer, team)


def _check_same(digests: list[list[str]], own: list[str], driver: Driver) -> None:
    for rank, digest in enumerate(digests):
        if digest != own:
            raise CorewiseError(
                f"{driver.name(rank)} has another model than this process. Give all the same files, "
                "and leave them as they are while the model loads."
            )


def _model_spec(model: ModelSource, pages: int, budget: KVBudget, config: EngineConfig) -> ModelSpec:
    def from_anywhere(name: str) -> str:
        return str(Path(name).absolute()) if Path(name).exists() else name

    checkpoint = model.checkpoint
    name = from_anywhere(checkpoint.name)
    lora = from_anywhere(checkpoint.adapter.name) if checkpoint.adapter else None
    return ModelSpec(name, checkpoint.origin["revision"], lora, pages, model.capacity(budget, config))
