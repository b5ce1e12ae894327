"""One run of `corewise plan`: the best placement on each machine, and a ranking of the machines."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from corewise import _checks as check
from corewise._engine.config import EngineConfig
from corewise._engine.layer_split import SplitPlanner
from corewise._engine.memory import KVBudget
from corewise._errors import CorewiseError
from corewise._measure.plan.cost import ModelCost
from corewise._measure.plan.hardware import HardwareSpec, hardware_presets, open_hardware
from corewise._measure.plan.host import HERE, measure_host, with_gpu
from corewise._measure.plan.prediction import Infeasible, PerfPrediction, check_workload, predict
from corewise._measure.plan.roofline import GpuLayers, OnGpu, placements
from corewise._measure.plan.schedule import BurstWorkload
from corewise._measure.plan.shapes import open_shape

_ALL = "all"


class HardwarePlan(NamedTuple):
    hardware: HardwareSpec
    options: list[PerfPrediction | Infeasible]
    best: PerfPrediction | None
    """The highest throughput among those that meet the targets, or else among all that fit."""


class PlanResult(NamedTuple):
    cost: ModelCost
    workload: BurstWorkload
    config: EngineConfig
    slo: dict[str, float]
    plans: list[HardwarePlan]
    """The best machine first."""

    @property
    def succeeded(self) -> bool:
        """Whether the model fits somewhere, and meets the SLO there."""
        best = self.plans[0].best
        return best is not None and not best.misses(self.slo)


def plan_model(
    config: EngineConfig,
    workload: BurstWorkload,
    slo: dict[str, float],
    *,
    hardware: Sequence[str],
    prices: Mapping[str, float],
    remeasure: bool,
) -> PlanResult:
    """`hardware` names presets and files. By default it is this machine, and with an SLO every preset too."""
    cost = ModelCost.of(open_shape(str(config.model), config.revision), config)
    check_workload(workload, cost, config)
    machines = _open_machines(hardware or ([HERE, _ALL] if slo else [HERE]), config.threads, remeasure)
    if config.gpu_layers:
        machines = [with_gpu(each) if each.name == HERE else each for each in machines]
        if not any(each.gpu for each in machines):
            raise CorewiseError("--gpu-layers needs hardware with a GPU. Describe one, or leave it out.")
    for name in prices:
        check.choice("The name in --price", name, [each.name for each in machines])
    priced = (replace(each, price=prices.get(each.name, each.price)) for each in machines)
    plans = (plan_hardware(cost, workload, config, each, slo) for each in priced)
    return PlanResult(cost, workload, config, slo, _ranked(plans, slo))


def _open_machines(names: Sequence[str], threads: int | None, remeasure: bool) -> list[HardwareSpec]:
    wanted = dict.fromkeys(
        each for name in names for each in (hardware_presets() if name == _ALL else [name])
    )
    if remeasure and HERE not in wanted:
        raise CorewiseError(f"--measure is for this machine. Add --hardware {HERE}, or leave it out.")
    described = [open_hardware(name) for name in wanted if name != HERE]
    machines = [each.with_cores(threads or each.cores) for each in described]
    if HERE in wanted:
        machines.insert(0, measure_host(threads, remeasure=remeasure))
    for index, each in enumerate(machines):
        if any(each.name == other.name for other in machines[:index]):
            raise CorewiseError(f"Two machines are called {each.name}. Give one of them another name.")
    return machines


def plan_hardware(
    cost: ModelCost,
    workload: BurstWorkload,
    config: EngineConfig,
    hardware: HardwareSpec,
    slo: dict[str, float],
) -> HardwarePlan:
    options: list[PerfPrediction | Infeasible] = []
    wanted = min(workload.users, config.limits.max_sequences)
    for placement in placements(hardware):
        if config.gpu_layers and isinstance(placement, OnGpu):
            split = _fit_layers(cost, workload, config, placement)
            options.append(split if isinstance(split, Infeasible) else predict(cost, workload, config, split))
            break
        option = predict(cost, workload, config, placement)
        options.append(option)
        if placement.kind == "gpu" and isinstance(option, PerfPrediction) and option.concurrency == wanted:
            break  # the GPU holds it all, so there is nothing to offload or to split
    fitting = [option for option in options if isinstance(option, PerfPrediction)]
    return HardwarePlan(hardware, options, min(fitting, key=lambda each: _sort_key(each, slo), default=None))


def _fit_layers(
    cost: ModelCost, workload: BurstWorkload, config: EngineConfig, on: OnGpu
) -> GpuLayers | Infeasible:
    """Asks the engine's own planner how many layers fit, beside the KV cache of all the running requests."""
    config = replace(config, max_context=workload.context, kv_memory=1)  # both count as fixed
    planner = SplitPlanner(cost.shape.name, cost.shape.graph, cost.quant_specs, None, config)
    split = GpuLayers(on.hardware, on.gpu, planner.most, planner.candidates.total)
    if not planner.most:
        return Infeasible(
            split, f"Its layers stay on the CPU, as {next(iter(planner.candidates.obstacles))}."
        )
    sequences = min(workload.users, config.limits.max_sequences)
    pages = sequences * cost.needs(config.limits.max_tokens).paging.footprint(workload.context)
    room_bytes = int(on.room / on.gpu.cards)
    try:
        layers, _ = planner.fit(KVBudget(workload.context, pages), room_bytes, room_bytes)
    except CorewiseError as error:
        return Infeasible(split, str(error))
    if not layers:
        return Infeasible(split, "No layer fits the GPU with its KV cache.")
    return replace(split, layers=layers)


def _ranked(plans: Iterable[HardwarePlan], slo: dict[str, float]) -> list[HardwarePlan]:
    """First those that meet the targets, the cheapest first, and among equals the fastest."""

    def order(each: HardwarePlan) -> tuple[float, ...]:
        if each.best is None:
            return (math.inf,)
        misses, slowness = _sort_key(each.best, slo)
        return misses, (not misses and each.hardware.price) or math.inf, slowness

    return sorted(plans, key=order)


def _sort_key(prediction: PerfPrediction, slo: dict[str, float]) -> tuple[bool, float]:
    return bool(prediction.misses(slo)), -prediction.tokens_per_s
