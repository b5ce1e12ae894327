"""Quantized models through `LLM`, against float twins that hold exactly their values."""

from functools import partial
from operator import methodcaller

import gguf
import numpy as np
import pytest

from corewise import LLM, CorewiseError
from support.gguf_cases import write_case
from support.gguf_files import random_blocks, text_metadata, write_gguf
from support.layouts import HIDDEN
from support.models import random_tokens, write_model
from support.quantized_models import (
    as_fp8,
    as_integers,
    as_nvfp4,
    compressed,
    integers,
    write_fp8,
    write_quantized,
    write_scaled,
)
from support.tokenizer import VOCAB_SIZE

TOKENS = random_tokens(70)


def check_against_twin(model, twin, tolerance=0.03):
    """Only the rounding of inputs to bytes may part them. Returns the bytes that the weights take."""
    with LLM(twin, weights="fp32", kv="fp32") as llm:
        wanted = llm.logits(TOKENS)
    with LLM(model, kv="fp32") as llm, LLM(model, kv="fp32", max_batch_tokens=3, threads=1) as chunked:
        logits = llm.logits(TOKENS)
        assert np.linalg.norm(logits - wanted) < tolerance * np.linalg.norm(wanted)
        assert np.array_equal(chunked.logits(TOKENS), logits)
        return llm.weight_bytes


@pytest.mark.parametrize(
    ("kind", "kinds", "tolerance"),
    [
        ("F16", {}, 1e-5),
        ("Q4_K", {"attn_v": "Q6_K", "ffn_down": "Q6_K", "token_embd": "Q6_K"}, 0.03),  # as Q4_K_M
        ("Q4_0", {"attn_k": "F16", "ffn_up": "Q4_K"}, 0.03),  # every product comes in pieces
        ("IQ2_XXS", {"ffn_down": "IQ1_M", "token_embd": "IQ3_XXS"}, 0.03),
    ],
)
def test_a_gguf_keeps_its_values_and_its_size(tmp_path, cache_folder, kind, kinds, tolerance):
    path = write_gguf(tmp_path / "model.gguf", kind, kinds=kinds, twin=tmp_path / "twin")
    cached = set(cache_folder.glob("weights/*.weights"))
    size = check_against_twin(path, tmp_path / "twin", tolerance)
    assert size < 1.1 * sum(tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors)
    assert len(set(cache_folder.glob("weights/*.weights")) - cached) == 1  # the twin's


@pytest.mark.parametrize(
    "settings",
    [{"symmetric": True}, {"act_order": True, "attention_bias": True}, {"method": "awq"}],
    ids=lambda settings: next(iter(settings)),
)
def test_gptq_and_awq_keep_their_values(tmp_path, settings):
    check_against_twin(*write_quantized(tmp_path, **settings))


def test_compressed_tensors_keep_their_values(tmp_path):
    settings = compressed("pack-quantized", integers(4, 32, symmetric=False, actorder="group"))
    rounding = partial(as_integers, bits=4, group_size=32, symmetric=False, act_order=True)
    check_against_twin(*write_scaled(tmp_path, settings, rounding))


def test_nvfp4_keeps_each_fused_parts_scale_at_a_width_of_half_a_group(tmp_path):
    settings, write = {"quant_algo": "NVFP4"}, partial(write_model, intermediate_size=80)
    check_against_twin(*write_scaled(tmp_path, settings, as_nvfp4, write))


def test_fp8_keeps_its_values_or_converts_as_they_would(tmp_path):
    model, twin = write_fp8(tmp_path)
    check_against_twin(model, twin, 1e-5)
    for weights in ("int4", "fp32"):
        with LLM(model, weights=weights) as llm, LLM(twin, weights=weights) as from_floats:
            assert np.array_equal(llm.logits(TOKENS), from_floats.logits(TOKENS))


@pytest.mark.parametrize(("byte", "weights"), [(0x7F, "auto"), (0xFF, "auto"), (0xFF, "int4")])
def test_an_fp8_that_is_not_a_number_is_refused_by_name(tmp_path, byte, weights):
    def spoil(weight):
        parts, values = as_fp8(weight)
        parts[""].view(np.uint8)[3, 5] = byte
        return parts, values

    model, _ = write_scaled(
        tmp_path, {"quant_method": "fp8"}, spoil, chooses=lambda name: "1.mlp.down" in name
    )
    with pytest.raises(CorewiseError, match=r"damaged: model.layers.1.mlp.down_proj.weight holds NaN"):
        LLM(model, weights=weights)


def test_a_quantized_file_takes_no_other_weights_but_a_float_one_does(tmp_path):
    with pytest.raises(CorewiseError, match=r"already quantized \(Q4_0\), so it cannot run as int8"):
        LLM(write_gguf(tmp_path / "small.gguf", "Q4_0"), weights="int8")
    paths = [
        write_gguf(tmp_path / f"{seed}.gguf", "F32", seed=seed, twin=tmp_path / str(seed)) for seed in (0, 1)
    ]
    for seed, path in enumerate(paths):  # two files of one folder are two models to the cache
        with LLM(path, weights="fp32") as llm, LLM(tmp_path / str(seed), weights="fp32") as twin:
            assert np.array_equal(llm.logits(TOKENS), twin.logits(TOKENS))


def test_a_scale_that_is_not_a_number_is_refused_by_name(tmp_path):
    def spoil(tensors):
        tensors["blk.1.ffn_down.weight"][0][3, :2] = 0xFF

    with pytest.raises(CorewiseError, match=r"damaged: model.layers.1.mlp.down_proj.weight holds NaN"):
        LLM(write_gguf(tmp_path / "model.gguf", "Q4_0", edit=spoil))


def test_a_head_of_unit_rows_keeps_its_codes(tmp_path, monkeypatch):
    monkeypatch.setattr("corewise._models.families.baichuan._SECOND_VOCABULARY", VOCAB_SIZE)
    head = random_blocks("Q4_1", (VOCAB_SIZE, HIDDEN), np.random.default_rng(0))

    def write(name, stored):
        edit = methodcaller("update", {"output.weight": stored})
        return write_case(tmp_path / name, "baichuan", edit=edit, **text_metadata())

    twin = write("twin.gguf", gguf.dequantize(head, gguf.GGMLQuantizationType.Q4_1))
    size = check_against_twin(write("model.gguf", (head, "Q4_1")), twin, 0.01)
    assert size < sum(tensor.n_bytes for tensor in gguf.GGUFReader(twin).tensors) - 3 * VOCAB_SIZE * HIDDEN
