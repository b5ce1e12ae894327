"""corewise against llama.cpp and other peers: `python -m benchmarks.compare [CASE ...]`.

Each run of a peer lies between two of ours, and gives one ratio. A peer's settings are chosen by trials,
which are not among the runs that are reported.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any, NamedTuple

from benchmarks import report
from benchmarks.baseline import tool
from benchmarks.contenders import Contender, Corewise, Llama, OpenVino, Transformers, Work, llama_settings
from benchmarks.random_model import LLAMA_8B, ensure_llama_8b
from benchmarks.report import SMOL, spread

FOUR_BIT = ["Q4_0", "IQ4_XS", "IQ4_NL", "Q4_K_M"]
_PREFILL, _DECODE = Work(512, 0), Work(1, 32)


class Case(NamedTuple):
    work: Work
    rates: tuple[str, ...]
    model: str = SMOL["1.7B"]
    weights: str = "int4"
    formats: list[str] = FOUR_BIT
    isa: str = ""


CASES = {
    "prefill": Case(_PREFILL, ("prefill",)),
    "decode": Case(_DECODE, ("decode",)),
    "long": Case(Work(4096, 32), ("prefill", "decode")),
    "batch4": Case(Work(128, 32, 4), ("decode",)),
    "batch16": Case(Work(128, 32, 16), ("decode",)),
    "small": Case(Work(1, 128), ("decode",), SMOL["135M"]),
    "int8-prefill": Case(_PREFILL, ("prefill",), weights="int8", formats=["Q8_0"]),
    "int8-decode": Case(_DECODE, ("decode",), weights="int8", formats=["Q8_0"]),
    "avx2-prefill": Case(_PREFILL, ("prefill",), isa="avx2"),
    "avx2-decode": Case(_DECODE, ("decode",), isa="avx2"),
    "8b-prefill": Case(_PREFILL, ("prefill",), str(LLAMA_8B), formats=["Q4_0", "IQ4_XS"]),
    "8b-decode": Case(Work(1, 16), ("decode",), str(LLAMA_8B), formats=["Q4_0", "IQ4_XS"]),
}


class Race:
    """Runs peers between runs of ours."""

    def __init__(self, ours: Corewise, work: Work, rates: Sequence[str]) -> None:
        self._ours, self._work, self._rates = ours, work, rates
        self._before = ours.measure(work)

    def run(self, peer: Contender) -> dict[str, tuple[float, float]]:
        """Our rate and the peer's."""
        theirs = peer.measure(self._work)
        before, after = self._before, self._ours.measure(self._work)
        self._before = after
        return {rate: (geometric_mean([before[rate], after[rate]]), theirs[rate]) for rate in self._rates}


def best_settings(candidates: list[Llama], ours: Corewise, case: Case) -> dict[str, Llama]:
    """For each rate: first the best format under the usual flags, then the best flags for that format."""
    work = case.work
    race = Race(
        ours,
        Work(min(work.prompt, 1024 if work.sequences == 1 else 16), min(work.new, 16), work.sequences),
        case.rates,
    )
    tried: dict[Llama, list[dict[str, tuple[float, float]]]] = {}

    def best(among: list[Llama], rate: str) -> Llama:
        def standing(each: Llama) -> float:
            return geometric_mean([ours / theirs for ours, theirs in (run[rate] for run in tried[each])])

        for runs in (1, 2):  # the leading two get a second try
            for each in among if len(among) > 1 else ():
                while len(tried.setdefault(each, [])) < runs:
                    tried[each].append(race.run(each))
                    print(f"    trial of {each.name}: {tried[each][-1]}", file=sys.stderr, flush=True)
            among = sorted(among, key=standing)[:2] if len(among) > 1 else among
        return among[0]

    usual = [each for each in candidates if each == replace(candidates[0], format=each.format)]
    formats = {rate: best(usual, rate).format for rate in case.rates}
    return {
        rate: best([each for each in candidates if each.format == formats[rate]], rate) for rate in case.rates
    }


def share_of_limits(ours: Corewise, work: Work) -> dict[str, float]:
    """End to end: prefill against the int8 peak, and decode against read bandwidth."""
    with ours.llm.profile() as profile:
        ours.measure(work)
    found = profile.as_dict()
    pairs = {"prefill": ("gop_per_s", "int8_gop_per_s"), "decode": ("gb_per_s", "read_gb_per_s")}
    return {
        rate: found[rate][used] / found["limits"][limit]
        for rate, (used, limit) in pairs.items()
        if rate in found
    }


def run_case(name: str, options: argparse.Namespace) -> dict[str, Any]:
    case = CASES[name]
    if case.model == str(LLAMA_8B):
        ensure_llama_8b()
    os.environ["COREWISE_ISA"] = case.isa
    benches = {
        "llama.cpp": tool("llama-bench", f"build-{case.isa}" if case.isa else "build"),
        **dict(options.peer),
    }
    if case.work.sequences > 1 or (case.work.prompt > 1 and case.work.new):
        tool("llama-batched-bench")
    ours = Corewise(case.model, case.weights, case.work)
    peers: dict[str, dict[str, Contender]] = {
        peer: {**best_settings(llama_settings(bench, case.model, case.formats, case.work), ours, case)}
        for peer, bench in benches.items()
    }
    for peer, make in (("openvino", OpenVino), ("transformers", Transformers)):
        if getattr(options, peer):
            peers[peer] = dict.fromkeys(case.rates, make(case.model))

    race = Race(ours, case.work, case.rates)
    results: dict[str, Any] = {
        rate: {peer: {"settings": peers[peer][rate].name, "runs": []} for peer in peers}
        for rate in case.rates
    }
    for _ in range(options.rounds):
        for peer, choices in peers.items():
            runs = {contender: race.run(contender) for contender in dict.fromkeys(choices.values())}
            for rate, contender in choices.items():
                results[rate][peer]["runs"].append(runs[contender][rate])
    shares = [share_of_limits(ours, case.work) for _ in range(options.rounds)]
    ours.llm.close()

    for rate, by_peer in results.items():
        print(
            f"{name}, {rate}: {spread([100 * share[rate] for share in shares], 0)} % of this machine's limit"
        )
        for peer, found in by_peer.items():
            us, them = (median(side) for side in zip(*found["runs"], strict=True))
            ratios = spread([a / b for a, b in found["runs"]])
            print(
                f"  {ratios} × {peer} ({found['settings']}): {us:.1f} against {them:.1f} tokens/s", flush=True
            )
    return results


def main() -> None:
    def named_path(text: str) -> tuple[str, Path]:
        name, path = text.split("=", 1)
        return name, Path(path)

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["prefill", "decode"], help=f"any of: {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peer", type=named_path, action="append", default=[], metavar="NAME=LLAMA_BENCH")
    parser.add_argument("--openvino", action="store_true", help="add OpenVINO GenAI")
    parser.add_argument("--transformers", action="store_true", help="add transformers on torch")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}")
    report.print_machine()
    for name in options.cases:
        report.save(f"compare-{name}", run_case(name, options))


if __name__ == "__main__":
    main()
