"""The table of commands, and the one place where a mistake becomes a line and an exit status."""

from collections.abc import Sequence
from typing import Annotated, Any

import typer

from corewise import __version__
from corewise._cli import bench, cache, doctor, evaluate, plan, quantize, run, serve, terminal, vision
from corewise._errors import CorewiseError

REFUSED = 2

# Some versions of typer use click and others a private copy of it, so this class has no stable name.
_UsageError: Any = typer.BadParameter.__base__

app = typer.Typer(
    add_completion=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("run")(run.run)
app.command("serve")(serve.serve)
app.command("quantize")(quantize.quantize)
app.command("eval")(evaluate.evaluate)
app.command("bench")(bench.bench)
app.command("plan")(plan.plan)
app.command("doctor")(doctor.doctor)
app.add_typer(vision.commands, name="vision")
app.add_typer(cache.commands, name="cache")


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


def dispatch(arguments: Sequence[str]) -> int:
    command = typer.main.get_command(app)
    try:
        with terminal.showing_warnings():
            return command.main(list(arguments) or ["--help"], "corewise", standalone_mode=False) or 0
    except CorewiseError as error:
        terminal.note(f"error: {error}")
    except _UsageError as error:
        path = error.ctx.command_path if error.ctx else "corewise"
        sentence = error.format_message()
        terminal.note(f"error: {sentence}{'.' * (sentence[-1] not in '.?')} See `{path} --help`.")
    return REFUSED
