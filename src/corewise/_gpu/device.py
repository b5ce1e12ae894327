"""A GPU, as the rest of corewise sees it: buffers, programs and jobs, behind a child process."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from corewise._errors import CorewiseError, EngineError, format_bytes
from corewise._gpu.protocol import Adapter, BufferId, Dispatch, Failure, Job, ProgramId, Writes
from corewise._runtime.memory import round_up
from corewise._runtime.processes import WorkerProcess, environment_without_keys

ADAPTER_VARIABLE = "COREWISE_GPU"

_PREFERENCE = ("discrete", "integrated", "software")
_MARGIN_BYTES = 512 << 20
"""Left free for the driver, for staging, and for the allocator's partly used blocks."""


class NoGpu(CorewiseError):
    """The extra is not installed, or the machine has no adapter."""


class Gpu:
    """One thread at a time may use it. After any failure, every call raises `EngineError`."""

    adapter: Adapter
    """Set by `open`."""

    def __init__(self) -> None:
        if not find_spec("wgpu"):
            raise NoGpu("A GPU needs wgpu. Install corewise with its gpu extra.")
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        self.process = WorkerProcess(
            "corewise._gpu.worker", detached=True, stderr=self._log, env=environment_without_keys()
        )
        try:
            self.adapters: list[Adapter] = self._ask("adapters")
        except BaseException:
            self.close()
            raise

    def open(self) -> Self:
        """Chooses the adapter that `COREWISE_GPU` names, or else the first of the fastest kind."""
        if not self.adapters:
            raise NoGpu("No GPU was found. corewise needs a driver for Vulkan, Metal or DirectX 12.")
        wanted = os.environ.get(ADAPTER_VARIABLE, "").strip()
        matching = [
            (_PREFERENCE.index(each.kind), index)
            for index, each in enumerate(self.adapters)
            if (wanted == str(index) if wanted.isdecimal() else wanted.casefold() in each.name.casefold())
        ]
        if not matching:
            listed = "; ".join(f"{index}, {each.name}" for index, each in enumerate(self.adapters))
            raise CorewiseError(
                f"{ADAPTER_VARIABLE} is {wanted!r:.80}. Give the number or part of the name of one of: "
                f"{listed}."
            )
        _, index = min(matching)
        self._ask("open", index)
        self.adapter = self.adapters[index]
        return self

    def room_bytes(self, enough: int) -> int:
        """How much can be allocated, less a margin. The search stops at `enough`."""
        free_bytes: int = self._ask("free_bytes", enough + _MARGIN_BYTES)
        return max(0, free_bytes - _MARGIN_BYTES)

    def allocate(self, size: int) -> BufferId:
        """Zeros."""
        return self._allocate(size, None)

    def upload(self, array: NDArray[Any]) -> BufferId:
        return self._allocate(array.nbytes, np.ascontiguousarray(array))

    def free_all(self) -> None:
        self._ask("free_all")

    def compile(self, dispatches: Sequence[Dispatch]) -> ProgramId:
        return ProgramId(self._ask("compile", dispatches))

    def run(self, jobs: Sequence[Job]) -> Iterator[NDArray[np.uint8]]:
        """Starts the jobs. The result waits for each one's output in turn, and must be read to its end."""
        self._send("run", jobs)
        return (self._receive() for _ in jobs)

    def time(self, writes: Writes, program: ProgramId) -> float:
        """The seconds that the GPU spends on a program."""
        return float(self._ask("time", writes, program))

    def close(self) -> None:
        self.process.__exit__(None)
        self._log.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _allocate(self, size: int, contents: NDArray[Any] | None) -> BufferId:
        if size > self.adapter.binding_bytes:
            raise CorewiseError(
                f"The model needs a buffer of {format_bytes(size)}, and those of {self.adapter.name} hold "
                f"{format_bytes(self.adapter.binding_bytes)}. Lower max_batch_tokens, or set gpu_layers to 0."
            )
        return BufferId(self._ask("allocate", round_up(size, 16), contents))

    def _ask(self, method: str, *arguments: object) -> Any:
        self._send(method, *arguments)
        return self._receive()

    def _send(self, *message: object) -> None:
        try:
            self.process.send(message)
        except EOFError:
            raise self._lost() from None

    def _receive(self) -> Any:
        try:
            reply = self.process.receive()
        except EOFError:
            raise self._lost() from None
        if not isinstance(reply, Failure):
            return reply
        self.process.stop(at_once=True)
        if reply.is_out_of_memory:
            raise EngineError(
                "The GPU's memory ran out. Lower gpu_layers or max_context, or close other programs."
            )
        raise _failure(reply.message)

    def _lost(self) -> EngineError:
        reason = f"its process {self.process.exit_reason()}"
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        causes = [after for line, after in pairwise(lines) if line.startswith("Caused by")]
        last_words = causes[:1] or [line for line in lines if "Error" in line][-1:]
        return _failure(": ".join([reason, *last_words]))


def _failure(cause: str) -> EngineError:
    cause = " ".join(cause.split())[:500]
    return EngineError(f"The GPU has failed ({cause}). Load the model again, or set gpu_layers to 0.")
