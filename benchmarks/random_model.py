"""Checkpoints with the shapes of large models and random weights, for timing them with no download."""

import json
import math
import shutil
import zlib
from itertools import groupby
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

from benchmarks.baseline import HOME
from benchmarks.report import SMOL
from corewise._checkpoints import PretrainedConfig
from corewise._checks import ConfigReader
from corewise._engine.api.loading import ModelSource
from corewise._models.families import FAMILIES, record

LLAMA_8B, QWEN_MIXTURE = str(HOME / "Llama-3-8B-random"), str(HOME / "Qwen3-30B-A3B-8-layers-random")
QWEN35_DENSE, QWEN35_MIXTURE = (
    str(HOME / f"Qwen3.5-{name}-random") for name in ("4B-8-layers", "35B-A3B-4-layers")
)
GEMMA4 = str(HOME / "Gemma-4-E2B-random")

_QWEN35 = {
    "num_attention_heads": 16,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
SHARED = {
    "num_attention_heads": 32,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000.0,
    "tie_word_embeddings": False,
}
CONFIGS = {
    LLAMA_8B: {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": 128_256,
        "hidden_size": 4096,
        "intermediate_size": 14_336,
        "num_hidden_layers": 32,
        "num_key_value_heads": 8,
    },
    QWEN_MIXTURE: {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "vocab_size": 49_152,  # a third of its own, or the head would outweigh a sixth of the layers
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_hidden_layers": 8,
        "num_key_value_heads": 4,
        "head_dim": 128,
    },
    QWEN35_DENSE: {
        **_QWEN35,
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "vocab_size": 62_080,  # a quarter, like the layers
        "hidden_size": 2560,
        "intermediate_size": 9216,
        "num_hidden_layers": 8,
        "num_key_value_heads": 4,
        "tie_word_embeddings": True,
    },
    QWEN35_MIXTURE: {
        **_QWEN35,
        "architectures": ["Qwen3_5MoeForCausalLM"],
        "model_type": "qwen3_5_moe_text",
        "vocab_size": 49_152,  # a fifth, which is the least that the tokenizer allows
        "hidden_size": 2048,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "num_hidden_layers": 4,
        "num_key_value_heads": 2,
    },
    GEMMA4: {
        "architectures": ["Gemma4ForCausalLM"],
        "model_type": "gemma4_text",
        "vocab_size": 49_152,  # of 262,144, which would double the files for the sake of a table of lookups
        "vocab_size_per_layer_input": 49_152,
        "hidden_size": 1536,
        "hidden_size_per_layer_input": 256,
        "intermediate_size": 6144,
        "use_double_wide_mlp": True,
        "num_hidden_layers": 35,
        "num_kv_shared_layers": 20,
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
        "sliding_window": 512,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "global_head_dim": 512,
        "rope_theta": None,
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
        "final_logit_softcapping": 30.0,
        "tie_word_embeddings": True,
    },
}
_SHARD_WEIGHTS = 500_000_000


def ensure(model: str) -> None:
    """Takes two bytes of disk a weight. The tokenizer is SmolLM2's; any ids past its end are padding."""
    folder = Path(model)
    config = {key: value for key, value in (SHARED | CONFIGS[model]).items() if value is not None}
    if (index := folder / "model.safetensors.index.json").exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(ModelSource.open(SMOL["135M"]).checkpoint.folder / name, folder)
    noise = (0.02 * np.random.default_rng(0).standard_normal(10_000_019)).astype(ml_dtypes.bfloat16)

    def draw(name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        """Tokens stay distinct through the layers, or they would all choose the same experts."""
        if len(shape) == 1:
            return np.ones(shape, noise.dtype)
        values = np.resize(np.roll(noise, zlib.crc32(name.encode())), shape)
        return values * noise.dtype.type(256) if "embed_tokens" in name else values

    views = record(PretrainedConfig.parse(ConfigReader(config, "the config"), FAMILIES)).weights
    weights = list({view.name: view for view in views}.values())
    shards = np.cumsum([math.prod(weight.stored_shape) for weight in weights]) // _SHARD_WEIGHTS
    files = {
        w.name: f"model-{n + 1:05}-of-{shards[-1] + 1:05}.safetensors"
        for w, n in zip(weights, shards, strict=True)
    }
    for file, held in groupby(weights, lambda weight: files[weight.name]):
        save_file({weight.name: draw(weight.name, weight.stored_shape) for weight in held}, folder / file)
    index.write_text(json.dumps({"metadata": {}, "weight_map": files}))
