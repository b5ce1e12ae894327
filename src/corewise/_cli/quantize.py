"""`corewise quantize`."""

import math
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from corewise import __version__
from corewise import _checks as check
from corewise._cli import terminal
from corewise._cli.flags import JsonFlag, ModelFlags, option
from corewise._errors import CorewiseError, format_bytes

if TYPE_CHECKING:
    from corewise._engine.api.loading import ModelSource
    from corewise._models.convert import WeightLoader
    from corewise._models.convert.calibration_data import Sequences
    from corewise._models.graph import QuantSpecs
    from corewise._runtime.team import Team


def quantize(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A hub id or a folder, unquantized.", show_default=False)
    ],
    output: Annotated[Path, option("Output", "FILE", "The file to write.", "--output", "-o")],
    force: Annotated[bool, option("Output", None, "Replace the file if it exists.", "--force")] = False,
    weights: Annotated[
        str, option("Model", "FORMAT", "int4 (the default), or any that `run` takes.")
    ] = "auto",
    revision: Annotated[str | None, option("Model", "REF", "A branch, tag or commit on the hub.")] = None,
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
    from corewise._engine.api.loading import ModelSource
    from corewise._models.convert import WeightLoader, check_destination, is_calibrated, require_unquantized

    settings = ModelFlags(model, weights=weights, threads=threads).check()
    if calibration_tokens is not None and calibration is None:
        raise CorewiseError("--calibration-tokens limits a --calibration file. Name one, or leave it out.")
    limits = _limits(max_kl, max_size, settings.weights)
    source = ModelSource.open(model, revision)
    loader = WeightLoader(require_unquantized(source.checkpoint), source.graph, settings.weights)
    check_destination(output, source.checkpoint, replace=force)
    if calibration and not is_calibrated(source.graph, loader.quant_specs):
        raise CorewiseError(f"{loader.name} is not calibrated. Leave out --calibration, or use int4 or int8.")
    sequences = _read_sequences(calibration, calibration_tokens, source, output) if calibration else None

    job = _QuantizeJob(source, output, force, settings.threads, calibration, sequences)
    quant_specs, how = job.within(limits) if limits else job.by_recipe(loader)
    _report(output, source, quant_specs, how, as_json)


class _QuantizeJob(NamedTuple):
    """Both ways of writing the file give its forms, and the report's account of how it was made."""

    source: "ModelSource"
    output: Path
    force: bool
    threads: int | None
    text: Path | None
    sequences: "Sequences | None"

    def by_recipe(self, loader: "WeightLoader") -> tuple["QuantSpecs", dict[str, Any]]:
        from corewise._models.convert import is_calibrated, save_model
        from corewise._models.convert.calibration import CalibrationState

        source = self.source
        used = self._announce(self.sequences) if is_calibrated(source.graph, loader.quant_specs) else None
        with self._team() as team:
            save_model(
                self.output, source.checkpoint, source.graph, source.tokenizer, team,
                recipe=loader.name, quant_specs=loader.quant_specs,
                calibration=CalibrationState(self.sequences), origin=_origin(used), replace=self.force,
            )  # fmt: skip
        return loader.quant_specs, {"weights": loader.name, "calibration": used}

    def within(self, limits: dict[str, float]) -> tuple["QuantSpecs", dict[str, Any]]:
        from corewise._measure.evaluate.budget import RECIPE, BudgetedQuantizer, BudgetTexts, QuantBudget

        texts = (
            BudgetTexts.split(self.sequences, self.source)
            if self.sequences
            else BudgetTexts.built_in(self.source)
        )
        used = self._announce(texts.calibration)
        with self._team() as team:
            file = BudgetedQuantizer(self.source, texts, team, _origin(used) | limits, terminal.note)
            outcome = file.write(self.output, QuantBudget(**limits), replace=self.force)
        return outcome.allocation.quant_specs, {
            "weights": RECIPE,
            "calibration": used,
            **outcome.summary(texts),
        }

    def _announce(self, sequences: "Sequences | None") -> dict[str, Any]:
        """Says what will calibrate the file, and returns the same for the record."""
        if not (self.text and sequences):
            return {"text": "built-in"}
        tokens = sum(map(len, sequences))
        terminal.note(f"Calibrating on {tokens:,} tokens of {self.text}.")
        return {"text": self.text.name, "sequences": len(sequences), "tokens": tokens}

    @contextmanager
    def _team(self) -> Iterator["Team"]:
        from corewise._kernels import trusted_isa
        from corewise._runtime.team import Team
        from corewise._runtime.topology import detect_topology

        with _interruptible(), Team(trusted_isa(), detect_topology(), self.threads) as team:
            yield team


def _origin(calibration: dict[str, Any] | None) -> dict[str, Any]:
    return {"corewise": __version__, "calibration": calibration}


def _limits(max_kl: float | None, max_size: str | None, weights: str) -> dict[str, float]:
    limits: dict[str, float] = {}
    if max_kl is not None:
        limits["max_kl"] = check.number("--max-kl", max_kl, 0, 100, above_low=True)
    if max_size is not None:
        limits["max_size"] = check.size("--max-size", max_size)
    if limits and weights != "auto":
        raise CorewiseError("A budget chooses each tensor's format. Leave out --weights, or the budget.")
    return limits


def _read_sequences(path: Path, limit: int | None, source: "ModelSource", output: Path) -> list[list[int]]:
    from corewise._models.convert.calibration_data import (
        DEFAULT_TOKENS,
        MAX_TOKENS,
        MIN_TOKENS,
        read_calibration,
    )
    from corewise._text import ChatTemplate

    limit = DEFAULT_TOKENS if limit is None else limit
    check.integer("--calibration-tokens", limit, MIN_TOKENS, MAX_TOKENS)
    template, context = ChatTemplate.load(source.checkpoint.text), source.checkpoint.config.max_positions
    sequences = read_calibration(path, source.tokenizer, template, context=context, limit=limit)
    if output.exists() and output.samefile(path):
        raise CorewiseError(f"{output} is the calibration file. Write elsewhere.")
    return sequences


def _report(
    path: Path, source: "ModelSource", quant_specs: "QuantSpecs", how: dict[str, Any], as_json: bool
) -> None:
    from corewise._models.graph import PackedWeights

    weight_bytes = PackedWeights.size(source.graph, quant_specs)
    size, parameters = path.stat().st_size, sum(math.prod(weight.shape) for weight in source.graph.weights)
    bits = 8 * weight_bytes / parameters
    if as_json:
        sizes = {
            "bytes": size,
            "weight_bytes": weight_bytes,
            "parameters": parameters,
            "bits_per_weight": bits,
        }
        terminal.write(terminal.json_line({"path": str(path), **how, **sizes}))
    else:
        terminal.write(f"Wrote {path}: {format_bytes(size)} in {how['weights']}, {bits:.2f} bits a weight.\n")
        if "kl" in how:
            shares = ", ".join(f"{share:.0%} {name}" for name, share in how["formats"].items())
            error = "" if how["kl_error"] is None else f" ± {how['kl_error']:.2g}"
            terminal.write(
                f"It is {shares}. KL divergence on {how['held_out_tokens']:,} held-out tokens: "
                f"{how['kl']:.3g}{error}.\n"
            )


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
