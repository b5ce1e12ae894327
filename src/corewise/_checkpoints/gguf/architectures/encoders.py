"""Embedding models and rerankers. Their configs gain the `pooling_mode` and `dense_layers` of a pipeline."""

from dataclasses import replace
from typing import Any

from corewise._checkpoints.gguf.architectures import gemma
from corewise._checkpoints.gguf.architectures.common import under
from corewise._checkpoints.gguf.hparams import GgufHparams
from corewise._checkpoints.gguf.tensors import HfMapping
from corewise._errors import CorewiseError

_NONE, _RANK = 0, 4
_POOLING = {1: "mean", 2: "cls", 3: "lasttoken"}
_CLASSIFIER = {"architectures": ["ForSequenceClassification"]}

_BERT_LAYER = "encoder.layer.{}"
_BERT = {
    **under("embeddings", token_embd="word_embeddings", token_types="token_type_embeddings"),
    **under("embeddings", position_embd="position_embeddings", token_embd_norm="LayerNorm"),
    **under(f"{_BERT_LAYER}.attention.self", attn_q="query", attn_k="key", attn_v="value"),
    **under(f"{_BERT_LAYER}.attention.output", attn_output="dense", attn_output_norm="LayerNorm"),
    **under(_BERT_LAYER, ffn_up="intermediate.dense", ffn_down="output.dense"),
    **under(_BERT_LAYER, layer_output_norm="output.LayerNorm"),
    "cls.output": "classifier",
    "cls": "pooler.dense",
}
_NOMIC = {
    **under("embeddings", token_embd="word_embeddings", token_types="token_type_embeddings"),
    **under("encoder.layers.{}", attn_output_norm="norm1", layer_output_norm="norm2"),
    **under("encoder.layers.{}.attn", attn_qkv="Wqkv", attn_output="out_proj"),
    **under("encoder.layers.{}.mlp", ffn_up="fc11", ffn_gate="fc12", ffn_down="fc2"),
    "token_embd_norm": "emb_ln",
}
_MODERN = {
    **under("embeddings", token_embd="tok_embeddings", token_embd_norm="norm"),
    **under("layers.{}", attn_norm="attn_norm", attn_qkv="attn.Wqkv", attn_output="attn.Wo"),
    **under("layers.{}", ffn_norm="mlp_norm", ffn_up="mlp.Wi", ffn_down="mlp.Wo"),
    "output_norm": "final_norm",
    "cls.output": "classifier",
    "cls.norm": "head.norm",
    "cls": "head.dense",
}


def bert(hparams: GgufHparams) -> HfMapping:
    """Also RoBERTa, XLM-R and DistilBERT. The converter has cut the offset off their tables of positions."""
    config = _encoder(hparams, "bert") | {"hidden_act": hparams.get("hidden_activation", "gelu")}
    if "architectures" in config and not {"cls.weight", "token_types.weight"} <= set(hparams.tensors):
        raise CorewiseError(
            f"{hparams.source} lacks part of its classifier, which llama.cpp's converter drops from BERT, so "
            "its scores would be wrong. Use the model in safetensors."
        )
    splits = {"attn_qkv": dict.fromkeys(("attn_q", "attn_k", "attn_v"), 1)}
    return HfMapping(config, _BERT, splits=splits, unit_axes=_squeezed(hparams))


def nomic_bert(hparams: GgufHparams) -> HfMapping:
    return HfMapping(_encoder(hparams, "nomic_bert") | hparams.rope(), _NOMIC, unit_axes=_squeezed(hparams))


def modern_bert(hparams: GgufHparams) -> HfMapping:
    """Like llama.cpp, it takes a classifier that does not say how it pools to use the mean."""
    pattern = hparams.get("attention.sliding_window_pattern", 3)
    slides = hparams.layer_flags("attention.sliding_window_pattern") if isinstance(pattern, list) else None
    hparams.expect("rope.scaling.type", "none")
    types = ["sliding_attention" if each else "full_attention" for each in slides or ()]
    config = _encoder(hparams, "modernbert") | {
        "global_attn_every_n_layers": None if slides else pattern,
        "layer_types": types or None,
        "local_attention": hparams.get("attention.sliding_window"),
        "global_rope_theta": hparams.get("rope.freq_base", 10_000.0),
        "local_rope_theta": hparams.get("rope.freq_base_swa", 10_000.0),
        "hidden_activation": hparams.get("hidden_activation", "gelu"),
        "classifier_pooling": _POOLING[hparams.integer("classifier.pooling_type", 1, high=2)],
        "classifier_activation": hparams.get("classifier.activation", "gelu"),
        "classifier_bias": "cls.bias" in hparams.tensors,
        "norm_bias": "output_norm.bias" in hparams.tensors,
        "attention_bias": hparams.has("attn_qkv.bias"),
        "mlp_bias": hparams.has("ffn_up.bias"),
    }
    return HfMapping(config, _MODERN, unit_axes=_squeezed(hparams))


def gemma_embedding(hparams: GgufHparams) -> HfMapping:
    """The converter leaves the two dense layers out unless it is asked for them."""
    mapping, stems = gemma.gemma3(hparams), ("dense_2", "dense_3")
    if not all(f"{stem}.weight" in hparams.tensors for stem in stems):
        raise CorewiseError(
            f"{hparams.source} was converted without EmbeddingGemma's dense layers, so its vectors would not "
            "be the model's. Use a newer GGUF, or the model in safetensors."
        )
    dense = [
        (
            stem,
            hparams.integer(f"{stem}_feat_in", high=2**16),
            hparams.integer(f"{stem}_feat_out", high=2**16),
        )
        for stem in stems
    ]
    hparams.get("attention.causal")  # llama.cpp, too, attends both ways whatever this says
    config = {"use_bidirectional_attention": True, "dense_layers": dense} | _pooling(hparams, "mean")
    return replace(
        mapping, config=mapping.config | config, names={**mapping.names, **{stem: stem for stem in stems}}
    )


def pooled(hparams: GgufHparams, mapping: HfMapping) -> HfMapping:
    """A decoder's mapping, for a file that asks for pooling. One that ranks has rows for yes and for no."""
    if not (config := _pooling(hparams, None)):
        return mapping
    if "architectures" in config:
        hparams.expect("classifier.output_labels", ["yes", "no"])
        config["is_yes_or_no"] = True
    return replace(mapping, config=mapping.config | config, names={**mapping.names, "cls.output": "score"})


def _encoder(hparams: GgufHparams, family: str) -> dict[str, Any]:
    if hparams.get("attention.causal"):
        raise hparams.unsupported("attention.causal", "causal attention in this architecture")
    hparams.get("classifier.output_labels")  # how many there are shows in the classifier's shape
    types = hparams.tensors.get("token_types.weight")
    config = hparams.shared() | _pooling(hparams, "mean")
    config["type_vocab_size"] = 0 if types is None else 1 if len(types.shape) == 1 else types.shape[0]
    is_classifier = "cls.output.weight" in hparams.tensors
    return config | {"model_type": family} | (_CLASSIFIER if is_classifier else {})


def _pooling(hparams: GgufHparams, default: str | None) -> dict[str, Any]:
    number = hparams.integer("pooling_type", _NONE, low=_NONE, high=_RANK)
    if number == _RANK:
        return dict(_CLASSIFIER)
    mode = _POOLING.get(number, default)
    return {"pooling_mode": mode} if mode else {}


def _squeezed(hparams: GgufHparams) -> dict[str, int]:
    """Older converters stored a matrix of one row as a vector."""
    stored = {stem: hparams.tensors.get(f"{stem}.weight") for stem in ("token_types", "cls.output")}
    return {stem: 0 for stem, tensor in stored.items() if tensor and len(tensor.shape) == 1}


ENCODERS = {
    "bert": bert,
    "gemma-embedding": gemma_embedding,
    "modern-bert": modern_bert,
    "nomic-bert": nomic_bert,
}
"""By `general.architecture`."""
