"""A loaded embedding model or reranker, which the library, the command line and the server all use."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np

from corewise import _checks as check
from corewise._engine.embedding.config import EncoderConfig
from corewise._engine.embedding.inputs import EncodedText, step_arrays
from corewise._engine.embedding.source import STEP_TOKENS, EncoderSource
from corewise._engine.encoder_runner import EncoderRunner
from corewise._engine.machine import this_machine
from corewise._engine.memory import MemoryShortage
from corewise._errors import CorewiseError, EngineError, WeightsError, format_bytes
from corewise._kernels import trusted_isa
from corewise._models.graph.ops.base import Floats
from corewise._runtime.placement import place
from corewise._runtime.topology import detect_topology


@dataclass(eq=False)
class _Job:
    texts: Sequence[EncodedText]
    results: Floats
    done: int = field(default=0, init=False)


class LoadedEncoder:
    """It has no thread of its own. One caller at a time takes a step, with the texts of all who wait."""

    def __init__(self, config: EncoderConfig, source: EncoderSource) -> None:
        plan, machine, isa = source.plan(config), this_machine(), trusted_isa()
        self.config, self.source, self.inputs = config, source, plan.inputs
        self.weight_bytes, self._pid = plan.loader.weight_bytes, os.getpid()
        placement = place(detect_topology(), cores=config.cores, numa=config.numa, threads=config.threads)
        with placement.applied(), ExitStack() as resources:
            with machine.memory.planning:
                free = machine.memory.available_bytes(placement.topology.memory_bytes)
                if self.weight_bytes > free:
                    raise MemoryShortage(
                        f"{source.checkpoint.name} needs {format_bytes(self.weight_bytes)}, and "
                        f"{format_bytes(free)} of memory is free. Choose a smaller model."
                    )
                reservation = resources.enter_context(machine.memory.reserving(self.weight_bytes))
            team = resources.enter_context(machine.team(isa, placement, config.threads))
            self._runner: EncoderRunner | None = EncoderRunner(
                source.graph, plan.loader.load(team), plan.capacity, team
            )
            reservation.untouched_bytes = lambda: 0
            self._finalizer = weakref.finalize(self, resources.pop_all().close)
        self._jobs: deque[_Job] = deque()
        self._turn, self._is_stepping = threading.Condition(), False

    def embed(
        self,
        texts: Sequence[EncodedText],
        *,
        dimensions: int | None = None,
        normalize: bool = False,
        cancelled: threading.Event | None = None,
    ) -> Floats:
        """`[text, dimension]`. A vector that is cut short gets unit length again if it had it before."""
        most, is_unit = self.source.dimensions, self.source.pipeline.normalizes
        kept = most if dimensions is None else check.integer("dimensions", dimensions, 1, most)
        vectors = self._run(texts, cancelled)
        is_cut, vectors = kept < vectors.shape[1], np.ascontiguousarray(vectors[:, :kept])
        if (normalize and (is_cut or not is_unit)) or (is_unit and kept < most):
            vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
        return vectors

    def logits(self, pairs: Sequence[EncodedText], cancelled: threading.Event | None = None) -> Floats:
        """The log-odds that each pair's document answers its query."""
        results = self._run(pairs, cancelled)
        return results[:, 0] - results[:, 1] if results.shape[1] == 2 else results[:, 0]

    def check(self) -> None:
        if self._runner is None:
            raise EngineError("The model is closed. Load it again.")
        if os.getpid() != self._pid:
            raise EngineError("The model's threads did not survive a fork. Load it in the child process.")

    def close(self) -> None:
        with self._turn:
            self._runner = None
            self._turn.wait_for(lambda: not self._is_stepping or os.getpid() != self._pid)
        self._finalizer()

    def _run(self, texts: Sequence[EncodedText], cancelled: threading.Event | None) -> Floats:
        self.check()
        job = _Job(texts, np.empty((len(texts), self.source.graph.logits.width), np.float32))
        try:
            with self._turn:
                self._jobs.append(job)
            while self._step_for(job):
                if cancelled and cancelled.is_set():
                    raise CorewiseError("The request was cancelled.")
        finally:
            with self._turn:
                self._jobs = deque(each for each in self._jobs if each is not job)
        if not np.isfinite(job.results).all():
            raise WeightsError(
                f"{self.source.checkpoint.name} gives NaN or infinite results. Fetch it again."
            )
        return job.results

    def _step_for(self, job: _Job) -> bool:
        """Takes a step, unless others have finished the job. One that fails leaves every job as it was."""
        is_mine = False
        try:
            with self._turn:
                self._turn.wait_for(lambda: job.done == len(job.texts) or not self._is_stepping)
                if job.done == len(job.texts):
                    return False
                self.check()
                runner, picked = self._runner, self._pick()
                self._is_stepping = is_mine = True
            assert runner
            texts = [each.texts[index] for each, index in picked]
            (rows,) = runner.step(*step_arrays(self.source.graph, texts))
            for (each, index), row in zip(picked, rows, strict=True):
                each.results[index], each.done = row, index + 1
        finally:
            if is_mine:
                with self._turn:
                    self._is_stepping = False
                    self._turn.notify_all()
        return True

    def _pick(self) -> list[tuple[_Job, int]]:
        """A step's texts. Jobs that got some go to the back, so that a long one holds nobody up."""
        assert self._runner
        picked: list[tuple[_Job, int]] = []
        room = STEP_TOKENS
        for job in list(self._jobs):
            for index in range(job.done, len(job.texts)):
                room -= len(job.texts[index].ids)
                if picked and (room < 0 or len(picked) == self._runner.capacity.sequences):
                    self._jobs.rotate(-(index > job.done))
                    return picked
                picked.append((job, index))
            self._jobs.rotate(-1)
        return picked


def sigmoid(logits: Floats) -> Floats:
    return np.asarray(np.exp(-np.logaddexp(0, -logits.astype(np.float64))), np.float32)
