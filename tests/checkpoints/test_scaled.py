"""FP8, ModelOpt and compressed-tensors weights, against writers that share nothing with the reader."""

import json
import random
from functools import partial

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from corewise import CorewiseError
from corewise._checkpoints import StoredFormat
from corewise._checkpoints.packed import declared_quantization
from corewise._checkpoints.source import LocalFolder
from corewise._checkpoints.tensors import StampedFile
from corewise._checkpoints.weight_files import WeightFiles
from corewise._checks import ConfigReader
from support.quantized_models import as_fp8, as_integers, as_mxfp4, as_nvfp4, compressed, integers, rounded

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
STATIC_FP8 = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
FP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
E4M3 = {"type": "float", "num_bits": 8}
MIXED = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"} | {
    "quantized_layers": {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "W4A16_NVFP4", "group_size": 16}}
}


def packed(bits, group_size=None, *, symmetric=True, act_order=False, format="pack-quantized"):
    weights = integers(bits, group_size, symmetric=symmetric, actorder="group" if act_order else "weight")
    options = {"symmetric": symmetric, "act_order": act_order, "packed": format == "pack-quantized"}
    return compressed(format, weights), partial(as_integers, bits=bits, group_size=group_size, **options)


CASES = {
    "fp8 blocks": (FP8, partial(as_fp8, block=(128, 128), scale="_scale_inv")),
    "fp8 by tensor": (STATIC_FP8, partial(as_fp8, scale="_scale_inv", scale_type=ml_dtypes.bfloat16)),
    "fp8 as vLLM has it": ({"quant_method": "fp8"}, as_fp8),
    "mxfp8": ({"quant_method": "mxfp8"}, partial(as_fp8, block=(1, 32), scale_type=ml_dtypes.float8_e8m0fnu)),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, partial(as_fp8, block=(1, None))),
    "modelopt fp8": (MIXED, as_fp8),
    "modelopt nvfp4": (MIXED, as_nvfp4),
    "float-quantized": (
        compressed("float-quantized", E4M3 | {"strategy": "block", "block_structure": "64x96"}),
        partial(as_fp8, block=(64, 96), scale_type=np.float16),
    ),
    "nvfp4-pack": (compressed("nvfp4-pack-quantized", FP4), partial(as_nvfp4, modelopt=False)),
    "mxfp4-pack": (
        compressed("mxfp4-pack-quantized", FP4 | {"strategy": "group", "group_size": 32}),
        as_mxfp4,
    ),
    "w4a16": packed(4, 128),
    "w4a16 with zero points": packed(4, 16, symmetric=False),
    "w4a16 in act-order": packed(4, 64, symmetric=False, act_order=True),
    "w2a16": packed(2, 32, symmetric=False),
    "w8a16": packed(8, symmetric=False),
    "w8a8": packed(8, format="int-quantized"),
    "w4a8": packed(4, 32, symmetric=False, act_order=True, format="int-quantized"),
}


def weight(*shape):
    """With rows and columns of many sizes, so that a scale in the wrong place shows."""
    rng = np.random.default_rng(0)
    return (rng.standard_normal(shape) * rng.uniform(0.1, 1, (*shape[:-1], 1))).astype(np.float32)


@pytest.fixture
def opened(tmp_path):
    def write_and_open(tensors, settings, key="quantization_config"):
        save_file(tensors, tmp_path / "model.safetensors")
        return WeightFiles(
            "model", LocalFolder(tmp_path), ConfigReader({key: settings}, "config.json")
        ).open()

    return write_and_open


def values_of(tensors, name, rows=slice(None)):
    """After checking all that the kernels take on trust."""
    value, (_, *shape) = tensors.read(name, rows), tensors[name].shape
    assert (list(value.shape[1:]), StoredFormat(value.scheme, value.order)) == (shape, tensors.storage(name))
    assert value.codes.dtype == np.uint8
    assert value.codes.max() < 2**value.scheme.bits
    assert {key: (array.shape, array.dtype) for key, array in value.factors.items()} == {
        key: ((*value.shape[:-1], -(-shape[-1] // each.span)), each.dtype)
        for key, each in value.scheme.arrays.items()
    }
    return value.astype(np.float32)


@pytest.mark.parametrize("case", CASES)
def test_values_are_exact_with_ragged_blocks_and_by_rows(opened, case):
    settings, rounding = CASES[case]
    stored, wanted = rounded("m.weight", weight(139, 320), rounding)
    tensors = opened(stored, settings)
    assert list(tensors) == ["m.weight"]
    np.testing.assert_array_equal(values_of(tensors, "m.weight"), wanted)
    np.testing.assert_array_equal(values_of(tensors, "m.weight", slice(125, 131)), wanted[125:131])
    assert (tensors.storage("m.weight").order is not None) == ("m.weight_g_idx" in stored)


@pytest.mark.parametrize("case", [case for case in CASES if case not in ("w4a16 in act-order", "w4a8")])
def test_a_stack_of_experts_reads_by_expert(opened, case):
    settings, rounding = CASES[case]
    stored, wanted = rounded("gate_up_proj", weight(3, 136, 160), rounding)
    tensors = opened(stored, settings)
    np.testing.assert_array_equal(values_of(tensors, "gate_up_proj", slice(1, 3)), wanted[1:])


def test_fused_experts_may_have_a_scale_for_gate_and_one_for_up_or_share_one(opened):
    stored, wanted = rounded("e", weight(3, 24, 32), partial(as_fp8, block=(12, None), scale="_scale_inv"))
    np.testing.assert_array_equal(values_of(opened(stored, STATIC_FP8), "e"), wanted)
    shared = opened(stored | {"e_scale_inv": np.float32([3])}, STATIC_FP8)
    np.testing.assert_array_equal(values_of(shared, "e", slice(2, 3)), 3 * stored["e"][2:].astype(np.float32))


@pytest.mark.reference
def test_fp8_blocks_mean_what_they_do_in_transformers(opened):
    import torch
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    stored, _ = rounded("m.weight", weight(256, 384), CASES["fp8 blocks"][1])
    codes = torch.from_numpy(stored["m.weight"].view(np.uint8)).view(torch.float8_e4m3fn)
    given = {"weight": codes, "weight_scale_inv": torch.from_numpy(stored["m.weight_scale_inv"])}
    theirs = Fp8Dequantize(None).convert(given)["weight"]
    np.testing.assert_array_equal(values_of(opened(stored, FP8), "m.weight"), theirs.numpy())


def test_the_pieces_of_a_table_share_a_scale_among_blocks_and_are_read_by_rows(opened, monkeypatch):
    fp8, fp8_values = rounded("", weight(300, 160), as_fp8)
    fp4, fp4_values = rounded("b.shard_7.weight", weight(300, 160), as_nvfp4)
    stored = {"a.shard_0.weight": fp8[""][:150], "a.shard_1.weight": fp8[""][150:]}
    stored |= {"a.weight_scale": fp8["_scale"], "b.weight_scale_2": fp4.pop("b.shard_7.weight_scale_2")} | fp4
    tensors = opened(stored, NVFP4)
    assert sorted(tensors) == ["a.shard_0.weight", "a.shard_1.weight", "b.shard_7.weight"]
    sizes, read = [], StampedFile.read
    monkeypatch.setattr(StampedFile, "read", lambda *given: sizes.append(np.prod(given[2])) or read(*given))
    np.testing.assert_array_equal(values_of(tensors, "a.shard_1.weight", slice(9, 10)), fp8_values[159:160])
    np.testing.assert_array_equal(values_of(tensors, "b.shard_7.weight", slice(9, 10)), fp4_values[9:10])
    assert max(sizes) == 160


def test_modelopts_blocks_have_four_axes(opened):
    stored, wanted = rounded("m.weight", weight(256, 384), partial(as_fp8, block=(128, 128)))
    stored["m.weight_scale"] = stored["m.weight_scale"].reshape(2, 1, 3, 1)
    tensors = opened(stored, NVFP4 | {"quant_algo": "fp8_pb_wo"})
    np.testing.assert_array_equal(values_of(tensors, "m.weight"), wanted)


def test_config_groups_whose_packed_shapes_are_alike_and_a_module_left_out(opened):
    four, first = rounded("a.weight", weight(8, 256), packed(4, 128)[1])
    eight, second = rounded("b.weight", weight(8, 128), packed(8, 64)[1])
    assert [array.shape for array in four.values()] == [array.shape for array in eight.values()]
    settings = compressed("pack-quantized", integers(4, 128), integers(8, 64), ignore=["re:c"])
    tensors = opened(four | eight | {"c.weight": first}, settings, key="compression_config")
    np.testing.assert_array_equal(values_of(tensors, "a.weight"), first)
    np.testing.assert_array_equal(values_of(tensors, "b.weight"), second)
    assert tensors.storage("c.weight") == StoredFormat("F32")


def test_activation_scales_and_unused_weights_are_spare_but_nothing_else_is(opened):
    stored, _ = rounded("m.weight", weight(8, 32), as_nvfp4)
    stored |= {"vision.weight": np.zeros(3, np.uint8), "vision.weight_scale": np.ones(5, np.float32)}
    spare = ["m.input_scale", "m.activation_scale", "m.k_scale", "m.v_bias", "m.down_proj_activation_scale"]

    def check(*names):
        tensors = opened(stored | dict.fromkeys(names, np.ones(1, np.float32)), NVFP4)
        tensors.check({"m.weight": (8, 32)}, ignorable=lambda name: name.startswith("vision"))

    check(*spare)
    with pytest.raises(CorewiseError, match=r'no place for the tensor "m.pre_quant_scale"\.'):
        check(*spare, "m.pre_quant_scale")


def test_modelopts_own_file(opened, tmp_path):
    settings = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4", "group_size": 16}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings))
    stored, wanted = rounded("m.weight", weight(8, 48), as_nvfp4)
    np.testing.assert_array_equal(values_of(opened(stored, None), "m.weight"), wanted)


def test_a_multimodal_config_may_declare_it_for_its_text_model():
    assert declared_quantization(ConfigReader({"text_config": {"quantization_config": FP8}}, "")).is_fp8


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (FP8 | {"fmt": "e5m2"}, 'fmt is "e5m2"'),
        (FP8 | {"expert_dtype": "fp4"}, 'expert_dtype is "fp4"'),
        (FP8 | {"weight_block_size": [128, 24]}, "weight_block_size must be"),
        (NVFP4 | {"quant_algo": "NVFP4_AWQ"}, 'quant_algo is "NVFP4_AWQ"'),
        (NVFP4 | {"group_size": 32}, "group_size is 32"),
        (MIXED | {"quantized_layers": {"a": {"quant_algo": "W4A8_AWQ"}}}, 'a: quant_algo is "W4A8_AWQ"'),
        (MIXED | {"quantized_layers": None}, "quantized_layers is missing"),
        (packed(4)[0] | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config is"),
        (packed(4)[0] | {"sparsity_config": {"format": "sparse-24-bitmask"}}, '"sparse-24-bitmask"'),
        (packed(4)[0] | {"moe_sparsity_config": {"method": "prune"}}, "moe_sparsity_config is"),
        (compressed("marlin-24", integers(4)), '"marlin-24"'),
        (compressed("dense", integers(4)), 'format is "dense"'),
        (compressed("pack-quantized", integers(5)), "num_bits is 5"),
        (compressed("pack-quantized", integers(4, 48)), "16 or a multiple of 32"),
        (compressed("pack-quantized", integers(4, type="codebook")), '"codebook"'),
        (compressed("pack-quantized", integers(4, strategy="attn_head")), '"attn_head"'),
        (compressed("float-quantized", E4M3 | {"symmetric": False}), "symmetric is false"),
        (compressed("nvfp4-pack-quantized", FP4 | {"group_size": 64}), "group_size is 64"),
    ],
)
def test_what_is_not_followed_is_refused_by_the_config_alone(settings, message):
    with pytest.raises(CorewiseError, match=message):
        declared_quantization(ConfigReader({"quantization_config": settings}, "config.json"))


@pytest.mark.parametrize(
    ("case", "end", "array", "message"),
    [
        ("fp8 blocks", "_scale_inv", np.ones((1, 3), np.float32), r"scales of F32 \[1, 3\], which fits none"),
        ("fp8 blocks", "_zero_point", np.ones(1, np.float32), "has zero points"),
        ("modelopt nvfp4", "_scale_2", None, 'lacks the tensor "m.weight_scale_2"'),
        ("mxfp4-pack", "_scale", np.full((8, 4), 255, np.uint8), "NaN or infinite"),
        ("w8a16", "_zero_point", None, 'lacks the tensor "m.weight_zero_point"'),
        ("w4a16", "", np.ones((8, 128), np.float32), "both quantized and not"),
        ("w4a16 in act-order", "_g_idx", None, 'lacks the tensor "m.weight_g_idx"'),
        ("w4a16 in act-order", "_g_idx", np.zeros(128, np.int32), "does not make groups of 64"),
        ("w4a8", "", np.full((8, 128), 8, np.int8), "over 4 bits"),
    ],
)
def test_damage_is_named(opened, case, end, array, message):
    settings, rounding = CASES[case]
    stored = rounded("m.weight", weight(8, 128), rounding)[0] | {f"m.weight{end}": array}
    with pytest.raises(CorewiseError, match=message):
        opened({name: each for name, each in stored.items() if each is not None}, settings).read("m.weight")


def test_fuzzed_tensors_are_refused_or_well_formed(opened):
    rng, outcomes = random.Random(0), set()
    originals = [
        (settings, rounded("w", weight(*stack, 8, 128), rounding)[0])
        for settings, rounding in CASES.values()
        for stack in ((), (2,))
    ]
    for settings, stored in rng.choices(originals, k=600):
        array = stored[name := rng.choice(sorted(stored))]
        shape = [rng.choice([length, length, 0, 1, 3, length // 2, length * 2]) for length in array.shape]
        shape = rng.choice([shape, array.shape, shape[::-1], shape[1:], [1, *shape]])
        changed = np.ones(shape, rng.choice([array.dtype] * 4 + ["u1", "i1", "i4", "f4", "?"]))
        try:
            tensors = opened(stored | {name: changed}, settings)
            tensors.check({"w": tensors["w"].shape if "w" in tensors else ()}, ignorable=lambda name: False)
            values_of(tensors, "w")
            outcomes.add("read")
        except CorewiseError:
            outcomes.add("refused")
    assert outcomes == {"refused", "read"}
