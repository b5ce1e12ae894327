"""A model of a large team: `python -m benchmarks.many_cores [--threads 64]`.

One thread runs the real kernels as if it were one of so many, and times every task. The team is simulated
on those times: each thread takes its own range of tasks and then steals, and all wait for the last.

"Busy" is the share of the threads' time that they do not wait. "Useful" also leaves out what every thread
repeats, such as packing a single token's input. The barrier's own latency, shared memory bandwidth and
Python's time between steps are not modelled.
"""

import argparse
import heapq
import os
import tempfile
from collections import Counter, deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.random_model import CONFIGS, LLAMA_8B, QWEN35_MIXTURE, SHARED
from corewise import LLM
from corewise._checkpoints import PretrainedConfig
from corewise._checks import ConfigReader
from corewise._kernels import trusted_isa
from corewise._measure.bench.llm.subjects import random_weights_folder
from corewise._models.families import FAMILIES
from corewise._runtime import jit, team, thread_context
from corewise._runtime.memory import reserve

SHAPES = {  # each with the layers that are run, and those that they stand for
    "8B": (CONFIGS[LLAMA_8B] | {"num_hidden_layers": 2}, 32),
    "35B-A3B": (CONFIGS[QWEN35_MIXTURE] | {"vocab_size": 248_320}, 40),
}
_TASK, _OUTSIDE, _BARRIER = range(3)
_LOG_ROWS, _STEPS = 1 << 18, 5

Phase = tuple[str, float, np.ndarray]
"""Between two barriers: the kernel, the ticks that every thread spends outside tasks, and each task's."""


class Recording:
    """Stands in for `ThreadContext`. Its context is a log: the team's size and its length, then events."""

    def __init__(self) -> None:
        self._log = jit.dense(jit.context(), jit.i64, _LOG_ROWS, 2)
        self.index, self.size = jit.constant(jit.i64, 0), self._log[0, 0]
        self.note(_OUTSIDE)

    def note(self, what_has_ended: int) -> None:
        self._log[0, 1] = row = self._log[0, 1] + 1
        self._log[row, 0], self._log[row, 1] = what_has_ended, jit.ticks()

    def parallel_for(self, tasks: Any) -> Iterator[jit.Value]:
        self.note(_OUTSIDE)
        for task in jit.loop(tasks):
            yield task
            self.note(_TASK)

    def barrier(self) -> None:
        self.note(_BARRIER)


def record_steps(threads: int) -> list[list[Phase]]:
    """From now on, a team's programs run on the calling thread, and are added to the result."""
    steps: list[list[Phase]] = []
    log, scratch = np.zeros((_LOG_ROWS, 2), np.int64), reserve(1 << 28)

    def initialize(self: team.Team, isa: jit.Isa, topology: Any, _: int | None = None) -> None:
        start(self, isa, topology, 1)
        self.size = threads

    def run(self: team.Team, program: team.Program, **_: Any) -> int:
        steps.append([])
        for call in program.calls:
            log[0] = threads, 0
            call(scratch.ctypes.data, log.ctypes.data)
            kinds, ticks = log[2 : log[0, 1] + 1, 0], np.diff(log[1 : log[0, 1] + 1, 1])
            ends = np.flatnonzero(kinds == _BARRIER) + 1
            for own, spent in zip(np.split(kinds, ends), np.split(ticks, ends), strict=True):
                steps[-1].append((call.name, spent[own != _TASK].sum(), spent[own == _TASK]))
        return threads

    start, team.Team.__init__, team.Team.run = team.Team.__init__, initialize, run
    jit.bind(thread_context.worker_loop, trusted_isa())  # teams still start, and need the real one
    thread_context.ThreadContext = Recording
    return steps


def makespan(tasks: np.ndarray, threads: int) -> float:
    ranges = [
        deque(tasks[i * len(tasks) // threads : (i + 1) * len(tasks) // threads]) for i in range(threads)
    ]
    clocks = [(0.0, thread) for thread in range(threads)]
    for _ in tasks:
        now, thread = heapq.heappop(clocks)
        victim = next(filter(None, (ranges[(thread + i) % threads] for i in range(threads))))
        heapq.heappush(clocks, (now + victim.popleft(), thread))
    return max(clocks)[0]


def summarize(steps: list[list[Phase]], threads: int, layer_weight: float) -> str:
    """Each task's time is its median over the steps. A prompt's experts differ, so theirs are the last's."""
    total = busy = useful = 0.0
    idle: Counter[str] = Counter()
    head = max(index for index, (name, *_) in enumerate(steps[0]) if name == "matmul") - 1
    for index, phases in enumerate(zip(*steps, strict=True)):
        name, _, last = phases[-1]
        alike = [tasks for *_, tasks in phases if len(tasks) == len(last)]
        is_routed = name == "moe_matmul" and len(last) > 8 * threads
        tasks, outside = (
            last if is_routed else np.median(alike, axis=0),
            np.median([each[1] for each in phases]),
        )
        weight, span = layer_weight if 0 < index < head else 1, outside + makespan(tasks, threads)
        total, useful = total + weight * span, useful + weight * tasks.sum() / threads
        busy += weight * (outside + tasks.sum() / threads)
        idle[f"{name} of {len(tasks)} tasks"] += weight * (span - outside - tasks.sum() / threads)
    worst = ", ".join(f"{name} {ticks / total:.1%}" for name, ticks in idle.most_common(6))
    return f"{busy / total:.0%} | {useful / total:.0%} | {worst}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("shapes", nargs="*", default=list(SHAPES))
    parser.add_argument("--threads", type=int, default=64)
    options = parser.parse_args()
    print("| Shape | Work | Busy | Useful | Where most is lost |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["COREWISE_CACHE"] = cache  # the recording kernels have the real ones' keys
        steps, random = record_steps(options.threads), np.random.default_rng(0)
        for name in options.shapes:
            members, layers = SHAPES[name]
            members = SHARED | members
            config = PretrainedConfig.parse(ConfigReader(members, name), FAMILIES)
            with (
                random_weights_folder(config) as folder,
                LLM(folder, speculate="off", prefix_cache=False) as llm,
            ):
                for work, length, count in (
                    ("Prefill", 512, 3),
                    ("Decode", 16, 1),
                    ("Decode at 4,096", 4096, 1),
                ):
                    prompts = random.integers(100, 30_000, (count, length)).tolist()
                    for prompt in prompts:
                        llm.generate(prompt, max_tokens=1 if count > 1 else _STEPS + 2, ignore_eos=True)
                    own = steps[-count:] if count > 1 else steps[-_STEPS:]
                    summary = summarize(own, options.threads, layers / members["num_hidden_layers"])
                    print(f"| {name} | {work} | {summary} |", flush=True)


if __name__ == "__main__":
    main()
