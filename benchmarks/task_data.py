"""Reshapes public copies of four tasks for `corewise eval --data`: `python -m benchmarks.task_data FROM TO`.

| File in FROM | Repository on GitHub | What that copy has changed |
|---|---|---|
| lambada_test.jsonl | cybertronai/bflm | Nothing |
| piqa_valid.jsonl, piqa_valid_labels.lst | ybisk/ybisk.github.io | Nothing |
| winogrande_dev.jsonl | mosaicml/llm-foundry | Filled the blank with each option, which is undone here |
| hellaswag_val.txt | klosax/hellaswag_text_data | Joined the context's fields and removed WikiHow's tags |

lm-eval capitalizes HellaSwag's `ctx_b`, the start of the sentence to be finished. The copy does not say where
that begins, so it is taken to be whatever follows the last full sentence. The copy has also stripped each
ending, where lm-eval leaves a space in place of a leading WikiHow tag. The first 3,243 items have no tags.
"""

import argparse
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from corewise._rows import read_json_lines

Items = Iterator[dict[str, Any]]


def records(path: Path) -> Iterator[Any]:
    return (line.parse() for line in read_json_lines(path))


def lambada_openai(source: Path) -> Items:
    return records(source / "lambada_test.jsonl")


def piqa(source: Path) -> Items:
    labels = records(source / "piqa_valid_labels.lst")
    for item, label in zip(records(source / "piqa_valid.jsonl"), labels, strict=True):
        yield {"goal": item["goal"], "sol1": item["sol1"], "sol2": item["sol2"], "label": label}


def winogrande(source: Path) -> Items:
    for item in records(source / "winogrande_dev.jsonl"):
        first, second = item["context_options"]
        blank = max(gap.end() for gap in re.finditer(" ", first) if second.startswith(first[: gap.end()]))
        yield {
            "sentence": f"{first[:blank]}_ {item['continuation']}",
            "option1": first[blank:],
            "option2": second[blank:],
            "answer": str(item["gold"] + 1),
        }


def hellaswag(source: Path) -> Items:
    lines = (line.text for line in read_json_lines(source / "hellaswag_val.txt"))
    for context, label, *endings in zip(*[lines] * 6, strict=True):
        activity, text = context.split(": ", 1)
        unfinished = re.fullmatch(r"(.*[.!?]\W?) ([^.!?A-Z]+)", text)
        ctx_a, ctx_b = unfinished.groups() if unfinished else (text, "")
        yield {"activity_label": activity, "ctx_a": ctx_a, "ctx_b": ctx_b, "endings": endings, "label": label}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", type=Path, metavar="FROM")
    parser.add_argument("target", type=Path, metavar="TO")
    options = parser.parse_args()
    options.target.mkdir(parents=True, exist_ok=True)
    for task in (lambada_openai, piqa, hellaswag, winogrande):
        lines = [json.dumps(item) + "\n" for item in task(options.source)]
        (options.target / f"{task.__name__}.jsonl").write_text("".join(lines))
        print(f"{task.__name__}: {len(lines):,} items")


if __name__ == "__main__":
    main()
