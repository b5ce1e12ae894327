"""Greedy decode of prompts.toml, `speculate="auto"` against `"off"`: `python -m benchmarks.speculation`."""

import argparse
import tomllib
from pathlib import Path
from statistics import geometric_mean

from benchmarks import report
from benchmarks.report import SMOL, spread
from corewise import LLM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--max-tokens", type=int, default=96)
    options = parser.parse_args()
    report.print_machine()
    kinds = tomllib.loads(Path(__file__).with_name("prompts.toml").read_text("utf-8"))
    settings = {"n-grams": {}, "off": {"speculate": "off"}, "135M draft": {"draft": SMOL["135M"]}}
    engines = {name: LLM(SMOL["1.7B"], prefix_cache=False, **given) for name, given in settings.items()}
    for llm in engines.values():
        llm.generate("Once upon a time", max_tokens=16, temperature=0)

    for kind, prompts in kinds.items():
        gains: dict[str, list[list[float]]] = {
            name: [[] for _ in prompts] for name in settings if name != "off"
        }
        for _ in range(options.rounds):
            for index, prompt in enumerate(prompts):
                chat = [{"role": "user", "content": prompt}]
                outputs = {
                    name: llm.chat(chat, temperature=0, max_tokens=options.max_tokens)
                    for name, llm in engines.items()
                }
                if len({tuple(output.token_ids) for output in outputs.values()}) > 1:
                    raise SystemExit(f"Speculation changed the answer to {prompt!r}.")
                for name, by_prompt in gains.items():
                    by_prompt[index].append(
                        outputs[name].stats.tokens_per_s / outputs["off"].stats.tokens_per_s
                    )
        for name, by_prompt in gains.items():
            by_round = [geometric_mean(ratios) for ratios in zip(*by_prompt, strict=True)]
            print(
                f"{kind}, {name}: {spread(by_round)} ×; by prompt {', '.join(map(spread, by_prompt))}",
                flush=True,
            )


if __name__ == "__main__":
    main()
