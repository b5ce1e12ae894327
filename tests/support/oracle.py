"""transformers' logits for the tiny models. Run this module, with torch, to store those named, or all.

ChatGLM and Baichuan have only remote code, so they go through the equal model that transformers has.
"""

import re
import sys
import tempfile

import numpy as np

from support.families import STORED_FOLDER, VARIANTS, random_tensors, sample, write_checkpoint
from support.layouts import CONTEXT, GATED_INNER, HEAD_DIM, HEADS, HIDDEN, KV_HEADS
from support.stored_logits import TOKENS
from support.tiny import WITH_MTP, dense

_GLM_NAMES = {
    "transformer.embedding.word_embeddings": "model.embed_tokens",
    "transformer.encoder.final_layernorm": "model.norm",
    "transformer.encoder": "model",
    "transformer.output_layer": "lm_head",
    "self_attention.dense": "self_attn.o_proj",
    "dense_h_to_4h": "gate_up_proj",
    "dense_4h_to_h": "down_proj",
}


def oracle_logits(name, *, of_mtp=False):
    import torch
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    config, tensors, inputs = VARIANTS[name], random_tensors(VARIANTS[name]), {}
    if config["model_type"] == "chatglm":
        config, tensors = _as_glm(config, tensors)
    elif config["model_type"] == "muse_glimmer_text":  # transformers has no head for the text model alone
        config, tensors = dense.as_multimodal(config, tensors)
    elif config["model_type"] == "baichuan":
        inputs = {} if "max_position_embeddings" in config else _alibi_inputs()
        config, tensors = _as_llama(config, tensors)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        model, report = (
            AutoModelForImageTextToText if "text_config" in config else AutoModelForCausalLM
        ).from_pretrained(
            write_checkpoint(folder, config, tensors),
            dtype=torch.float32,
            attn_implementation="eager",
            output_loading_info=True,
        )
        assert not [
            key
            for key in report["missing_keys"]
            if not re.search("vis(ion|ual)|audio|projector|connector", key)
        ]
        if of_mtp and config["model_type"] == "nemotron_h":
            return _nemotron_mtp_logits(model, config, tensors)[0].numpy()
        logits = _mtp_logits(model) if of_mtp else model(torch.tensor([TOKENS]), **inputs).logits
        return logits[0].numpy()


def _mtp_logits(model):
    """transformers' own MTP layer, which most of its configs do not yet know how to ask for."""
    import torch
    from transformers.modeling_layers import MtpModel

    config, tokens = model.config.get_text_config(), torch.tensor([TOKENS])
    decoder, kind = model.get_decoder(), "full_attention"
    hidden = decoder(tokens).last_hidden_state
    if hasattr(config, "hc_count"):  # Qwen4's head reads the last layer's streams
        config.tie_last_hidden_states = False
        hidden, kind = decoder(tokens, output_hidden_states=True).hidden_states[-1], "indexed_attention"
    config.num_mtp_layers, config.mtp_layer_types, config.mtp_mlp_layer_types = 1, [kind], ["sparse"]
    model._keys_to_ignore_on_load_unexpected = [r"^mtp\.", rf"layers\.{config.num_hidden_layers}\."]
    head, previous = MtpModel.from_pretrained(model), torch.nn.functional.pad(hidden[:, :-1], (0, 0, 1, 0))
    return model.lm_head(
        head.forward_layer(0, previous, torch.arange(len(TOKENS))[None], None, input_ids=tokens)
    )


def _nemotron_mtp_logits(model, config, tensors):
    """transformers has no such head. But after its projection, the head is a model of two layers."""
    import torch
    from torch.nn.functional import linear, pad, rms_norm

    tokens = torch.tensor([TOKENS])
    rows = model.model.embeddings(tokens), pad(model.model(tokens).last_hidden_state[:, :-1], (0, 0, 1, 0))
    *norms, projection = (
        torch.tensor(tensors[f"mtp.layers.0.{name}.weight"]) for name in ("enorm", "hnorm", "eh_proj")
    )
    normed = [
        rms_norm(x, [HIDDEN], w, config["layer_norm_epsilon"]) for x, w in zip(rows, norms, strict=True)
    ]
    own = {
        name.replace("mtp.", "backbone."): value for name, value in tensors.items() if "backbone." not in name
    }
    own["backbone.norm_f.weight"] = own.pop("backbone.layers.1.final_layernorm.weight")
    config = config | {"layers_block_type": ["attention", "moe"], "num_hidden_layers": 2}
    with tempfile.TemporaryDirectory() as folder:
        head = type(model).from_pretrained(write_checkpoint(folder, config, own), attn_implementation="eager")
        return head(inputs_embeds=linear(torch.cat(normed, -1), projection)).logits


def _split_qkv(tensors, fused, split):
    for name in [name for name in tensors if fused in name]:
        for part, rows in zip("qkv", split(tensors.pop(name)), strict=True):
            tensors[name.replace(fused, f"self_attn.{part}_proj")] = np.ascontiguousarray(rows)


def _as_glm(config, tensors):
    def stacked(rows):
        return np.split(rows, [HIDDEN, HIDDEN + KV_HEADS * HEAD_DIM])

    def by_head(rows):
        return rows.reshape(HEADS, 3, HEAD_DIM, -1).swapaxes(0, 1).reshape(3, HIDDEN, *rows.shape[1:])

    is_grouped = config["multi_query_attention"]
    _split_qkv(tensors, "self_attention.query_key_value", stacked if is_grouped else by_head)
    for old, new in _GLM_NAMES.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    equal = VARIANTS["glm"] | {"rope_theta": 1e4 * config.get("rope_ratio", 1)}
    return equal | {"num_key_value_heads": KV_HEADS if is_grouped else HEADS}, tensors


def _as_llama(config, tensors):
    _split_qkv(tensors, "self_attn.W_pack", lambda rows: np.split(rows, 3))
    if config["vocab_size"] == 125_696:
        tensors["lm_head.weight"] /= np.linalg.norm(tensors["lm_head.weight"], axis=1, keepdims=True)
    equal = {"model_type": "llama", "max_position_embeddings": CONTEXT, "intermediate_size": GATED_INNER}
    return config | equal, tensors


def _alibi_inputs():
    """At position 0 RoPE turns nothing, and the mask can carry BLOOM's biases."""
    import torch
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor

    count = len(TOKENS)
    biases = build_alibi_tensor(torch.ones(1, count), HEADS, torch.float32)
    mask = biases + torch.full((count, count), -torch.inf).triu(1)
    return {"attention_mask": mask[None], "position_ids": torch.zeros(1, count, dtype=torch.long)}


if __name__ == "__main__":
    for name in sys.argv[1:] or VARIANTS:
        np.save(STORED_FOLDER / f"{name}.npy", sample(oracle_logits(name)))
        if name in WITH_MTP:
            np.save(STORED_FOLDER / f"{name}.mtp.npy", sample(oracle_logits(name, of_mtp=True)))
