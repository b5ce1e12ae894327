"""One run of `corewise bench`, from its checked flags to its output files."""

import hashlib
import os
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path

from corewise import _checks as check
from corewise._cache import sweeps_folder
from corewise._errors import CorewiseError
from corewise._measure.bench.llm import search
from corewise._measure.bench.llm.report import bench_result
from corewise._measure.bench.llm.subjects import RemoteModel, Subject
from corewise._measure.bench.llm.sweep import ResultLog, Sweep, quick_table
from corewise._measure.bench.llm.targets import serve_arguments
from corewise._measure.bench.llm.workloads import (
    MAX_IN_FLIGHT,
    RequestLengths,
    RunLength,
    Setup,
    Workload,
    check_combinations,
)
from corewise._measure.bench.result import BenchResult, check_outputs
from corewise._runtime.host import describe_machine

_USUAL_CLIENTS = (1, 4, 16)


@dataclass(frozen=True, kw_only=True)
class BenchJob:
    setups: Sequence[Setup]
    lengths: Sequence[RequestLengths]
    batches: Sequence[int]
    lockstep: bool
    clients: Sequence[int]
    rates: Sequence[float]
    effort: RunLength
    slo: search.SLO
    tunes: bool
    is_quick: bool
    """No workload flag was given, so the rows may be chosen to fit a minute."""

    def __post_init__(self) -> None:
        for flag, counts in (("--batch", self.batches), ("--concurrency", self.clients)):
            for count in counts:
                check.integer(flag, count, 1, MAX_IN_FLIGHT)
        for rate in self.rates:
            check.number("--rate", rate, 1e-4, 1e4)
        if self.effort.repeats is not None:
            check.integer("--repeats", self.effort.repeats, 1, 1_000_000)
        if self.effort.seconds is not None:
            check.number("--seconds", self.effort.seconds, 0, 1e6, above_low=True)
        loads = len([*self.batches, *self.clients, *self.rates]) or 1
        check_combinations(len(self.setups) * len(self.lengths) * loads)
        if self.lockstep and not self.batches:
            raise CorewiseError("--lockstep is a way to run a batch. Give --batch too.")
        if self.tunes and (self.batches or self.rates or len(self.lengths) > 1):
            raise CorewiseError(
                "--tune takes one size of request, and neither --batch nor --rate. Leave those out."
            )
        if self.batches and "instances" in self.setups[0]:
            raise CorewiseError(
                "Instances are measured through their server. Use --concurrency, not --batch."
            )

    def workloads(self, *, over_http: bool) -> list[Workload]:
        """Empty if the concurrency is to be searched for."""
        arrivals = [
            *(Workload(0, 0, batch=batch, lockstep=self.lockstep) for batch in self.batches),
            *(Workload(0, 0, concurrency=clients) for clients in self.clients),
            *(Workload(0, 0, rate=rate) for rate in self.rates),
        ]
        if not arrivals and not self.slo.limits_s:
            usual = [Workload(0, 0, concurrency=clients) for clients in _USUAL_CLIENTS]
            arrivals = usual if over_http else [Workload(0, 0, batch=1)]
        return [replace(each, **size._asdict()) for size, each in product(self.lengths, arrivals)]


class OutputFiles:
    """The `--output` files, rewritten after every row, and the JSON checkpoint that `--resume` reads."""

    def __init__(self, paths: Sequence[Path], *, resume: bool, cache_key: str) -> None:
        """`cache_key` identifies the command, and names the checkpoint if no path is a JSON file."""
        self._paths, self.resume = check_outputs(paths, may_exist=True), resume
        json_paths = [path for path in self._paths if path.suffix.lower() == ".json"]
        if len(json_paths) > 1:
            raise CorewiseError("--output names two JSON files. Keep one.")
        name = hashlib.sha256(cache_key.encode(errors="replace")).hexdigest()[:16]
        self.checkpoint = json_paths[0] if json_paths else sweeps_folder() / f"{name}.json"
        for path in filter(os.path.exists, self._paths):
            if not os.path.exists(self.checkpoint):  # noqa: PTH110
                raise CorewiseError(
                    f"{path} exists, and there is no JSON file of its rows to go on from. "
                    "Name that file too, with --resume, or choose another --output."
                )
            if not resume:
                raise CorewiseError(f"{path} exists. Add --resume to go on with it, or remove it.")

    def write(self, result: BenchResult) -> None:
        """The checkpoint goes first, so that a failure on another file loses no row."""
        remedy = "Make room, and add --resume."
        if self.checkpoint not in self._paths:
            with suppress(CorewiseError):  # an unwritable cache costs only the chance to resume
                result.write(self.checkpoint, remedy=remedy)
        for path in sorted(self._paths, key=lambda path: path != self.checkpoint):
            result.write(path, remedy=remedy)

    def finish(self) -> None:
        """Deletes the checkpoint if it is the cache's."""
        if self.checkpoint not in self._paths:
            with suppress(OSError):
                self.checkpoint.unlink()


def run(job: BenchJob, subject: Subject, outputs: OutputFiles, log: Callable[[str], None]) -> BenchResult:
    summarize = partial(bench_result, slo=job.slo, ranked=job.tunes or bool(job.slo.limits_s))
    result_log = ResultLog(subject.record, describe_machine(), lambda rows: outputs.write(summarize(rows)))
    if outputs.resume and outputs.checkpoint.exists():
        result_log.resume(outputs.checkpoint)
        log(f"Going on from {outputs.checkpoint}.")
    serve = None
    try:
        with Sweep(subject, result_log, log) as sweep:
            if job.tunes:
                serve = _tune(job, sweep)
            else:
                _measure(job, sweep)
    except KeyboardInterrupt:
        if result_log.results and outputs.checkpoint.exists():
            log("Stopped. The same command with --resume goes on from here.")
        raise
    outputs.write(final := summarize(result_log.results, serve=serve))
    outputs.finish()
    return final


def _measure(job: BenchJob, sweep: Sweep) -> None:
    over_http = isinstance(sweep.subject, RemoteModel) or "instances" in job.setups[0]
    if job.is_quick and not over_http and len(job.setups) == 1:
        quick_table(sweep, job.setups[0])
    elif workloads := job.workloads(over_http=over_http):
        sweep.total = len(job.setups) * len(workloads)
        for setup, workload in product(job.setups, workloads):
            sweep.measure(setup, workload, job.effort)
    else:
        for setup, lengths in product(job.setups, job.lengths):
            search.measure_concurrencies(sweep, setup, lengths, job.effort, job.slo)


def _tune(job: BenchJob, sweep: Sweep) -> str | None:
    """Returns the `corewise serve` command of the best settings, if any met the SLO."""
    (lengths,) = job.lengths
    if best := job.slo.best(search.tune(sweep, job.setups, lengths, job.effort, job.slo, job.clients)):
        name = "MODEL" if best.model.get("random_weights") else best.model["name"]  # a shape cannot be served
        model = {"model": name, "revision": best.model["revision"]}
        return shlex.join(["corewise", "serve", *serve_arguments({**model, **search.recommended(best)})])
    return None
