"""A cold start, in a process of its own: this module is both that program and its caller.

Only the standard library is imported up here, since the imports are among the things that are timed.
"""

import json
import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from subprocess import PIPE
from time import perf_counter
from typing import TYPE_CHECKING, Any

from corewise._errors import CorewiseError

if TYPE_CHECKING:
    from corewise._cnn.model import OnnxModel
    from corewise._cnn.settings import CnnSettings


@dataclass(frozen=True, kw_only=True)
class CnnColdStart:
    imports_s: float
    """From starting Python to having corewise and the engine imported."""
    load_s: float
    first_run_s: float
    peak_rss_bytes: int
    model_bytes: int
    """How far that peak lies above the one after the imports."""

    @property
    def total_s(self) -> float:
        return self.imports_s + self.load_s + self.first_run_s


def cold_start(model: "OnnxModel", settings: "CnnSettings", largest_batch: int) -> CnnColdStart:
    """The times are those of `settings`. The memory is that of its largest batch, which is run afterwards."""
    from corewise._runtime.processes import ChildProcess, python_command

    order = str(model.path), model.preprocessor, settings, largest_batch, perf_counter()
    with ChildProcess(python_command(__name__), stdin=PIPE, stdout=PIPE) as process:
        reply, _ = process.communicate(json.dumps(order).encode())
        if process.returncode or not reply:
            raise process.exit_error()
    found = json.loads(reply.splitlines()[-1])
    if isinstance(found, str):
        raise CorewiseError(found.replace(str(model.path), model.name))
    return CnnColdStart(**found)


def _measure(
    path: str, preprocessor: Any, settings: list[Any], largest_batch: int, started: float
) -> CnnColdStart:
    """`started` is the parent's reading of a clock that all processes share."""
    from corewise._cnn import runtimes
    from corewise._cnn.engines import load_instances
    from corewise._cnn.loading import open_onnx_model
    from corewise._cnn.settings import CnnSettings
    from corewise._runtime.processes import peak_rss_bytes

    first = CnnSettings(*settings)
    getattr(runtimes, first.engine)()
    imports_s, bare_bytes, start = perf_counter() - started, peak_rss_bytes(os.getpid()), perf_counter()
    model = open_onnx_model(path, preprocessor=preprocessor)
    instances = load_instances(model, first)
    load_s, samples, start = perf_counter() - start, model.noise(first.batch), perf_counter()
    with instances[0].placed():
        instances[0].run(samples)
    first_run_s = perf_counter() - start
    if largest_batch > first.batch:
        del instances
        with suppress(CorewiseError):  # its own row will say why
            load_instances(model, first._replace(batch=largest_batch))[0].run(model.noise(largest_batch))
    peak = peak_rss_bytes(os.getpid())
    return CnnColdStart(
        imports_s=imports_s,
        load_s=load_s,
        first_run_s=first_run_s,
        peak_rss_bytes=peak,
        model_bytes=max(0, peak - bare_bytes),
    )


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        try:
            answer: object = vars(_measure(*json.load(sys.stdin)))
        except CorewiseError as error:
            answer = str(error)
        print(f"\n{json.dumps(answer)}")
