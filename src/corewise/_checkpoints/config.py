"""A model's config.json and generation_config.json, checked and under transformers' standard names."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Self

from corewise._checkpoints.rope import MAX_POSITIONS, extended_context
from corewise._checks import ConfigReader, quote
from corewise._errors import CorewiseError

MAX_VOCAB_SIZE = 2**22

_RANGES = {"temperature": (0, 1e3), "top_p": (1e-9, 1), "min_p": (0, 1), "repetition_penalty": (1e-3, 1e3)}


@dataclass(frozen=True)
class PretrainedConfig(ConfigReader):
    """config.json under transformers' standard names, with its family's defaults. The family checks it."""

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
    """Refuses by the config what the tensors would reveal only after their download."""
    for key in ("quantization", "quantization_bit"):
        if config.get(key):
            raise CorewiseError(
                f"{config.source} has {key}: the model is already quantized, in a way that is not supported. "
                "Use its original, unquantized weights; corewise quantizes them itself."
            )
    if any(head in str(config.get("architectures")) for head in ("Classification", "QuestionAnswering")):
        raise config.unsupported("architectures", "models that do not generate text")
    if "transformers_weights" in config:
        raise config.unsupported("transformers_weights", "weights under another file name")


@dataclass(frozen=True)
class GenerationConfig:
    """`sampling` has only the keywords that generation_config.json sets. A `top_k` of 0 keeps every token."""

    eos_token_ids: frozenset[int]
    sampling: Mapping[str, float | int]

    @classmethod
    def parse(cls, generation: ConfigReader, config: ConfigReader, vocab_size: int) -> Self:
        sampling: dict[str, float | int] = {
            key: generation.number(key, low=low, high=high)
            for key, (low, high) in _RANGES.items()
            if key in generation
        }
        if "top_k" in generation:  # vLLM spells "no limit" as -1
            sampling["top_k"] = max(generation.integer("top_k", low=-1, high=2**31), 0)
        # Only an explicit false asks for greedy decoding. Most files that omit the flag never considered it.
        if not generation.flag("do_sample", True):
            sampling["temperature"] = 0.0
        # Placeholders such as -1 can never be sampled, and must never be used as an index.
        ends = (token for token in _end_tokens(config) + _end_tokens(generation) if 0 <= token < vocab_size)
        return cls(frozenset(ends), MappingProxyType(sampling))


def _end_tokens(fields: ConfigReader) -> list[int]:
    value = fields.get("eos_token_id", [])
    tokens = value if isinstance(value, list) else [value]
    if any(type(token) is not int for token in tokens):
        raise fields.invalid("eos_token_id", "a token id or a list of them")
    return tokens
