"""Model families: one short file each, over shared blocks. Nothing outside this package names a family."""

import pkgutil
from importlib import import_module

from corewise._checkpoints import Checkpoint, PretrainedConfig
from corewise._models.families import (
    baichuan,
    bloom,
    chatglm,
    falcon,
    gemma,
    gemma3,
    glm,
    gpt2,
    gpt_neox,
    gpt_oss,
    gptj,
    llama,
    mistral,
    mpt,
    opt,
    phi3,
    qwen2,
    qwen3,
)
from corewise._models.graph import Graph
from corewise._models.graph.ops import Norm, nodes_of
from corewise._models.graph.ops.hidden import HiddenOutput

FAMILIES = {
    "baichuan": baichuan.BAICHUAN,
    "bloom": bloom.BLOOM,
    "chatglm": chatglm.CHATGLM,
    "falcon": falcon.FALCON,
    "gemma": gemma.GEMMA,
    "gemma2": gemma.GEMMA2,
    "gemma3": gemma3.GEMMA3,
    "gemma3_text": gemma3.GEMMA3_TEXT,
    "glm": glm.GLM,
    "glm4": glm.GLM4,
    "gpt2": gpt2.GPT2,
    "gpt_neox": gpt_neox.GPT_NEOX,
    "gpt_oss": gpt_oss.GPT_OSS,
    "gptj": gptj.GPTJ,
    "llama": llama.LLAMA,
    "mistral": mistral.MISTRAL,
    "mixtral": mistral.MIXTRAL,
    "mpt": mpt.MPT,
    "opt": opt.OPT,
    "phi3": phi3.PHI3,
    "qwen2": qwen2.QWEN2,
    "qwen3": qwen3.QWEN3,
    "qwen3_moe": qwen3.QWEN3_MOE,
}
"""By the `model_type` of config.json."""

for _module in pkgutil.iter_modules(__path__):
    FAMILIES |= getattr(import_module(f"{__name__}.{_module.name}"), "REGISTERED", {})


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
