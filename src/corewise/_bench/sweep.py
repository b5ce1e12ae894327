"""Takes one measurement after another, and none twice."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime
from typing import Self

from corewise._bench.cases import RunLength, Setup, Workload
from corewise._bench.journal import ResultLog
from corewise._bench.labels import describe_case, describe_timing
from corewise._bench.results import Measurement
from corewise._bench.subjects import Subject
from corewise._bench.targets import Target
from corewise._errors import CorewiseError


class Sweep:
    def __init__(self, subject: Subject, journal: ResultLog, log: Callable[[str], None]) -> None:
        self.subject, self.journal, self._log = subject, journal, log
        self.total: int | None = None
        """How many measurements there will be, if that is known."""
        self._count = 0
        self._stack = ExitStack()
        self._running: tuple[Setup, Target] | None = None
        self._largest: Workload | None = None

    def measure(
        self, setup: Setup, workload: Workload, effort: RunLength, *, fits: bool = True
    ) -> Measurement:
        """What cannot run gives a result that says why. With `fits`, settings are added to make room."""
        self._count += 1
        if known := self.journal.find(setup, workload):
            return known
        place = f"{self._count}/{self.total}" if self.total else self._count
        self._log(f"[{place}] {describe_case(setup, workload)}")
        result = self._blank(setup, workload, effort.applied_to(workload))
        try:
            target = self.target(self.subject.fitted(setup, workload) if fits else setup, workload)
            result = target.measure(result)
        except CorewiseError as error:
            self.close()
            result = replace(result, skipped=str(error))
        self._log(f"    {describe_timing(result)}")
        self.journal.add(result)
        return result

    def skip(self, setup: Setup, workload: Workload, reason: str) -> None:
        """Unless an earlier run has measured it."""
        if not self.journal.find(setup, workload):
            self.journal.add(replace(self._blank(setup, workload, RunLength()), skipped=reason))

    def target(self, setup: Setup, workload: Workload | None = None) -> Target:
        """A process serves again only a workload that outgrows its last, so its peak memory is that one's."""
        outgrows = not self._largest or not workload or workload.covers(self._largest)
        if not self._running or self._running[0] != setup or not outgrows:
            self.close()
            self._running = setup, self._stack.enter_context(self.subject.start(setup))
        self._largest = workload or self._largest
        return self._running[1]

    def close(self) -> None:
        self._running = self._largest = None
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.__exit__(*exception)  # type: ignore[arg-type]

    def _blank(self, setup: Setup, workload: Workload, effort: RunLength) -> Measurement:
        return Measurement(
            model=self.subject.record,
            machine=self.journal.machine,
            asked=dict(setup),
            workload=workload,
            effort=effort,
            measured_at=datetime.now(UTC).isoformat(timespec="seconds"),
        )
