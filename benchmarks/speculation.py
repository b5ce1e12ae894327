"""Decode of prompts.toml with default settings and sampling, against `speculate="off"`.

`python -m benchmarks.speculation` takes about four minutes. Each round has new engines and its own seed, and
asks each prompt once, so that no draft comes from an earlier answer to it. Nothing is tuned on these prompts.
"""

import argparse
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from benchmarks import report
from benchmarks.report import SMOL, spread
from corewise import LLM

_OFF, _ALONE, _FOUND = "off", "no second model", "the 135M on disk"
_SETTINGS: dict[str, dict[str, Any]] = {_OFF: {"speculate": "off"}, _ALONE: {"draft": "off"}, _FOUND: {}}


def gains(model: str, prompts: list[str], **keywords: Any) -> Iterator[tuple[str, str, float]]:
    """One round: each setting's decode speed on each prompt, over that of no speculation."""
    with ExitStack() as stack:
        engines = {name: stack.enter_context(LLM(model, **given)) for name, given in _SETTINGS.items()}
        if engines[_FOUND].weight_bytes == engines[_OFF].weight_bytes:
            raise SystemExit(f"No draft model was found. Fetch one with `corewise run {SMOL['135M']} Hi`.")
        for llm in engines.values():
            llm.generate("Once upon a time", max_tokens=8, seed=0)
        for prompt in prompts:
            chat = [{"role": "user", "content": prompt}]
            outputs = {name: llm.chat(chat, **keywords) for name, llm in engines.items()}
            plain = outputs.pop(_OFF)
            for name, output in outputs.items():
                if output.token_ids != plain.token_ids:
                    raise SystemExit(f"Speculation changed the answer to {prompt!r}.")
                yield name, prompt, output.stats.tokens_per_s / plain.stats.tokens_per_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL["1.7B"], help="It may be a saved file of the same model.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--max-tokens", type=int, default=96)
    options = parser.parse_args()
    report.print_machine()
    kinds = tomllib.loads(Path(__file__).with_name("prompts.toml").read_text("utf-8"))
    prompts = [prompt for each in kinds.values() for prompt in each]

    found = defaultdict(list)
    for seed in range(options.rounds):
        for name, prompt, gain in gains(options.model, prompts, seed=seed, max_tokens=options.max_tokens):
            found[name, prompt].append(gain)
    for kind, own in kinds.items():
        for name in (_ALONE, _FOUND):
            by_prompt = [found[name, prompt] for prompt in own]
            by_round = [geometric_mean(ratios) for ratios in zip(*by_prompt, strict=True)]
            print(f"{kind}, {name}: {spread(by_round)} ×; by prompt {', '.join(map(spread, by_prompt))}")


if __name__ == "__main__":
    main()
