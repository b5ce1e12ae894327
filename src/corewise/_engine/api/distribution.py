"""From opened models to an engine whose steps run on ranks."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from corewise._engine.api.loading import Assembled, ModelSource, plan_budget
from corewise._engine.api.settings import EngineConfig
from corewise._engine.engine import Engine, EngineCore
from corewise._engine.memory import KVBudget, MemoryRequirements
from corewise._engine.parallel.driver import Driver, RemoteRunner
from corewise._engine.parallel.shard_lowering import CommOptions
from corewise._engine.parallel.worker import ModelSpec
from corewise._errors import CorewiseError
from corewise._kernels import trusted_isa
from corewise._models.convert import WeightLoader
from corewise._models.graph import KernelWork, PackedWeights
from corewise._models.graph.sharding import Shard, staging_bytes, table_bytes
from corewise._runtime.placement import place
from corewise._runtime.team import Team
from corewise._runtime.topology import detect_topology

_log = logging.getLogger("corewise")

COMM_OPTIONS = CommOptions()
"""Benchmarks and tests patch this."""


def distribute(models: list[ModelSource], settings: EngineConfig) -> Assembled:
    """`models` are the target and any draft model."""
    assert settings.layout
    loaders = [WeightLoader(model.checkpoint, model.graph, settings.weights) for model in models]
    shares = settings.layout.shares
    needs = [
        [_needs(model, loader, settings, shares, rank) for model, loader in zip(models, loaders, strict=True)]
        for rank in range(len(shares))
    ]
    with ExitStack() as on_failure:
        driver = Driver(settings.layout, cores=settings.cores, numa=settings.numa, threads=settings.threads)
        on_failure.callback(driver.close)
        if any(seat.oversubscribed for seat in driver.rank_infos):
            _log.warning("The ranks have more threads than cores, which is slow. Use fewer of either.")
        budget = _plan(models[0], needs, driver, settings)
        _convert(models, loaders, settings)
        wanted = [
            _wanted(model, budget.pages_of(its, needs[0][0]), budget, settings)
            for model, its in zip(models, needs[0], strict=True)
        ]
        digests = driver.ask("load", models=wanted, weights=settings.weights, kv=settings.kv, shares=shares)
        _check_same(digests, [loader.digest for loader in loaders], driver)
        works = [[KernelWork(*each) for each in work] for work in driver.ask("bind", savings=COMM_OPTIONS)[0]]
        runners = [
            RemoteRunner(
                model.graph, wanted[index], works[index], driver, index, COMM_OPTIONS, model.missing_ids
            )
            for index, model in enumerate(models)
        ]
        core = EngineCore(*runners, limits=settings.limits, speculate=settings.speculate)
        engine = Engine(core, settings.batch_window_s)
        driver.watch(engine.fail)
        on_failure.pop_all()
    return Assembled(engine, [sum(each.weights for each in its) for its in needs], loaders[0].digest)


def _needs(
    model: ModelSource, loader: WeightLoader, settings: EngineConfig, shares: list[float], rank: int
) -> MemoryRequirements:
    shard = Shard(model.graph, loader.quant_specs, shares, rank)
    needs = replace(model, graph=shard).needs(loader, settings, len(shares))
    return needs._replace(
        weights=PackedWeights.size(shard, shard.quant_specs) + table_bytes(model.graph, loader.quant_specs),
        buffers=max(needs.buffers, staging_bytes(model.graph, loader.quant_specs)),
    )


def _plan(
    target: ModelSource, needs: list[list[MemoryRequirements]], driver: Driver, settings: EngineConfig
) -> KVBudget:
    """One scheduler hands out the pages of all ranks, so each has as many as the one with the least room."""
    name, context, pages = target.checkpoint.name, target.checkpoint.config.max_positions, []
    for rank, (own, seat) in enumerate(zip(needs, driver.rank_infos, strict=True)):
        try:
            context, count = plan_budget(name, context, own, seat.memory_bytes, settings)
        except CorewiseError as error:
            raise CorewiseError(f"{driver.name(rank)}: {error}") from None
        pages.append(count)
    return KVBudget(context, min(pages))


def _convert(models: list[ModelSource], loaders: list[WeightLoader], settings: EngineConfig) -> None:
    """Here, where the user sees the progress. The ranks of this machine then find the result in the cache."""
    placement = place(detect_topology(), cores=settings.cores, numa=settings.numa)
    with placement.applied(), Team(trusted_isa(), placement.topology) as team:
        for model, loader in zip(models, loaders, strict=True):
            loader.view(model.tokenizer, team)


def _check_same(digests: list[list[str]], own: list[str], driver: Driver) -> None:
    for rank, digest in enumerate(digests):
        if digest != own:
            raise CorewiseError(
                f"{driver.name(rank)} has another model than this process. Give all the same files, "
                "and leave them as they are while the model loads."
            )


def _wanted(model: ModelSource, pages: int, budget: KVBudget, settings: EngineConfig) -> ModelSpec:
    name = model.checkpoint.name
    from_anywhere = str(Path(name).absolute()) if Path(name).exists() else name
    return ModelSpec(
        from_anywhere, model.checkpoint.origin["revision"], pages, model.capacity(budget, settings)
    )
