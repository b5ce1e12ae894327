"""Shards in NumPy: their matrices against the whole one's, in every format, and their ops."""

import json
from collections import Counter

import numpy as np
import pytest

from corewise._checkpoints.gguf.blocks import SCHEMES
from corewise._engine.api.loading import ModelSource
from corewise._kernels import rotation_block
from corewise._kernels.formats import FORMATS, FP32, INT4, INT8, PANEL, lossless_format
from corewise._models.graph import Graph, PackedWeights, QuantSpec, ops
from corewise._models.graph.sharding import AllReduce, Shard, ShardWeights
from corewise._models.graph.views import Weight
from support import tiny
from support.families import VARIANTS
from support.models import BASE

HIDDEN, INNER, VOCABULARY = 256, 768, 75
HEADS, KV_HEADS, HEAD_DIM = 6, 2, 40  # heads that begin inside panels, groups and rotation blocks
EVERY_FORMAT = [*FORMATS.values(), *map(lossless_format, SCHEMES.values())]


def block():
    def linear(x, name, outputs):
        return ops.Linear(x, Weight(name, (outputs, x.width)), Weight(f"{name} bias", (outputs,)))

    x = ops.Embed(Weight("table", (VOCABULARY, HIDDEN)))
    qkv = (
        linear(x, name, count * HEAD_DIM)
        for name, count in zip("qkv", (HEADS, KV_HEADS, KV_HEADS), strict=True)
    )
    x = x + linear(ops.Attention(*qkv, HEAD_DIM, 1.0, None), "out", HIDDEN)
    x = x + linear(ops.Activation(linear(x, "gate", INNER), "silu") * linear(x, "up", INNER), "down", HIDDEN)
    return Graph(linear(x, "head", VOCABULARY))


def graph_of(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").touch()
    return ModelSource.open(folder).graph


def random_weights(graph, quant_specs):
    weights, random = PackedWeights(graph, quant_specs), np.random.default_rng(0)
    for name, array in weights.arrays.items():
        if name.endswith(":order"):
            array[:] = random.permutation(array.shape[1])
        elif array.dtype.kind == "f":
            array[:] = random.uniform(0.5, 1.5, array.shape)
        else:  # as exponents, as E4M3s and as halves of floats, these bytes are moderate numbers
            data = array.view(np.uint8)
            data[:] = random.integers(0, 63, data.shape) + (0 if array.dtype.names else 64)
    return weights


def product(piece, x):
    """What the matmul computes, but for the rounding of its input. One array for each part."""
    (matrix,) = piece.stack
    row = np.zeros(matrix.padded_shape[1])
    row[matrix.column_slice.start if matrix.column_slice else 0 :][: len(x)] = x
    if piece.channels is not None:
        size, hadamard = (
            matrix.column_slice.rotation_block if matrix.column_slice else rotation_block(len(row)),
            np.eye(1),
        )
        while len(hadamard) < size:
            hadamard = np.kron(hadamard, [[1, 1], [1, -1]])
        row = ((row * piece.channels[0]).reshape(-1, size) @ hadamard).ravel()
    if piece.order is not None:
        row = row[piece.order[0]]
    result = piece.format.dequantize(piece.arrays) @ row + (0 if piece.bias is None else piece.bias)
    if matrix.gated:
        return [part.ravel()[: matrix.outputs] for part in result.reshape(-1, 2, PANEL).swapaxes(0, 1)]
    return np.split(result, np.cumsum(matrix.heights))[:-1]


def check_shards(spec, shares):
    graph, quant_specs = block(), lambda *_: spec
    whole = random_weights(graph, quant_specs)
    shards = [Shard(graph, quant_specs, shares, rank) for rank in range(len(shares))]
    held = [ShardWeights(shard, whole) for shard in shards]
    for stacks in zip(*(shard.stacks for shard in shards), strict=True):
        cuts = [cut for (cut,) in stacks]
        x = np.random.default_rng(1).standard_normal(cuts[0].whole.width)
        wanted = product(*whole.pieces((cuts[0].whole,)), x)
        results = [product(*own.pieces((cut,)), x[cut.inputs]) for own, cut in zip(held, cuts, strict=True)]
        if cuts[0].column_slice:
            np.testing.assert_allclose(np.sum(results, axis=0), wanted, atol=1e-9 * np.abs(wanted).max())
            continue
        for cut, parts in zip(cuts, results, strict=True):
            for rows, part, its_whole in zip(cut.own_rows, parts, wanted, strict=True):
                np.testing.assert_allclose(part, its_whole[rows], atol=1e-9 * np.abs(its_whole).max())


@pytest.mark.parametrize("format", EVERY_FORMAT, ids=lambda format: format.name)
def test_the_ranks_products_make_up_the_whole(format):
    check_shards(QuantSpec(format), [1, 2, 2])


def test_columns_in_an_order_of_their_own_stay_whole():
    check_shards(QuantSpec(lossless_format(SCHEMES["Q4_0"]), order=b"any"), [1, 1])


@pytest.mark.parametrize(
    ("format", "columns"),
    [
        (FP32, [range(384), range(384, 768)]),
        (INT4, [range(512), range(256, 768)]),
        (lossless_format(SCHEMES["Q4_K"]), [range(512), range(256, 768)]),
        (FORMATS["int4-rtn-g128"], [range(384), range(384, 768)]),
    ],
)
def test_columns_are_cut_only_between_blocks(format, columns):
    downs = [Shard(block(), lambda *_: QuantSpec(format), [1, 1], rank).stacks[-2][0] for rank in range(2)]
    assert [down.inputs for down in downs] == [range(384), range(384, 768)]
    assert [down.columns for down in downs] == columns


@pytest.mark.parametrize("name", [name for name in VARIANTS if name not in tiny.VARIANTS])
def test_every_plain_family_has_two_sums_a_layer_and_no_layer_matrix_whole(tmp_path, name):
    graph = graph_of(tmp_path, VARIANTS[name])
    shard = Shard(graph, lambda *_: QuantSpec(FP32), [1, 1], 1)
    assert Counter(map(type, shard.fused_ops))[AllReduce] == 2 * len(graph.attentions)
    repeated = [
        cut.parts[0].weight.name
        for cut in shard.matrices
        if cut.rows == cut.whole.rows and not cut.column_slice and cut.role != "exact"
    ]
    assert all("project_" in name for name in repeated)  # OPT-350m's two, round the whole stack


def test_two_ranks_each_hold_half_of_a_real_models_weights(tmp_path):
    sizes = {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_attention_heads": 32,
        "num_hidden_layers": 24,
    }
    config = BASE | sizes | {"num_key_value_heads": 32, "vocab_size": 49_152}
    graph = graph_of(tmp_path, config)

    def quant_specs(matrix, _):
        return QuantSpec(INT4 if matrix.role == "layer" else INT8)

    for rank in range(2):
        shard = Shard(graph, quant_specs, [1, 1], rank)
        assert (
            0.5
            <= PackedWeights.size(shard, shard.quant_specs) / PackedWeights.size(graph, quant_specs)
            < 0.505
        )
