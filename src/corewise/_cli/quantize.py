"""`corewise quantize`."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from corewise import _checks as check
from corewise._cli import terminal
from corewise._cli.flags import JsonFlag, option
from corewise._engine.config import EngineConfig
from corewise._errors import CorewiseError, format_bytes
from corewise._files import json_line


def quantize(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="A hub id or a folder, unquantized or in FP8.", show_default=False
        ),
    ],
    output: Annotated[Path, option("Output", "FILE", "The file to write.", "--output", "-o")],
    force: Annotated[bool, option("Output", None, "Replace the file if it exists.", "--force")] = False,
    weights: Annotated[
        str, option("Model", "FORMAT", "int4 (the default), or any that `run` takes.")
    ] = "auto",
    revision: Annotated[str | None, option("Model", "REF", "A branch, tag or commit on the hub.")] = None,
    lora: Annotated[str | None, option("Model", "ADAPTER", "A LoRA adapter to merge into the file.")] = None,
    calibration: Annotated[
        Path | None,
        option("Calibration", "FILE", "Your own text, or JSON records with `messages` or `text`."),
    ] = None,
    calibration_tokens: Annotated[
        int | None, option("Calibration", "N", "The most tokens to take from it; 8,192 by default.")
    ] = None,
    max_kl: Annotated[
        float | None, option("Budget", "X", "Make the smallest file within this KL divergence.")
    ] = None,
    max_size: Annotated[
        str | None, option("Budget", "SIZE", "Make the best file within this size, such as 1.2GB.")
    ] = None,
    threads: Annotated[int | None, option("Engine", "N", "By default, one per physical core.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Quantize a model into one file, which every command accepts as a model."""
    from corewise._measure.quantize import QuantizeJob

    config = EngineConfig(model, weights=weights, revision=revision, lora=lora, threads=threads)
    if calibration_tokens is not None and calibration is None:
        raise CorewiseError("--calibration-tokens limits a --calibration file. Name one, or leave it out.")
    limits = _limits(max_kl, max_size, config.weights)
    job = QuantizeJob(
        config,
        output,
        replace=force,
        calibration=calibration,
        calibration_tokens=calibration_tokens,
        on_status=terminal.note,
    )
    with _interruptible():
        report = job.write_within(limits) if limits else job.write_by_recipe()
    terminal.write(json_line(report) if as_json else _describe(report))


def _limits(max_kl: float | None, max_size: str | None, weights: str) -> dict[str, float]:
    limits: dict[str, float] = {}
    if max_kl is not None:
        limits["max_kl"] = check.number("--max-kl", max_kl, 0, 100, above_low=True)
    if max_size is not None:
        limits["max_size"] = check.size("--max-size", max_size)
    if limits and weights != "auto":
        raise CorewiseError("A budget chooses each tensor's format. Leave out --weights, or the budget.")
    return limits


def _describe(report: dict[str, Any]) -> str:
    size, bits = format_bytes(report["bytes"]), report["bits_per_weight"]
    text = f"Wrote {report['path']}: {size} in {report['weights']}, {bits:.2f} bits a weight.\n"
    if "kl" in report:
        shares = ", ".join(f"{share:.0%} {name}" for name, share in report["formats"].items())
        error = "" if report["kl_error"] is None else f" ± {report['kl_error']:.2g}"
        text += (
            f"It is {shares}. KL divergence on {report['held_out_tokens']:,} held-out tokens: "
            f"{report['kl']:.3g}{error}.\n"
        )
    return text


@contextmanager
def _interruptible() -> Iterator[None]:
    """`kill` and a closed terminal remove the partial file, as Ctrl-C does. `nohup` still holds."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if is_main and hasattr(signal, name)]
    numbers = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
