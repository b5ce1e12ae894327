"""Tiny GGUF files and random tensors of every type, made with the `gguf` package."""

import json
import tempfile
from pathlib import Path

import gguf
import numpy as np

from corewise._checkpoints.gguf.blocks import BLOCKS
from support.models import BASE, random_tensors, write_model
from support.tokenizer import CHATML, write_tokenizer

NEWER_KINDS = ["Q1_0", "Q2_0", "F8_E4M3"]  # than the `gguf` package that the tests pin
QUANTIZED_KINDS = [kind for kind in BLOCKS if kind not in NEWER_KINDS]
KINDS = ["F32", "F16", "BF16", *QUANTIZED_KINDS]
WIDE = {"hidden_size": 256, "intermediate_size": 512}  # the K types need widths that 256 divides


def random_blocks(kind, shape, rng, std=0.05):
    """The bytes `[..., row, bytes]` of a random tensor, with every code and small scale in use.

    The `gguf` package cannot quantize to most types, so the bytes are drawn and the floats among them set.
    """
    block, ggml_type = BLOCKS[kind], gguf.GGMLQuantizationType[kind]
    data = rng.integers(0, 256, gguf.quant_shape_to_byte_shape(shape, ggml_type), np.uint8)
    fields = data.reshape(-1).view([(name, "u1", (size,)) for name, size in block.field_bytes.items()])
    if kind == "MXFP4":
        fields["e"] = 128 + round(np.log2(std / 6)) + rng.integers(-1, 2, fields["e"].shape)
        return data
    if kind == "NVFP4":  # an E4M3 doubles with every 8, and is 1 at 56
        fields["d"] = max(8, 56 + round(8 * np.log2(std / 3))) + rng.integers(-8, 9, fields["d"].shape)
        return data

    middle = (2**block.scheme.bits - 1) / 2  # minima that centre the weights on zero
    scales = rng.uniform(0.5, 1.5, (len(fields), 1)) * rng.choice([-1, 1], (len(fields), 1))

    def set_floats(size):
        for name, ratio in (("d", 1), ("m", -middle), ("dmin", middle)):
            if name in block.field_bytes:
                fields[name] = (scales * size * ratio).astype(np.float16).view(np.uint8)
        if kind == "IQ1_M":  # whose `d` is the top nibbles of its four words of scales
            d = (scales * size).astype(np.float16).view(np.uint16)
            fields["scales"][:, 1::2] = fields["scales"][:, 1::2] & 15 | (d >> [0, 4, 8, 12] & 15) << 4

    set_floats(1)
    set_floats(std / gguf.dequantize(data, ggml_type).std())
    return data


def random_quantized(kind, shape, rng, std=0.05):
    return BLOCKS[kind].decode(random_blocks(kind, shape, rng, std))


def write_gguf(
    path,
    kind="F32",
    *,
    kinds=None,
    twin=None,
    seed=0,
    metadata=None,
    edit=None,
    tensors_per_part=0,
    **changes,
):
    """A tiny Llama with a tokenizer and a template, whose matrices are all of the type `kind`.

    `kinds` gives other types by stem, such as `{"attn_v": "Q6_K"}`. The folder `twin` gets the same values as
    float32 safetensors. `changes` are those of `write_model`. `metadata` overrides keys, and None removes
    one. `edit` may alter the tensors that `write_file` gets.
    """
    changes = WIDE | changes
    config, rng = BASE | changes, np.random.default_rng(seed)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}
    tensors, meant = {}, {}
    for original, values in random_tensors(config, seed).items():
        name = names.get_name(original, (".weight", ".bias"))
        stem = name.split(".")[-2]
        own = (kinds or {}).get(stem, kind) if values.ndim == 2 else "F32"
        ggml_type = gguf.GGMLQuantizationType[own]
        if own in BLOCKS:
            data = random_blocks(own, values.shape, rng, values.std())
        else:
            data = gguf.quantize(values.astype(np.float32), ggml_type)
        meant[original] = gguf.dequantize(data, ggml_type)
        tensors[name] = (in_pairs(data, heads[stem]) if stem in heads else data, own)
    if twin:
        write_model(twin, edit=lambda stored: stored.update(meant), **changes)
    if edit:
        edit(tensors)
    metadata = settings_of(config) | text_metadata() | (metadata or {})
    return write_file(path, "llama", metadata, tensors, tensors_per_part=tensors_per_part)


def in_pairs(rows, heads):
    """Row i of a head's first half, then row i of its second, as llama.cpp's Llama has queries and keys."""
    return rows.reshape(heads, 2, -1, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def settings_of(config):
    keys = {
        "block_count": "num_hidden_layers",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "attention.head_count": "num_attention_heads",
        "attention.head_count_kv": "num_key_value_heads",
        "attention.key_length": "head_dim",
        "attention.value_length": "head_dim",
        "attention.layer_norm_rms_epsilon": "rms_norm_eps",
        "rope.freq_base": "rope_theta",
    }
    return {f".{key}": config.get(theirs) for key, theirs in keys.items()}


def write_file(path, architecture, metadata, tensors, *, alignment=None, tensors_per_part=0):
    """Returns the first file. A key that starts with a dot is the architecture's, and None leaves one out.

    A tensor is an array, or its bytes and the name of their type.
    """
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_per_part)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, value in metadata.items():
        if value is not None:
            name = architecture + key if key.startswith(".") else key
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind and gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(Path(path))[0]


def text_metadata():
    with tempfile.TemporaryDirectory() as folder:
        write_tokenizer(Path(folder))
        model = json.loads(Path(folder, "tokenizer.json").read_text("utf-8"))["model"]
    text = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": list(model["vocab"]),
        "token_type": [3] * 3 + [1] * (len(model["vocab"]) - 3),
        "merges": [" ".join(pair) for pair in model["merges"]],
        "bos_token_id": 1,
        "eos_token_id": 2,
        "add_bos_token": False,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in text.items()} | {
        "tokenizer.chat_template": CHATML
    }
