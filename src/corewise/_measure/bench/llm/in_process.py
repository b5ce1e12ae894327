"""Measures an `LLM` from within its own process."""

import asyncio
import random
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corewise._engine.api import LLM
from corewise._engine.api.llm import model_of
from corewise._engine.config import EngineConfig
from corewise._engine.outputs import Stats
from corewise._engine.profile import Profile
from corewise._engine.request import Request
from corewise._engine.request_options import Keywords
from corewise._engine.scheduler import Scheduler, TokenBudget
from corewise._errors import CorewiseError
from corewise._kernels import Roofline
from corewise._measure.bench.llm.load_generator import generate_load
from corewise._measure.bench.llm.results import PhaseMetrics, RequestTiming, Timing, Utilization
from corewise._measure.bench.llm.workloads import WARM_UP, RequestLengths, RunLength, Workload
from corewise._models.graph import Batch, KernelWork


class LockstepScheduler(Scheduler[Request]):
    """Holds back each prompt's last token until the whole batch can take its first step together."""

    def schedule(self, token_budget: TokenBudget | None = None) -> list[tuple[Request, int]]:
        step = super().schedule(token_budget)
        if not self.waiting and sum(count for _, count in step) == sum(each.pending for each in self.running):
            return step
        return [(each, min(count, each.pending - 1)) for each, count in step if each.pending > 1] or step


class StepTotals(Profile):
    """A profile that times whole steps. Timing each kernel would slow a small model by several per cent."""

    def __init__(self) -> None:
        super().__init__()
        self._kinds: list[KernelWork] = []
        self._sequences: Counter[str] = Counter()

    def _record(
        self,
        phase_name: str,
        batch: Batch,
        work: Iterable[KernelWork],
        times: tuple[NDArray[Any], NDArray[Any]],
        **spent: float,
    ) -> None:
        self._kinds = self._kinds or _merged(work)
        self._sequences[phase_name] += len(batch)
        untimed = np.zeros(len(self._kinds))
        super()._record(phase_name, batch, self._kinds, (untimed, untimed), **spent)

    def usage(self, requests: Sequence[Stats], rooflines: Sequence[Roofline]) -> Utilization:
        self._rooflines = list(rooflines)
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


def _merged(work: Iterable[KernelWork]) -> list[KernelWork]:
    """Sums the kernel calls whose work scales in the same way with the batch."""
    kinds: dict[tuple[bool, bool, int | None], KernelWork] = {}
    for each in work:
        total = kinds.get(kind := (bool(each.key_bytes), each.logit_rows_only, each.window), KernelWork(""))
        kinds[kind] = each._replace(
            weight_bytes=total.weight_bytes + each.weight_bytes,
            operations=total.operations + each.operations,
            key_bytes=total.key_bytes + each.key_bytes,
            state_bytes=total.state_bytes + each.state_bytes,
        )
    return list(kinds.values())


def _acceptance_rate(requests: Sequence[Stats]) -> float:
    kept = sum(each.drafted_tokens * (each.acceptance_rate or 0) for each in requests)
    return kept / (sum(each.drafted_tokens for each in requests) or 1)


def all_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """Every option of `LLM`, with defaults for those not given. The model is recorded separately."""
    defaults = {field.name: field.default for field in fields(EngineConfig)}
    return {name: value for name, value in {**defaults, **given}.items() if name != "model"}


class InProcessBench:
    """It sends requests through `LLM`, so that the figures are those that a caller gets."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self.llm, self._arguments = LLM(**arguments), arguments
        self._model, self._random = model_of(self.llm), random.Random(0)
        self._engine = self._model.engine
        self._totals = StepTotals()
        self._requests: list[Stats] = []
        self._rooflines: list[Roofline] = []

    def settings(self) -> dict[str, Any]:
        chosen = {
            "max_context": self.llm.max_context,
            "max_batch_sequences": self._engine.scheduler.limits.max_sequences,
            "weight_bytes": self.llm.weight_bytes,
        }
        if driver := getattr(self._engine.runner, "driver", None):
            ranks = driver.rank_infos
            chosen |= {"ranks": len(ranks), "threads": min(info.threads for info in ranks)}
        elif team := getattr(self._engine.runner, "team", None):
            chosen["threads"] = team.size
        return all_settings({**self._arguments, **chosen})

    def warm_up(self) -> Timing:
        lengths = WARM_UP if self.llm.max_context >= sum(WARM_UP) else RequestLengths(1, 1)
        timing = self._batches(Workload(*lengths, batch=1), RunLength(repeats=1))
        self._measure_roofline()
        return timing

    def prepare(self, workload: Workload) -> None:
        """Untimed setup for `run`."""
        self._check_capacity(workload)
        self._totals, self._requests = StepTotals(), []
        self._engine.between_steps(lambda: self._attach(self._totals, lockstep=workload.lockstep))

    def run(self, workload: Workload, effort: RunLength) -> Timing:
        if workload.batch:
            return self._batches(workload, effort)
        return asyncio.run(generate_load(lambda sent: self._stream(workload.lengths, sent), workload, effort))

    def usage(self) -> Utilization:
        self._measure_roofline()  # which also waits for the last step's record
        return self._totals.usage(self._requests, self._rooflines[-2:])

    def _check_capacity(self, workload: Workload) -> None:
        """Refuses a batch that the engine could not run all at once, since the row would mislead."""
        if workload.context > self.llm.max_context:
            raise CorewiseError(
                f"It has {workload.context:,} tokens, and the context holds {self.llm.max_context:,}."
            )
        runner, batch, limits = self._engine.runner, workload.batch or 1, self._engine.scheduler.limits
        if batch > limits.max_sequences:
            raise CorewiseError(f"A step holds {limits.max_sequences:,} sequences, not {batch:,}.")
        needed = batch * runner.paging.footprint(workload.context) + (batch - 1) * runner.pool.groups
        if needed > runner.pool.size:
            raise CorewiseError(f"It needs {needed:,} pages of KV cache, and there are {runner.pool.size:,}.")

    def _measure_roofline(self) -> None:
        self._rooflines.append(self._engine.between_steps(self._engine.runner.measure_roofline))

    def _attach(self, profile: Profile, *, lockstep: bool) -> None:
        engine, kind = self._engine, LockstepScheduler if lockstep else Scheduler
        engine.scheduler = engine.core.scheduler = kind(engine.runner.pool, engine.scheduler.limits)
        engine.core.profile = profile

    def _batches(self, workload: Workload, effort: RunLength) -> Timing:
        """Uses the engine's own timings, so that no Python of ours runs during a batch."""
        samples, seconds, done = [], 0.0, 0
        while effort.allows(done, seconds + seconds / max(done, 1)):  # only if the next would end in time
            prompts = [self._prompt(workload.prompt_tokens) for _ in range(workload.batch or 1)]
            start = perf_counter()
            outputs = self.llm.generate(prompts, **_sampling(workload.lengths))
            seconds, done = seconds + perf_counter() - start, done + 1
            for stats in (output.stats for output in outputs):
                first, rest = stats.ttft_s or 0, (stats.tpot_s or 0) * (stats.generated_tokens - 1)
                samples.append(self._sample(0, first, first + rest, stats))
        return Timing.of(samples, [], seconds)

    async def _stream(self, lengths: RequestLengths, sent: float) -> RequestTiming:
        """Streams, as the server does: the engine shortens prefill chunks only while streams are running."""
        first = None
        async for piece in self.llm.astream(self._prompt(lengths.prompt_tokens), **_sampling(lengths)):
            first = first or perf_counter()
            if piece.stats:
                return self._sample(sent, first, perf_counter(), piece.stats)
        raise AssertionError("a stream's last piece has its stats")

    def _sample(self, sent: float, first: float, last: float, stats: Stats) -> RequestTiming:
        self._requests.append(stats)
        tokens = stats.generated_tokens
        return RequestTiming(sent, first, last, stats.prompt_tokens, tokens, tokens - 1, stats.cached_tokens)

    def _prompt(self, tokens: int) -> list[int]:
        return self._random.choices(range(self._model.vocab_size), k=tokens)


def _sampling(lengths: RequestLengths) -> Keywords:
    return {"max_tokens": lengths.output_tokens, "temperature": 0, "ignore_eos": True}
