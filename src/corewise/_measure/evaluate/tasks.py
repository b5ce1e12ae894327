"""lm-eval's tasks: loading them from the hub or from local JSON Lines, and scoring each item."""

import difflib
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import lm_eval.tasks
from lm_eval.api.model import LM
from lm_eval.api.task import Task
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager

from corewise._errors import CorewiseError
from corewise._measure.evaluate.metrics import TaskResult
from corewise._rows import read_json_lines

Tasks = dict[str, Task]

_SEED = 1234
"""lm-eval's default, for the choice of examples."""


def load_tasks(names: Sequence[str], data: Path | None, limit: int | None = None) -> Tasks:
    """With `data`, from that folder and not from the hub. The first `limit` items are checked."""
    os.environ.setdefault("HF_EVALUATE_OFFLINE", "1")  # some tasks would fetch a metric's code and run it
    manager, tasks = _manager(names), {}
    datasets.disable_progress_bars()
    for name in names:
        overrides = _overrides(manager, name, data)
        with _translate_errors(f"Cannot load {name}", _advice(name, data)):
            # Only as a member of a group can a task be named and have its settings overridden.
            task = tasks[name] = manager.load([{"group": "corewise", "task": [overrides]}])["tasks"][name]
            if task.config.process_docs:  # or it would run three more times for every model
                task.config.process_docs = cache(task.config.process_docs)
            if data and task.OUTPUT_TYPE == "multiple_choice":
                check_answers(task, data / f"{name}.jsonl", limit)
    return tasks


def run_task(model: LM, name: str, task: Task, limit: int | None) -> TaskResult:
    """On the first `limit` items."""
    task.set_config("num_fewshot", task.get_config("num_fewshot") or 0)
    task.set_fewshot_seed(_SEED)
    with _translate_errors(f"Cannot run {name}", "Check its data."):
        found = evaluate(model, {"tasks": {name: task}, "groups": {}}, limit=limit, bootstrap_iters=0)
    samples, aggregations = found["samples"][name], task.aggregation()
    result = TaskResult(len({sample["doc_id"] for sample in samples}), {}, {}, [])
    for key, total in found["results"][name].items():
        metric, _, filter = key.partition(",")
        if metric not in aggregations:
            continue
        label = metric if filter == "none" else key
        if getattr(aggregations[metric], "__name__", None) == "mean":
            result.by_item[label] = [float(each[metric]) for each in samples if each["filter"] == filter]
        else:
            result.totals[label] = float(total)
    if task.OUTPUT_TYPE in ("loglikelihood", "multiple_choice"):
        result.loglikelihoods.extend([logprob for logprob, _ in each["filtered_resps"]] for each in samples)
    return result


def _manager(names: Sequence[str]) -> TaskManager:
    """Indexing all of lm-eval's definitions takes many seconds, so the likely folders are tried first."""
    folders = Path(lm_eval.tasks.__file__).parent.iterdir()
    likely = [each for each in folders if any(f"{name}_".startswith(f"{each.name}_") for name in names)]
    manager = TaskManager(include_path=likely, include_defaults=False)
    return manager if set(names) <= set(manager.all_tasks) else TaskManager()


def _overrides(manager: TaskManager, name: str, data: Path | None) -> dict[str, Any]:
    """Inspects the task's raw config, since loading a task already runs its Python modules."""
    if name not in manager.all_subtasks:
        raise CorewiseError(_not_a_task(manager, name))
    config = manager.task_index[name].cfg
    if config.get("unsafe_code"):
        raise CorewiseError(f"{name} executes code that the model writes, so corewise does not run it.")
    if data is None:
        loading = (config.get("dataset_kwargs") or {}) | {"trust_remote_code": False}
        return {"task": name, "dataset_kwargs": loading}
    if "class" in config:
        raise CorewiseError(f"{name} fetches its data by itself, so it cannot take them from a folder.")
    splits = local_splits(data, name, config)
    return {"task": name, "custom_dataset": lambda **_: splits}


def _not_a_task(manager: TaskManager, name: str) -> str:
    if name in manager.all_tasks:
        members = [task for task in manager.all_subtasks if task.startswith(name)][:3]
        return (
            f"{name} is a group of tasks. Name its members{', such as ' * bool(members)}{','.join(members)}."
        )
    likely = difflib.get_close_matches(name, manager.all_subtasks, n=1)
    advice = f"Did you mean {likely[0]}?" if likely else "`lm-eval ls tasks` lists them."
    return f"lm-eval has no task {name!r:.80}. {advice}"


def _advice(name: str, data: Path | None) -> str:
    if data is None:
        return f"If the hub is out of reach, give --data a folder with {name}.jsonl."
    return f"Check that {data / name}.jsonl has the data set's own fields."


@contextmanager
def _translate_errors(what: str, advice: str) -> Iterator[None]:
    """A task is templates and functions applied to data, and bad data can make them raise anything."""
    logger = logging.getLogger("lm_eval.api.task")
    logger.addFilter(_is_relevant)
    try:
        yield
    except CorewiseError:
        raise
    except Exception as error:
        raise CorewiseError(f"{what} ({type(error).__name__}: {error!s:.300}). {advice}") from error
    finally:
        logger.removeFilter(_is_relevant)


def _is_relevant(record: logging.LogRecord) -> bool:
    """Drops lm-eval's warning about its own flags, which any local data set triggers."""
    return "--metadata" not in record.getMessage()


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
    for row in read_json_lines(path):
        try:
            rows.append(_checked(row.parse(), rows[0] if rows else None, shown))
        except CorewiseError as error:
            raise CorewiseError(f"{path}, line {row.line}: {error}") from None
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
