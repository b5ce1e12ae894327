"""`corewise eval`: what quantization costs, on a text or on tasks."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Annotated, Any

from corewise import _checks as check
from corewise._cli import terminal
from corewise._cli.flags import JsonFlag, ModelFlags, option, with_flag_groups
from corewise._engine.config import EngineConfig
from corewise._errors import CorewiseError
from corewise._files import json_line

_CONTEXT = 512

_measure, _model = partial(option, "What to measure"), partial(option, "Model")
_List = list[str] | None


@dataclass(frozen=True, kw_only=True)
class ComparedFlags(ModelFlags):
    """A model's flags, with lists in place of its two formats."""

    weights: Annotated[_List, _model("FORMAT,...", "The weight formats to compare.")] = None
    kv: Annotated[_List, _model("FORMAT,...", "The KV formats to try with each.")] = None

    def configs(self, **defaults: Any) -> list[EngineConfig]:
        """One for each pair of formats. `defaults` apply to flags that were not given."""
        weights, kv = _names("--weights", self.weights), _names("--kv", self.kv)
        shared = {name: value for name, value in self.arguments().items() if name not in ("weights", "kv")}
        config = EngineConfig(**defaults | shared)
        pairs = product(weights or [config.weights], kv or [config.kv])
        return [replace(config, weights=w, kv=k) for w, k in pairs]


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
    if reference_weights is not None:
        check.choice("--reference-weights", reference_weights, ["fp32", "bf16"])
    names = _names("--tasks", tasks)
    # No chunk of a text shares a prefix with another, so caching them would only fill memory.
    configs = flags.configs(prefix_cache=False) if text else flags.configs()

    from corewise._measure.evaluate.comparison import compare_on_tasks, compare_on_text, open_variants

    variants = open_variants(configs, reference, reference_weights, for_text=text is not None)
    if text:
        result = compare_on_text(variants, text, length, limit, terminal.note)
    else:
        result = compare_on_tasks(variants, names, data, limit)
    if as_json:
        terminal.write(json_line(result.document))
    else:
        terminal.write_table(result.table)
        terminal.note(result.footnote)


def _names(flag: str, given: list[str] | None) -> list[str]:
    """From `a,b`, from the flag given twice, or both."""
    items = [item for each in given or () for item in each.replace(",", " ").split()]
    if given and not items:
        raise CorewiseError(f"{flag} is empty. Give it names, with commas between them.")
    return list(dict.fromkeys(items))
