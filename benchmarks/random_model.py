"""A checkpoint with Llama-3-8B's shapes and random weights, for timing a size that needs no download."""

import json
import shutil

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from benchmarks.baseline import HOME
from benchmarks.report import SMOL
from corewise._api.assembly import Model
from corewise._checkpoints import Config
from corewise._checkpoints.fields import Fields
from corewise._models import FAMILIES, record

LLAMA_8B = HOME / "Llama-3-8B-random"

_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000.0,
    "tie_word_embeddings": False,
}


def ensure_llama_8b() -> None:
    """Takes 16 GB of disk. The tokenizer is SmolLM2's; the ids past its end are padding."""
    index = LLAMA_8B / "model.safetensors.index.json"
    if index.exists():
        return
    LLAMA_8B.mkdir(parents=True, exist_ok=True)
    (LLAMA_8B / "config.json").write_text(json.dumps(_CONFIG))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(Model.open(SMOL["135M"]).checkpoint.folder / name, LLAMA_8B)
    noise = (0.02 * np.random.default_rng(0).standard_normal(10_000_019)).astype(ml_dtypes.bfloat16)
    weights = record(Config.parse(Fields(_CONFIG, "the config"), FAMILIES)).weights
    files = {}
    for number, weight in enumerate(weights, start=1):
        files[weight.name] = f"model-{number:05}-of-{len(weights):05}.safetensors"
        values = (
            np.resize(np.roll(noise, 977 * number), weight.shape)
            if len(weight.shape) > 1
            else np.ones(weight.shape, noise.dtype)
        )
        save_file({weight.name: values}, LLAMA_8B / files[weight.name])
    index.write_text(json.dumps({"metadata": {}, "weight_map": files}))
