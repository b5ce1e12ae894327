"""What the prefix cache and chunked prefill do for latency: `python -m benchmarks.serving`."""

import threading
from itertools import pairwise
from statistics import median
from time import perf_counter

from benchmarks import report
from benchmarks.contenders import Work
from benchmarks.report import SMOL, spread
from corewise import LLM

_ROUNDS = 3


def second_turn_share(llm: LLM) -> float:
    """The TTFT of a turn that adds 20 tokens to a 2,000-token prompt and its answer, over the first."""
    (prompt,), (question,) = Work(2000, 0).prompts(), Work(20, 0).prompts()
    first = llm.generate(prompt, max_tokens=16, ignore_eos=True)
    second = llm.generate(prompt + first.token_ids + question, max_tokens=1)
    return second.stats.ttft_s / first.stats.ttft_s


def longest_gap_in_steps(llm: LLM) -> float:
    """A stream's longest wait while a 4,000-token prompt arrives, over its usual wait just before."""
    arrival = threading.Thread(target=lambda: llm.generate(Work(4000, 0).prompts()[0], max_tokens=1))
    times = []
    # A high temperature keeps the text from repeating, and so each piece is one plain decode step.
    with llm.stream(Work(32, 0).prompts()[0], ignore_eos=True, temperature=2, top_k=0, top_p=1) as stream:
        for _ in stream:
            times.append(perf_counter())
            if len(times) == 30:
                arrival.start()
            if len(times) > 30 and not arrival.is_alive():
                break
    gaps = [after - before for before, after in pairwise(times)]
    return max(gaps[29:]) / median(gaps[:29])


def python_share(llm: LLM) -> float:
    with llm.profile() as profile:
        llm.generate(Work(32, 0, 16).prompts(), max_tokens=48, ignore_eos=True)
    decode = profile.as_dict()["decode"]
    return decode["python_share"] + decode["kernels"]["sampling"]["seconds"] / decode["seconds"]


def main() -> None:
    report.print_machine()
    with LLM(SMOL["1.7B"], draft="off") as llm:
        for title, measure, scale in (
            ("second turn's TTFT, % of the cold one", second_turn_share, 100),
            ("longest gap beside a long prompt, in decode steps", longest_gap_in_steps, 1),
            ("Python and sampling at 16 sequences, % of decode", python_share, 100),
        ):
            print(f"{title}: {spread([scale * measure(llm) for _ in range(_ROUNDS)], 1)}", flush=True)


if __name__ == "__main__":
    main()
