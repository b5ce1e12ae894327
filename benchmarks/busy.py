"""Decoding beside another process that keeps one core busy: `python -m benchmarks.busy [MODEL]`."""

import argparse
import subprocess
import sys

from benchmarks import report
from benchmarks.baseline import THREADS
from corewise import LLM

_ROUNDS = 7


def decode_rate(llm: LLM) -> float:
    return llm.generate([1], max_tokens=128, ignore_eos=True).stats.tokens_per_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=report.SMOL["135M"])
    options = parser.parse_args()
    report.print_machine()
    plain = {"speculate": "off", "prefix_cache": False}
    teams = {"one thread": 1, "the default team": None}
    models = {name: LLM(options.model, threads=threads, **plain) for name, threads in teams.items()}
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            rounds = [[decode_rate(llm) for llm in models.values()] for _ in range(_ROUNDS + 1)][1:]
        finally:
            busy.kill()
    print(
        f"The default team of {THREADS}: {report.spread([team / one for one, team in rounds])} × one thread"
    )


if __name__ == "__main__":
    main()
