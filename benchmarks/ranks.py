"""Two ranks of one thread against one rank of two threads: `python -m benchmarks.ranks`.

With `--kl`, how far 2 and 3 ranks are from one, in place of speed.
"""

import argparse
from pathlib import Path

import numpy as np
import psutil

from benchmarks import report
from benchmarks.report import SMOL, spread
from corewise import LLM
from corewise._engine.api.llm import model_of


def rates(llm: LLM, prompt: list[int], decoded: int) -> tuple[float, float]:
    stats = llm.generate(prompt, max_tokens=decoded + 1, temperature=0, ignore_eos=True).stats
    return len(prompt) / stats.ttft_s, stats.tokens_per_s


def speed(options: argparse.Namespace) -> None:
    settings = {"speculate": "off", "prefix_cache": False, "max_context": options.prompt + options.decode + 1}
    with (
        LLM(options.model, threads=options.ranks * options.threads, **settings) as alone,
        LLM(options.model, threads=options.threads, ranks=options.ranks, **settings) as shared,
    ):
        random, results = np.random.default_rng(0), {alone: [], shared: []}
        for turn in range(options.repeats + 1):  # the first warms up
            prompt = random.integers(3, 300, options.prompt).tolist()
            for llm in (alone, shared)[:: (-1) ** turn]:
                results[llm].append(rates(llm, prompt, options.decode))
        one, many = (np.array(results[llm][1:]) for llm in (alone, shared))
        for column, phase in enumerate((f"prefill {options.prompt}", "decode")):
            a, b = one[:, column], many[:, column]
            print(
                f"{phase}: 1 rank {spread(a, 1)}, {options.ranks} ranks {spread(b, 1)} tokens/s; "
                f"ratio of adjacent runs {spread(b / a)}"
            )
        print(f"1 rank: {alone.weight_bytes / 1e6:,.0f} MB of weights")
        for rank, seat in enumerate(model_of(shared).engine.runner.driver.rank_infos):
            held, memory = model_of(shared).rank_bytes[rank], psutil.Process(seat.pid).memory_info()
            print(
                f"rank {rank}, on CPUs {seat.cores}: {held / 1e6:,.0f} MB of weights "
                f"({held / alone.weight_bytes:.1%}), {memory.rss / 1e6:,.0f} MB resident, "
                f"of which {memory.shared / 1e6:,.0f} MB are pages of files or shared"
            )


def divergence(model: str) -> None:
    def log_probabilities(weights: str, kv: str, ranks: int) -> np.ndarray:
        with LLM(model, weights=weights, kv=kv, ranks=ranks, threads=1, max_context=512) as llm:
            logits = llm.logits(text).astype(np.float64)
        return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)

    text = Path(__file__).parents[1].joinpath("LICENSE").read_text()[400:1600]
    exact = log_probabilities("fp32", "fp32", 1)
    for weights, kv, ranks in [
        ("fp32", "fp32", 2),
        ("fp32", "fp32", 3),
        *(("int4", "int8", n) for n in (1, 2, 3)),
    ]:
        kl = (np.exp(exact) * (exact - log_probabilities(weights, kv, ranks))).sum(axis=1).mean()
        print(
            f"{weights} on {ranks}: KL {kl:.3g} from fp32 on one rank, over {len(exact)} tokens", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL["1.7B"])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1, help="of each rank")
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--decode", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--kl", action="store_true")
    options = parser.parse_args()
    report.print_machine()
    if options.kl:
        divergence(options.model)
    else:
        speed(options)


if __name__ == "__main__":
    main()
