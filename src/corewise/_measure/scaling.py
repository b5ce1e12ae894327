"""How this machine's speed grows with the number of threads, for `corewise doctor --report`."""

from collections.abc import Iterator
from statistics import median
from time import perf_counter
from typing import Any

from corewise._checkpoints import PretrainedConfig
from corewise._checks import ConfigReader
from corewise._engine.api.llm import LLM
from corewise._engine.memory import MemoryShortage
from corewise._kernels import trusted_isa
from corewise._measure.bench.llm.subjects import random_weights_folder
from corewise._measure.plan.shapes import llama_config
from corewise._models.families import FAMILIES
from corewise._runtime.placement import Placement
from corewise._runtime.team import Program, Team
from corewise._runtime.thread_context import ThreadContext, kernel

SHAPES = {
    "135M": llama_config(576, 1536, 30, 9, 3) | {"vocab_size": 49_152},
    "4 layers of an 8B": llama_config(4096, 14_336, 4, 32, 8),
}
"""The first is bound by barriers on a large team, and the second by memory."""

_PROMPT_TOKENS, _OUTPUT_TOKENS, _RUNS = 256, 16, 3
_BARRIERS = 2000


def thread_counts(most: int) -> list[int]:
    return sorted({*(1 << power for power in range(most.bit_length())), most})


def measure_scaling(placement: Placement) -> list[dict[str, Any]]:
    """A row for each number of threads. A shape that does not fit in memory is left out."""
    rows: list[dict[str, Any]] = []
    for threads in thread_counts(placement.topology.threads):
        rows.append({"threads": threads, "barrier_s": _barrier_s(placement, threads)})
        rows[-1]["tokens_per_s"] = dict(_speeds(placement, threads))
    return rows


@kernel
def _nothing(team: ThreadContext) -> None:
    """Still asks every range for a task, as a real kernel does once its own are done."""
    for _ in team.parallel_for(team.size):
        pass


def _barrier_s(placement: Placement, threads: int) -> float:
    with placement.applied(), Team(trusted_isa(), placement.topology, threads) as team:
        team.pin_leader()
        program, times = Program([_nothing.bind(team.isa)] * _BARRIERS), []
        for _ in range(1 + _RUNS):
            start = perf_counter()
            team.run(program)
            times.append(perf_counter() - start)
    return min(times) / _BARRIERS


def _speeds(placement: Placement, threads: int) -> Iterator[tuple[str, dict[str, float]]]:
    options: dict[str, Any] = {
        "cores": placement.cores,
        "numa": placement.numa,
        "speculate": "off",
        "prefix_cache": False,
    }
    for name, members in SHAPES.items():
        config = PretrainedConfig.parse(ConfigReader(members, name), FAMILIES)
        try:
            with (
                random_weights_folder(config) as folder,
                LLM(folder, threads=threads, **options) as llm,
            ):
                prompt = list(range(_PROMPT_TOKENS))
                runs = [
                    llm.generate(prompt, max_tokens=_OUTPUT_TOKENS, ignore_eos=True).stats
                    for _ in range(_RUNS)
                ]
        except MemoryShortage:
            continue
        prefill, decode = (
            median(each.ttft_s or 0 for each in runs),
            median(each.tokens_per_s or 0 for each in runs),
        )
        yield name, {"prefill": _PROMPT_TOKENS / prefill, "decode": decode}
