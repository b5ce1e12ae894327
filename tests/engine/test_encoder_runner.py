"""A graph from hidden rows to hidden rows, converted, cached and run."""

import numpy as np
import pytest

from corewise._checkpoints import open_checkpoint
from corewise._engine.encoder_runner import EncoderRunner
from corewise._kernels import trusted_isa
from corewise._models.convert.calibration import CalibrationState
from corewise._models.convert.encoder_weights import EncoderLoader
from corewise._models.families import FAMILIES
from corewise._models.graph import BatchCapacity, NumpyReference
from corewise._models.graph.encoder import EncoderGraph
from corewise._models.graph.ops import Linear
from corewise._models.graph.ops.hidden import InputRows
from corewise._models.graph.ops.packed_attention import PackedAttention
from corewise._models.graph.ops.pooling import MergeRows, Pool
from corewise._models.graph.views import Weight
from corewise._runtime.team import Team
from corewise._runtime.topology import detect_topology

LENGTHS = [4, 70, 2]
CAPACITY = BatchCapacity(tokens=128, sequences=4, context=100)


@pytest.mark.parametrize(("weights", "tolerance"), [("fp32", 1e-5), ("int8", 0.05)])
def test_rows_go_in_and_come_out(tiny_model, weights, tolerance):
    checkpoint = open_checkpoint(tiny_model, families=FAMILIES)
    tensors, names = checkpoint.tensors(), (f"model.layers.0.self_attn.{x}_proj.weight" for x in "qkv")
    matrices = [Weight(name, tensors[name].shape) for name in names]
    x = InputRows(matrices[0].shape[1])
    attended = PackedAttention(*(Linear(x, each) for each in matrices), head_dim=16, scale=0.25)
    pooled = (Pool(attended, mode) for mode in ("first", "last", "mean", "mean_sqrt", "max"))
    graph = EncoderGraph(attended, MergeRows(attended, 2), MergeRows(attended, 2, averages=True), *pooled)
    rows = {x: np.random.default_rng(0).standard_normal((sum(LENGTHS), x.width), np.float32)}
    samples = [CalibrationState([[0] * each for each in LENGTHS], rows=rows)]
    reference = NumpyReference(tensors.read, samples[0].sequences, rows)
    loader = EncoderLoader(checkpoint, graph, weights, checkpoint.tensors, samples.pop, part="tower")

    with Team(trusted_isa(), detect_topology(), threads=2) as team:
        loader.load(team)
        runner = EncoderRunner(graph, loader.load(team), CAPACITY, team)  # a second calibration would fail
        for node, result in zip(graph.outputs, runner.step(LENGTHS, inputs=rows), strict=True):
            expected = reference.run(node)
            assert abs(result - expected).max() < tolerance * abs(expected).max()
        for lengths in ([], [0], [101], [100, 29], [1] * 5):
            with pytest.raises(AssertionError):
                runner.step(lengths, inputs=rows)
