"""Quantized mixtures of experts through `LLM`, against the NumPy reference on the values that they mean."""

import time
import tracemalloc
from functools import partial

import numpy as np
import pytest

from corewise import LLM
from corewise._checkpoints.gguf.tensors import GgufTensors
from corewise._engine.api.loading import ModelSource
from corewise._kernels import trusted_isa
from corewise._models.convert import WeightLoader, conversion
from corewise._runtime.team import Team
from corewise._runtime.topology import detect_topology
from support.engine import engine_of
from support.families import VARIANTS, random_tensors, reference_logits, write_variant
from support.gguf_cases import quantize, write_case
from support.gguf_files import random_blocks, text_metadata, write_gguf
from support.layouts import EXPERT_INNER, EXPERTS, GATED_INNER, LAYERS
from support.quantized_models import write_fp8, write_quantized
from support.stored_logits import TOKENS


def check(model, twin=None):
    """Rounded inputs send a few tokens to another expert, so it is most rows that must be close.

    Returns the names of the kernels.
    """
    wanted, settings = reference_logits(twin or model), {"kv": "fp32", "max_context": len(TOKENS)}
    with LLM(model, **settings) as llm, LLM(model, **settings, max_batch_tokens=1, threads=3) as decoding:
        logits, names = llm.logits(TOKENS), [work.name for work in engine_of(llm).runner.work]
        assert np.array_equal(decoding.logits(TOKENS), logits)
    errors = np.linalg.norm(logits - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
    assert np.quantile(errors, 0.75) < 0.05
    return names


def test_mxfp4_in_safetensors(tmp_path):
    def pack(tensors):
        rng = np.random.default_rng(0)
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            groups = experts, outputs, inputs // 32
            tensors[f"{name}_blocks"] = rng.integers(0, 256, (*groups, 16), np.uint8)
            tensors[f"{name}_scales"] = rng.integers(122, 125, groups, np.uint8)

    check(write_variant(tmp_path, "gpt_oss", edit=pack, quantization_config={"quant_method": "mxfp4"}))


@pytest.fixture
def gpt_oss_gguf(tmp_path):
    def pack(tensors):
        quantize(tensors, "MXFP4", "_exps")
        quantize(tensors, "Q8_0", r"attn_(q|k|v|output)\.|^output\.|token_embd")

    return write_case(tmp_path / "model.gguf", "gpt-oss", edit=pack, **text_metadata())


def test_mxfp4_in_a_gguf(gpt_oss_gguf):
    check(gpt_oss_gguf)


def test_a_fused_gate_and_up_is_read_once(gpt_oss_gguf, monkeypatch):
    names, read = [], GgufTensors.read
    monkeypatch.setattr(GgufTensors, "read", lambda *given: names.append(given[1]) or read(*given))
    LLM(gpt_oss_gguf, kv="fp32", max_context=len(TOKENS)).close()
    assert sum(name.endswith("gate_up_proj") for name in names) == LAYERS * EXPERTS


def write_mixtral(path, inner):
    """With the types of Mixtral's Q4_K_M."""

    def mix(tensors):
        rng = np.random.default_rng(1)
        shapes = {"gate": (inner, 256), "up": (inner, 256), "down": (256, inner)}
        for layer in range(LAYERS):
            tensors[f"blk.{layer}.ffn_gate_inp.weight"] = rng.standard_normal((EXPERTS, 256), np.float32) / 12
            for part, shape in shapes.items():
                del tensors[f"blk.{layer}.ffn_{part}.weight"]
                stack = random_blocks("Q4_K", (EXPERTS, *shape), rng)
                tensors[f"blk.{layer}.ffn_{part}_exps.weight"] = stack, "Q4_K"

    kinds, counts = {"attn_k": "Q8_0", "attn_v": "Q8_0"}, {".expert_count": EXPERTS, ".expert_used_count": 1}
    return write_gguf(path, "Q4_K", kinds=kinds, metadata=counts, edit=mix, intermediate_size=inner)


def test_a_gguf_that_chooses_one_expert(tmp_path):
    check(write_mixtral(tmp_path / "model.gguf", 256))


def test_the_memory_plan_covers_the_experts_that_are_read_ahead(tmp_path, monkeypatch):
    model = ModelSource.open(write_mixtral(tmp_path / "model.gguf", 1024))
    loader = WeightLoader(model.checkpoint, model.graph, "auto")
    monkeypatch.setattr(conversion, "pack_matrix", lambda *_: time.sleep(0.01))  # the readers get ahead
    with Team(trusted_isa(), detect_topology(), threads=4) as team:
        tokenizer = model.tokenizer
        tracemalloc.start()
        loader.load(tokenizer, team)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < loader.working_bytes


@pytest.mark.parametrize(
    ("variant", "chooses"),
    [
        ("qwen3_moe", lambda module: module.endswith("_proj") and "1.mlp.experts.2" not in module),
        ("mixtral", lambda module: module.endswith(("_proj", "w1", "w2", "w3", "lm_head"))),
    ],
    ids=["one expert left in floats", "the head too, and gate and up in different orders"],
)
def test_gptq_in_act_order(tmp_path, variant, chooses):
    def replace(tensors):
        tensors.clear()
        tensors.update(random_tensors(config))

    config = VARIANTS[variant] | {"tie_word_embeddings": False}
    names = check(*write_quantized(tmp_path, act_order=True, chooses=chooses, edit=replace, **config))
    assert ("matmul 320×64 gptq4" in names) == chooses("lm_head")


def test_fp8_in_fused_experts(tmp_path):
    def fuse(tensors):
        for layer in range(LAYERS):
            path = f"model.layers.{layer}.mlp.experts"
            gate, up, down = (
                np.stack([tensors.pop(f"{path}.{expert}.{part}_proj.weight") for expert in range(EXPERTS)])
                for part in ("gate", "up", "down")
            )
            tensors |= {f"{path}.gate_up_proj": np.hstack([gate, up]), f"{path}.down_proj": down}

    write = partial(write_variant, name="qwen3_moe", edit=fuse)
    names = check(*write_fp8(tmp_path, write=write, chooses=lambda name: "experts" in name))
    assert any("FP8" in name for name in names)


def test_prompts_are_paced_by_the_experts_that_a_token_uses(tmp_path):
    def attention_breakeven_len(name, **changes):
        with LLM(write_variant(tmp_path / name, name, **changes), weights="fp32", kv="fp32") as llm:
            return engine_of(llm).runner.attention_breakeven_len

    assert 3 * EXPERT_INNER == GATED_INNER
    assert attention_breakeven_len("mixtral", num_experts_per_tok=3) == pytest.approx(
        attention_breakeven_len("mistral"), rel=0.02
    )
