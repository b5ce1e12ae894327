"""`corewise plan`: whether a model fits and how fast it would run, here or on hardware that is described."""

from dataclasses import dataclass, fields, replace
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from corewise import _checks as check
from corewise._cli import terminal
from corewise._cli.flags import JsonFlag, ModelFlags, option, with_flag_groups
from corewise._errors import CorewiseError

if TYPE_CHECKING:
    from corewise._measure.plan.hardware import HardwareSpec

_work, _machine, _engine = (partial(option, panel) for panel in ("Workload", "Hardware", "Model and engine"))
_ALL = "all"


@dataclass(frozen=True)
class PlannedFlags:
    """Those of `ModelFlags` that a prediction takes into account."""

    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="Any model that `run` takes, a config.json, or a preset such as llama2-7b or opt-30b.",
            show_default=False,
        ),
    ]
    weights: Annotated[str | None, _engine("FORMAT", "As for `run`.")] = None
    kv: Annotated[str | None, _engine("FORMAT", "As for `run`.")] = None
    revision: Annotated[str | None, _engine("REF", "A branch, tag or commit on the hub.")] = None
    threads: Annotated[int | None, _engine("N", "The most cores to use, of each socket.")] = None
    max_batch_tokens: Annotated[int | None, _engine("N", "The most tokens in one step.")] = None
    max_batch_sequences: Annotated[int | None, _engine("N", "The most sequences in one step.")] = None
    batching: Annotated[str | None, _engine("POLICY", "continuous (the default) or static.")] = None
    kv_memory: Annotated[str | None, _engine("SIZE", "For the KV cache. By default, what it needs.")] = None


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
    from corewise._cli.plan_output import as_dict, describe
    from corewise._measure.plan import prediction as comparison
    from corewise._measure.plan.cost import ModelCost
    from corewise._measure.plan.host import HERE
    from corewise._measure.plan.prediction import check_workload
    from corewise._measure.plan.schedule import BurstWorkload
    from corewise._measure.plan.shapes import open_shape
    from corewise._stats import parse_slo

    settings = ModelFlags(**{field.name: getattr(flags, field.name) for field in fields(flags)}).check()
    targets = {} if slo is None else parse_slo(slo)
    workload = BurstWorkload(users, prompt_tokens, output_tokens)
    demand = ModelCost.of(open_shape(flags.model, flags.revision), settings)
    check_workload(workload, demand, settings)
    machines = _machines(hardware or ([HERE, _ALL] if targets else [HERE]), settings.threads, measure)
    plans = [comparison.plan(demand, workload, settings, each, targets) for each in _priced(machines, price)]
    plans = comparison.ranked(plans, targets)
    if as_json:
        terminal.write(terminal.json_line(as_dict(demand, workload, settings, targets, plans)))
    else:
        describe(demand, workload, targets, plans)
    if plans[0].best is None or plans[0].best.misses(targets):
        raise typer.Exit(1)


def _machines(names: list[str], threads: int | None, measure: bool) -> list["HardwareSpec"]:
    from corewise._measure.plan.hardware import hardware_presets, open_hardware
    from corewise._measure.plan.host import HERE, this_machine

    wanted = dict.fromkeys(
        each for name in names for each in (hardware_presets() if name == _ALL else [name])
    )
    if measure and HERE not in wanted:
        raise CorewiseError(f"--measure is for this machine. Add --hardware {HERE}, or leave it out.")
    described = [open_hardware(name) for name in wanted if name != HERE]
    machines = [each.with_cores(threads or each.cores) for each in described]
    if HERE in wanted:
        machines.insert(0, this_machine(threads, measure=measure))
    for index, each in enumerate(machines):
        if any(each.name == other.name for other in machines[:index]):
            raise CorewiseError(f"Two machines are called {each.name}. Give one of them another name.")
    return machines


def _priced(machines: list["HardwareSpec"], items: list[str] | None) -> list["HardwareSpec"]:
    names, prices = [each.name for each in machines], {}
    for item in items or ():
        name, _, text = item.rpartition("=")
        try:
            number = float(text)
        except ValueError:
            raise check.invalid("--price", item, "NAME=NUMBER, such as graviton4=3.8") from None
        if check.choice("The name in --price", name, names) in prices:
            raise CorewiseError(f"--price gives {name} twice. Keep one.")
        prices[name] = check.number(f"The price of {name}", number, 0, 1e15, above_low=True)
    return [replace(each, price=prices.get(each.name, each.price)) for each in machines]
