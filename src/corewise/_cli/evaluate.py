"""`corewise eval`."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from corewise import _checks as check
from corewise._cli.flags import JsonFlag, ModelFlags, option, with_flag_groups
from corewise._errors import CorewiseError

if TYPE_CHECKING:
    from corewise._cli.evaluate_variants import Variant

_CONTEXT = 512

_measure, _model = partial(option, "What to measure"), partial(option, "Model")
_List = list[str] | None


@dataclass(frozen=True, kw_only=True)
class ComparedFlags(ModelFlags):
    """A model's flags, with lists in place of its two formats."""

    weights: Annotated[_List, _model("FORMAT,...", "The weight formats to compare.")] = None
    kv: Annotated[_List, _model("FORMAT,...", "The KV formats to try with each.")] = None

    def combinations(self) -> list[ModelFlags]:
        weights: Sequence[str | None] = _items("--weights", self.weights)
        kv: Sequence[str | None] = _items("--kv", self.kv)
        flags = ModelFlags(**asdict(self))
        return [replace(flags, weights=w, kv=k) for w, k in product(weights or [None], kv or [None])]  # type: ignore[call-arg]


@with_flag_groups
def evaluate(
    flags: ComparedFlags,
    text: Annotated[Path | None, _measure("FILE", "Perplexity and KL divergence on this text.")] = None,
    context: Annotated[int | None, _measure("N", f"Tokens in a chunk of it; {_CONTEXT} by default.")] = None,
    tasks: Annotated[_List, _measure("NAME,...", "Tasks of lm-evaluation-harness.")] = None,
    data: Annotated[Path | None, _measure("FOLDER", "Has TASK.jsonl, to use in place of the hub.")] = None,
    limit: Annotated[int | None, _measure("N", "Only the first N chunks, or items of each task.")] = None,
    reference: Annotated[str | None, _measure("MODEL", "The unquantized model, if MODEL is not.")] = None,
    reference_weights: Annotated[str | None, _measure("FORMAT", "fp32 (the default) or bf16.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure what quantization costs: perplexity and KL divergence on a text, or accuracy on tasks."""
    if (text is None) == (tasks is None):
        raise CorewiseError(
            "Give either --text FILE, for perplexity and KL divergence on any text of a few thousand words, "
            "or --tasks, such as --tasks lambada_openai,piqa,hellaswag,winogrande."
        )
    if text and data:
        raise CorewiseError("--data holds the items of tasks, so it goes with --tasks and not with --text.")
    if tasks and context is not None:
        raise CorewiseError("--context cuts a text into chunks, so it goes with --text and not with --tasks.")
    if limit is not None:
        check.integer("--limit", limit, 1, 10**9)
    length = check.integer("--context", _CONTEXT if context is None else context, 4)
    names = _items("--tasks", tasks)
    variants = _variants(flags, reference, reference_weights, for_text=text is not None)
    if text:
        from corewise._cli.evaluate_text import evaluate_text

        evaluate_text(variants, text, length, limit, as_json=as_json)
    else:
        from corewise._cli.evaluate_tasks import evaluate_tasks

        evaluate_tasks(variants, names, data, limit, as_json=as_json)


def _variants(
    flags: ComparedFlags, model: str | None, weights: str | None, *, for_text: bool
) -> list["Variant"]:
    """A reference comes first if one was asked for. For a text, an unquantized model is its own."""
    from corewise._cli.evaluate_variants import Variant

    exact = check.choice("--reference-weights", "fp32" if weights is None else weights, ["fp32", "bf16"])
    variants = [Variant.open(each) for each in flags.combinations()]
    if model is None and weights is None and (variants[0].model.checkpoint.keeps_formats or not for_text):
        return variants
    reference = replace(variants[0].flags, weights=exact, kv="fp32")  # type: ignore[call-arg]
    if model is not None:
        reference = replace(reference, model=model, revision=None)  # type: ignore[call-arg]
    return [Variant.open(reference, is_reference=True), *variants]


def _items(flag: str, given: list[str] | None) -> list[str]:
    """From `a,b`, from the flag given twice, or both."""
    items = [item for each in given or () for item in each.replace(",", " ").split()]
    if given and not items:
        raise CorewiseError(f"{flag} is empty. Give it names, with commas between them.")
    return list(dict.fromkeys(items))
