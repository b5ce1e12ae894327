"""For each of llama.cpp's architectures, how to undo its conversion from the transformers checkpoint."""

import pkgutil
from collections.abc import Callable
from importlib import import_module

from corewise._checkpoints.gguf.architectures import classic, gemma, gpt_oss, qwen
from corewise._checkpoints.gguf.hparams import GgufHparams
from corewise._checkpoints.gguf.tensors import HfMapping

ARCHITECTURES: dict[str, Callable[[GgufHparams], HfMapping]] = {
    "baichuan": classic.baichuan,
    "bloom": classic.bloom,
    "chatglm": classic.chatglm,
    "falcon": classic.falcon,
    "gemma": gemma.gemma,
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3,
    "glm4": classic.glm4,
    "gpt-oss": gpt_oss.gpt_oss,
    "gpt2": classic.gpt2,
    "gptneox": classic.gptneox,
    "llama": classic.llama,
    "mpt": classic.mpt,
    "phi3": classic.phi3,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3moe": qwen.qwen3moe,
}
"""By `general.architecture`."""

for _module in pkgutil.iter_modules(__path__):
    ARCHITECTURES |= getattr(import_module(f"{__name__}.{_module.name}"), "REGISTERED", {})
