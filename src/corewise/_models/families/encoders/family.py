"""An encoder family, and the blocks that several share."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypedDict, Unpack

from corewise._checkpoints import PretrainedConfig
from corewise._checks import ConfigReader
from corewise._models.families import blocks
from corewise._models.families.decoder import DecoderConfig
from corewise._models.families.family import Family
from corewise._models.graph.ops import Activation, Norm, NormWeights, SoftCap, Tensor
from corewise._models.graph.ops.linear import ExactLinear
from corewise._models.graph.ops.packed_attention import PackedAttention, RelativeBias, RopeAngles
from corewise._models.graph.views import Weight


@dataclass(frozen=True)
class EncoderFamily(Family):
    """Its `forward` records the last hidden rows, `[tokens, hidden]`."""

    classifier: Callable[[PretrainedConfig, Tensor], Tensor] | None = None
    """From those rows, a logit for each sequence, as `ForSequenceClassification` computes it."""
    language_head: Callable[[PretrainedConfig], Weight] | None = None
    """For a decoder, which may rerank by the logits of its next token."""
    position_offset: Callable[[PretrainedConfig], int] = field(default=lambda config: 0)
    """How many of `max_position_embeddings` no token can have."""


class AttentionOptions(TypedDict, total=False):
    """As in `PackedAttention`."""

    angles: Tensor
    before: int | None
    after: int | None
    bias: RelativeBias | None


def attention(
    x: Tensor, qkv: blocks.QKV, model: DecoderConfig, **options: Unpack[AttentionOptions]
) -> Tensor:
    queries, keys, values = (blocks.linear(x, part) for part in qkv)
    return PackedAttention(queries, keys, values, model.head_dim, model.head_dim**-0.5, **options)


def rope_angles(model: DecoderConfig, settings: ConfigReader | None = None) -> Tensor:
    rope = blocks.rotary(model, settings).rope
    assert rope
    return RopeAngles(rope, model.head_dim)


def layer_norm(x: Tensor, path: str, model: DecoderConfig, *, bias: bool = True) -> Tensor:
    """The first BERTs call its weight and bias `gamma` and `beta`."""
    weight, its_bias = (
        Weight(f"{path}.{name}", (model.hidden_size,), copies=(f"{path}.{older}",))
        for name, older in (("weight", "gamma"), ("bias", "beta"))
    )
    return Norm(x, NormWeights(weight, model.norm_eps, subtract_mean=True, bias=its_bias if bias else None))


def head_layer(
    x: Tensor, path: str, outputs: int, activation: str | None = None, *, bias: bool = True
) -> Tensor:
    """A layer after the pooling. It runs once for each text, so rounding it would gain nothing."""
    x = ExactLinear(x, *blocks.linear_weights(path, x.width, outputs, bias=bias))
    return SoftCap(x, 1.0) if activation == "tanh" else Activation(x, activation) if activation else x


def with_members(config: PretrainedConfig, **members: object) -> PretrainedConfig:
    return replace(config, members={**config.members, **members})
