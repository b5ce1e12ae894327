"""`corewise vision`."""

import warnings

import typer

from corewise._cli.vision import bench
from corewise._cli.vision.subcommands import quantize, run, serve

commands = typer.Typer(help="Run, quantize, tune and serve CNNs. Needs the vision extra.")
commands.command("run")(run)
commands.command("quantize")(quantize)
commands.command("bench")(bench.bench)
commands.command("serve")(serve)


@commands.callback()
def _root() -> None:
    warnings.filterwarnings("ignore", module=r"PIL\.")  # an image is either read, or refused by name
