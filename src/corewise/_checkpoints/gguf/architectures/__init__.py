"""For each of llama.cpp's architectures, how to undo its conversion from the transformers checkpoint."""

from collections.abc import Callable

from corewise._checkpoints.gguf.architectures import (
    classic,
    deepseek,
    dense,
    gemma,
    glm4_moe,
    gpt_oss,
    granite,
    lfm,
    mamba,
    qwen,
    qwen3_5,
    qwen4,
)
from corewise._checkpoints.gguf.hparams import GgufHparams
from corewise._checkpoints.gguf.tensors import HfMapping

ARCHITECTURES: dict[str, Callable[[GgufHparams], HfMapping]] = {
    "baichuan": classic.baichuan,
    "bloom": classic.bloom,
    "chatglm": classic.chatglm,
    "deepseek2": deepseek.deepseek2,
    "falcon": classic.falcon,
    "gemma": gemma.gemma,
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3,
    "gemma4": gemma.gemma4,
    "glm4": classic.glm4,
    "glm4moe": glm4_moe.glm4moe,
    "gpt-oss": gpt_oss.gpt_oss,
    "gpt2": classic.gpt2,
    "gptneox": classic.gptneox,
    "granite": granite.granite,
    "granitehybrid": mamba.granitehybrid,
    "granitemoe": granite.granite,
    "lfm2": lfm.lfm2,
    "lfm2moe": lfm.lfm2moe,
    "lfm3": lfm.lfm3,
    "llama": classic.llama,
    "mamba2": mamba.mamba2,
    "mistral3": dense.mistral3,
    "mpt": classic.mpt,
    "muse-glimmer": dense.muse_glimmer,
    "nemotron_h": mamba.nemotron_h,
    "nemotron_h_moe": mamba.nemotron_h,
    "olmo2": dense.olmo2,
    "phi3": classic.phi3,
    "qwen2": qwen.qwen2,
    "qwen2moe": qwen.qwen2moe,
    "qwen3": qwen.qwen3,
    "qwen35": qwen3_5.qwen35,
    "qwen35moe": qwen3_5.qwen35moe,
    "qwen3moe": qwen.qwen3moe,
    "qwen3next": qwen3_5.qwen3next,
    "qwen3vl": qwen.qwen3vl,
    "qwen3vlmoe": qwen.qwen3vlmoe,
    "qwen4exp": qwen4.qwen4exp,
    "smollm3": dense.smollm3,
}
"""By `general.architecture`."""
