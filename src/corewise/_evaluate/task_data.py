"""A task's data from a folder of JSON Lines, in place of the hub's."""

import re
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
from lm_eval.api.task import Task

from corewise._errors import CorewiseError
from corewise._files import read_json_lines


def local_splits(folder: Path, task: str, config: Mapping[str, Any]) -> datasets.DatasetDict:
    """`TASK.jsonl` is what is scored. A task that shows examples takes them from `TASK.SPLIT.jsonl`."""
    scored = config.get("test_split") or config.get("validation_split")
    named = [
        (config.get("fewshot_config") or {}).get("split"),
        *(config.get(f"{role}_split") for role in ("fewshot", "training", "validation", "test")),
    ]
    names, shown = [name for name in named if name], _shown_fields(config)
    # lm-eval opens the split of examples even when it shows none.
    splits = dict.fromkeys(names, _read(folder / f"{task}.jsonl", shown))
    if (
        config.get("num_fewshot")
        and names[0] != scored
        and "samples" not in (config.get("fewshot_config") or {})
    ):
        splits[names[0]] = _read(folder / f"{task}.{names[0]}.jsonl", shown)
    return datasets.DatasetDict(splits)


def check_answers(task: Task, path: Path, limit: int | None) -> None:
    """lm-eval would score an item whose answer is none of its choices as the model's mistake."""
    for number, item in enumerate(islice(task.task_docs, limit), 1):
        choices = task.doc_to_choice(item)
        answer = task.doc_to_text(item) if task.multiple_input else task.doc_to_target(item)
        if not isinstance(answer, list) and answer not in [*choices, *range(len(choices))]:
            raise CorewiseError(
                f"Item {number:,} of {path} has no answer among its {len(choices)} choices "
                f"(it reads as {answer!r:.80}). Check that it has the data set's own label."
            )


def _shown_fields(config: Mapping[str, Any]) -> set[str]:
    """The names that the task's templates print, where they have no condition that might allow for a null."""
    templates = (str(config.get(f"doc_to_{part}")) for part in ("text", "target", "choice"))
    plain = " ".join(each for each in templates if not re.search(r"\b(if|or|default)\b", _code(each)))
    return set(re.findall(r"\w+", _code(plain)))


def _code(template: str) -> str:
    return " ".join(re.findall(r"\{[{%].*?[%}]\}", template, re.DOTALL))


def _read(path: Path, shown: set[str]) -> datasets.Dataset:
    rows: list[dict[str, Any]] = []
    for line in read_json_lines(path):
        try:
            rows.append(_checked(line.parse(), rows[0] if rows else None, shown))
        except CorewiseError as error:
            raise CorewiseError(f"{path}, line {line.number}: {error}") from None
    if not rows:
        raise CorewiseError(f"{path} has no items. Write one JSON object a line.")
    try:
        return datasets.Dataset.from_list(rows)
    except (ValueError, TypeError, OverflowError) as error:
        raise CorewiseError(
            f"{path} is not a table ({error}). Give each field one type throughout."
        ) from None


def _checked(row: Any, first: dict[str, Any] | None, shown: set[str]) -> dict[str, Any]:
    """A missing or null field would reach the prompt as `None`."""
    if not isinstance(row, dict) or not row:
        raise CorewiseError("An item must be a JSON object with the data set's own fields.")
    if first and (odd := row.keys() ^ first.keys()):
        raise CorewiseError(f"The field {min(odd)!r:.80} is in this item or the first, and must be in both.")
    if nulls := [name for name in shown & row.keys() if row[name] is None]:
        raise CorewiseError(f"The field {min(nulls)!r} is null. Give it a value, or leave the item out.")
    return row
