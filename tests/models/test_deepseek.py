"""What latent attention has beyond the tests of every family: its cache, its calibration, and its GGUFs."""

import gguf
import numpy as np
import pytest

from corewise import LLM, CorewiseError
from corewise._engine.api.loading import ModelSource
from corewise._kernels import KV_FORMATS, PAGE_TOKENS, trusted_isa
from corewise._models.convert.calibration import summarize_inputs
from corewise._models.convert.conversion import checked_tensors
from corewise._models.graph import CacheLayout
from corewise._runtime.team import Team
from corewise._runtime.topology import detect_topology
from support.families import VARIANTS, random_tensors, reference_logits, write_checkpoint, write_variant
from support.gguf_files import settings_of, text_metadata, write_file
from support.layouts import EXPERTS
from support.models import median_divergence
from support.stored_logits import TOKENS

V2, Q8_0 = VARIANTS["deepseek_v2"], gguf.GGMLQuantizationType.Q8_0


def test_a_layer_caches_644_bytes_a_token_at_the_published_sizes(tmp_path):
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "num_hidden_layers": 3}
    graph = ModelSource.open(write_variant(tmp_path, "deepseek_v2", **sizes)).graph
    assert CacheLayout(graph, KV_FORMATS["int8"]).page_bytes == 3 * 644 * PAGE_TOKENS


def test_calibration_sees_the_inputs_of_every_heads_matrices(variant):
    model = ModelSource.open(variant("deepseek_v2"))
    with Team(trusted_isa(), detect_topology(), threads=1) as team:
        read = checked_tensors(model.checkpoint, model.graph).read
        inputs = summarize_inputs(model.graph, read, [TOKENS[:20]], 64, team, lambda _: None)
    heads = [weight for layer in model.graph.attentions for head in layer.output.heads for weight in head]
    assert len({inputs[weight].energy.tobytes() for weight in heads}) == 2 * 4 * 2


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("deepseek_v2", {"norm_topk_prob": True}, "renormalized"),
        ("deepseek_v2", {"topk_method": "noaux_tc"}, "one of greedy, group_limited_greedy"),
        ("deepseek_v2", {"rope_interleave": False}, "RoPE by halves"),
        ("deepseek_v3", {"topk_method": "greedy"}, "another choice of experts"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "dense layers between"),
        ("deepseek_v3", {"qk_rope_head_dim": 7}, "must be even"),
        ("deepseek_v3", {"num_attention_heads": 1024, "num_hidden_layers": 1000}, "from 1 to 64"),
        ("glm4_moe_lite", {"mlp_layer_types": ["dense"]}, "dense or sparse for each of the 2"),
    ],
)
def test_refusals(tmp_path, name, changes, message):
    with pytest.raises(CorewiseError, match=message):
        ModelSource.open(write_variant(tmp_path, name, **changes))


def quantized(values):
    """As a GGUF holds them, and what they then stand for."""
    data = gguf.quantize(np.ascontiguousarray(values), Q8_0)
    return (data, "Q8_0"), gguf.dequantize(data, Q8_0)


def write_gguf_and_twin(folder, is_split):
    tensors, names = random_tensors(V2), gguf.get_tensor_name_map(gguf.MODEL_ARCH.DEEPSEEK2, 2)
    plain = {
        name: values for name, values in tensors.items() if ".experts." not in name and "kv_b" not in name
    }
    stored = {names.get_name(name, (".weight",)): values for name, values in plain.items()}
    for part in ("gate", "up", "down"):
        each = (
            tensors[f"model.layers.1.mlp.experts.{expert}.{part}_proj.weight"] for expert in range(EXPERTS)
        )
        stored[f"blk.1.ffn_{part}_exps.weight"] = np.stack(list(each))
    for layer in range(2):
        both = tensors[f"model.layers.{layer}.self_attn.kv_b_proj.weight"]
        if is_split:
            keys, values = np.split(both.reshape(4, 48, 64), [32], axis=1)
            stored[f"blk.{layer}.attn_k_b.weight"], keys.mT[:] = quantized(keys.mT)
            stored[f"blk.{layer}.attn_v_b.weight"], values[:] = quantized(values)
        else:
            stored[f"blk.{layer}.attn_kv_b.weight"], both[:] = quantized(both)
    older = {"attention.key_length": 40, "attention.value_length": 16}
    newer = {"attention.key_length": 72, "attention.value_length": 64, "attention.head_count_kv": 1}
    own = newer | {f"{key}_mla": value for key, value in older.items()} if is_split else older
    own |= {"attention.kv_lora_rank": 64, "rope.dimension_count": 8, "leading_dense_block_count": 1}
    own |= {
        "expert_count": EXPERTS,
        "expert_used_count": 2,
        "expert_shared_count": 1,
        "expert_weights_scale": 1.5,
    }
    own |= {"expert_feed_forward_length": 32, "expert_group_count": 3, "expert_group_used_count": 1}
    yarn = {"type": "yarn", "factor": 4.0, "original_context_length": 128, "yarn_log_multiplier": 0.0707}
    own |= {f"rope.scaling.{key}": value for key, value in yarn.items()}
    metadata = settings_of(V2) | {f".{key}": value for key, value in own.items()} | text_metadata()
    return write_file(folder / "model.gguf", "deepseek2", metadata, stored), write_checkpoint(
        folder / "twin", V2, tensors
    )


@pytest.mark.parametrize("is_split", [True, False], ids=["attn_k_b", "attn_kv_b"])
def test_a_gguf_with_quantized_up_projections(tmp_path, is_split):
    path, twin = write_gguf_and_twin(tmp_path, is_split)
    wanted = reference_logits(twin)
    assert abs(reference_logits(path) - wanted).max() < 2e-4
    with LLM(path, kv="fp32", max_context=len(TOKENS)) as llm:
        assert median_divergence(wanted, llm.logits(TOKENS)) < 1e-3
