"""Our fp32 against lm-eval's own `hf` model: `python -m benchmarks.harness_parity DATA`.

corewise runs twice: as an lm-eval model, and behind its server, which lm-eval reaches as `local-completions`.
"""

import argparse
from pathlib import Path

import numpy as np
from lm_eval.api.model import LM
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI

from benchmarks import report
from benchmarks.server_client import serving
from benchmarks.tasks import TASKS
from corewise._cli.terminal import write_table
from corewise._measure.evaluate.harness import CorewiseLM
from corewise._measure.evaluate.metrics import TaskResult
from corewise._measure.evaluate.tasks import load_tasks, run_task


def agreement(ours: TaskResult, theirs: TaskResult) -> tuple[int, float]:
    """How many items score the same in every metric, and the largest difference of a log-likelihood."""
    same = np.all([np.equal(ours.by_item[name], values) for name, values in theirs.by_item.items()], axis=0)
    return int(same.sum()), float(abs(np.subtract(ours.loglikelihoods, theirs.loglikelihoods)).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that benchmarks.task_data wrote")
    parser.add_argument("--model", default=report.SMOL["135M"])
    parser.add_argument("--limit", type=int, default=25, help="the first so many items of each task")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    tasks = load_tasks(TASKS, options.data, options.limit)

    def results_of(model: LM) -> dict[str, TaskResult]:
        return {name: run_task(model, name, task, options.limit) for name, task in tasks.items()}

    theirs = results_of(HFLM(options.model, dtype="float32", device="cpu", batch_size=4))
    ours = {}
    with (model := CorewiseLM(options.model, weights="fp32", kv="fp32", threads=options.threads)).llm:
        ours["corewise"] = results_of(model)
    with serving(
        options.model, "--weights", "fp32", "--kv", "fp32", "--threads", str(options.threads)
    ) as server:
        url = f"http://127.0.0.1:{server.port}/v1/completions"
        client = LocalCompletionsAPI(url, "huggingface", model=options.model, batch_size=16)
        ours["local-completions"] = results_of(client)

    rows = [["Model", "Task", "acc", "hf's acc", "Items that agree", "Largest difference (nats)"]]
    for route, results in ours.items():
        for name, result in results.items():
            same, gap = agreement(result, theirs[name])
            scores = (f"{np.mean(each.by_item['acc']):.2f}" for each in (result, theirs[name]))
            rows.append([route, name, *scores, f"{same} of {result.items}", f"{gap:.1e}"])
    write_table(rows)
    report.save(f"harness-parity-{Path(options.model).name}", rows)


if __name__ == "__main__":
    main()
