"""Fused tensors, scales, MTP blocks and settings by layer, which any architecture's GGUF may have."""

from dataclasses import replace

import gguf
import numpy as np
import pytest

from corewise import CorewiseError
from corewise._checkpoints.gguf.architectures import ARCHITECTURES
from corewise._checkpoints.gguf.header import read_header
from corewise._checkpoints.gguf.hparams import GgufHparams
from corewise._checkpoints.gguf.tensors import GgufTensors
from corewise._checkpoints.tensors import StampedFile
from corewise._engine.api.loading import ModelSource
from support.gguf_cases import CASES, fuse, quantize, write_case
from support.layouts import EXPERT_INNER, EXPERTS, GATED_INNER, HEADS, HIDDEN, KV, KV_HEADS, LAYERS


@pytest.fixture
def write(tmp_path_factory):
    def write(case, *edits, **metadata):
        path = tmp_path_factory.mktemp("gguf") / "a.gguf"
        return write_case(path, case, edit=lambda tensors: [edit(tensors) for edit in edits], **metadata)

    return write


def tensors_of(path):
    return ModelSource.open(path).checkpoint.tensors()


def hparams_of(path, case):
    return GgufHparams.of(read_header([path]), f"{CASES[case][0]}.", "a.gguf")


def assert_same_values(found, wanted):
    assert set(found) == set(wanted)
    for name in wanted:
        assert found[name].shape == wanted[name].shape
        whole = wanted.read(name).astype(np.float32)
        np.testing.assert_array_equal(found.read(name).astype(np.float32), whole)
        for rows in (slice(1, 3), slice(0, 0)):
            np.testing.assert_array_equal(found.read(name, rows).astype(np.float32), whole[rows])


@pytest.mark.parametrize("edits", [(), (quantize,)], ids=["floats", "blocks"])
@pytest.mark.parametrize("case", ["mixtral", "qwen2", "gemma3", "gpt-oss", "glm", "baichuan"])
def test_a_fused_file_has_the_same_tensors(write, case, edits):
    fused, separate = tensors_of(write(case, fuse, *edits)), tensors_of(write(case, *edits))
    assert_same_values(fused, separate)
    assert all(fused.storage(name) == separate.storage(name) for name in separate)


def test_fused_weights_may_have_separate_biases(write):
    assert_same_values(tensors_of(write("qwen2", lambda t: fuse(t, ["weight"]))), tensors_of(write("qwen2")))


@pytest.mark.parametrize(
    ("case", "name", "rows", "floats"),
    [
        ("mixtral", "self_attn.k_proj.weight", slice(None), KV * HIDDEN),
        ("mixtral", "block_sparse_moe.experts.4.w3.weight", slice(2, 7), 5 * HIDDEN),
        ("gpt-oss", "mlp.experts.gate_up_proj", slice(4, 5), 2 * EXPERT_INNER * HIDDEN),
    ],
)
def test_a_part_costs_only_its_own_bytes(write, monkeypatch, case, name, rows, floats):
    tensors, read, arrays = tensors_of(write(case, fuse)), StampedFile.read, []
    monkeypatch.setattr(StampedFile, "read", lambda *args: arrays.append(read(*args)) or arrays[-1])
    tensors.read(f"model.layers.1.{name}", rows)
    assert sum(array.size for array in arrays) == floats


@pytest.mark.parametrize("blocks", [False, True])
@pytest.mark.parametrize("edits", [(), (fuse,)], ids=["separate", "fused"])
@pytest.mark.parametrize("case", ["mixtral", "gpt-oss", "baichuan"])
def test_a_matrix_is_multiplied_by_its_scale(write, case, edits, blocks):
    def scales(tensors):
        """Powers of two, so that the order of the products is of no account."""
        rng = np.random.default_rng(0)
        return {
            name: np.exp2(rng.integers(-3, 4, EXPERTS if "_exps" in name else 1)).astype(np.float32)
            for name, values in tensors.items()
            if name.startswith("blk.") and name.endswith(".weight") and values.ndim > 1
        }

    def add_scales(tensors):
        more = {name.replace(".weight", ".scale"): scale for name, scale in scales(tensors).items()}
        more |= {name.replace(".scale", ".input_scale"): 3 * scale for name, scale in more.items()}
        if blocks:
            quantize(tensors, pattern="blk")
        tensors.update(more | {"blk.0.attn_k.k_scale": np.full(1, 5, np.float32)})

    def multiply(tensors):
        for name, scale in scales(tensors).items():
            values, kind = tensors[name], gguf.GGMLQuantizationType["Q8_0" if blocks else "F32"]
            rounded = gguf.dequantize(gguf.quantize(values, kind), kind)
            tensors[name] = rounded * (scale[:, None, None] if values.ndim == 3 else scale)

    assert_same_values(tensors_of(write(case, *edits, add_scales)), tensors_of(write(case, *edits, multiply)))


def add_mtp_block(tensors):
    tensors.update({name.replace("blk.1", "blk.2"): t for name, t in tensors.items() if "blk.1" in name})
    tensors["blk.2.nextn.enorm.weight"] = np.ones(HIDDEN, np.float32)


WITH_MTP = {".block_count": LAYERS + 1, ".nextn_predict_layers": 1}


def test_an_mtp_block_is_no_layer(write):
    path = write("qwen2", add_mtp_block, **WITH_MTP, **{".attention.head_count_kv": [KV_HEADS, KV_HEADS, 1]})
    assert ModelSource.open(path).checkpoint.config.get("num_hidden_layers") == LAYERS
    assert_same_values(tensors_of(path), tensors_of(write("qwen2")))


def test_a_block_has_names_of_its_own_and_an_mtp_block_is_read_if_it_has_any(write):
    hparams = hparams_of(write("qwen2", fuse, add_mtp_block, **WITH_MTP), "qwen2")
    own = {0: {"attn_qkv": "model.layers.{}.in_proj"}, 2: {"nextn.enorm": "mtp.norm"}}
    tensors = GgufTensors(hparams, replace(ARCHITECTURES["qwen2"](hparams), layer_names=own))
    assert tensors["model.layers.0.in_proj.weight"].shape == (HIDDEN + 2 * KV, HIDDEN)
    assert [f"model.layers.{index}.self_attn.k_proj.bias" in tensors for index in range(3)] == [0, 1, 1]
    assert tensors["mtp.norm.weight"].shape == (HIDDEN,)


def test_vectors_get_their_shapes_back_and_a_named_scale_is_a_tensor_of_its_own(write):
    values = np.arange(6, dtype=np.float32)
    more = {"ssm_a": values[:, None], "conv.taps.weight": values.reshape(2, 3), "ffn_up.scale": values}
    hparams = hparams_of(
        write("qwen2", lambda t: t.update({f"blk.0.{k}": v for k, v in more.items()})), "qwen2"
    )
    mapping = replace(
        ARCHITECTURES["qwen2"](hparams),
        layer_names={0: {"ssm_a": "a", "conv.taps": "conv", "ffn_up.scale": "scale"}},
        flattened=["ssm_a"],
        transforms={"ssm_a": np.negative},
        unit_axes={"conv.taps": 1},
    )
    tensors = GgufTensors(hparams, mapping)
    assert tensors.read("a").tolist() == (-values).tolist()
    assert tensors.read("conv.weight", slice(1, 2)).tolist() == [[[3, 4, 5]]]
    assert tensors.read("scale").tolist() == values.tolist()


def test_sizes_may_differ_by_layer(write):
    sizes = {".attention.head_count_kv": [0, KV_HEADS], ".feed_forward_length": [GATED_INNER, 0]}
    hparams = hparams_of(write("qwen2", **sizes), "qwen2")
    assert (hparams.layer_heads, hparams.layer_kv_heads) == ([HEADS, HEADS], [0, KV_HEADS])
    assert (
        hparams.shared().items()
        >= {"num_key_value_heads": KV_HEADS, "intermediate_size": GATED_INNER}.items()
    )


def test_a_tensor_that_is_no_matrix_has_no_scale(write):
    hparams = hparams_of(write("qwen2", put("blk.0.conv.weight", 2, 3), put("blk.0.conv.scale", 1)), "qwen2")
    mapping = ARCHITECTURES["qwen2"](hparams)
    with pytest.raises(CorewiseError, match="has a scale, which only matrices can have"):
        GgufTensors(hparams, replace(mapping, layer_names={0: {"conv": "conv"}}, unit_axes={"conv": 1}))


def put(name, *shape):
    return lambda tensors: tensors.update({name: np.ones(shape, np.float32)})


@pytest.mark.parametrize(
    ("edits", "metadata", "message"),
    [
        ((fuse, put("blk.1.attn_qkv.weight", 127, HIDDEN)), {}, "127 rows of attn_qkv do not split"),
        ((fuse,), {".attention.head_count_kv": [KV_HEADS, 0]}, "rows of attn_qkv do not split"),
        ((fuse, put("blk.1.attn_v.weight", KV, HIDDEN)), {}, "both attn_qkv and a part of it"),
        ((fuse, put("blk.0.ffn_gate_up_exps.weight", EXPERTS)), {}, "no stack of its 6"),
        ((put("blk.0.ffn_up_exps.scale", 1),), {}, "not one float for each matrix"),
        ((put("blk.0.attn_norm.scale", 1),), {}, "not one float for each matrix"),
        ((add_mtp_block,), {}, 'the tensor "blk.2'),
        ((), {".nextn_predict_layers": LAYERS}, "nextn_predict_layers must be"),
        ((), {".attention.head_count_kv": [KV_HEADS]}, "an entry for each of the 2 layers"),
        ((), {".attention.head_count_kv": [0, 0]}, "head_count_kv must be"),
        ((), {".feed_forward_length": [1.5, 2.0]}, "each of feed_forward_length must be"),
    ],
)
def test_what_does_not_fit_is_refused(write, edits, metadata, message):
    with pytest.raises(CorewiseError, match=message):
        tensors_of(write("mixtral", *edits, **metadata))
