"""Distributions from logits, KL divergence, standard errors, and paired comparisons of task scores."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray


def log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    """Along the last axis. In float32, rounding alone would show as a KL divergence of 1e-7."""
    shifted: NDArray[np.float64] = logits - logits.max(axis=-1, keepdims=True).astype(np.float64)
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


def kl_divergence(reference: NDArray[np.float32], logits: NDArray[np.float32]) -> NDArray[np.float64]:
    """KL(reference ‖ other) in nats, by row, from `[..., vocabulary]` logits or log-probabilities."""
    p, q = log_softmax(reference), log_softmax(logits)
    return np.asarray((np.exp(p) * (p - q)).sum(axis=-1))


class Estimate(NamedTuple):
    value: float
    error: float | None
    """The standard error. One sample has none."""

    @classmethod
    def mean(cls, samples: ArrayLike) -> Self:
        """Of independent samples."""
        values = np.asarray(samples, np.float64)
        error = float(values.std(ddof=1)) / math.sqrt(values.size) if values.size > 1 else None
        return cls(float(values.mean()), error)

    @classmethod
    def average(cls, estimates: Sequence["Estimate"]) -> Self:
        """Of independent estimates, equally weighted."""
        count, errors = len(estimates), [each.error for each in estimates if each.error is not None]
        error = math.hypot(*errors) / count if len(errors) == count else None
        return cls(math.fsum(each.value for each in estimates) / count, error)

    def exp(self) -> "Estimate":
        """The error is propagated to first order."""
        value = math.exp(self.value) if self.value < 700 else math.inf
        return Estimate(value, None if self.error is None else value * self.error)

    def text(self, spec: str, scale: float = 1) -> str:
        value = format(self.value * scale, spec)
        return value if self.error is None else f"{value} ± {self.error * scale:{spec.lstrip('+')}}"


class TaskResult(NamedTuple):
    items: int
    by_item: dict[str, list[float]]
    """The metrics that are means, such as `acc`, in the task's order."""
    totals: dict[str, float]
    """The other metrics, such as `perplexity`."""
    loglikelihoods: list[list[float]]
    """Of each item's choices, if the task has any."""


class Score(NamedTuple):
    task: str
    metric: str
    model: str
    items: int
    score: Estimate
    difference: Estimate | None
    """From the first model, paired by item, which cancels the variance that the choice of items adds."""


def compare(results: Mapping[str, Mapping[str, TaskResult]]) -> list[Score]:
    """`results[model][task]`. With several tasks that have `acc`, its mean over them comes last."""
    first = next(iter(results.values()))
    scores = [score for task in first for score in _scores(task, {m: r[task] for m, r in results.items()})]
    accuracies = [[s for s in scores if (s.model, s.metric) == (model, "acc")] for model in results]
    return scores + [_mean(each) for each in accuracies if len(each) > 1]


def score_table(scores: list[Score]) -> list[list[str]]:
    rows = [["Task", "Items", "Metric", "Model", "Score", "Difference"]]
    for each in scores:
        scale, unit = (100, " (%)") if each.metric.startswith(("acc", "exact_match")) else (1, "")
        difference = each.difference.text("+.2f", scale) if each.difference else ""
        score = each.score.text(".2f", scale)
        rows.append([each.task, f"{each.items:,}", each.metric + unit, each.model, score, difference])
    return rows if any(each.difference for each in scores) else [row[:-1] for row in rows]


def _scores(task: str, results: Mapping[str, TaskResult]) -> Iterator[Score]:
    first = next(iter(results.values()))
    for metric, baseline in first.by_item.items():
        for place, (model, result) in enumerate(results.items()):
            values = result.by_item[metric]
            difference = Estimate.mean(np.subtract(values, baseline)) if place else None
            yield Score(task, metric, model, result.items, Estimate.mean(values), difference)
    for metric, total in first.totals.items():
        for place, (model, result) in enumerate(results.items()):
            difference = Estimate(result.totals[metric] - total, None) if place else None
            yield Score(task, metric, model, result.items, Estimate(result.totals[metric], None), difference)


def _mean(scores: list[Score]) -> Score:
    differences = [each.difference for each in scores if each.difference]
    return scores[0]._replace(
        task="mean",
        items=sum(each.items for each in scores),
        score=Estimate.average([each.score for each in scores]),
        difference=Estimate.average(differences) if differences else None,
    )
