"""The table of commands, their `--help`, and the one place where an error becomes a line and a status."""

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

import typer

from corewise import __version__
from corewise._cli import (
    bench,
    cache,
    doctor,
    embed,
    evaluate,
    models,
    plan,
    ps,
    quantize,
    run,
    serve,
    terminal,
    vision,
)
from corewise._cli.foreign_flags import advice_on
from corewise._errors import CorewiseError

REFUSED = 2

_LANGUAGE_MODELS, _MEASUREMENT, _MACHINE = "Language models", "Measurement", "This machine"
_ON_DISK = "Your models"

# Some versions of typer use click and others a private copy of it, so this class has no stable name.
_UsageError: Any = typer.BadParameter.__base__

app = typer.Typer(
    add_completion=False, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
app.command("run", rich_help_panel=_LANGUAGE_MODELS)(run.run)
app.command("serve", rich_help_panel=_LANGUAGE_MODELS)(serve.serve)
app.command("embed", rich_help_panel=_LANGUAGE_MODELS)(embed.embed)
app.command("quantize", rich_help_panel=_LANGUAGE_MODELS)(quantize.quantize)
app.command("pull", rich_help_panel=_ON_DISK)(models.pull)
app.command("list", rich_help_panel=_ON_DISK)(models.list_models)
app.command("rm", rich_help_panel=_ON_DISK)(models.remove)
app.command("ps", rich_help_panel=_ON_DISK)(ps.ps)
app.command("eval", rich_help_panel=_MEASUREMENT)(evaluate.evaluate)
app.command("bench", rich_help_panel=_MEASUREMENT)(bench.bench)
app.command("plan", rich_help_panel=_MEASUREMENT)(plan.plan)
app.add_typer(vision.commands, name="vision", rich_help_panel="CNNs")
app.command("doctor", rich_help_panel=_MACHINE)(doctor.doctor)
app.add_typer(cache.commands, name="cache", rich_help_panel=_MACHINE)


def _show_version(wanted: bool) -> None:
    if wanted:
        terminal.write(f"corewise {__version__}\n")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_show_version)
    ] = False,
) -> None:
    """Language models on CPUs, with kernels compiled for the machine they run on."""


def root_command() -> Any:
    return _with_plain_help(typer.main.get_command(app))


def dispatch(arguments: Sequence[str]) -> int:
    command = root_command()
    try:
        with terminal.showing_log():
            return command.main(list(arguments) or ["--help"], "corewise", standalone_mode=False) or 0
    except CorewiseError as error:
        terminal.note(f"error: {error}")
    except _UsageError as error:
        path = error.ctx.command_path if error.ctx else "corewise"
        parameters = error.ctx.command.params if error.ctx else ()
        known = {flag for each in parameters for flag in (*each.opts, *each.secondary_opts)}
        sentence = (known and error.ctx.parent and advice_on(arguments, known)) or error.format_message()
        terminal.note(f"error: {sentence}{'.' * (sentence[-1] not in '.?')} See `{path} --help`.")
    return REFUSED


def _with_plain_help(command: Any) -> Any:
    """Typer groups options only when it draws with rich, which also shows Python types such as `<bool>`."""
    command.format_help = partial(_format_help, command)
    for subcommand in _subcommands(command).values():
        _with_plain_help(subcommand)
    return command


def _subcommands(command: Any) -> dict[str, Any]:
    return getattr(command, "commands", {})


def _format_help(command: Any, context: Any, formatter: Any) -> None:
    """A section for each `rich_help_panel`, in the order of declaration. Options that have none come last."""
    sections: dict[str, list[tuple[str, str]]] = {}
    usage = ["[OPTIONS]", *["COMMAND"] * bool(_subcommands(command))]
    for name, subcommand in _subcommands(command).items():
        summary = " ".join(subcommand.help.split("\n\n")[0].split())
        sections.setdefault(_heading(subcommand, "Commands"), []).append((name, summary))
    parameters = command.get_params(context)
    for argument in (each for each in parameters if each.param_type_name == "argument"):
        usage.append(argument.metavar if argument.required else f"[{argument.metavar}]")
        sections.setdefault("Arguments", []).append((argument.metavar, argument.help))
    for option in (each for each in parameters if each.param_type_name == "option" and not each.hidden):
        sections.setdefault(_heading(option, "Options"), []).append(_option_row(option))

    formatter.write_usage(context.command_path, " ".join(usage))
    formatter.write_paragraph()
    formatter.write_text(inspect.cleandoc(command.help))
    for heading in sorted(sections, key="Options".__eq__):
        with formatter.section(heading):
            formatter.write_dl(sections[heading])


def _heading(item: Any, otherwise: str) -> str:
    panel = getattr(item, "rich_help_panel", None)  # click's own --help has none
    return panel if isinstance(panel, str) else otherwise


def _option_row(option: Any) -> tuple[str, str]:
    names = ", ".join([*sorted(option.opts, key=len), *option.secondary_opts])
    if option.is_flag:
        return names, option.help
    default = f" Default: {option.default}." if option.show_default and option.default is not None else ""
    return f"{names} {option.metavar}", option.help + " Required." * option.required + default
