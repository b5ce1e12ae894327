"""Where the time of steps goes, beside what this machine could do."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from numpy.typing import NDArray

from corewise._kernels import Roofline
from corewise._models.graph import Batch, KernelWork


@dataclass
class _Usage:
    seconds: float = 0.0
    bytes: float = 0.0
    operations: float = 0.0


@dataclass
class _Phase:
    steps: int = 0
    tokens: int = 0
    seconds: float = 0.0
    barrier_s: float = 0.0
    draft_s: float = 0.0
    kernels: defaultdict[str, _Usage] = field(default_factory=lambda: defaultdict(_Usage))


class Profile:
    """Filled by the steps taken inside `with llm.profile()`. Print it, or take `as_dict()`.

    A step counts as prefill if it holds any prompt tokens. A kernel's time includes the barrier after it.
    Bytes of experts are those that one token chooses, so in a step of several tokens their rate is a floor.
    """

    def __init__(self) -> None:
        self._rooflines: list[Roofline] = []
        self._phases: defaultdict[str, _Phase] = defaultdict(_Phase)

    def _record(
        self,
        phase_name: str,
        batch: Batch,
        work: Iterable[KernelWork],
        times: tuple[NDArray[Any], NDArray[Any]],
        *,
        step_s: float,
        draft_s: float,
    ) -> None:
        tokens, logit_rows = (
            sum(len(chunk.tokens) for chunk in batch),
            sum(chunk.logit_rows for chunk in batch),
        )
        for_logits = [chunk.for_logits() for chunk in batch if chunk.logit_rows]
        attended = cache(lambda only, window: _attended(for_logits if only else batch, window))
        phase = self._phases[phase_name]
        phase.steps += 1
        phase.tokens += tokens
        phase.seconds += step_s
        phase.draft_s += draft_s
        phase.barrier_s += float(times[1].sum())
        for each, seconds in zip(work, times[0].tolist(), strict=True):
            rows, usage = logit_rows if each.logit_rows_only else tokens, phase.kernels[each.name]
            keys, pairs = attended(each.logit_rows_only, each.window)
            usage.seconds += seconds
            usage.bytes += each.weight_bytes * bool(rows) + each.key_bytes * keys
            usage.bytes += each.state_bytes * len(batch)
            usage.operations += each.operations * (pairs if each.key_bytes else rows)

    def as_dict(self) -> dict[str, Any]:
        """`limits`, and for each of `prefill` and `decode` that ran, its totals and its `kernels`."""
        read, multiply = (sum(values) / len(values) for values in zip(*self._rooflines, strict=True))
        phases = {name: _summary(phase) for name, phase in self._phases.items()}
        return {"limits": {"read_gb_per_s": read / 1e9, "int8_gop_per_s": multiply / 1e9}, **phases}

    def __str__(self) -> str:
        phases = self.as_dict()
        read, multiply = phases.pop("limits").values()
        lines = [f"This machine reads {read:.1f} GB/s and multiplies bytes at {multiply:,.0f} GOP/s."]
        for name, phase in phases.items():
            title = f"{name}: {phase['tokens']:,} tokens in {phase['steps']:,} steps"
            lines += [
                "",
                f"{title:<38}{'ms':>9}{'share':>7}{'GB/s':>8}{'of limit':>9}{'GOP/s':>8}{'of limit':>9}",
            ]
            for label, row in {**phase["kernels"], "whole steps": phase}.items():
                line = f"  {label:<36}{row['seconds'] * 1e3:>9.1f}{row['seconds'] / phase['seconds']:>7.1%}"
                if row["gop_per_s"]:
                    line += f"{row['gb_per_s']:>8.1f}{row['gb_per_s'] / read:>9.0%}"
                    line += f"{row['gop_per_s']:>8,.0f}{row['gop_per_s'] / multiply:>9.0%}"
                lines.append(line)
            lines.append(
                "  Lost at barriers {barrier_share:.1%}, in Python {python_share:.1%}, "
                "in the draft model {draft_share:.1%}.".format_map(phase)
            )
        return "\n".join(lines)


def _attended(batch: Batch, window: int | None) -> tuple[int, int]:
    """The keys that a layer reads, and its pairs of a query and a key."""
    keys = pairs = 0
    for chunk in batch:
        end = chunk.end
        most = window or end
        keys += end - max(0, chunk.position + 1 - most)
        pairs += _pairs_before(end, most) - _pairs_before(chunk.position, most)
    return keys, pairs


def _pairs_before(position: int, window: int) -> int:
    filling = min(position, window)
    return filling * (filling + 1) // 2 + (position - filling) * window


def _rates(usage: _Usage) -> dict[str, float]:
    per_ns = 1e-9 / usage.seconds if usage.seconds else 0.0
    return {
        "seconds": usage.seconds,
        "gb_per_s": usage.bytes * per_ns,
        "gop_per_s": usage.operations * per_ns,
    }


def _summary(phase: _Phase) -> dict[str, Any]:
    usages = phase.kernels.values()
    whole = _Usage(
        phase.seconds, sum(usage.bytes for usage in usages), sum(usage.operations for usage in usages)
    )
    slowest_first = sorted(phase.kernels.items(), key=lambda item: -item[1].seconds)
    return {
        "steps": phase.steps,
        "tokens": phase.tokens,
        **_rates(whole),
        "barrier_share": phase.barrier_s / phase.seconds,
        "python_share": 1 - (sum(usage.seconds for usage in usages) + phase.draft_s) / phase.seconds,
        "draft_share": phase.draft_s / phase.seconds,
        "kernels": {name: _rates(usage) for name, usage in slowest_first},
    }
