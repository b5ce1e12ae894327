"""`corewise eval --tasks`: each variant on the same items, one in memory at a time."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

from corewise._cli import terminal
from corewise._cli.evaluate_variants import Variant
from corewise._measure.evaluate import needing_lm_eval
from corewise._measure.evaluate.metrics import TaskResult, compare, score_table

with needing_lm_eval():
    from corewise._measure.evaluate.harness import CorewiseLM
    from corewise._measure.evaluate.tasks import Tasks, load_tasks, run_task


def evaluate_tasks(
    variants: list[Variant], names: list[str], data: Path | None, limit: int | None, *, as_json: bool
) -> None:
    """The others are paired with the first variant."""
    by_label = {variant.label: variant for variant in variants}
    with redirect_stdout(sys.stderr):  # some tasks print
        tasks = load_tasks(names, data, limit)
        scores = compare({label: _results(variant, tasks, limit) for label, variant in by_label.items()})
    if as_json:
        records = [
            by_label[model].record(task=task, metric=metric, items=items, score=score, difference=difference)
            for task, metric, model, items, score, difference in scores
        ]
        terminal.write(terminal.json_line({"results": records}))
    else:
        terminal.write_table(score_table(scores))
        paired = " Differences are from the first, paired by item." * (len(by_label) > 1)
        terminal.note(f"± is one standard error.{paired}")


def _results(variant: Variant, tasks: Tasks, limit: int | None) -> dict[str, TaskResult]:
    arguments = variant.flags.arguments()
    model, results = CorewiseLM(arguments.pop("model"), **arguments), {}
    with model.llm:
        for name, task in tasks.items():
            model.description = f"Running {name} on {variant.label}"
            results[name] = run_task(model, name, task, limit)
    return results
