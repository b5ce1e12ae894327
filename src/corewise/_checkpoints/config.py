"""A model's config.json: its family, its limits, and its other settings under one set of names."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Self

from corewise._checkpoints.fields import ConfigReader, quote
from corewise._checkpoints.rope import MAX_POSITIONS, extended_context
from corewise._errors import CorewiseError

MAX_VOCAB_SIZE = 2**22


@dataclass(frozen=True)
class PretrainedConfig(ConfigReader):
    """The members have transformers' standard names and their family's defaults. The family checks them."""

    family: str
    vocab_size: int
    max_positions: int

    @classmethod
    def parse(cls, config: ConfigReader, families: Collection[str]) -> Self:
        """Where `families` is a mapping, the `standardize` of its value renames and completes the members."""
        family = config.text("model_type")
        if family not in families:
            raise CorewiseError(
                f"{config.source}: the architecture {quote(family)} is not supported. "
                f"Choose a model of one of these families: {', '.join(sorted(families))}."
            )
        _refuse_other_weights(config)
        if isinstance(families, Mapping):
            config = families[family].standardize(config)
        vocab_size = config.integer("vocab_size", 32_000, high=MAX_VOCAB_SIZE)
        stated = config.integer("max_position_embeddings", 2048, high=MAX_POSITIONS)
        members = {**config.members, "max_position_embeddings": stated}
        max_positions = extended_context(config, stated)
        return cls(members, config.source, family, vocab_size, max_positions, spellings=config.spellings)


def _refuse_other_weights(config: ConfigReader) -> None:
    """What the tensors would reveal only after they had been downloaded."""
    for key in ("compression_config", "quantization", "quantization_bit"):
        if config.get(key):
            raise CorewiseError(
                f"{config.source} has {key}: the model is already quantized, in a way that is not supported. "
                "Use its original, unquantized weights; corewise quantizes them itself."
            )
    if any(head in str(config.get("architectures")) for head in ("Classification", "QuestionAnswering")):
        raise config.unsupported("architectures", "models that do not generate text")
    if "transformers_weights" in config:
        raise config.unsupported("transformers_weights", "weights under another file name")
