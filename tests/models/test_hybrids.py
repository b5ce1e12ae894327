"""What is particular to the families with recurrent layers: their spellings, refusals and formats."""

import math

import pytest

from corewise import CorewiseError
from corewise._engine.api.loading import ModelSource
from corewise._kernels.formats import FP32
from corewise._models.convert.mixed_precision import choose_quant_specs
from support.families import VARIANTS, reference_logits, sample, stored, write_variant

_LFM3_ROPES = VARIANTS["lfm3"]["rope_parameters"]
_PUBLISHED_ROPES = _LFM3_ROPES | {"full_attention": _LFM3_ROPES["full_attention"] | {"rope_type": "default"}}
_NEMOTRON_LAYERS = ["linear_attention", "mlp", "full_attention", "mlp"]


def error(folder, name):
    return abs(sample(reference_logits(folder)) - stored(name)).max()


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"], "full_attn_idxs": None}),
        ("lfm2", {"intermediate_size": 96, "tie_embedding": True}),
        ("qwen3_next", {"attn_output_gate": True, "output_gate_type": "swish", "mamba_ssm_dtype": "float32"}),
        ("nemotron_h", {"n_routed_experts": 0, "n_shared_experts": 0}),
        ("lfm3", {"rope_parameters": _PUBLISHED_ROPES}),
        ("mamba2", {"time_step_limit": [0, {"__float__": "Infinity"}]}),
        ("mamba2", {"time_step_limit": None, "time_step_min": 0.5, "norm_before_gate": False}),
        ("granitemoehybrid", {"position_embedding_type": None, "mamba_d_head": "auto"}),
        (
            "granitemoehybrid",
            {"layer_types": None, "layers_block_type": ["linear_attention", "full_attention"]},
        ),
        ("nemotron_h", {"hybrid_override_pattern": None, "layers_block_type": _NEMOTRON_LAYERS}),
        ("nemotron_h", {"head_dim": None, "attention_head_dim": 16, "num_hidden_layers": None, "expand": 5}),
    ],
)
def test_spellings_of_the_same_model(tmp_path, name, changes):
    assert error(write_variant(tmp_path, name, **changes), name) < 2e-4


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("lfm2", {"architectures": ["Lfm2BidirectionalForMaskedLM"]}, "do not generate text"),
        ("lfm3_vl", {"architectures": ["D1Model"]}, "do not generate text"),
        ("lfm2", {"layer_types": ["conv", "sliding_attention"]}, "windows in this family"),
        ("lfm2", {"use_pos_enc": False}, "without RoPE"),
        ("lfm3", {"rope_parameters": {"rope_theta": 500}}, "a table for full_attention"),
        ("mamba2", {"n_groups": 3}, "n_groups must be a divisor of the 4 heads"),
        ("mamba2", {"time_step_limit": [2, 1]}, "time_step_limit must be"),
        ("mamba2", {"time_step_limit": [0, math.nan]}, "time_step_limit must be"),
        (
            "mamba2",
            {
                "num_heads": 1024,
                "n_groups": 1024,
                "state_size": 1024,
                "head_dim": 1,
                "num_hidden_layers": 1000,
            },
            "num_hidden_layers must be .* 1 to 7",
        ),
        (
            "granitemoehybrid-dense",
            {"mamba_n_heads": 5, "mamba_d_head": "auto"},
            "mamba_n_heads must be a divisor of 128",
        ),
        ("granitemoehybrid", {"position_embedding_type": "alibi"}, "position_embedding_type must be"),
        ("nemotron_h", {"hybrid_override_pattern": "M-G-"}, r"layers other than M, \*, -, E"),
        ("nemotron_h", {"hybrid_override_pattern": "--"}, "Mamba-2 or attention in some layer"),
        ("nemotron_h", {"sliding_window": 64}, "windows in this family"),
        ("qwen3_next", {"attn_output_gate": False}, "without an output gate"),
        ("qwen3_next", {"output_gate_type": "sigmoid"}, "another gate on the delta rule"),
        ("nemotron_h-moe", {"n_shared_experts": 2}, "number of shared experts"),
    ],
)
def test_refusals(tmp_path, name, changes, message):
    with pytest.raises(CorewiseError, match=message):
        ModelSource.open(write_variant(tmp_path, name, **changes))


@pytest.mark.parametrize(
    ("name", "published", "other"),
    [
        ("lfm3", "self_attn.gate_proj", "self_attn.g_proj"),
        ("mamba2", "backbone.embeddings", "backbone.embedding"),
        ("nemotron_h", "backbone.", "model."),
    ],
)
def test_tensors_under_their_other_names(tmp_path, name, published, other):
    def rename(tensors):
        for key in list(tensors):
            tensors[key.replace(published, other)] = tensors.pop(key)

    assert error(write_variant(tmp_path, name, edit=rename), name) < 2e-4


def test_int4_keeps_the_rows_of_dt_in_fp32(variant):
    graph = ModelSource.open(variant("granitemoehybrid-dense")).graph
    _, specs = choose_quant_specs("int4", graph, None)
    parts = [(matrix, matrix.parts[0].weight) for matrix in graph.matrices]
    is_exact = {
        weight.shape[0]: specs(matrix, weight).format is FP32
        for matrix, weight in parts
        if "in_proj" in weight.name
    }
    assert is_exact == {128: False, 160: False, 4: True}  # z, then x, B and C, then dt
