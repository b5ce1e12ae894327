"""One run of `corewise eval`: several weight and KV formats on the same text or tasks, loaded in turn."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from corewise._engine.api.loading import ModelSource
from corewise._engine.api.model import LoadedModel
from corewise._engine.config import EngineConfig
from corewise._errors import CorewiseError, format_bytes
from corewise._files import read_text
from corewise._measure.evaluate import needing_lm_eval
from corewise._measure.evaluate.logits import open_logits_file
from corewise._measure.evaluate.metrics import Estimate, TaskResult, compare, score_table
from corewise._measure.evaluate.perplexity import (
    Chunks,
    TextMetrics,
    cut_chunks,
    measure,
    record_reference,
    scored_positions,
)
from corewise._models.convert import WeightLoader
from corewise._stats import format_count

MAX_TEXT_BYTES = 50_000_000


class EvalResult(NamedTuple):
    document: dict[str, Any]
    """The JSON output."""
    table: list[list[str]]
    footnote: str


class Variant(NamedTuple):
    """One of the configurations that are compared."""

    config: EngineConfig
    source: ModelSource
    weights: str
    """The name of the format, with `auto` resolved."""
    is_reference: bool

    @classmethod
    def open(cls, config: EngineConfig, *, is_reference: bool = False) -> Self:
        """Loads no weights, but refuses a format that the model cannot have before any variant has run."""
        config = replace(config, draft=config.draft or "off")  # one that is on disk would count in its bytes
        source = ModelSource.of(config)
        return cls(
            config, source, WeightLoader(source.checkpoint, source.graph, config.weights).name, is_reference
        )

    @property
    def label(self) -> str:
        return f"{self.weights}/{self.config.kv}" + " (reference)" * self.is_reference

    def record(self, **figures: object) -> dict[str, Any]:
        """An entry of the JSON's `results`."""
        return {
            "model": self.config.model,
            "weights": self.weights,
            "kv": self.config.kv,
            "reference": self.is_reference,
            **{key: each._asdict() if isinstance(each, Estimate) else each for key, each in figures.items()},
        }


def open_variants(
    configs: Sequence[EngineConfig], reference: str | None, reference_weights: str | None, *, for_text: bool
) -> list[Variant]:
    """The reference comes first, if one was asked for. On a text, an unquantized or FP8 model is its own."""
    variants = list(map(Variant.open, configs))
    is_own_reference = for_text and variants[0].source.checkpoint.is_original
    if reference is None and reference_weights is None and not is_own_reference:
        return variants
    config = replace(configs[0], weights=reference_weights or "fp32", kv="fp32")
    if reference is not None:
        config = replace(config, model=reference, revision=None)
    return [Variant.open(config, is_reference=True), *variants]


def compare_on_text(
    variants: Sequence[Variant], path: Path, context: int, limit: int | None, log: Callable[[str], None]
) -> EvalResult:
    """Perplexity on the first `limit` chunks of `context` tokens, and KL divergence from any reference."""
    chunks, has_reference = _chunks(variants, path, context, limit), variants[0].is_reference
    if not has_reference:
        log(
            f"{variants[-1].config.model} runs as it is stored, so this measures perplexity alone. "
            "For KL divergence, name the unquantized model with --reference."
        )
    records, table = [], [["Weights/KV", "Bytes", "Perplexity", "Change (%)", "KL (nats)", "Same top-1 (%)"]]
    for variant, weight_bytes, metrics in _text_metrics(variants, chunks):
        records.append(variant.record(weight_bytes=weight_bytes, **metrics._asdict()))
        formats = zip(metrics, (".3f", "+.2f", ".5f", ".2f"), (1, 100, 1, 100), strict=True)
        cells = [estimate.text(spec, scale) if estimate else "" for estimate, spec, scale in formats]
        table.append([variant.label, format_bytes(weight_bytes), *cells])
    scored = len(chunks) * len(scored_positions(context))
    errors = "± is one standard error." if len(chunks) > 1 else "Standard errors take at least two."
    return EvalResult(
        {"context": context, "chunks": len(chunks), "scored_tokens": scored, "results": records},
        table if has_reference else [row[:3] for row in table],
        f"{format_count(scored, 'token')} scored, in {format_count(len(chunks), 'chunk')} of {context:,}. "
        + errors,
    )


def _chunks(variants: Sequence[Variant], path: Path, context: int, limit: int | None) -> Chunks:
    """Only the first variant, a reference, can be another model than the rest. Its tokens must be theirs."""
    first, last, text = variants[0], variants[-1], read_text(path, MAX_TEXT_BYTES)
    for config, source, *_ in (first, last):
        if context > (most := config.max_context or source.checkpoint.config.max_positions):
            raise CorewiseError(
                f"A chunk has {context:,} tokens, and {config.model} holds {most:,}. Lower --context."
            )
    chunks = cut_chunks(last.source.tokenizer, text, str(path), context, limit)
    if first.config.model != last.config.model and (
        first.source.graph.vocab_size != last.source.graph.vocab_size
        or cut_chunks(first.source.tokenizer, text, str(path), context, limit) != chunks
    ):
        raise CorewiseError(
            f"{first.config.model} cannot be the reference of {last.config.model}, because their tokens "
            "differ. Name the model that it was made from."
        )
    return chunks


def _text_metrics(variants: Sequence[Variant], chunks: Chunks) -> Iterator[tuple[Variant, int, TextMetrics]]:
    """Each variant, with its weights' bytes and its metrics."""
    context, reference = len(chunks[0]), None
    with ExitStack() as stack:
        if variants[0].is_reference:
            shape = len(chunks), len(scored_positions(context)), variants[0].source.graph.vocab_size
            logits = stack.enter_context(open_logits_file(*shape))
        for variant in variants:
            config, description = variant.config, f"Running {variant.label}"
            with LoadedModel(replace(config, max_context=config.max_context or context)) as model:
                if variant.is_reference:
                    reference = record_reference(model, chunks, logits, description)
                    metrics = reference.metrics
                else:
                    metrics = measure(model, chunks, reference, description)
            yield variant, model.weight_bytes, metrics


def compare_on_tasks(
    variants: Sequence[Variant], names: Sequence[str], data: Path | None, limit: int | None
) -> EvalResult:
    """lm-eval's tasks, on their first `limit` items. Differences are from the first variant."""
    with needing_lm_eval():
        from corewise._measure.evaluate.harness import CorewiseLM
        from corewise._measure.evaluate.tasks import load_tasks, run_task

    by_label = {variant.label: variant for variant in variants}
    results: dict[str, dict[str, TaskResult]] = {label: {} for label in by_label}
    with redirect_stdout(sys.stderr):  # some tasks print
        tasks = load_tasks(names, data, limit)
        for label, variant in by_label.items():
            options = variant.config.as_dict()
            with (lm := CorewiseLM(options.pop("model"), **options)).llm:
                for name, task in tasks.items():
                    lm.description = f"Running {name} on {label}"
                    results[label][name] = run_task(lm, name, task, limit)
            del lm  # so that only one model is in memory while the next loads
    scores = compare(results)
    records = [
        by_label[label].record(task=task, metric=metric, items=items, score=score, difference=difference)
        for task, metric, label, items, score, difference in scores
    ]
    paired = " Differences are from the first, paired by item." * (len(by_label) > 1)
    return EvalResult({"results": records}, score_table(scores), f"± is one standard error.{paired}")
