"""One run of `corewise bench`, from its checked flags to its output files."""

import hashlib
import os
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from corewise._cache import sweeps_folder
from corewise._errors import CorewiseError
from corewise._measure.bench.llm import search
from corewise._measure.bench.llm.report import SweepOutcome
from corewise._measure.bench.llm.results import Measurement
from corewise._measure.bench.llm.subjects import RemoteModel, Subject
from corewise._measure.bench.llm.sweep import ResultLog, Sweep, quick_table
from corewise._measure.bench.llm.targets import serve_arguments
from corewise._measure.bench.llm.workloads import RequestLengths, RunLength, Setup, Workload
from corewise._measure.reports import check_output, write_output
from corewise._runtime.host import describe_machine


class OutputFiles:
    def __init__(self, paths: Sequence[Path], *, resumes: bool, command: str) -> None:
        """With no JSON file among `paths`, an unfinished run is kept in the cache under its `command`."""
        self._paths = list(dict.fromkeys(paths))
        for path in self._paths:
            check_output(path)
        journals = [path for path in self._paths if path.suffix.lower() == ".json"]
        if len(journals) > 1:
            raise CorewiseError("--output names two JSON files. Keep one.")
        name = hashlib.sha256(command.encode(errors="replace")).hexdigest()[:16]
        self.journal = journals[0] if journals else sweeps_folder() / f"{name}.json"
        for path in filter(os.path.exists, self._paths):
            if not os.path.exists(self.journal):  # noqa: PTH110
                raise CorewiseError(
                    f"{path} exists, and there is no JSON file of its rows to go on from. "
                    "Name that file too, with --resume, or choose another --output."
                )
            if not resumes:
                raise CorewiseError(f"{path} exists. Add --resume to go on with it, or remove it.")

    def write(self, outcome: SweepOutcome) -> None:
        if self.journal not in self._paths:
            with suppress(CorewiseError):  # a cache that cannot be written costs only the chance to resume
                _write(self.journal, outcome)
        for path in sorted(self._paths, key=lambda path: path != self.journal):
            _write(path, outcome)

    def finish(self) -> None:
        if self.journal not in self._paths:
            with suppress(OSError):
                self.journal.unlink()


def _write(path: Path, outcome: SweepOutcome) -> None:
    write_output(path, outcome, remedy="Make room, and add --resume.")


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
    """Whether nothing was said of the work, so that it may be fitted to a minute."""

    def workloads(self, *, over_http: bool) -> list[Workload]:
        """Empty if the load is to be searched for."""
        arrivals = [
            *(Workload(0, 0, batch=batch, lockstep=self.lockstep) for batch in self.batches),
            *(Workload(0, 0, concurrency=clients) for clients in self.clients),
            *(Workload(0, 0, rate=rate) for rate in self.rates),
        ]
        if not arrivals and not self.slo.limits_s:
            usual = [Workload(0, 0, concurrency=clients) for clients in _USUAL_CLIENTS]
            arrivals = usual if over_http else [Workload(0, 0, batch=1)]
        return [replace(each, **size._asdict()) for size, each in product(self.lengths, arrivals)]


def run(
    job: BenchJob, subject: Subject, outputs: OutputFiles, *, resumes: bool, log: Callable[[str], None]
) -> SweepOutcome:
    def outcome(results: Sequence[Measurement], serve: str | None = None) -> SweepOutcome:
        return SweepOutcome(results, job.slo, job.tunes or bool(job.slo.limits_s), serve)

    journal = ResultLog(subject.record, describe_machine(), lambda results: outputs.write(outcome(results)))
    if resumes and outputs.journal.exists():
        journal.resume(outputs.journal)
        log(f"Going on from {outputs.journal}.")
    serve = None
    try:
        with Sweep(subject, journal, log) as sweep:
            if job.tunes:
                serve = _tune(job, sweep)
            else:
                _measure(job, sweep)
    except KeyboardInterrupt:
        if journal.results and outputs.journal.exists():
            log("Stopped. The same command with --resume goes on from here.")
        raise
    outputs.write(final := outcome(journal.results, serve))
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
    (lengths,) = job.lengths
    if best := job.slo.best(search.tune(sweep, job.setups, lengths, job.effort, job.slo, job.clients)):
        name = "MODEL" if best.model.get("random_weights") else best.model["name"]  # a shape cannot be served
        model = {"model": name, "revision": best.model["revision"]}
        return shlex.join(["corewise", "serve", *serve_arguments({**model, **search.recommended(best)})])
    return None
