"""Chooses a placement for each machine, and ranks the machines."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from corewise._api.settings import EngineConfig
from corewise._plan.demand import ModelCost
from corewise._plan.hardware import HardwareSpec
from corewise._plan.placements import placements
from corewise._plan.prediction import Infeasible, PerfPrediction, check_workload, predict
from corewise._plan.schedule import BurstWorkload


class HardwarePlan(NamedTuple):
    hardware: HardwareSpec
    options: list[PerfPrediction | Infeasible]
    best: PerfPrediction | None
    """The highest throughput among those that meet the targets, or else among all that fit."""


def plan(
    demand: ModelCost,
    workload: BurstWorkload,
    settings: EngineConfig,
    hardware: HardwareSpec,
    slo: dict[str, float],
) -> HardwarePlan:
    check_workload(workload, demand, settings)
    options: list[PerfPrediction | Infeasible] = []
    wanted = min(workload.users, settings.limits.max_sequences)
    for placement in placements(hardware):
        option = predict(demand, workload, settings, placement)
        options.append(option)
        if placement.kind == "gpu" and isinstance(option, PerfPrediction) and option.at_once == wanted:
            break  # the GPU holds it all, so there is nothing to offload or to split
    fitting = [option for option in options if isinstance(option, PerfPrediction)]
    return HardwarePlan(hardware, options, min(fitting, key=lambda each: _merit(each, slo), default=None))


def ranked(plans: Iterable[HardwarePlan], slo: dict[str, float]) -> list[HardwarePlan]:
    """First those that meet the targets, the cheapest first, and among equals the fastest."""

    def order(each: HardwarePlan) -> tuple[float, ...]:
        if each.best is None:
            return (math.inf,)
        misses, slowness = _merit(each.best, slo)
        return misses, (not misses and each.hardware.price) or math.inf, slowness

    return sorted(plans, key=order)


def _merit(prediction: PerfPrediction, slo: dict[str, float]) -> tuple[bool, float]:
    return bool(prediction.misses(slo)), -prediction.tokens_per_s
