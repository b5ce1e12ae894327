"""Tiny models whose logits are stored from transformers. Run this module, with torch, to store them again."""

import tempfile
from pathlib import Path

import numpy as np

from support.models import random_tokens, write_model

PATH = Path(__file__).with_name("stored_logits.npz")
TOKENS = random_tokens(150)
POSITIONS = [0, 1, 2, 17, 63, 64, 65, 127, 128, 149]

_LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
MODELS = {
    "plain": {},
    "awkward": {  # no width is a multiple of a vector, and the heads do not divide the hidden size
        "hidden_size": 72,
        "intermediate_size": 172,
        "num_attention_heads": 6,
        "num_key_value_heads": 3,
        "head_dim": 20,
        "vocab_size": 333,
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": False,
        "rms_norm_eps": 0.01,
        "stored_as": "bfloat16",
        "shards": 3,
    },
    "llama3": {
        "rope_theta": None,
        "rope_parameters": {"rope_type": "llama3", "rope_theta": 5000.0, **_LLAMA3},
    },
    "linear": {"rope_scaling": {"type": "linear", "factor": 4.0}, "stored_as": "float16"},
    "yarn": {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}},
}


def transformers_logits(model, tokens):
    import torch
    from transformers import AutoModelForCausalLM

    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        return loaded(torch.tensor([tokens])).logits[0].numpy()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folders = {name: write_model(Path(scratch, name), **changes) for name, changes in MODELS.items()}
        np.savez(
            PATH, **{name: transformers_logits(folder, TOKENS)[POSITIONS] for name, folder in folders.items()}
        )
