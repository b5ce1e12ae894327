"""Each GPU kernel against NumPy, on shapes that no tile divides."""

import numpy as np
import pytest

from corewise import _kernels as cpu
from corewise._gpu.kernels import (
    AttentionBuffers,
    AttentionWorkspace,
    Columns,
    Kernels,
    MatrixBuffers,
    NormBuffers,
    QuantizedRows,
    softmax_state_floats,
)
from corewise._gpu.protocol import Job
from corewise._kernels import KV_FORMATS, AttentionParams, Epilogue, Heads, NormSpec, UnaryOp, trusted_isa
from corewise._kernels.formats import FORMATS
from corewise._models.convert.random_weights import _packed_noise
from corewise._models.graph.ops.elementwise import ACTIVATIONS
from corewise._models.graph.rope import rotated
from corewise._runtime.memory import packed_size, round_up
from corewise._runtime.team import Team
from corewise._runtime.topology import detect_topology
from support.kernels import counted, hadamard_matrix, launch

UNTOUCHED = np.float32(1234)


@pytest.fixture(scope="module")
def kernels(gpu):
    return Kernels(gpu)


@pytest.fixture(scope="module")
def host():
    with Team(trusted_isa(), detect_topology(), threads=1) as team:
        yield team


@pytest.fixture
def random():
    return np.random.default_rng(0)


def run(kernels, launches, tokens, out, like):
    """The start of `out`, with the type and shape of `like`."""
    job = Job([kernels.batch_size(tokens)], kernels.gpu.compile(list(launches)), out.id, like.nbytes)
    (output,) = kernels.gpu.run([job])
    return output.view(like.dtype).reshape(like.shape)


def floats(random, *shape):
    return random.standard_normal(shape, np.float32)


def normed(x, spec):
    x = x - x.mean(-1, keepdims=True) if spec.subtract_mean else x
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + spec.eps) if spec.eps else x


MEANINGS = {UnaryOp(name): ACTIVATIONS[name] for name in cpu.ACTIVATIONS} | {
    UnaryOp("times", 0.3): lambda x: x * 0.3,
    UnaryOp("plus", -2): lambda x: x - 2,
    UnaryOp("at_least", -1.5): lambda x: np.maximum(x, -1.5),
    UnaryOp("at_most", 1.5): lambda x: np.minimum(x, 1.5),
    UnaryOp("soft_cap", 7.0): lambda x: 7 * np.tanh(x / 7),
}


@pytest.mark.parametrize("op", MEANINGS, ids=lambda op: op.name)
def test_a_unary_op_has_numpys_value_and_the_cpus_bits(kernels, host, random, op):
    x = floats(random, 64, 160) * np.logspace(-4, 0.5, 64, dtype=np.float32)[:, None]
    x[0, :2] = 0, np.nan
    out, on_cpu = kernels.allocate(x.nbytes), np.empty_like(x)
    launches = kernels.elementwise(
        64, Columns(out, 160), Columns(kernels.upload(x), 160), 160, unary_ops=(op,)
    )
    result = run(kernels, launches, 64, out, x)
    np.testing.assert_allclose(result, MEANINGS[op](x), rtol=1e-5, atol=1e-6)
    arguments = on_cpu, x, counted(64), None, None, None
    launch(host, cpu.elementwise, *arguments, width=160, norm_spec=NormSpec(), unary_ops=(op,))
    np.testing.assert_array_equal(result, on_cpu)


@pytest.mark.parametrize(
    ("width", "head_dim", "spec", "shares_weight"),
    [(5, 5, NormSpec(1e-5), True), (4100, 4100, NormSpec(1e-5, True), True), (120, 40, NormSpec(0.1), False)],
)
def test_norm_and_residual_write_only_their_rows_and_columns(
    kernels, random, width, head_dim, spec, shares_weight
):
    x, residual = floats(random, 4, width + 3) + 0.5, floats(random, 4, width + 7)
    weight, bias = floats(random, head_dim if shares_weight else width), floats(random, head_dim)
    expected = np.full_like(residual, UNTOUCHED)
    out, norm = kernels.upload(expected), NormBuffers(spec, kernels.upload(weight), kernels.upload(bias))
    launches = kernels.elementwise(
        *(4, Columns(out, width + 7, 2), Columns(kernels.upload(x), width + 3, 1), width, norm),
        residual=kernels.upload(residual),
        norm_width=head_dim,
        shares_weight=shares_weight,
    )
    by_head = normed(x[:3, 1:-2].reshape(3, -1, head_dim), spec) * weight.reshape(-1, head_dim) + bias
    expected[:3, 2:-5] = by_head.reshape(3, -1) + residual[:3, 2:-5]
    np.testing.assert_allclose(run(kernels, launches, 3, out, expected), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("width", "spec"),
    [(20, NormSpec()), (576, NormSpec(1e-5)), (1376, NormSpec(1e-5, True)), (4352, NormSpec(1e-5))],
)
def test_quantize_rounds_the_rotated_row(kernels, random, width, spec):
    padded = round_up(width, 32)
    x, weight, channels = floats(random, 3, width), floats(random, width), floats(random, padded)
    x[1] = 0
    out = QuantizedRows(*map(kernels.allocate, (4 * padded, 16, 16 * padded)))
    norm = NormBuffers(spec, kernels.upload(weight))
    launches = list(kernels.quantize(4, out, kernels.upload(x), width, norm, kernels.upload(channels)))
    codes = run(kernels, launches, 3, out.codes, np.empty((4, padded), np.int8))
    scales = run(kernels, [], 3, out.scales, np.empty((3, 1), np.float32))

    block = hadamard_matrix(cpu.rotation_block(padded))
    scaled = np.pad(normed(x, spec) * weight, [(0, 0), (0, padded - width)]) * channels
    expected = (scaled.reshape(3, -1, len(block)) @ block).reshape(3, -1)
    np.testing.assert_allclose(scales, np.abs(expected).max(1, keepdims=True) / 127, rtol=1e-5, atol=1e-31)
    assert np.abs(codes[:3] - expected / scales).max() < 0.501
    assert not codes[3].any()


@pytest.mark.parametrize(
    ("format", "width", "tokens", "is_gated"),
    [
        ("int4", 20, 1, False),
        ("int4", 1376, 1, True),
        ("int4", 96, 19, True),
        ("int5", 576, 3, False),
        ("int6", 160, 5, False),
        ("int8", 1376, 2, True),
        ("int8", 96, 33, False),
    ],
)
def test_matmul_reads_the_cpus_layouts(kernels, host, random, format, width, tokens, is_gated):
    packed = _packed_noise(FORMATS[format], width, width**-0.5, random, host)
    weights = packed.format.dequantize(packed.arrays)
    (rows, padded), outputs = weights.shape, len(weights) // (1 + is_gated) - 5
    codes = random.integers(-127, 128, (48, padded)).astype(np.int8)
    codes[0] = 127
    scales, bias = floats(random, 48) / 500, floats(random, rows)
    product = (codes[:tokens] @ weights.T.astype(np.float64)) * scales[:tokens, None] + bias
    if is_gated:
        gate, up = product.reshape(tokens, -1, 2, 16).transpose(2, 0, 1, 3).reshape(2, tokens, -1)
        product = ACTIVATIONS["silu"](gate) * up
    residual = floats(random, 48, outputs + 4)
    expected = np.full_like(residual, UNTOUCHED)
    out = kernels.upload(expected)
    expected[:tokens, 1:-3] = product[:, :outputs] + residual[:tokens, 1:-3]

    buffers = {name: kernels.upload(array) for name, array in {**packed.arrays, "bias": bias}.items()}
    matrix = MatrixBuffers(int(format[-1]), rows // 16, width, outputs, **buffers)
    x = QuantizedRows(kernels.upload(codes), kernels.upload(scales), None)
    epilogue = Epilogue(gate=(UnaryOp("silu"),) if is_gated else None)
    launches = kernels.matmul(
        tokens, Columns(out, outputs + 4, 1), x, matrix, epilogue, kernels.upload(residual)
    )
    np.testing.assert_allclose(run(kernels, launches, tokens, out, expected), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("heads", "tokens", "window", "segments_at_once"),
    [(Heads(2, 2, 40), 600, None, 2), (Heads(9, 1, 16), 70, None, 1), (Heads(4, 2, 272), 300, 90, 2)],
)
def test_attention_on_scattered_pages(kernels, random, heads, tokens, window, segments_at_once):
    dim, pairs, kv_heads = heads.head_dim, heads.head_dim // 4, heads.num_kv_heads
    qkv = floats(random, tokens, heads.num_heads + 2 * kv_heads, dim)
    turns, norm = random.uniform(0, 7, (tokens, 1, pairs)), random.uniform(0.5, 1.5, dim).astype(np.float32)
    slopes, sinks = np.linspace(0, 0.05, heads.num_heads, dtype=np.float32), floats(random, heads.num_heads)
    positions, pages = np.arange(tokens), -(-tokens // 64)
    first_keys = np.maximum(positions - (window or tokens) + 1, 0)

    queries, keys, values = np.split(qkv, [heads.num_heads, heads.num_heads + kv_heads], axis=1)
    queries, keys = (
        rotated(x, np.cos(turns), np.sin(turns), dim) for x in (queries, normed(keys, NormSpec(0.1)) * norm)
    )
    keys, values = (x.repeat(heads.group, axis=1).swapaxes(0, 1) for x in (keys, values))
    scores = 5 * np.tanh(queries.swapaxes(0, 1) @ keys.swapaxes(1, 2) * dim**-0.5 / 5)
    scores += slopes[:, None, None] * (positions - positions[:, None])
    odds = np.exp(scores) * ((positions <= positions[:, None]) & (positions >= first_keys[:, None]))
    expected = (odds @ values / (odds.sum(-1, keepdims=True) + np.exp(sinks)[:, None, None])).swapaxes(0, 1)

    page_bytes = kv_heads * packed_size(KV_FORMATS["int8"].layout(heads.padded_dim)) + 32
    places = np.stack([positions, first_keys, positions, 0 * positions + 1, 0 * positions], axis=1)
    arrays = {
        "cache": np.full((pages + 1) * page_bytes, 255, np.uint8),  # stale slots read as NaN
        "places": places.astype(np.int32),
        "block_table": np.array([pages, *random.permutation(pages)], np.uint32),
        "angles": np.concatenate([np.cos(turns), np.sin(turns)], axis=1, dtype=np.float32),
        "key_norm": norm,
        "slopes": slopes,
        "sinks": sinks,
    }
    params = AttentionParams(dim**-0.5, window, soft_cap=5.0, norm_eps=0.1, rope_distance=dim // 2)
    buffers = {name: kernels.upload(array) for name, array in arrays.items()}
    layer = AttentionBuffers(heads, params, page_bytes, rope_pairs=pairs, **buffers)
    states = tokens * softmax_state_floats(heads)
    sizes = (states, states, 4, 4 * states * segments_at_once, 8 * states)
    workspace = AttentionWorkspace(*map(kernels.allocate, sizes), states * segments_at_once)
    out = kernels.allocate(queries.nbytes)
    launches = kernels.attention(tokens, -(-tokens // 256), out, kernels.upload(qkv), layer, workspace)
    errors = np.linalg.norm(run(kernels, launches, tokens, out, queries) - expected, axis=(1, 2))
    assert (errors / np.linalg.norm(expected, axis=(1, 2))).max() < 0.04


def test_page_copies_keep_their_order(kernels, random):
    pages, copies = random.integers(256, size=(5, 4112), dtype=np.uint8), [(0, 3), (3, 1), (4, 0), (2, 4)]
    cache = kernels.upload(pages)
    launches = kernels.copy_pages(cache, 4112, kernels.upload(np.array(copies, np.uint32)))
    assert np.array_equal(run(kernels, launches, 3, cache, pages), pages[[4, 0, 2, 0, 4]])
