"""What was asked of `corewise vision bench`."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from corewise import _checks as check
from corewise._errors import CorewiseError
from corewise._vision.model import OnnxModel
from corewise._vision.runtimes import ENGINES
from corewise._vision.settings import PRECISIONS, CnnOverrides
from corewise._vision.winners import GOALS

MAX_ROWS = 1000

_USUAL_BATCHES = (1, 2, 4, 8)


@dataclass(frozen=True, kw_only=True)
class CnnBenchJob:
    """An empty list narrows nothing."""

    engines: Sequence[str] = ()
    precisions: Sequence[str] = ()
    threads: Sequence[int] = ()
    instances: Sequence[int] = ()
    batches: Sequence[int] = ()
    seconds: float = 2.0
    calibration: Path | None = None
    min_agreement: float = 0.98
    goal: str | None = None

    def __post_init__(self) -> None:
        lists = self.engines, self.precisions, self.threads, self.instances, self.batches
        for name, values in zip(CnnOverrides._fields, lists, strict=True):
            for value in values:
                wish: dict[str, Any] = {name: value}
                CnnOverrides(**wish).checked()
        check.number("--seconds", self.seconds, 0, 3600, above_low=True)
        check.number("--min-agreement", self.min_agreement, 0, 1)
        if self.calibration and not os.path.isdir(self.calibration):  # noqa: PTH112 (a long name)
            raise CorewiseError(
                f"There is no folder {self.calibration}. --calibration names one that holds images."
            )
        if self.calibration and set(self.precisions) == {"fp32"}:
            raise CorewiseError("--calibration is for bf16 and int8. Add one of them, or leave it out.")
        if self.goal is not None:
            check.choice("--tune", self.goal, GOALS)
        usual = ENGINES, PRECISIONS, [1], [1], _USUAL_BATCHES
        rows = math.prod(len(given or other) for given, other in zip(lists, usual, strict=True))
        if rows > MAX_ROWS:
            raise CorewiseError(f"That is {rows:,} combinations. Measure at most {MAX_ROWS:,}.")

    def check_against(self, model: OnnxModel) -> None:
        _ = model.sample  # which raises for a model that takes no batch of like items
        if self.calibration and model.is_quantized:
            raise CorewiseError(
                f"{model.name} is quantized already. Leave out --calibration, or name the original."
            )
        has_fp32 = not self.precisions or "fp32" in self.precisions
        if self.goal and not (self.calibration or model.is_quantized or has_fp32):
            raise CorewiseError(
                "A lower precision can win only if its agreement with fp32 is measured. "
                "Add --calibration with a folder of your images."
            )

    def batches_of(self, model: OnnxModel) -> list[int]:
        """From the smallest."""
        if self.batches or not (fixed := model.fixed_batch):
            return sorted(self.batches or _USUAL_BATCHES)
        return [*(batch for batch in _USUAL_BATCHES if batch < fixed), fixed]
