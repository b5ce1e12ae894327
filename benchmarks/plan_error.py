"""Sets `corewise plan`'s predictions beside what `corewise bench --batch` measured on this machine.

A shared machine's speed drifts, and no plan can know that. So each time is also predicted from the limits
that the benchmark measured just before and after its row, which leaves the error of the model alone.
"""

import argparse
import json
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from corewise._engine.config import ENGINE_OPTIONS, EngineConfig
from corewise._errors import format_bytes
from corewise._measure.plan.cost import ModelCost
from corewise._measure.plan.hardware import HardwareSpec, MemorySpec
from corewise._measure.plan.host import measure_host, with_gpu
from corewise._measure.plan.planner import plan_hardware
from corewise._measure.plan.prediction import PerfPrediction
from corewise._measure.plan.schedule import BurstWorkload
from corewise._measure.plan.shapes import open_shape
from corewise._stats import format_seconds

Result = dict[str, Any]

here = cache(measure_host)


class Pair(NamedTuple):
    measured: float
    predicted: float

    @property
    def error(self) -> float:
        return self.predicted / self.measured - 1


def is_modelled(result: Result) -> bool:
    config, workload = result["settings"], result["workload"]
    extras = (config.get(key) for key in ("prefix_cache", "draft", "ranks", "instances"))
    is_plain = config.get("speculate") == "off" and not any(extras)
    return bool(result["usage"] and workload["batch"] and not workload.get("lockstep") and is_plain)


def compare(result: Result, hardware: HardwareSpec) -> dict[str, Pair]:
    options = {name: value for name, value in result["settings"].items() if name in ENGINE_OPTIONS}
    config = EngineConfig(result["model"]["name"], **options)
    cost = ModelCost.of(open_shape(result["model"]["name"], result["model"]["revision"]), config)
    workload = BurstWorkload(
        *(result["workload"][key] for key in ("batch", "prompt_tokens", "output_tokens"))
    )
    hardware = with_gpu(hardware) if config.gpu_layers else hardware
    prediction = plan_hardware(cost, workload, config, hardware, {}).options[-1]
    if not isinstance(prediction, PerfPrediction):
        raise SystemExit(f"{prediction.reason} Run this when as much is free as was for the benchmark.")
    times = {"TTFT": ("ttft_s", prediction.ttft), "TPOT": ("tpot_s", prediction.tpot)}
    pairs = {name: Pair(result["timing"][key]["p50"], own.p50) for name, (key, own) in times.items() if own}
    return pairs | {"Memory": Pair(result["peak_rss_bytes"], sum(prediction.footprint))}


def as_it_was(result: Result, hardware: HardwareSpec) -> HardwareSpec:
    memory = MemorySpec("memory", hardware.room, 1e9 * result["usage"]["read_gb_per_s"])
    return replace(hardware, int8=1e9 * result["usage"]["int8_gop_per_s"], memory=(memory,))


def cell(name: str, pair: Pair | None) -> str:
    spell = format_bytes if name == "Memory" else format_seconds
    return f"{spell(pair.measured)}, {spell(pair.predicted)} ({pair.error:+.0%})" if pair else ""


def report(results: list[Result]) -> Iterator[str]:
    names = ("TTFT", "TPOT", "Memory")
    yield "Each cell has the measured figure, the predicted one, and the error. Times are at p50.\n"
    yield "| Model | Batch | Context | TTFT | TPOT | Peak memory | Time errors at the row's own limits |"
    yield "|---|---|---|---|---|---|---|"
    errors: dict[str, list[float]] = {"time": [], "memory": [], "time, at each row's own limits": []}
    for result in results:
        hardware, workload = here(result["settings"]["threads"]), result["workload"]
        pairs, own = compare(result, hardware), compare(result, as_it_was(result, hardware))
        own_errors = [pair.error for name, pair in own.items() if name != "Memory"]
        for name, pair in pairs.items():
            errors["memory" if name == "Memory" else "time"].append(pair.error)
        errors["time, at each row's own limits"] += own_errors
        case = (
            result["model"]["name"],
            workload["batch"],
            workload["prompt_tokens"] + workload["output_tokens"],
        )
        cells = (
            *case,
            *(cell(name, pairs.get(name)) for name in names),
            ", ".join(f"{e:+.0%}" for e in own_errors),
        )
        yield f"| {' | '.join(map(str, cells))} |"
    yield ""
    for name, each in errors.items():
        yield f"Median error in {name}: {median(map(abs, each)):.1%} (worst {max(map(abs, each)):.0%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="JSON from `corewise bench`")
    results = [
        each for file in parser.parse_args().files for each in json.loads(file.read_bytes())["results"]
    ]
    if not (modelled := list(filter(is_modelled, results))):
        raise SystemExit("No result is a plain batch. Run `corewise bench` with --batch.")
    print("\n".join(report(modelled)))
    if left_out := len(results) - len(modelled):
        print(f"Left out, as skipped or not a plain batch: {left_out}")


if __name__ == "__main__":
    main()
