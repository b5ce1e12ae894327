"""Quantizes a model into one file, by a recipe or within a budget.

It is here and not in `_models.convert` because a budget runs the file to measure its KL divergence.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from corewise import __version__
from corewise import _checks as check
from corewise._engine.api.loading import ModelSource
from corewise._engine.config import EngineConfig
from corewise._errors import CorewiseError
from corewise._kernels import trusted_isa
from corewise._measure.evaluate.budget import RECIPE, BudgetedQuantizer, BudgetTexts, QuantBudget
from corewise._models.convert import (
    WeightLoader,
    check_destination,
    is_calibrated,
    require_unquantized,
    save_model,
)
from corewise._models.convert.calibration import CalibrationState
from corewise._models.convert.calibration_data import (
    DEFAULT_TOKENS,
    MAX_TOKENS,
    MIN_TOKENS,
    Sequences,
    read_calibration,
)
from corewise._models.graph import QuantSpecs
from corewise._models.graph.weights import weight_layout
from corewise._runtime.memory import packed_size
from corewise._runtime.team import Team
from corewise._runtime.topology import detect_topology
from corewise._text import ChatTemplate


class QuantizeJob:
    """Making one checks the model, the destination and the calibration file, and reads no weights.

    Both ways of writing the file return its report, under the keys of `corewise quantize --json`.
    """

    def __init__(
        self,
        config: EngineConfig,
        output: Path,
        *,
        replace: bool,
        calibration: Path | None,
        calibration_tokens: int | None,
        on_status: Callable[[str], None],
    ) -> None:
        self._output, self._replace, self._threads = output, replace, config.threads
        self._calibration, self._on_status = calibration, on_status
        self._source = source = ModelSource.of(config)
        recipe = "int4" if config.weights == "auto" else config.weights  # which an FP8 checkpoint would keep
        self._loader = WeightLoader(require_unquantized(source.checkpoint), source.graph, recipe)
        check_destination(output, source.checkpoint, replace=replace)
        self._is_calibrated = is_calibrated(source.graph, self._loader.quant_specs)
        self._sequences = self._read_calibration(calibration, calibration_tokens) if calibration else None

    def write_by_recipe(self) -> dict[str, Any]:
        source, loader = self._source, self._loader
        calibration = self._describe_calibration(self._sequences) if self._is_calibrated else None
        with self._team() as team:
            save_model(
                self._output, source.checkpoint, source.graph, source.tokenizer, team,
                recipe=loader.name, quant_specs=loader.quant_specs,
                calibration=CalibrationState(self._sequences), origin=_origin(calibration),
                replace=self._replace,
            )  # fmt: skip
        return self._report(loader.quant_specs, {"weights": loader.name, "calibration": calibration})

    def write_within(self, limits: Mapping[str, float]) -> dict[str, Any]:
        """`limits` are fields of `QuantBudget`."""
        source, sequences = self._source, self._sequences
        texts = BudgetTexts.split(sequences, source) if sequences else BudgetTexts.built_in(source)
        calibration = self._describe_calibration(texts.calibration)
        with self._team() as team:
            quantizer = BudgetedQuantizer(
                source, texts, team, {**_origin(calibration), **limits}, self._on_status
            )
            result = quantizer.write(self._output, QuantBudget(**limits), replace=self._replace)
        method = {"weights": RECIPE, "calibration": calibration, **result.summary(texts)}
        return self._report(result.allocation.quant_specs, method)

    def _read_calibration(self, path: Path, limit: int | None) -> list[list[int]]:
        if not self._is_calibrated:
            raise CorewiseError(
                f"{self._loader.name} is not calibrated. Leave out --calibration, or use int3, int4 or int8."
            )
        limit = DEFAULT_TOKENS if limit is None else limit
        check.integer("--calibration-tokens", limit, MIN_TOKENS, MAX_TOKENS)
        checkpoint = self._source.checkpoint
        template, context = ChatTemplate.load(checkpoint.text), checkpoint.config.max_positions
        sequences = read_calibration(path, self._source.tokenizer, template, context=context, limit=limit)
        if self._output.exists() and self._output.samefile(path):
            raise CorewiseError(f"{self._output} is the calibration file. Write elsewhere.")
        return sequences

    def _describe_calibration(self, sequences: Sequences | None) -> dict[str, Any]:
        """For the file's metadata and the report. The user's own text is also given as a status."""
        if not (self._calibration and sequences):
            return {"text": "built-in"}
        tokens = sum(map(len, sequences))
        self._on_status(f"Calibrating on {tokens:,} tokens of {self._calibration}.")
        return {"text": self._calibration.name, "sequences": len(sequences), "tokens": tokens}

    def _team(self) -> Team:
        return Team(trusted_isa(), detect_topology(), self._threads)

    def _report(self, quant_specs: QuantSpecs, method: Mapping[str, Any]) -> dict[str, Any]:
        graph = self._source.graph
        weight_bytes = packed_size(weight_layout(graph, quant_specs))
        parameters = graph.parameter_count
        return {
            "path": str(self._output),
            **method,
            "bytes": self._output.stat().st_size,
            "weight_bytes": weight_bytes,
            "parameters": parameters,
            "bits_per_weight": 8 * weight_bytes / parameters,
        }


def _origin(calibration: dict[str, Any] | None) -> dict[str, Any]:
    return {"corewise": __version__, "calibration": calibration}
