"""What `--prompt-cache` saves and costs: `python -m benchmarks.prompt_cache [MODEL]`.

Every answer is from a new process. Times start once the model has loaded, and loading is shown apart.
"""

import argparse
import multiprocessing
import os
import random
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

from benchmarks import baseline, report
from corewise import LLM

_NEW_TOKENS = 200
"""Enough to fill, and so to save, three more blocks."""


class Run(NamedTuple):
    load_s: float
    ttft_s: float
    longest_gap_s: float
    cached_tokens: int
    token_ids: list[int]


def answer(model: str, prompt: list[int], folder: Path | None, threads: int | None) -> Run:
    start = perf_counter()
    with LLM(model, prompt_cache=folder, threads=threads, speculate="off") as llm:
        load_s = perf_counter() - start
        stream = llm.stream(prompt, max_tokens=_NEW_TOKENS, temperature=0, ignore_eos=True)
        times, pieces = zip(*((perf_counter(), piece) for piece in stream), strict=True)
    gap_s, stats = max(b - a for a, b in pairwise(times)), pieces[-1].stats
    return Run(load_s, stats.ttft_s, gap_s, stats.cached_tokens, [t for p in pieces for t in p.token_ids])


def in_new_process(*arguments: object) -> Run:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(answer, *arguments).result()


def drop_from_page_cache(folder: Path) -> None:
    for path in folder.glob("*/*"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=report.SMOL["1.7B"])
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    report.print_machine()
    baseline.HOME.mkdir(parents=True, exist_ok=True)
    prompt = random.Random(0).choices(range(1000, 20_000), k=options.tokens)
    rounds: list[dict[str, Run]] = []
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory(dir=baseline.HOME) as name:
            folder = Path(name)
            cached = options.model, prompt, folder, options.threads
            runs = {"no prompt cache": in_new_process(options.model, prompt, None, options.threads)}
            runs["saving"] = in_new_process(*cached)
            runs["restored from the page cache"] = in_new_process(*cached)
            if hasattr(os, "posix_fadvise"):
                drop_from_page_cache(folder)
                runs["restored from the disk"] = in_new_process(*cached)
            size = sum(path.stat().st_size for path in folder.glob("*/*"))
        if len({tuple(run.token_ids) for run in runs.values()}) > 1:
            raise SystemExit("The answers differ.")
        rounds.append(runs)
    print(f"{options.tokens:,} tokens and {_NEW_TOKENS} more take {size / 1e6:,.0f} MB.")
    for title in rounds[0]:
        own = [runs[title] for runs in rounds]
        shares = [100 * runs[title].ttft_s / runs["no prompt cache"].ttft_s for runs in rounds]
        print(
            f"{title}: {own[0].cached_tokens:,} cached; "
            f"first token in {report.spread([run.ttft_s for run in own])} s, "
            f"{report.spread(shares)}% of cold; "
            f"longest gap {report.spread([1000 * run.longest_gap_s for run in own])} ms; "
            f"load {report.spread([run.load_s for run in own])} s"
        )


if __name__ == "__main__":
    main()
