"""Qwen3.8-Flash-Next."""

from dataclasses import replace
from itertools import accumulate
from typing import Any

from corewise._checkpoints.gguf.architectures import qwen3_5
from corewise._checkpoints.gguf.architectures.common import LAYER, under
from corewise._checkpoints.gguf.architectures.experts import QWEN_EXPERTS, qwen_experts
from corewise._checkpoints.gguf.hparams import GgufHparams
from corewise._checkpoints.gguf.tensors import HfMapping

_MAX_SIZE = 2**20
_GROUP_SIZE = 4
"""That of every known model. The converter writes zeros if transformers has renamed the layers' types."""
_TABLE = "per_layer_token_embd"


def _hyper_connection(stem: str, module: str) -> dict[str, str]:
    parts = {"norm": "hc_norm", "down": "input_mix_weight_down", "up": "input_mix_weight_up"}
    parts["inject"] = "block_inject_weight"
    return {f"{stem}_{part}": f"{module}.{name}" for part, name in parts.items()}


_NAMES = qwen3_5.NAMES | QWEN_EXPERTS | _hyper_connection("output_hc", "model.hyper_connection_mixer")
_NAMES |= _hyper_connection("hc_attn", f"{LAYER}.attn_hyper_connection")
_NAMES |= _hyper_connection("hc_ffn", f"{LAYER}.mlp_hyper_connection")
_NAMES |= {f"indexer.{of}_proj": f"{LAYER}.self_attn.indexer.{of}_proj" for of in "qk"}
_NAMES |= {f"indexer.{of}_norm": f"{LAYER}.self_attn.indexer.{of}_layernorm" for of in "qk"}
_NAMES |= under(f"{LAYER}.ple", ple_key="key_proj", ple_value="value_proj", ple_conv1d="conv1d")
_NGRAM_NORMS = {f"ple_norm_{of}": f"{LAYER}.ple.norm_{of}" for of in ("key", "query", "conv")}
_MTP_MIXER = _hyper_connection("nextn.hc_head", "mtp.hyper_connection_mixer")


def qwen4exp(hparams: GgufHparams) -> HfMapping:
    streams = hparams.integer("hyper_connection.count", high=_MAX_SIZE)
    rank = hparams.integer("hyper_connection.low_rank", high=_MAX_SIZE)
    config = qwen_experts(hparams) | _indexer(hparams) | _ngrams(hparams)
    config |= {"hc_count": streams, "hc_lowrank": rank, "output_gate_type": "sigmoid"}
    names = _NAMES | _NGRAM_NORMS
    for number in config.get("ple_layer_ids", ()):
        names[_TABLE] = f"{LAYER.format(number - 1)}.ple.ple_embedding.ngram_embedding.shard_0"
    mapping = qwen3_5.hybrid(
        hparams, "qwen4_exp_text", names, linear_heads_tiled=True, mtp_fc_fused=True, **config
    )
    norms = [stem for stem in (*names, *_MTP_MIXER, "nextn.hnorm") if "norm" in stem]
    merged = {
        f"hc_{of}_down_inject": {f"hc_{of}_down": rank, f"hc_{of}_inject": streams} for of in ("attn", "ffn")
    }
    heads = {block: {**mapping.layer_names[block], **_MTP_MIXER} for block in hparams.mtp_blocks[:1]}
    return replace(
        mapping,
        layer_names={**mapping.layer_names, **heads},
        splits={**mapping.splits, **merged},
        transforms={**mapping.transforms, **dict.fromkeys(norms, lambda weight: weight - 1)},
        unit_axes={**mapping.unit_axes, "ple_conv1d": 1},
        flattened=norms,
    )


def _indexer(hparams: GgufHparams) -> dict[str, Any]:
    if len(sizes := set(hparams.per_layer("attention.compress_ratios", 0)) - {0}) > 1:
        raise hparams.invalid("attention.compress_ratios", "the same in all layers with attention")
    return {
        "indexer_n_heads": hparams.integer("attention.indexer.head_count", high=_MAX_SIZE),
        "indexer_head_dim": hparams.integer("attention.indexer.key_length", high=_MAX_SIZE),
        "indexer_budget": hparams.integer("attention.indexer.top_k", high=_MAX_SIZE),
        "indexer_compress_ratio": max(sizes, default=_GROUP_SIZE),
        "indexer_separate_qk": True,
    }


def _ngrams(hparams: GgufHparams) -> dict[str, Any]:
    """The file lists what transformers derives from a seed and a least size. The table is one tensor."""
    if (layers := hparams.get("ple.layers", [])) == []:
        return {}
    if layers not in ([index] for index in range(hparams.layers)):
        raise hparams.invalid("ple.layers", "a list of one layer")
    if not (table := hparams.tensors.get(f"{_TABLE}.weight")):
        raise hparams.unsupported("ple.layers", "a file that lacks its n-gram table")
    sizes = hparams.get("ple.head_vocab_sizes")
    if not sizes or not isinstance(sizes, list) or any(type(size) is not int for size in sizes):
        raise hparams.invalid("ple.head_vocab_sizes", "a list of integers")
    hparams.expect("ple.head_offsets", [0, *accumulate(sizes[:-1])])
    hparams.expect("embedding_length_per_layer_input", table.shape[-1])
    hparams.get("ple.image_token_id")
    return {
        "ple_layer_ids": [layers[0] + 1],
        "ple_embed_dim": len(sizes) * table.shape[-1],
        "ple_conv_kernel_size": hparams.get("ple.conv_kernel"),
        "ngram_size": hparams.get("ple.ngram_size"),
        "heads_per_ngram": hparams.get("ple.heads_per_ngram"),
        "ngram_vocab_size_base": sizes[0],
        "ngram_vocab_sizes": sizes,
        "ngram_multipliers": hparams.get("ple.layer_multipliers", []),
        "ngram_eos_token_id": hparams.integer("ple.eos_token_id", low=0, high=2**31),
        "make_ngram_vocab_size_divisible_by": table.shape[0],
        "split_ngram_parts": 1,
    }
