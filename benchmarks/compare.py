"""corewise against llama.cpp and other peers: `python -m benchmarks.compare [CASE ...]`.

Each run of a peer lies between two of ours, and gives one ratio. A peer's settings are chosen by trials,
which are not among the runs that are reported. With `COREWISE_ISA=avx2`, llama.cpp too is built for AVX2.
"""

import argparse
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any, NamedTuple

from benchmarks import random_model, report
from benchmarks.baseline import gguf, tool
from benchmarks.contenders import (
    Contender,
    Corewise,
    Llama,
    OpenVino,
    Transformers,
    Work,
    flag_settings,
    weight_settings,
)
from benchmarks.random_model import GEMMA4, LLAMA_8B, QWEN35_DENSE, QWEN35_MIXTURE, QWEN_MIXTURE
from benchmarks.report import SMOL, spread
from corewise._measure.bench.llm.subjects import random_weights_folder
from corewise._measure.plan.shapes import open_shape
from corewise._runtime.cpu import choose_isa, host_isas

FOUR_BIT = ["Q4_0", "IQ4_XS", "IQ4_NL", "Q4_K_M"]
_PREFILL, _DECODE = Work(512, 0), Work(1, 32)


class Case(NamedTuple):
    work: Work
    rates: tuple[str, ...]
    model: str = SMOL["1.7B"]
    weights: str = "int4"
    formats: list[str] = FOUR_BIT
    same_file: bool = False
    """Whether corewise runs the peers' one GGUF, and not weights of its own."""


CASES = {
    "prefill": Case(_PREFILL, ("prefill",)),
    "decode": Case(_DECODE, ("decode",)),
    "long": Case(Work(4096, 32), ("prefill", "decode")),
    "batch4": Case(Work(128, 32, 4), ("decode",)),
    "batch16": Case(Work(128, 32, 16), ("decode",)),
    "small": Case(Work(1, 128), ("decode",), SMOL["135M"]),
    "int8-prefill": Case(_PREFILL, ("prefill",), weights="int8", formats=["Q8_0"]),
    "int8-decode": Case(_DECODE, ("decode",), weights="int8", formats=["Q8_0"]),
    "8b-prefill": Case(_PREFILL, ("prefill",), LLAMA_8B),
    "8b-decode": Case(Work(1, 16), ("decode",), LLAMA_8B),
    "mixture-prefill": Case(_PREFILL, ("prefill",), QWEN_MIXTURE),
    "mixture-decode": Case(Work(1, 64), ("decode",), QWEN_MIXTURE),
    **{
        f"{name}-{rate}": Case(work, (rate,), model)
        for name, model in (("qwen35", QWEN35_DENSE), ("qwen35-mixture", QWEN35_MIXTURE), ("gemma4", GEMMA4))
        for rate, work in (("prefill", _PREFILL), ("decode", _DECODE))
    },
    **{
        f"{format.lower()}-{rate}": Case(work, (rate,), weights="auto", formats=[format], same_file=True)
        for format in ("Q4_0", "Q4_K_M")
        for rate, work in (("prefill", _PREFILL), ("decode", _DECODE))
    },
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


class Trials:
    """Short runs of a peer's settings."""

    def __init__(self, ours: Corewise, work: Work, rates: Sequence[str]) -> None:
        self.work, self._race = work, Race(ours, work, rates)
        self._runs: dict[Llama, list[dict[str, tuple[float, float]]]] = {}

    def best(self, among: list[Llama], rate: str) -> Llama:
        """The leading two get a second try if they are close."""

        def slowness(each: Llama, runs: int) -> float:
            while len(tried := self._runs.setdefault(each, [])) < runs:
                tried.append(self._race.run(each))
                print(f"    trial of {each.name}: {tried[-1]}", file=sys.stderr, flush=True)
            return geometric_mean([ours / theirs for ours, theirs in (run[rate] for run in tried)])

        if len(among) == 1:
            return among[0]
        first, second, *_ = sorted(among, key=lambda each: slowness(each, 1))
        if slowness(second, 1) > 1.15 * slowness(first, 1):
            return first
        return min(first, second, key=lambda each: slowness(each, 2))


def best_settings(candidates: list[Llama], ours: Corewise, case: Case) -> dict[str, Llama]:
    """For each rate: first the best weights under the usual flags, then the best flags for those."""
    work = case.work

    def trials(prompt: int) -> Trials:
        prompt = 8 if work.sequences > 1 else prompt
        return Trials(ours, Work(min(work.prompt, prompt), min(work.new, 8), work.sequences), case.rates)

    # Experts need a whole prompt to see their usual number of tokens, and a KV type needs a long context.
    weights = trials(512 if case.model in (QWEN_MIXTURE, QWEN35_MIXTURE) else 128)
    flags = trials(768) if work.prompt >= 512 else weights
    return {
        rate: flags.best(flag_settings(weights.best(candidates, rate), work), rate) for rate in case.rates
    }


def prefill_shares(ours: Corewise, work: Work) -> Iterator[float]:
    """Whole steps against the int8 peak, which is measured just before and after them."""
    for _ in range(5):
        with ours.llm.profile() as profile:
            ours.measure(work)
        found = profile.as_dict()
        yield found["prefill"]["gop_per_s"] / found["limits"]["int8_gop_per_s"]


def decode_shares(ours: Corewise, work: Work) -> Iterator[float]:
    """Whole steps against read bandwidth. That can change twice a second, so each window is a few steps."""
    with ours.llm.stream(work.prompts()[0], ignore_eos=True) as stream:
        next(stream)
        for _ in range(21):
            with ours.llm.profile() as profile:
                time.sleep(0.15)
            found = profile.as_dict()
            yield found["decode"]["gb_per_s"] / found["limits"]["read_gb_per_s"]


def our_model(case: Case) -> AbstractContextManager[str]:
    """Random weights are made at load, which spares their conversion."""
    if case.same_file:
        return nullcontext(str(gguf(case.model, case.formats[0])))
    if case.model in random_model.CONFIGS:
        return random_weights_folder(open_shape(f"{case.model}/config.json").config)
    return nullcontext(case.model)


def run_case(name: str, options: argparse.Namespace) -> dict[str, Any]:
    case = CASES[name]._replace(formats=options.formats or CASES[name].formats)
    if case.model in random_model.CONFIGS:
        random_model.ensure(case.model)
    build = "build-avx2" if choose_isa().name == "avx2" != host_isas()[-1].name else "build"
    benches = {} if options.without_llama else {"llama.cpp": tool("llama-bench", build)}
    benches |= dict(options.peer)
    if not options.without_llama and case.work.new and (case.work.sequences > 1 or case.work.prompt > 1):
        tool("llama-batched-bench", build)
    with our_model(case) as model:
        ours = Corewise(model, case.weights, case.work)
    peers: dict[str, dict[str, Contender]] = {
        peer: {**best_settings(weight_settings(bench, case.model, case.formats), ours, case)}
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
    if case.work.sequences == 1 and not options.without_limits:
        shares, limit = (
            (decode_shares, "read bandwidth") if case.work.new else (prefill_shares, "the int8 peak")
        )
        print(f"{name}: {spread([100 * share for share in shares(ours, case.work)], 0)} % of {limit}")
    ours.llm.close()

    for rate, by_peer in results.items():
        print(f"{name}, {rate}:")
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
    parser.add_argument("--formats", nargs="+", help="the GGUF types to try, in place of each case's own")
    parser.add_argument("--without-llama", action="store_true", help="race only the other peers")
    parser.add_argument("--without-limits", action="store_true", help="skip the shares of bandwidth and peak")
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
