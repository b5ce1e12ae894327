"""`corewise plan`: whether a model fits and how fast it would run, here or on hardware that is described."""

from dataclasses import asdict, dataclass
from functools import partial
from typing import Annotated, Any

import typer

from corewise import _checks as check
from corewise._cli import terminal
from corewise._cli.flags import JsonFlag, ModelFlags, flags_of, option, with_flag_groups
from corewise._engine.config import ENGINE_OPTIONS
from corewise._errors import CorewiseError
from corewise._files import json_line
from corewise._stats import parse_slo

_work, _machine = partial(option, "Workload"), partial(option, "Hardware")

_MODELLED: dict[str, dict[str, Any]] = {
    "weights": {},
    "kv": {},
    "revision": {},
    "threads": {"help": "The most cores to use, of each socket.", "default": "all"},
    "kv_memory": {"default": "what the requests need"},
    "gpu_layers": {"help": "Also predict a run with so many layers on the GPU, or with all that fit."},
    "max_batch_tokens": {},
    "max_batch_sequences": {},
    "batching": {},
}
"""The options of `LLM` that a prediction takes into account, and how each one's help differs here."""

_ModelledFlags: Any = flags_of(
    {name: ENGINE_OPTIONS[name]._replace(group="Model and engine", **own) for name, own in _MODELLED.items()}
)


@dataclass(frozen=True)
class PlannedFlags(_ModelledFlags):  # type: ignore[misc]
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="Any model that `run` takes, a config.json, or a preset such as llama2-7b or opt-30b.",
            show_default=False,
        ),
    ]


@with_flag_groups
def plan(
    flags: PlannedFlags,
    users: Annotated[int, _work("N", "Requests that arrive together; 1 by default.")] = 1,
    prompt_tokens: Annotated[int, _work("N", "Of each request; 512 by default.")] = 512,
    output_tokens: Annotated[int, _work("N", "Of each request; 128 by default.")] = 128,
    slo: Annotated[str | None, _work("TARGETS", "Limits on p95, such as ttft=2s,tpot=50ms.")] = None,
    hardware: Annotated[
        list[str] | None,
        _machine("NAME|FILE", "here, a preset, all presets or a TOML file. Repeat it to rank several."),
    ] = None,
    price: Annotated[list[str] | None, _machine("NAME=NUMBER", "What a machine costs, in any unit.")] = None,
    measure: Annotated[bool, _machine(None, "Measure this machine again.", "--measure")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Predict a model's memory and speed from its config alone.

    By default it plans for this machine, and with `--slo` it ranks this machine and every preset. The exit
    status is 1 if the model fits nowhere, or if nothing meets the targets.
    """
    from corewise._measure.plan import report
    from corewise._measure.plan.planner import plan_model
    from corewise._measure.plan.schedule import BurstWorkload

    result = plan_model(
        ModelFlags(**asdict(flags)).check(),
        BurstWorkload(users, prompt_tokens, output_tokens),
        {} if slo is None else parse_slo(slo),
        hardware=hardware or [],
        prices=_parse_prices(price or []),
        remeasure=measure,
    )
    for block in [json_line(report.as_dict(result))] if as_json else report.as_blocks(result):
        if isinstance(block, str):
            terminal.write(block)
        else:
            terminal.write_table(block)
    raise typer.Exit(0 if result.succeeded else 1)


def _parse_prices(items: list[str]) -> dict[str, float]:
    prices = {}
    for item in items:
        name, _, text = item.rpartition("=")
        try:
            number = float(text)
        except ValueError:
            raise check.invalid("--price", item, "NAME=NUMBER, such as graviton4=3.8") from None
        if name in prices:
            raise CorewiseError(f"--price gives {name} twice. Keep one.")
        prices[name] = check.number(f"The price of {name}", number, 0, 1e15, above_low=True)
    return prices
