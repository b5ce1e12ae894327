"""BERT and those that differ from it in little but names: RoBERTa, XLM-R, DistilBERT and MPNet."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from corewise._checkpoints import PretrainedConfig
from corewise._models.families import blocks
from corewise._models.families.decoder import DecoderConfig
from corewise._models.families.encoders.family import EncoderFamily, attention, head_layer, layer_norm
from corewise._models.families.family import sizes
from corewise._models.graph.ops import Embed, Tensor
from corewise._models.graph.ops.embedding_sum import AddEmbeddings, TokenTypes
from corewise._models.graph.ops.packed_attention import RelativeBias
from corewise._models.graph.ops.pooling import Pool
from corewise._models.graph.views import Weight

_MAX_TYPES = 2**8
_BUCKETS, _EXACT_DISTANCES, _FARTHEST = 32, 8, 128
"""MPNet's code fixes these, whatever its config says."""


class _Names(NamedTuple):
    layers: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    out: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    mlp_norm: str = "output.LayerNorm"


_BERT = _Names()
_MPNET = _Names(
    qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
    out="attention.attn.o",
    attention_norm="attention.LayerNorm",
)
_DISTILBERT = _Names(
    "transformer.layer",
    ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    *("attention.out_lin", "sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"),
)


def embeddings(model: DecoderConfig, *, has_positions: bool = True, padding_id: int | None = None) -> Tensor:
    """The sum of each token's, its position's and its type's, before the norm."""
    config, hidden = model.config, model.hidden_size
    rows = config.integer("max_position_embeddings", high=blocks.MAX_LEARNED_POSITIONS)
    kinds = config.integer("type_vocab_size", 0, low=0, high=_MAX_TYPES)
    return AddEmbeddings(
        Embed(Weight("embeddings.word_embeddings.weight", (config.vocab_size, hidden))),
        Weight("embeddings.position_embeddings.weight", (rows, hidden)) if has_positions else None,
        Weight("embeddings.token_type_embeddings.weight", (kinds, hidden)) if kinds else None,
        TokenTypes(1) if kinds > 1 else None,
        padding_id,
    )


def forward(
    config: PretrainedConfig,
    names: _Names = _BERT,
    padding_id: int | None = None,
    bias: RelativeBias | None = None,
) -> Tensor:
    config.require("position_embedding_type", "absolute", "other positions in this family")
    config.require("is_decoder", False, "causal attention in this family")
    config.require("rope_scaling", None, "scaling a table of positions")
    model = DecoderConfig.read(config)
    x = layer_norm(embeddings(model, padding_id=padding_id), "embeddings.LayerNorm", model)
    for layer in model.layers(names.layers):
        *qkv, out = (
            blocks.linear_weights(f"{layer}.{name}", x.width, x.width, bias=True)
            for name in (*names.qkv, names.out)
        )
        attended = blocks.linear(attention(x, blocks.QKV(*qkv), model, bias=bias), out)
        x = layer_norm(x + attended, f"{layer}.{names.attention_norm}", model)
        mlp_out = blocks.mlp(x, f"{layer}.{names.up}", f"{layer}.{names.down}", model)
        x = layer_norm(x + mlp_out, f"{layer}.{names.mlp_norm}", model)
    return x


def roberta(config: PretrainedConfig) -> Tensor:
    return forward(config, padding_id=_padding_id(config))


def mpnet(config: PretrainedConfig) -> Tensor:
    config.require("relative_attention_num_buckets", _BUCKETS, "another number of buckets")
    table = Weight("encoder.relative_attention_bias.weight", (_BUCKETS, DecoderConfig.read(config).num_heads))
    buckets = tuple(map(_bucket, range(-_FARTHEST, _FARTHEST + 1)))
    return forward(config, _MPNET, 1, RelativeBias(table, buckets))


def _bucket(distance: int) -> int:
    """Half of the buckets are for later keys. Past the nearest, two span each doubling of the distance."""
    steps = abs(distance)
    if steps >= _EXACT_DISTANCES:
        steps = min(_EXACT_DISTANCES + int(2 * math.log2(steps / _EXACT_DISTANCES)), _BUCKETS // 2 - 1)
    return steps + _BUCKETS // 2 * (distance > 0)


def _padding_id(config: PretrainedConfig) -> int:
    return config.integer("pad_token_id", 1, low=0, high=config.max_positions - 2)


def _classifier(first: str, activation: str, last: str, config: PretrainedConfig, x: Tensor) -> Tensor:
    return head_layer(head_layer(Pool(x, "first"), first, x.width, activation), last, 1)


_DEFAULTS = sizes(vocab=30_522, context=512, hidden=768, layers=12, heads=12)
_DEFAULTS |= {"intermediate_size": 3072, "hidden_act": "gelu", "rms_norm_eps": 1e-12}

BERT = EncoderFamily(
    forward,
    _DEFAULTS | {"type_vocab_size": 2},
    {"rms_norm_eps": "layer_norm_eps"},
    prefixes=(("", "bert."),),
    unused=r"(^|\.)(position_ids|token_type_ids)$|(^|\.)pooler\.|^(cls|lm_head|classifier|vocab_\w+)\.",
    classifier=partial(_classifier, "pooler.dense", "tanh", "classifier"),
)
ROBERTA = replace(
    BERT,
    forward=roberta,
    prefixes=(("", "roberta."),),
    classifier=partial(_classifier, "classifier.dense", "tanh", "classifier.out_proj"),
    position_offset=lambda config: _padding_id(config) + 1,
)
MPNET = replace(
    ROBERTA, forward=mpnet, defaults=_DEFAULTS, prefixes=(("", "mpnet."),), position_offset=lambda config: 2
)
DISTILBERT = replace(
    BERT,
    forward=partial(forward, names=_DISTILBERT),
    defaults=_DEFAULTS | {"num_hidden_layers": 6},
    spellings={"hidden_size": "dim", "intermediate_size": "hidden_dim", "hidden_act": "activation"}
    | {"num_hidden_layers": "n_layers", "num_attention_heads": "n_heads"},
    prefixes=(("", "distilbert."),),
    classifier=partial(_classifier, "pre_classifier", "relu", "classifier"),
)
