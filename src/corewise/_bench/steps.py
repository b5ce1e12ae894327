"""Two attachments for an engine that is being measured."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corewise._bench.results import PhaseMetrics, Utilization
from corewise._engine import Profile, Request, Stats
from corewise._engine.scheduler import Scheduler, TokenBudget
from corewise._graph import Batch, KernelWork
from corewise._kernels import Roofline


class LockstepScheduler(Scheduler[Request]):
    """Holds back each prompt's last token until the whole batch can take its first step together."""

    def schedule(self, allowance: TokenBudget | None = None) -> list[tuple[Request, int]]:
        step = super().schedule(allowance)
        if not self.waiting and sum(count for _, count in step) == sum(each.pending for each in self.running):
            return step
        return [(each, min(count, each.pending - 1)) for each, count in step if each.pending > 1] or step


class StepTotals(Profile):
    """A profile of whole steps. One of every kernel would slow a small model's by several per cent."""

    def __init__(self) -> None:
        super().__init__()
        self._kinds: list[tuple[KernelWork, int | None]] = []
        self._sequences: Counter[str] = Counter()

    def _record(
        self,
        phase_name: str,
        batch: Batch,
        work: Iterable[tuple[KernelWork, int | None]],
        times: tuple[NDArray[Any], NDArray[Any]],
        **spent: float,
    ) -> None:
        self._kinds = self._kinds or _merged(work)
        self._sequences[phase_name] += len(batch)
        untimed = np.zeros(len(self._kinds))
        super()._record(phase_name, batch, self._kinds, (untimed, untimed), **spent)

    def usage(self, requests: Sequence[Stats], ceilings: Sequence[Roofline]) -> Utilization:
        self._ceilings = list(ceilings)
        found = self.as_dict()
        read, multiply = found["limits"]["read_gb_per_s"], found["limits"]["int8_gop_per_s"]

        def phase(name: str, tokens: float) -> PhaseMetrics:
            totals = found[name]
            return PhaseMetrics(
                steps=totals["steps"],
                seconds=totals["seconds"],
                mean_sequences=self._sequences[name] / totals["steps"],
                tokens_per_s=tokens / totals["seconds"],
                gb_per_s=totals["gb_per_s"],
                gop_per_s=totals["gop_per_s"],
                bandwidth_share=totals["gb_per_s"] / read,
                compute_share=totals["gop_per_s"] / multiply,
            )

        prefill = decode = None
        if "prefill" in found:
            prefill = phase("prefill", sum(each.prompt_tokens - each.cached_tokens for each in requests))
        if "decode" in found:
            drafts = found["decode"]["tokens"] - self._sequences["decode"]
            decode = phase("decode", self._sequences["decode"] + drafts * _acceptance_rate(requests))
        return Utilization(read_gb_per_s=read, int8_gop_per_s=multiply, prefill=prefill, decode=decode)


def _merged(work: Iterable[tuple[KernelWork, int | None]]) -> list[tuple[KernelWork, int | None]]:
    """Calls whose work grows alike, as one."""
    kinds: dict[tuple[bool, bool, int | None], KernelWork] = {}
    for each, window in work:
        total = kinds.get(kind := (bool(each.key_bytes), each.logit_rows_only, window), KernelWork(""))
        kinds[kind] = each._replace(
            weight_bytes=total.weight_bytes + each.weight_bytes,
            operations=total.operations + each.operations,
            key_bytes=total.key_bytes + each.key_bytes,
        )
    return [(total, window) for (*_, window), total in kinds.items()]


def _acceptance_rate(requests: Sequence[Stats]) -> float:
    kept = sum(each.drafted_tokens * (each.acceptance_rate or 0) for each in requests)
    return kept / (sum(each.drafted_tokens for each in requests) or 1)
