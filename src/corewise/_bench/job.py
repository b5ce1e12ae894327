"""One run of `corewise bench`, from its checked flags to its outcome."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product

from corewise._bench import search
from corewise._bench.cases import RequestLengths, RunLength, Setup, Workload
from corewise._bench.journal import ResultLog
from corewise._bench.outcome import SweepOutcome
from corewise._bench.outputs import OutputFiles
from corewise._bench.quick import quick_table
from corewise._bench.results import Measurement
from corewise._bench.subjects import RemoteModel, Subject
from corewise._bench.sweep import Sweep
from corewise._bench.targets import serve_arguments
from corewise._runtime.facts import describe_machine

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
    goal: search.SLO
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
        if not arrivals and not self.goal.limits_s:
            usual = [Workload(0, 0, concurrency=clients) for clients in _USUAL_CLIENTS]
            arrivals = usual if over_http else [Workload(0, 0, batch=1)]
        return [replace(each, **size._asdict()) for size, each in product(self.lengths, arrivals)]


def run(
    job: BenchJob, subject: Subject, outputs: OutputFiles, *, resumes: bool, log: Callable[[str], None]
) -> SweepOutcome:
    def outcome(results: Sequence[Measurement], serve: str | None = None) -> SweepOutcome:
        return SweepOutcome(results, job.goal, job.tunes or bool(job.goal.limits_s), serve)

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
            search.try_clients(sweep, setup, lengths, job.effort, job.goal)


def _tune(job: BenchJob, sweep: Sweep) -> str | None:
    (lengths,) = job.lengths
    if best := job.goal.best(search.tune(sweep, job.setups, lengths, job.effort, job.goal, job.clients)):
        name = "MODEL" if best.model.get("random_weights") else best.model["name"]  # a shape cannot be served
        model = {"model": name, "revision": best.model["revision"]}
        return shlex.join(["corewise", "serve", *serve_arguments({**model, **search.recommended(best)})])
    return None
