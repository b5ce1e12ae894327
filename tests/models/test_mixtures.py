"""The settings of MoE layers, and the layouts that earlier converters gave them in GGUFs."""

import numpy as np
import pytest

from corewise import CorewiseError
from corewise._engine.api.loading import ModelSource
from support.families import VARIANTS, random_tensors, reference_logits, sample, stored, write_variant
from support.gguf_cases import LLAMA, MIXTURE, converted
from support.gguf_files import write_file


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n_group": 4}, "n_group must be a divisor of the 21 experts"),
        ({"n_group": 21}, "2 or more in a group"),
        ({"topk_group": 8}, "topk_group must be .* 1 to 7"),
        ({"num_experts_per_tok": 7}, "enough groups to hold the 7 experts"),
        ({"scoring_func": "softmax"}, "another scoring of experts"),
        ({"routed_scaling_factor": 0}, "routed_scaling_factor must be"),
    ],
)
def test_a_router_that_cannot_be_followed_is_refused(tmp_path, changes, message):
    with pytest.raises(CorewiseError, match=message):
        ModelSource.open(write_variant(tmp_path, "glm4_moe-grouped", **changes))


def test_an_early_qwen2moe_file_has_no_sizes_for_its_experts_and_a_vector_as_shared_gate(tmp_path):
    config, metadata = VARIANTS["qwen2_moe"], LLAMA | MIXTURE
    tensors = converted("qwen2moe", metadata, config, random_tensors(config))
    squeezed = {name: np.squeeze(values) for name, values in tensors.items()}
    logits = reference_logits(write_file(tmp_path / "early.gguf", "qwen2moe", metadata, squeezed))
    assert abs(sample(logits) - stored("qwen2_moe")).max() < 2e-4
