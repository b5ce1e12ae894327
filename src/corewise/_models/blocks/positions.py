"""How attention tells positions apart: by RoPE, by ALiBi, or not at all, where the embedding has done it."""

from dataclasses import dataclass

from corewise._checkpoints import Rope
from corewise._checkpoints.fields import ConfigReader
from corewise._checkpoints.rope import rotary_dim
from corewise._errors import CorewiseError
from corewise._graph.ops import EmbedPositions, Tensor
from corewise._graph.views import Weight
from corewise._models.blocks.decoder import DecoderConfig

MAX_LEARNED_POSITIONS = 2**20


@dataclass(frozen=True)
class PositionEncoding:
    rope: Rope | None = None
    rotary_dim: int | None = None
    """None for the whole head."""
    interleaved: bool = False
    """The checkpoint turns each even channel with the next one."""
    slopes: tuple[float, ...] | None = None


LEARNED = PositionEncoding()


def rotary(model: DecoderConfig, settings: ConfigReader | None = None) -> PositionEncoding:
    """RoPE over whole heads, by the model's config unless it has several `settings`."""
    settings = settings or model.config
    if rotary_dim(settings, model.head_dim) != model.head_dim:
        raise settings.unsupported("partial_rotary_factor", "rotating only part of a head in this family")
    if model.head_dim % 2:
        raise CorewiseError(f"{settings.source}: head_dim is {model.head_dim}, but must be even for RoPE.")
    return PositionEncoding(Rope.parse(settings, model.head_dim))


def partly_rotary(
    model: DecoderConfig, dim: int | None = None, *, interleaved: bool = False
) -> PositionEncoding:
    """RoPE over the first `dim` channels of each head, by default those of `partial_rotary_factor`."""
    dim = dim or rotary_dim(model.config, model.head_dim)
    if dim % 2 or not dim:
        raise CorewiseError(
            f"{model.config.source}: RoPE turns {dim} channels of each head, but needs whole pairs. "
            "Choose another model."
        )
    return PositionEncoding(Rope.parse(model.config, dim), dim if dim < model.head_dim else None, interleaved)


def alibi(model: DecoderConfig, *, max_bias: float = 8, scale: float = 1) -> PositionEncoding:
    """Slopes fall geometrically to `2 ** -max_bias`. Heads past a power of two take values in between."""
    regular = 1 << model.num_heads.bit_length() - 1
    steps = [*range(2, 2 * regular + 1, 2), *range(1, 2 * regular, 2)][: model.num_heads]
    return PositionEncoding(slopes=tuple(scale * 2 ** (-max_bias * step / (2 * regular)) for step in steps))


def embed_positions(path: str, model: DecoderConfig, *, offset: int = 0) -> Tensor:
    """From a table whose first `offset` rows stand for no position."""
    rows = model.config.integer("max_position_embeddings", high=MAX_LEARNED_POSITIONS) + offset
    if model.config.max_positions > rows - offset:
        raise model.config.unsupported("rope_scaling", "scaling a table of positions")
    table = Weight(f"{path}.weight", (rows, model.hidden_size))
    return EmbedPositions(table.rows(range(offset, rows)) if offset else table)
