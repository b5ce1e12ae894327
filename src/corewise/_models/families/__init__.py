"""Model families: one short file each, over shared blocks. Nothing outside this package names a family."""

from corewise._checkpoints import Checkpoint, PretrainedConfig
from corewise._models.families import (
    baichuan,
    bloom,
    chatglm,
    deepseek,
    falcon,
    gemma,
    gemma3,
    gemma4,
    glm,
    glm4_moe,
    gpt2,
    gpt_neox,
    gpt_oss,
    gptj,
    granite,
    granite_hybrid,
    lfm2,
    lfm3,
    llama,
    mamba2,
    mistral,
    mistral3,
    mpt,
    muse_glimmer,
    nemotron_h,
    olmo,
    opt,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_next,
    qwen3_vl,
    qwen4,
    smollm3,
    smolvlm,
)
from corewise._models.graph import Graph
from corewise._models.graph.ops import Norm, nodes_of
from corewise._models.graph.ops.hidden import HiddenOutput

FAMILIES = {
    "baichuan": baichuan.BAICHUAN,
    "bloom": bloom.BLOOM,
    "chatglm": chatglm.CHATGLM,
    "deepseek_v2": deepseek.DEEPSEEK_V2,
    "deepseek_v3": deepseek.DEEPSEEK_V3,
    "falcon": falcon.FALCON,
    "gemma": gemma.GEMMA,
    "gemma2": gemma.GEMMA2,
    "gemma3": gemma3.GEMMA3,
    "gemma3_text": gemma3.GEMMA3_TEXT,
    "gemma4": gemma4.GEMMA4,
    "gemma4_text": gemma4.GEMMA4_TEXT,
    "gemma4_unified": gemma4.GEMMA4_UNIFIED,
    "gemma4_unified_text": gemma4.GEMMA4_UNIFIED_TEXT,
    "glm": glm.GLM,
    "glm4": glm.GLM4,
    "glm4_moe": glm4_moe.GLM4_MOE,
    "glm4_moe_lite": deepseek.GLM4_MOE_LITE,
    "gpt2": gpt2.GPT2,
    "gpt_neox": gpt_neox.GPT_NEOX,
    "gpt_oss": gpt_oss.GPT_OSS,
    "gptj": gptj.GPTJ,
    "granite": granite.GRANITE,
    "granitemoe": granite.GRANITE_MOE,
    "granitemoehybrid": granite_hybrid.GRANITE_HYBRID,
    "granitemoeshared": granite.GRANITE_MOE,
    "idefics3": smolvlm.SMOLVLM,
    "lfm2": lfm2.LFM2,
    "lfm2_moe": lfm2.LFM2_MOE,
    "lfm2_vl": lfm2.LFM2_VL,
    "lfm3": lfm3.LFM3,
    "lfm3_vl": lfm3.LFM3_VL,
    "llama": llama.LLAMA,
    "mamba2": mamba2.MAMBA2,
    "ministral3": mistral3.MINISTRAL3,
    "mistral": mistral.MISTRAL,
    "mistral3": mistral3.MISTRAL3,
    "mixtral": mistral.MIXTRAL,
    "mpt": mpt.MPT,
    "muse_glimmer": muse_glimmer.MUSE_GLIMMER,
    "muse_glimmer_text": muse_glimmer.MUSE_GLIMMER_TEXT,
    "nemotron_h": nemotron_h.NEMOTRON_H,
    "olmo2": olmo.OLMO2,
    "olmo3": olmo.OLMO3,
    "opt": opt.OPT,
    "phi3": phi3.PHI3,
    "qwen2": qwen2.QWEN2,
    "qwen2_moe": qwen2.QWEN2_MOE,
    "qwen3": qwen3.QWEN3,
    "qwen3_5": qwen3_5.QWEN3_5,
    "qwen3_5_moe": qwen3_5.QWEN3_5_MOE,
    "qwen3_5_moe_text": qwen3_5.QWEN3_5_MOE_TEXT,
    "qwen3_5_text": qwen3_5.QWEN3_5_TEXT,
    "qwen3_moe": qwen3.QWEN3_MOE,
    "qwen3_next": qwen3_next.QWEN3_NEXT,
    "qwen3_vl": qwen3_vl.QWEN3_VL,
    "qwen3_vl_moe": qwen3_vl.QWEN3_VL_MOE,
    "qwen4": qwen4.QWEN4,
    "qwen4_exp": qwen4.QWEN4_EXP,
    "qwen4_exp_text": qwen4.QWEN4_EXP_TEXT,
    "qwen4_moe": qwen4.QWEN4_MOE,
    "qwen4_moe_text": qwen4.QWEN4_MOE_TEXT,
    "qwen4_text": qwen4.QWEN4_TEXT,
    "smollm3": smollm3.SMOLLM3,
    "smolvlm": smolvlm.SMOLVLM,
}
"""By the `model_type` of config.json."""


def record(config: PretrainedConfig, checkpoint: Checkpoint | None = None) -> Graph:
    """With its MTP head, if the checkpoint has one. Configs do not tell: fine-tunes often drop it."""
    family = FAMILIES[config.family]
    logits = family.forward(config)
    if checkpoint and family.mtp:
        head, stored = family.mtp(config, logits), checkpoint.tensor_names()
        norms = (
            node.by
            for node in nodes_of(head.logits)
            if isinstance(node, Norm) and node.serial > logits.serial
        )
        if all(family.find(weight.name, stored) for norm in norms for weight in norm.vectors):
            return Graph(logits, mtp=Graph(head.logits, HiddenOutput(head.hidden, every_row=False)))
    return Graph(logits)
