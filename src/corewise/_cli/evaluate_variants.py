"""One of the settings that `corewise eval` compares."""

from typing import Any, NamedTuple, Self

from corewise._cli.flags import ModelFlags
from corewise._engine.api.loading import ModelSource
from corewise._measure.evaluate.metrics import Estimate
from corewise._models.convert import WeightLoader


class Variant(NamedTuple):
    flags: ModelFlags
    model: ModelSource
    weights: str
    kv: str
    is_reference: bool

    @classmethod
    def open(cls, flags: ModelFlags, *, is_reference: bool = False) -> Self:
        """Refuses weights that the model cannot have now, and not after an hour of the other variants."""
        settings, model = flags.check(), ModelSource.open(flags.model, flags.revision)
        loader = WeightLoader(model.checkpoint, model.graph, settings.weights)
        return cls(flags, model, loader.name, settings.kv, is_reference)

    @property
    def label(self) -> str:
        return f"{self.weights}/{self.kv}" + " (reference)" * self.is_reference

    def record(self, **figures: object) -> dict[str, Any]:
        """For JSON."""
        names = {
            "model": self.flags.model,
            "weights": self.weights,
            "kv": self.kv,
            "reference": self.is_reference,
        }
        return names | {
            key: each._asdict() if isinstance(each, Estimate) else each for key, each in figures.items()
        }
