"""The tensor names and config keys of mixture-of-experts layers."""

from typing import Any

from corewise._checkpoints.gguf.architectures.common import LAYER, expert_counts, under
from corewise._checkpoints.gguf.hparams import GgufHparams

_SCORINGS = {1: "softmax", 2: "sigmoid"}
"""By llama.cpp's `expert_gating_func`, where 0 leaves it to the architecture."""


def expert_names(
    block: str, parts: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
) -> dict[str, str]:
    """The router and the experts under the module `block`."""
    stems = ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
    names = {stem: f"{block}.experts.{{}}.{part}" for stem, part in zip(stems, parts, strict=True)}
    return names | under(block, ffn_gate_inp="gate")


def shared_expert_names(module: str) -> dict[str, str]:
    return under(module, ffn_gate_shexp="gate_proj", ffn_up_shexp="up_proj", ffn_down_shexp="down_proj")


QWEN_EXPERTS = expert_names(f"{LAYER}.mlp") | shared_expert_names(f"{LAYER}.mlp.shared_expert")
QWEN_EXPERTS |= {"ffn_gate_inp_shexp": f"{LAYER}.mlp.shared_expert_gate"}
DEEPSEEK_EXPERTS = expert_names(f"{LAYER}.mlp") | shared_expert_names(f"{LAYER}.mlp.shared_experts")
DEEPSEEK_EXPERTS |= {"exp_probs_b.bias": f"{LAYER}.mlp.gate.e_score_correction_bias"}
DEEPSEEK_MTP = {
    f"nextn.{part}": f"{LAYER}.{part.replace('shared_head_', 'shared_head.')}"
    for part in ("enorm", "hnorm", "eh_proj", "embed_tokens", "shared_head_norm", "shared_head_head")
}
"""What an MTP block has besides a layer's tensors."""


def qwen_experts(hparams: GgufHparams, *, renormalize: bool = True) -> dict[str, Any]:
    """The config of `QWEN_EXPERTS`. The architecture decides whether to `renormalize`, not the file."""
    hparams.expect("expert_weights_norm", renormalize)
    return expert_counts(hparams) | {
        "moe_intermediate_size": _inner(hparams, "expert_feed_forward_length", "ffn_down_exps"),
        "shared_expert_intermediate_size": _inner(
            hparams, "expert_shared_feed_forward_length", "ffn_down_shexp"
        ),
        "norm_topk_prob": renormalize,
    }


def _inner(hparams: GgufHparams, key: str, down: str) -> Any:
    """Early files of Qwen1.5-MoE lack the key, but the `down` matrix has that many inputs."""
    tensor = hparams.tensors.get(f"blk.0.{down}.weight")
    return hparams.get(key) or (tensor and tensor.shape[-1])


def shared_gate_axes(hparams: GgufHparams) -> dict[str, int]:
    """The `unit_axes` of `QWEN_EXPERTS`. The gate is one row, which some tools write as a vector."""
    gates = (tensor for name, tensor in hparams.tensors.items() if name.endswith("ffn_gate_inp_shexp.weight"))
    return {"ffn_gate_inp_shexp": 0} if any(len(gate.shape) == 1 for gate in gates) else {}


def deepseek_experts(hparams: GgufHparams, scoring: str) -> dict[str, Any]:
    """The config of `DEEPSEEK_EXPERTS`. `scoring` is the architecture's, for a file that states none."""
    stated = hparams.integer("expert_gating_func", 0, low=0, high=max(_SCORINGS))
    return expert_counts(hparams) | {
        "moe_intermediate_size": hparams.expert_inner,
        "n_shared_experts": hparams.get("expert_shared_count", 0),
        "first_k_dense_replace": hparams.get("leading_dense_block_count", 0),
        "num_nextn_predict_layers": len(hparams.mtp_blocks),
        "scoring_func": _SCORINGS.get(stated, scoring),
        "n_group": hparams.get("expert_group_count") or 1,
        "topk_group": hparams.get("expert_group_used_count") or None,
        "norm_topk_prob": hparams.get("expert_weights_norm", False),
        "routed_scaling_factor": hparams.get("expert_weights_scale") or 1.0,
    }
