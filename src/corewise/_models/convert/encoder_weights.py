"""Gets an encoder's weights into memory, through the weight cache."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from corewise._checkpoints import Checkpoint, Tensors
from corewise._kernels.formats.row_major import BF16_ROWS
from corewise._models.convert.calibration import CalibrationState
from corewise._models.convert.conversion import ChecksummedReads, convert, is_calibrated, working_bytes
from corewise._models.convert.loading import CacheEntry
from corewise._models.convert.mixed_precision import NATIVE, choose_quant_specs
from corewise._models.convert.store import StoredWeights
from corewise._models.graph import Matrix, PackedWeights, QuantSpec, QuantSpecs
from corewise._models.graph.encoder import EncoderGraph
from corewise._models.graph.views import Weight
from corewise._runtime.team import Team

ENCODER_WEIGHTS = ("auto", "int8", "bf16", "fp32")


@dataclass(frozen=True)
class EncoderLoader:
    """A whole model, or a part of one such as its vision tower. Constructing it reads no weights."""

    checkpoint: Checkpoint
    """It names the cache's file, and its fingerprint is in the key."""
    graph: EncoderGraph
    weights: str
    """One of `ENCODER_WEIGHTS`. With `auto`, each tensor keeps the format that it is stored in."""
    tensors: Callable[[], Tensors]
    """Under the graph's names, with their shapes checked."""
    calibration: Callable[[], CalibrationState]
    """Typical inputs. Only a conversion to `int8` asks for them."""
    part: str = ""
    """Tells it from the checkpoint's other graphs in the cache."""

    @cached_property
    def quant_specs(self) -> QuantSpecs:
        assert self.weights in ENCODER_WEIGHTS
        stored = self.tensors() if self.weights == NATIVE else None
        specs = choose_quant_specs(self.weights, self.graph, stored)[1]

        def with_whole_rows(matrix: Matrix, weight: Weight) -> QuantSpec:
            """With no head to multiply it, the embedding's size costs no time, so it keeps sixteen bits."""
            is_table = matrix.role == "vocabulary" and self.weights in ("int8", "bf16")
            return QuantSpec(BF16_ROWS) if is_table else specs(matrix, weight)

        return with_whole_rows

    @property
    def weight_bytes(self) -> int:
        return PackedWeights.size(self.graph, self.quant_specs)

    @property
    def working_bytes(self) -> int:
        """What a conversion takes besides the weights."""
        return working_bytes(self.graph, self.quant_specs, keeps_formats=not self.is_cached_format)

    @property
    def is_cached_format(self) -> bool:
        """Only calibrated formats are. Repacking the others costs about as much as a read."""
        return is_calibrated(self.graph, self.quant_specs)

    def load(self, team: Team) -> PackedWeights:
        if not self.is_cached_format:
            return self._convert(team, CalibrationState())[0]
        name = f"{self.weights}-{self.part}" if self.part else self.weights
        entry = CacheEntry(self.checkpoint, self.graph, name, self.quant_specs, team.size)
        if cached := entry.load(StoredWeights.load):
            return cached.weights
        with entry.exclusive():
            if cached := entry.load(StoredWeights.load):  # another process has just made them
                return cached.weights
            weights, checksum = self._convert(team, self.calibration())

            def copy(out: PackedWeights) -> str:
                weights.copy_to(out)
                return checksum

            entry.save(copy)
            return weights

    def _convert(self, team: Team, calibration: CalibrationState) -> tuple[PackedWeights, str]:
        """Also returns the source's checksum."""
        weights, reads = PackedWeights(self.graph, self.quant_specs), ChecksummedReads(self.tensors())
        title = f"Loading {self.checkpoint.name}"
        convert(self.checkpoint, reads.read, self.graph, weights, None, team, title, calibration)
        return weights, reads.checksum
