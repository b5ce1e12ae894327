"""A `PlanResult` as text and as JSON."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any, TypeAlias

from corewise._errors import format_bytes
from corewise._measure.plan.cost import ModelCost
from corewise._measure.plan.hardware import HardwareSpec
from corewise._measure.plan.planner import HardwarePlan, PlanResult
from corewise._measure.plan.prediction import Infeasible, PerfPrediction
from corewise._measure.plan.roofline import GpuLayers, OnCpu
from corewise._measure.plan.schedule import BurstWorkload
from corewise._stats import Percentiles, format_count, format_number, format_seconds

Block: TypeAlias = str | Sequence[Sequence[str]]
"""Text, or the rows of a table."""

_Slo: TypeAlias = dict[str, float]

_BOUNDS = {"memory": "memory bandwidth", "compute": "compute", "link": "the link", "overhead": "overhead"}


def as_blocks(result: PlanResult) -> Iterator[Block]:
    """The verdict first, and then what it rests on."""
    cost, workload, config, slo, plans = result
    first, best = plans[0], plans[0].best
    yield (
        f"Predicted for {cost.shape.name}, with {format_count(workload.users, 'user')} at once, "
        f"{workload.prompt_tokens:,} tokens in and {workload.output_tokens:,} out.\n"
        f"{_verdict(plans, slo)}\n"
    )
    if any(each.hardware.gpu for each in plans) and not config.gpu_layers:
        yield "What uses a GPU stands for some other, good engine. For corewise's own, add --gpu-layers.\n"
    yield "\n"
    yield [*(_details(cost, workload, best) if best else ()), *_machine(first.hardware)]
    if len(plans) > 1:
        options = [(each.hardware, each.best or each.options[-1]) for each in plans]
        yield from _comparison(options, slo, ranks_hardware=True)
    elif len(first.options) > 1:
        yield from _comparison([(first.hardware, each) for each in first.options], slo, ranks_hardware=False)


def _verdict(plans: list[HardwarePlan], slo: _Slo) -> str:
    hardware, options, best = plans[0]
    if best is None:
        reason = next(option.reason for option in reversed(options) if isinstance(option, Infeasible))
        return f"It does not fit. {reason}" if len(plans) == 1 else "It fits on none of these machines."
    choice = ", ".join([hardware.name] * (len(plans) > 1) + [best.placement.label] * (len(options) > 1))
    misses, speed = " and ".join(best.misses(slo)), _speed(best)
    if misses and choice:
        return f"Nothing meets the targets. The fastest is {choice}, which misses {misses}: {speed}."
    if misses:
        return f"It fits, but misses the target for {misses}: {speed}."
    if choice:
        return f"Choose {choice}: {speed}."
    return f"It fits{' and meets the targets' * bool(slo)}: {speed}."


def _speed(prediction: PerfPrediction) -> str:
    first = f"{format_seconds(prediction.ttft.p50)} to the first token"
    if not (tpot := prediction.tpot):
        return first
    return f"{first}, then {format_number(1 / tpot.p50)} tokens/s{' for each user' * (tpot.count > 1)}"


def _details(cost: ModelCost, workload: BurstWorkload, best: PerfPrediction) -> list[tuple[str, str]]:
    weights, kv, scratch, process = map(format_bytes, best.footprint)
    rows = [
        ("TTFT", _latency(best.ttft, best.prefill_shares)),
        *([("TPOT", _latency(best.tpot, best.decode_shares))] if best.tpot else ()),
        ("End to end", _latency(best.e2e, {})),
        ("Throughput", f"{format_number(best.tokens_per_s)} output tokens/s in all"),
        ("Memory", f"{format_bytes(sum(best.footprint))} at the peak"),
        ("  Weights", f"{weights} ({cost.weights})"),
        ("  KV cache", f"{kv} ({cost.kv.name})"),
        ("  Scratch", scratch),
        ("  Process", process),
        ("Room for", f"{format_count(best.capacity, 'sequence')} of {workload.context:,} tokens"),
    ]
    if best.concurrency * best.placement.instances < workload.users:
        rows.append(
            ("Queue", f"{best.concurrency * best.placement.instances:,} run at once, and the rest wait")
        )
    if flags := _flags(best, workload):
        rows.append(("Run it with", " ".join(flags)))
    if (servers := _servers(best)) > 1:
        rows.append(("Servers", f"{servers:,}, one on each host"))
    return rows


def _latency(times: Percentiles, shares: dict[str, float]) -> str:
    text = format_seconds(times.p50)
    if times.count > 1:
        text += f" at p50, {format_seconds(times.p95)} at p95"
    return text + "".join(f", bound by {_BOUNDS[bound]} ({shares[bound]:.0%})" for bound in list(shares)[:1])


def _flags(prediction: PerfPrediction, workload: BurstWorkload) -> list[str]:
    """The flags that a run needs to match the prediction, beyond those that `plan` was given."""
    placement, flags = prediction.placement, []
    if isinstance(placement, GpuLayers):
        return ["--gpu-layers", str(placement.layers)]
    if not isinstance(placement, OnCpu):
        return []
    sockets = placement.hardware.sockets
    for name, count in (("--ranks", placement.ranks), ("--instances", min(placement.instances, sockets))):
        flags += [name, str(count)] * (count > 1)
    if placement.ranks > sockets:
        flags += ["--nodes", "HOSTS"]
    if placement.sockets > 1:
        flags += ["--threads", str(placement.sockets * placement.hardware.cores)]
    if prediction.kv_memory:
        flags += ["--max-context", str(workload.context)]
        flags += ["--kv-memory", f"{math.ceil(prediction.kv_memory / 1e6)}MB"]
    if prediction.concurrency * placement.instances == prediction.capacity < workload.users:
        flags += ["--max-batch-sequences", str(prediction.concurrency)]
    return flags


def _servers(prediction: PerfPrediction) -> int:
    """One server on each host, since `--instances` divides only one."""
    return math.ceil(prediction.placement.instances / prediction.placement.hardware.sockets)


def _machine(hardware: HardwareSpec) -> list[tuple[str, str]]:
    counts = {"hosts": hardware.hosts, "sockets": hardware.sockets}
    layout = "".join(f"{count} {noun} of " for noun, count in counts.items() if count > 1)
    cores, peak = format_count(hardware.cores, "core"), format_number(hardware.int8 / 1e12)
    rows = [("Hardware", f"{hardware.name}: {layout}{cores}, {hardware.isa}, {peak} int8 TOP/s")]
    for name, size, bandwidth, _ in (*hardware.memory, *([hardware.gpu.memory] if hardware.gpu else ())):
        rows.append((f"  {name}", f"{format_bytes(size)} at {format_bytes(bandwidth)}/s"))
    notes = {"  Source": hardware.source, "  Derived": hardware.derived, "  Assumed": hardware.assumed}
    return rows + [(name, note) for name, note in notes.items() if note]


def _comparison(
    options: list[tuple[HardwareSpec, PerfPrediction | Infeasible]], slo: _Slo, *, ranks_hardware: bool
) -> Iterator[Block]:
    """Columns that would say nothing are left out."""
    rows = [
        {
            "Hardware": hardware.name * ranks_hardware,
            "Price": f"{hardware.price:,.10g}" if hardware.price and ranks_hardware else "",
            "Placement": option.placement.label,
            **(_figures(option, slo) if isinstance(option, PerfPrediction) else {"Verdict": "does not fit"}),
        }
        for hardware, option in options
    ]
    names = [
        "Hardware",
        "Price",
        "Placement",
        "TTFT p95",
        "TPOT p95",
        "Tokens/s",
        "Decode bound",
        "Verdict",
    ]
    columns = [name for name in names if any(row.get(name) for row in rows)]
    yield "\nPredicted, not measured:\n"
    yield [columns, *([row.get(name, "") for name in columns] for row in rows)]
    for hardware, option in options:
        if isinstance(option, Infeasible):
            yield f"\n{hardware.name}, {option.placement.label}: {option.reason}\n"


def _figures(prediction: PerfPrediction, slo: _Slo) -> dict[str, str]:
    misses = " and ".join(prediction.misses(slo))
    return {
        "TTFT p95": format_seconds(prediction.ttft.p95),
        "TPOT p95": format_seconds(prediction.tpot.p95) if prediction.tpot else "",
        "Tokens/s": format_number(prediction.tokens_per_s),
        "Decode bound": next(iter(prediction.decode_shares), ""),
        "Verdict": f"misses {misses}" if misses else "meets the targets" * bool(slo),
    }


def as_dict(result: PlanResult) -> dict[str, Any]:
    cost, workload, config, slo, plans = result
    return {
        "predicted": True,
        "model": cost.shape.name,
        "weights": cost.weights,
        "kv": cost.kv.name,
        **workload._asdict(),
        "max_batch_tokens": config.limits.max_tokens,
        "max_batch_sequences": config.limits.max_sequences,
        "batching": "static" if config.limits.static else "continuous",
        "slo_s": slo,
        "plans": [
            {
                "hardware": _hardware_dict(each.hardware),
                "recommended": each.best.placement.label if each.best else None,
                "placements": [_option_dict(option, workload, slo) for option in each.options],
            }
            for each in plans
        ],
    }


def _hardware_dict(hardware: HardwareSpec) -> dict[str, Any]:
    plain = ("name", "price", "isa", "cores", "sockets", "hosts", "source", "derived", "assumed")
    return {key: getattr(hardware, key) for key in plain} | {
        "int8_operations_per_s": hardware.int8,
        "memory": [
            {"name": name, "bytes": size, "bytes_per_s": bandwidth, "cache": is_cache}
            for name, size, bandwidth, is_cache in hardware.memory
        ],
        "gpu": hardware.gpu.name if hardware.gpu else None,
    }


def _option_dict(option: PerfPrediction | Infeasible, workload: BurstWorkload, slo: _Slo) -> dict[str, Any]:
    placement = option.placement
    head = {
        "name": placement.label,
        "kind": placement.kind,
        "runs_in_corewise": isinstance(placement, OnCpu | GpuLayers),
    }
    if isinstance(option, Infeasible):
        return head | {"fits": False, "reason": option.reason}
    latencies = {"ttft_s": option.ttft, "tpot_s": option.tpot, "e2e_s": option.e2e}
    return head | {
        "fits": True,
        "memory_bytes": option.footprint._asdict() | {"total": sum(option.footprint)},
        "room_for_sequences": option.capacity,
        "sequences_at_once": option.concurrency * placement.instances,
        "flags": _flags(option, workload),
        "servers": _servers(option),
        **{name: asdict(times) if times else None for name, times in latencies.items()},
        "tokens_per_s": option.tokens_per_s,
        "prefill_bounds": option.prefill_shares,
        "decode_bounds": option.decode_shares,
        "misses": option.misses(slo),
    }
