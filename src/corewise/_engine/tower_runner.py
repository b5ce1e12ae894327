"""Loads a vision tower when the first image comes, and runs it on its decoder's thread team."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from corewise._checkpoints import Checkpoint
from corewise._checkpoints.towers import TowerFiles, TowerTensors
from corewise._engine.config import EngineConfig
from corewise._engine.images import CACHE_BYTES, Encoding
from corewise._engine.machine import Machine
from corewise._errors import CorewiseError, WeightsError, format_bytes
from corewise._kernels.formats import BF16, FP32, INT8
from corewise._models.convert.calibration import CalibrationState
from corewise._models.convert.conversion import convert
from corewise._models.convert.packing import read_vector
from corewise._models.families.vision.tower import Tower
from corewise._models.graph import BatchCapacity, Matrix, PackedWeights, QuantSpec
from corewise._models.graph.batch import TokenGrid
from corewise._models.graph.encoder import EncoderGraph, LoweredEncoder, encoder_buffer_bytes
from corewise._models.graph.ops.linear import FusedLinear
from corewise._models.graph.views import Weight
from corewise._runtime.jit import Isa
from corewise._runtime.placement import Placement, place
from corewise._runtime.team import Program, Team
from corewise._runtime.topology import detect_topology

_KERNELS_A_SLICE = 4


class TowerSource:
    """A tower of which only the small files have been read."""

    def __init__(self, checkpoint: Checkpoint, files: TowerFiles, tower: Tower, config: EngineConfig) -> None:
        """Whatever the decoder's format, a tower is at least `int8`: fewer bits would be no faster."""
        self.checkpoint, self.files, self.tower = checkpoint, files, tower
        self.graph = EncoderGraph(*tower.projected)
        self.format = {"fp32": FP32, "bf16": BF16}.get(config.weights, INT8)
        self._step_tokens = config.max_batch_tokens
        patches = tower.most_tokens * tower.merge**2
        self.capacity = BatchCapacity(patches, 1, patches)
        self._first = next(op.matrix for op in self.graph.fused_ops if isinstance(op, FusedLinear))

    def quant_spec(self, matrix: Matrix, weight: Weight) -> QuantSpec:
        """A patch's pixels differ far less from each other than from zero, so eight bits are too few."""
        return QuantSpec(BF16 if self.format is INT8 and matrix == self._first else self.format)

    @property
    def weight_bytes(self) -> int:
        tables = sum(4 * int(np.prod(table.shape)) for table in self.tower.tables)
        return PackedWeights.size(self.graph, self.quant_spec) + tables

    @property
    def buffer_bytes(self) -> int:
        """Its own, the cached rows, and those that a step of the decoder holds or spares from the cache."""
        rows = 2 * (self._step_tokens + self.tower.most_tokens)
        row_bytes = 4 * sum(each.width for each in self.tower.projected)
        return encoder_buffer_bytes(self.graph, self.capacity) + rows * row_bytes + CACHE_BYTES

    def checked_tensors(self) -> TowerTensors:
        tensors, weights = self.files.tensors(), [*self.graph.weights, *self.tower.tables]
        tensors.check(
            {weight.name: weight.stored_shape for weight in weights},
            ignorable=lambda name: name.startswith(self.tower.unused),
        )
        return tensors


class TowerRunner:
    def __init__(self, source: TowerSource, team: Team) -> None:
        self._tower, self._team, tensors = source.tower, team, source.checked_tensors()
        source.files.download()
        weights, title = (
            PackedWeights(source.graph, source.quant_spec),
            f"Loading the tower of {source.checkpoint.name}",
        )
        convert(source.checkpoint, tensors.read, source.graph, weights, None, team, title, CalibrationState())
        tables = {table: read_vector(tensors.read, table) for table in self._tower.tables}
        self._positions = lru_cache(1)(partial(self._tower.position_inputs, tables=tables))
        self._model = LoweredEncoder(source.graph, weights, source.capacity, team)
        calls = self._model.calls
        starts = range(0, len(calls), _KERNELS_A_SLICE)
        self._slices = [Program(calls[start : start + _KERNELS_A_SLICE]) for start in starts]
        self.most_patches = 0
        """Of any view so far."""

    def encode(self, view: NDArray[np.uint8], grid: TokenGrid) -> Encoding:
        """`[token, target, hidden]`, from a view as `[row, column, channel]`."""
        pixels = self._tower.patches(view)
        self.most_patches = max(self.most_patches, len(pixels))
        self._model.fill_packed([len(pixels)], inputs={self._tower.pixels: pixels, **self._positions(grid)})
        del pixels
        for program in self._slices:
            self._team.run(program)
            yield
        if not np.isfinite(rows := np.stack(self._model.results(), axis=1)).all():
            raise WeightsError("The vision tower's output is NaN or infinite. Fetch its weights again.")
        return rows


@dataclass
class TowerHost:
    """Where a decoder runs, and so where its tower will."""

    machine: Machine
    isa: Isa
    placement: Placement
    threads: int | None
    weight_bytes: int = 0
    untouched_bytes: Callable[[], int] = lambda: 0
    """What the tower has been promised, and not yet used."""

    def load(self, source: TowerSource) -> TowerRunner:
        buffers = source.buffer_bytes
        needed, ledger = source.weight_bytes + buffers, self.machine.memory
        with ledger.planning:
            cores, numa = self.placement.cores, self.placement.numa
            free_bytes = place(
                detect_topology(), cores=cores, numa=numa, threads=self.threads
            ).topology.memory_bytes
            if needed > (available := ledger.available_bytes(free_bytes)):
                raise CorewiseError(
                    f"Images need {format_bytes(needed)} more memory in {source.checkpoint.name} "
                    f"({format_bytes(source.weight_bytes)} of weights, the rest to work in), but "
                    f"{format_bytes(available)} is available. Lower max_image_tokens, or close another model."
                )
            self.untouched_bytes = lambda: needed
        try:
            with self.placement.applied(), self.machine.team(self.isa, self.placement, self.threads) as team:
                runner = TowerRunner(source, team)
        finally:
            self.untouched_bytes = lambda: 0
        self.weight_bytes = source.weight_bytes
        self.untouched_bytes = lambda: buffers - buffers * runner.most_patches // source.capacity.tokens
        return runner
