"""Task accuracy of several weights, paired item by item: `python -m benchmarks.tasks DATA`.

Each result is kept as soon as it is known and not measured again, so a long run can be stopped or split.
"""

import argparse
from contextlib import suppress
from pathlib import Path
from time import perf_counter

from benchmarks import report
from corewise._cli.terminal import write_table
from corewise._measure.evaluate.harness import CorewiseLM
from corewise._measure.evaluate.metrics import TaskResult, compare, score_table
from corewise._measure.evaluate.tasks import load_tasks, run_task

TASKS = ["lambada_openai", "piqa", "hellaswag", "winogrande"]


def results_of(weights: str, options: argparse.Namespace) -> dict[str, TaskResult]:
    stem = f"tasks-{Path(options.model).name}-{weights}-{options.kv}-{options.limit}"
    results = {}
    for name in options.tasks:
        with suppress(FileNotFoundError):
            if weights not in options.again:
                results[name] = TaskResult(**report.load(f"{stem}-{name}"))
    if missing := [name for name in options.tasks if name not in results]:
        tasks = load_tasks(missing, options.data, options.limit)
        model = CorewiseLM(
            options.model, weights=weights, kv=options.kv, threads=options.threads, kv_memory="1GB"
        )
        with model.llm:
            for name, task in tasks.items():
                start, model.computed_tokens = perf_counter(), 0
                results[name] = run_task(model, name, task, options.limit)
                report.save(f"{stem}-{name}", results[name]._asdict())
                print(
                    f"{weights} {name}: {model.computed_tokens:,} tokens, {perf_counter() - start:.0f} s",
                    flush=True,
                )
    return {name: results[name] for name in options.tasks}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that benchmarks.task_data wrote")
    parser.add_argument("--model", default=report.SMOL["1.7B"])
    parser.add_argument("--weights", nargs="+", default=["bf16", "int4"], help="the first is the baseline")
    parser.add_argument("--again", nargs="+", default=[], metavar="WEIGHTS", help="measure these anew")
    parser.add_argument("--kv", default="int8")
    parser.add_argument("--tasks", nargs="+", default=TASKS)
    parser.add_argument("--limit", type=int, default=500, help="the first so many items of each task")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    write_table(score_table(compare({weights: results_of(weights, options) for weights in options.weights})))


if __name__ == "__main__":
    main()
