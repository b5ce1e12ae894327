"""GPTQ, AWQ and MXFP4 tensors, against packers that share nothing with the readers."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from corewise import CorewiseError
from corewise._checkpoints import QuantizedTensor, StoredFormat
from corewise._checkpoints.source import LocalFolder
from corewise._checkpoints.weight_files import WeightFiles
from corewise._checks import ConfigReader
from support.quantized_models import pack_module, pack_rows, quantization_config, write_quantized

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
MXFP4 = {"quant_method": "mxfp4"}


def open_folder(folder):
    config = ConfigReader(json.loads((folder / "config.json").read_text()), "config.json")
    return WeightFiles("model", LocalFolder(folder), config).open()


@pytest.fixture
def opened(tmp_path):
    def write_and_open(tensors, settings, **config):
        save_file(tensors, tmp_path / "model.safetensors")
        (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings, **config}))
        return open_folder(tmp_path)

    return write_and_open


def module(method="gptq", bits=4, shape=(32, 96), span=32, *, act_order=False, name="m"):
    """Random tensors that use every code and zero point, and the weight that they mean."""
    rng = np.random.default_rng(0)
    groups = np.arange(shape[1]) // span
    groups = rng.permutation(groups) if act_order else groups
    codes = rng.integers(2**bits, size=shape)
    zeros = rng.integers(method == "gptq", 2**bits, (shape[0], groups.max() + 1))
    zeros[:2, 0] = method == "gptq", 2**bits - 1
    scales = rng.uniform(-1, 1, zeros.shape).astype(np.float16)
    parts = pack_module(method, bits, codes, zeros, scales, groups)
    weight = (codes - zeros[:, groups]) * scales[:, groups]
    return {f"{name}.{part}": array for part, array in parts.items()}, weight


def experts(shape=(3, 8, 2)):
    rng = np.random.default_rng(0)
    blocks = rng.integers(256, size=(*shape, 16), dtype=np.uint8)
    return {"e_blocks": blocks, "e_scales": rng.integers(110, 135, shape, dtype=np.uint8)}


def assert_well_formed(tensors, name):
    """All that the kernels take on trust."""
    value = tensors.read(name)
    *stack, width = value.codes.shape
    assert (value.shape, StoredFormat(value.scheme, value.order)) == (
        tensors[name].shape,
        tensors.storage(name),
    )
    assert (value.codes.dtype, width % 32) == (np.uint8, 0)
    assert value.codes.max() < 2**value.scheme.bits
    assert value.factors.keys() == value.scheme.arrays.keys()
    for key, factor in value.scheme.arrays.items():
        array = value.factors[key]
        assert (array.shape, array.dtype) == ((*stack, -(-width // factor.span)), factor.dtype)
        assert array.flags.c_contiguous
        assert factor.span % 32 == 0
    assert value.order is None or sorted(np.frombuffer(value.order, np.int32)) == list(range(width))
    values = value.astype(np.float32)
    assert np.isfinite(values).all()
    return values


@pytest.mark.parametrize(("group_size", "act_order"), [(32, False), (64, True), (-1, True), (256, False)])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("method", ["gptq", "gptq_v2"])
def test_gptq_is_exact(opened, method, bits, group_size, act_order):
    stored, weight = module(
        method, bits, (64, 160), 160 if group_size < 0 else group_size, act_order=act_order
    )
    tensors = opened(stored, quantization_config(method, bits, group_size, False, act_order))
    assert list(tensors) == ["m.weight"]
    np.testing.assert_array_equal(assert_well_formed(tensors, "m.weight"), weight)
    assert (tensors.storage("m.weight").order is not None) == (group_size == 64)


@pytest.mark.parametrize("group_size", [32, 64, -1])
def test_awq_is_exact(opened, group_size):
    stored, weight = module("awq", 4, (40, 192), 192 if group_size < 0 else group_size)
    tensors = opened(stored, quantization_config("awq", 4, group_size, False, False))
    np.testing.assert_array_equal(assert_well_formed(tensors, "m.weight"), weight)


@pytest.mark.parametrize(("method", "act_order"), [("gptq", False), ("gptq", True), ("awq", False)])
def test_matrices_of_several_blocks_by_rows_and_from_threads(opened, monkeypatch, method, act_order):
    monkeypatch.setattr("corewise._checkpoints.packed.bits._BLOCK_BYTES", 2500)
    monkeypatch.setattr("corewise._checkpoints.packed.bits._TILE", 5)
    stored, weight = module(method, shape=(56, 96), act_order=act_order)
    tensors = opened(stored, quantization_config(method, 4, 32, False, act_order))
    runs = [slice(None), slice(3, 9), slice(50, 99), slice(4, 4)]
    with ThreadPoolExecutor(4) as pool:
        for rows, value in zip(
            runs, pool.map(lambda rows: tensors.read("m.weight", rows), runs), strict=True
        ):
            np.testing.assert_array_equal(value.astype(np.float32), weight[rows])


def test_the_packers_give_the_words_that_the_formats_define():
    assert pack_rows(np.arange(8)[None], 4).tolist() == [[0x76543210]]
    codes = np.arange(8)[:, None]
    assert pack_module("awq", 4, codes, codes, codes, None)["qweight"].tolist() == [[0x75316420]]
    straddling = np.zeros((1, 32), int)
    straddling[0, [10, 21]] = 0b101, 0b110
    assert pack_rows(straddling, 3).tolist() == [[1 << 30, 1, 0b11]]


@pytest.mark.parametrize(
    "options",
    [
        {"symmetric": True, "blank_biases": True},
        {"bits": 3, "act_order": True, "group_size": 64, "attention_bias": True, "blank_biases": True},
        {"method": "awq", "chooses": lambda module: "mlp" in module},
    ],
)
def test_a_model_equals_its_twin(tmp_path, options):
    folder, twin_folder = write_quantized(tmp_path, **options)
    tensors, twin = open_folder(folder), load_file(twin_folder / "model.safetensors")
    tensors.check({name: array.shape for name, array in twin.items()}, ignorable=lambda name: False)
    for name, array in twin.items():
        np.testing.assert_array_equal(tensors.read(name).astype(np.float32), array, strict=True)
    down = tensors.read("model.layers.0.mlp.down_proj.weight")
    assert bool(down.scheme.offset) != options.get("symmetric", False)
    assert isinstance(tensors.read("model.layers.0.self_attn.q_proj.weight"), QuantizedTensor) != (
        "chooses" in options
    )
    assert tensors.storage("model.norm.weight") == StoredFormat("F32")


def test_zero_points_win_over_a_claim_of_symmetry(opened):
    stored, weight = module()
    np.testing.assert_array_equal(
        assert_well_formed(opened(stored, GPTQ | {"sym": True}), "m.weight"), weight
    )


@pytest.mark.parametrize(("bits", "ones"), [(2, 0x55555555), (4, 0x11111111), (8, 0x01010101)])
def test_a_zero_point_of_0_that_borrowed_from_its_neighbour(opened, bits, ones):
    stored, weight = module("gptq_v2", bits)
    stored["m.qzeros"] = stored["m.qzeros"] - ones
    np.testing.assert_array_equal(
        assert_well_formed(opened(stored, GPTQ | {"bits": bits}), "m.weight"), weight
    )


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_wider_scales_keep_their_values(opened, dtype):
    stored, weight = module()
    scales = (stored["m.scales"].astype(np.float32) * 2**-30).astype(dtype)  # below any float16
    levels = weight / stored["m.scales"].T.repeat(32, axis=1)
    values = assert_well_formed(opened(stored | {"m.scales": scales}, GPTQ), "m.weight")
    np.testing.assert_array_equal(values, levels * scales.astype(np.float32).T.repeat(32, axis=1))


def test_without_act_order_the_group_index_may_be_absent_or_blank(opened):
    stored, weight = module()
    del stored["m.g_idx"]
    for index in ({}, {"m.g_idx": np.zeros(96, np.int32)}):
        np.testing.assert_array_equal(assert_well_formed(opened(stored | index, GPTQ), "m.weight"), weight)
        with pytest.raises(CorewiseError, match="g_idx"):
            opened(stored | index, GPTQ | {"desc_act": True}).storage("m.weight")


def test_modules_with_settings_of_their_own(opened):
    (usual, first), (wide, second) = module(), module(bits=8, shape=(32, 128), span=64, name="n")
    tensors = opened(usual | wide, GPTQ | {"dynamic": {"+:n": {"bits": 8, "group_size": 64}}})
    np.testing.assert_array_equal(assert_well_formed(tensors, "m.weight"), first)
    np.testing.assert_array_equal(assert_well_formed(tensors, "n.weight"), second)


def test_conv1d_layers_are_transposed_but_not_the_head(opened):
    (layer, weight), (head, _) = module(act_order=True), module(act_order=True, name="lm_head")
    tensors = opened(layer | head, GPTQ, model_type="gpt2")
    np.testing.assert_array_equal(assert_well_formed(tensors, "m.weight"), weight.T)
    np.testing.assert_array_equal(assert_well_formed(tensors, "lm_head.weight"), weight)


@pytest.mark.parametrize(("name", "value"), [("m.bias", 0.5), ("m.bias", np.nan), ("other.bias", 0)])
def test_only_a_quantized_module_may_have_a_spare_bias_and_only_of_zeros(opened, name, value):
    tensors = opened(module()[0] | {name: np.array([0] * 31 + [value], np.float16)}, GPTQ)
    with pytest.raises(CorewiseError, match=f'no place for the tensor "{name}"'):
        tensors.check({"m.weight": (32, 96)}, ignorable=lambda name: False)


def test_mxfp4_is_exact_and_reads_by_expert(opened):
    stored = experts()
    tensors = opened(stored | {"e_bias": np.ones((3, 8), np.float32)}, MXFP4)
    nibbles = np.stack([stored["e_blocks"] & 15, stored["e_blocks"] >> 4], axis=-1).reshape(3, 8, 2, 32)
    scales = stored["e_scales"].view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    weight = nibbles.view(ml_dtypes.float4_e2m1fn).astype(np.float32) * scales[..., None]
    weight = weight.reshape(3, 8, 64).swapaxes(1, 2)
    assert {name: tensors[name].shape for name in tensors} == {"e": (3, 64, 8), "e_bias": (3, 8)}
    np.testing.assert_array_equal(assert_well_formed(tensors, "e"), weight)
    np.testing.assert_array_equal(tensors.read("e", slice(1, 2))[0].astype(np.float32), weight[1])


@pytest.mark.reference
def test_mxfp4_means_what_it_does_in_transformers(opened):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    stored = experts()
    theirs = convert_moe_packed_tensors(*map(torch.from_numpy, stored.values()), dtype=torch.float32)
    np.testing.assert_array_equal(opened(stored, MXFP4).read("e").astype(np.float32), theirs.numpy())


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({"m.scales": None}, GPTQ, 'lacks the tensor "m.scales"'),
        ({"m.qweight": np.zeros((24, 32), np.int16)}, GPTQ, r"is I16 \[24, 32\], not I32 \[any, any\]"),
        ({"m.scales": np.ones((2, 32), np.float16)}, GPTQ, r"not F16 or BF16 or F32 \[3, any\]"),
        ({"m.weight": np.ones((32, 96), np.float16)}, GPTQ, "both quantized and not"),
        ({}, GPTQ | {"bits": 8}, "shapes of gptq with 8 bits"),
        ({}, GPTQ | {"group_size": 64}, "a group size of 64"),
        ({}, GPTQ | {"quant_method": "awq"}, "shapes of awq"),
        ({}, None, "has quantized weights, but neither"),
        ({"m.g_idx": np.arange(96, dtype=np.int32) // 31}, GPTQ, "does not make groups of 32"),
        ({"m.g_idx": np.arange(96, dtype=np.int32) // 32 - 1}, GPTQ, "does not make groups of 32"),
        ({"m.scales": np.full((3, 32), np.inf, np.float16)}, GPTQ, "NaN or infinite"),
        ({"e_scales": np.full((3, 8, 2), 255, np.uint8)}, MXFP4, "NaN or infinite"),
        ({"e_scales": np.zeros((3, 8, 1), np.uint8)}, MXFP4, r"not U8 \[3, 8, 2\]"),
    ],
)
def test_damage_is_named(opened, changes, settings, message):
    stored = {name: array for name, array in (module()[0] | experts() | changes).items() if array is not None}
    with pytest.raises(CorewiseError, match=message):
        opened(stored, settings).read("e" if settings == MXFP4 else "m.weight")


def mutate(stored, settings, rng):
    name = rng.choice(sorted(stored))
    array = stored[name]
    match rng.randrange(6):
        case 0:
            del stored[name]
        case 1:
            stored[name] = np.ones(array.shape, rng.choice(["u1", "i4", "i8", "f2", "f4", "f8", "?"]))
        case 2:
            shape = [rng.choice([length, length, 0, 1, 3, length // 2, length * 2]) for length in array.shape]
            stored[name] = np.ones(
                rng.choice([shape, shape, shape[::-1], shape[1:], [1, *shape]]), array.dtype
            )
        case 3 | 4 if array.size and array.ndim:
            array.view(np.uint8).flat[rng.randrange(array.nbytes)] = rng.choice([0, 1, 124, 252, 255])
        case _:
            key = rng.choice([*settings, "dynamic", "dynamic"])
            odd = [None, True, False, -1, 0, 2, 3, 8, 64, 2**70, 4.5, "awq", "gptq", [], {"a": {}}, {"a": {}}]
            settings[key] = rng.choice(odd)


@pytest.mark.parametrize("method", ["gptq", "awq", "mxfp4"])
def test_fuzzed_files_are_refused_or_well_formed(opened, method):
    rng, outcomes = random.Random(0), set()
    original = experts() if method == "mxfp4" else module(method, act_order=method == "gptq")[0]
    for _ in range(200):
        stored = {name: array.copy() for name, array in original.items()}
        settings = dict(MXFP4) if method == "mxfp4" else quantization_config(method, 4, 32, True, True)
        for _ in range(rng.randint(1, 2)):
            mutate(stored, settings, rng)
        try:
            tensors = opened(stored, settings)
            for name in {"m.weight", "e"} & set(tensors):
                assert_well_formed(tensors, name)
                outcomes.add("read")
        except CorewiseError:
            outcomes.add("refused")
    assert outcomes == {"refused", "read"}
