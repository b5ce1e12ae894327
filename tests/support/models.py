"""Tiny random Llama checkpoints, sharp enough that a wrong position, mask, norm or bias moves the logits."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from support.tokenizer import CHATML, VOCAB_SIZE, write_tokenizer

BASE = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1000.0,
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def random_tensors(config, seed=0):
    random = np.random.RandomState(seed)  # unlike a Generator's, its stream is the same in every NumPy
    hidden, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    dim = config.get("head_dim", hidden // heads)
    tensors = {}

    def linear(name, outputs, inputs, gain=1.0, bias=False):
        tensors[f"{name}.weight"] = random.standard_normal((outputs, inputs)) * gain / inputs**0.5
        if bias:
            tensors[f"{name}.bias"] = random.standard_normal(outputs) * 0.5

    def norm(name):
        tensors[f"{name}.weight"] = random.uniform(0.5, 1.5, hidden)

    linear("model.embed_tokens", config["vocab_size"], hidden, 2.0)
    for index in range(config["num_hidden_layers"]):
        layer, kv = f"model.layers.{index}", config["num_key_value_heads"] * dim
        for name, outputs, inputs in [
            ("q", heads * dim, hidden),
            ("k", kv, hidden),
            ("v", kv, hidden),
            ("o", hidden, heads * dim),
        ]:
            linear(f"{layer}.self_attn.{name}_proj", outputs, inputs, 1.3, config.get("attention_bias"))
        for name, outputs, inputs in [
            ("gate", inner, hidden),
            ("up", inner, hidden),
            ("down", hidden, inner),
        ]:
            linear(f"{layer}.mlp.{name}_proj", outputs, inputs, bias=config.get("mlp_bias"))
        norm(f"{layer}.input_layernorm")
        norm(f"{layer}.post_attention_layernorm")
    norm("model.norm")
    if not config["tie_word_embeddings"]:
        linear("lm_head", config["vocab_size"], hidden, 2.0)
    return tensors


def write_model(folder, *, seed=0, stored_as="float32", shards=1, chat_template=CHATML, edit=None, **changes):
    """`changes` go into config.json, where None removes a key. `edit` may alter the dict of tensors."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = {key: value for key, value in (BASE | changes).items() if value is not None}
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder, chat_template=chat_template)
    tensors = random_tensors(config, seed)
    if edit:
        edit(tensors)
    dtype = ml_dtypes.bfloat16 if stored_as == "bfloat16" else stored_as
    if stored_as == "bfloat16":  # rounded here, since ml_dtypes before 0.7 rounds twice
        parts = {name: np.frexp(tensor) for name, tensor in tensors.items()}
        tensors = {
            name: np.ldexp(np.rint(256 * digits), power - 8) for name, (digits, power) in parts.items()
        }
    files = [f"model-{shard + 1:05}-of-{shards:05}.safetensors" for shard in range(shards)]
    places = {
        name: files[i % shards] if shards > 1 else "model.safetensors" for i, name in enumerate(tensors)
    }
    for file in set(places.values()):
        held = {name: tensor.astype(dtype) for name, tensor in tensors.items() if places[name] == file}
        save_file(held, folder / file, metadata={"format": "pt"})
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(
            json.dumps({"metadata": {}, "weight_map": places})
        )
    return folder


def random_tokens(count, seed=0):
    return np.random.RandomState(seed).randint(3, VOCAB_SIZE, count).tolist()


def log_softmax(logits):
    shifted = np.asarray(logits, np.float64) - np.max(logits, axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def kl_divergence(reference, logits):
    """The mean over rows."""
    p, q = log_softmax(reference), log_softmax(logits)
    return float((np.exp(p) * (p - q)).sum(axis=-1).mean())


def median_divergence(reference, logits):
    """Not the mean: where two experts' scores are close, any rounding can send a token to the other."""
    return np.median([kl_divergence(*rows) for rows in zip(reference, logits, strict=True)])
