"""`corewise vision bench`: every flag is checked before anything is measured."""

import shlex
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from corewise._cli.bench import OutputFlag, ending_cleanly, listed, numbers, print_result
from corewise._cli.flags import JsonFlag, option, with_flag_groups
from corewise._cli.vision.flags import CnnModelFlags
from corewise._errors import CorewiseError

if TYPE_CHECKING:
    from corewise._measure.bench.cnn.job import CnnBenchJob


_rows, _tuning = partial(option, "Rows"), partial(option, "Accuracy and tuning")


@dataclass(frozen=True)
class CnnBenchFlags:
    engine: Annotated[list[str] | None, _rows("NAME,NAME", "onnxruntime, openvino. By default both.")] = None
    precision: Annotated[list[str] | None, _rows("NAME,NAME", "fp32, bf16, int8. By default all.")] = None
    batch: Annotated[list[str] | None, _rows("N,N", "By default 1,2,4,8.")] = None
    threads: Annotated[list[str] | None, _rows("N,N", "Of each instance. By default its share.")] = None
    instances: Annotated[list[str] | None, _rows("N,N", "Copies that run at once. By default 1.")] = None
    seconds: Annotated[float, _rows("S", "For each row. By default 2.")] = 2.0
    calibration: Annotated[
        Path | None, _tuning("FOLDER", "Your own images: to make int8 from, and to score int8 and bf16 on.")
    ] = None
    min_agreement: Annotated[
        float | None, _tuning("SHARE", "The top-1 that must equal fp32's. By default 0.98.")
    ] = None
    tune: Annotated[
        str | None, _tuning("GOAL", "latency or throughput: find the best settings, for `run` and `serve`.")
    ] = None

    def job(self) -> "CnnBenchJob":
        from corewise._measure.bench.cnn.job import CnnBenchJob

        if self.min_agreement is not None and not self.calibration:
            raise CorewiseError("--min-agreement is scored on your images. Give --calibration too.")
        return CnnBenchJob(
            engines=listed(self.engine),
            precisions=listed(self.precision),
            threads=numbers("--threads", self.threads, int),
            instances=numbers("--instances", self.instances, int),
            batches=numbers("--batch", self.batch, int),
            seconds=self.seconds,
            calibration=self.calibration,
            min_agreement=CnnBenchJob.min_agreement if self.min_agreement is None else self.min_agreement,
            goal=self.tune,
        )


@with_flag_groups
def bench(
    model: CnnModelFlags, flags: CnnBenchFlags, output: OutputFlag = None, as_json: JsonFlag = False
) -> None:
    """Measure each engine and precision, and with --tune remember the fastest that is accurate.

    The exit status is 1 if a tuning has no winner.
    """
    from corewise._measure.bench.cnn.job import measure
    from corewise._measure.bench.cnn.report import bench_result
    from corewise._measure.bench.result import check_outputs

    job, paths = flags.job(), check_outputs(output or [])
    with ending_cleanly():
        result = bench_result(measure(model.open(), job), _run_line(model, job.goal))
    try:
        for path in paths:
            result.write(path, remedy="The results are on stdout.")
    finally:
        print_result(result, as_json=as_json)
    raise typer.Exit(0 if result.succeeded else 1)


def _run_line(model: CnnModelFlags, goal: str | None) -> str:
    """The command that uses the winner. It repeats the model's flags, which are part of a tuning's key."""
    given = {name: value for name, value in vars(model).items() if name != "model"} | {"tuned": goal}
    flags = [word for name, value in given.items() if value for word in (f"--{name}", str(value))]
    flags += ["--"] * model.model.startswith("-")
    return shlex.join(["corewise", "vision", "run", *flags, model.model, "IMAGE"])
