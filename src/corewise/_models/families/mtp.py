"""Heads for multi-token prediction (MTP), which draft tokens for speculative decoding.

A head is one more decoder layer. From a token's embedding and the model's last hidden row for the token
before, it predicts the next token. Its own hidden row then stands in for the model's, to draft further.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from corewise._models.families.blocks import linear, linear_weights
from corewise._models.graph.ops import Concat, Embed, Linear, Norm, NormWeights, Tensor, nodes_of
from corewise._models.graph.ops.hidden import PreviousRow


class MtpHead(NamedTuple):
    logits: Tensor
    hidden: Tensor
    """What it reads in place of the model's `PreviousRow` when it drafts further."""


class MtpNames(NamedTuple):
    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str

    def under(self, path: str) -> "MtpNames":
        return MtpNames._make(f"{path}.{name}" for name in self)


DEEPSEEK_NAMES = MtpNames("enorm", "hnorm", "eh_proj", "shared_head.norm")


def head(
    logits: Tensor,
    names: MtpNames,
    norm_weights: Callable[[str], NormWeights],
    layer: Callable[[Tensor], Tensor],
) -> MtpHead:
    """DeepSeek-V3's design. It shares the embedding and output matrix of the model that gives `logits`."""
    assert isinstance(logits, Linear)
    embedded = Norm(embedding(logits), norm_weights(names.embedding_norm))
    both = Concat((embedded, Norm(PreviousRow(logits.x), norm_weights(names.hidden_norm))))
    x = linear(both, linear_weights(names.projection, both.width, embedded.width))
    hidden = Norm(layer(x), norm_weights(names.final_norm))
    return MtpHead(replace(logits, x=hidden), hidden)


def embedding(logits: Tensor) -> Tensor:
    return Embed(next(node.table for node in nodes_of(logits) if isinstance(node, Embed)))
