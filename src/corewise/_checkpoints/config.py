"""A model's config.json and generation_config.json, checked and under transformers' standard names."""

import difflib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Self

from corewise._checkpoints import companions
from corewise._checkpoints.rope import MAX_POSITIONS, extended_context
from corewise._checks import ConfigReader, quote
from corewise._errors import CorewiseError

MAX_VOCAB_SIZE = 2**22

_SHARED_KEYS = ("tie_word_embeddings", "quantization_config", "compression_config")
_RANGES = {"temperature": (0, 1e3), "top_p": (1e-9, 1), "min_p": (0, 1), "repetition_penalty": (1e-3, 1e3)}


@dataclass(frozen=True)
class PretrainedConfig(ConfigReader):
    """config.json under transformers' standard names, with its family's defaults. The family checks it."""

    family: str
    vocab_size: int
    max_positions: int

    @classmethod
    def parse(cls, config: ConfigReader, families: Collection[str], *, may_classify: bool = False) -> Self:
        """Where `families` is a mapping, the `standardize` of its value renames and completes the members."""
        family = config.text("model_type")
        heads = config.get("architectures")
        if kind := companions.by_architecture([family, *map(str, heads if isinstance(heads, list) else ())]):
            raise companions.not_a_model(config.source.removesuffix("/config.json"), kind)
        if family not in families:
            raise unsupported_architecture(config.source, family, families)
        config = share_with_text_config(config)
        _refuse_other_weights(config)
        if not may_classify and any(head in str(heads) for head in ("Classification", "QuestionAnswering")):
            raise config.unsupported("architectures", "models that do not generate text")
        if isinstance(families, Mapping):
            config = families[family].standardize(config)
        vocab_size = config.integer("vocab_size", 32_000, high=MAX_VOCAB_SIZE)
        stated = config.integer("max_position_embeddings", 2048, high=MAX_POSITIONS)
        members = {**config.members, "max_position_embeddings": stated}
        max_positions = extended_context(config, stated)
        return cls(members, config.source, family, vocab_size, max_positions, spellings=config.spellings)


def unsupported_architecture(source: str, name: str, supported: Collection[str]) -> CorewiseError:
    """Names the nearest family: of those from the same series if there are any, the most alike."""
    spelled = name[:100].lower()
    siblings = [other for other in supported if spelled.startswith(re.split("[^a-z]", other)[0])]
    advice = "Choose a model of a family that docs/models.md lists."
    if near := difflib.get_close_matches(spelled, siblings or supported, 1, cutoff=0 if siblings else 0.75):
        advice = f"Choose another model: the nearest family is {near[0]}, and docs/models.md lists them all."
    return CorewiseError(f"{source}: the architecture {quote(name)} is not supported. {advice}")


def share_with_text_config(config: ConfigReader) -> ConfigReader:
    """A multimodal config may state these at its top or in `text_config`. Each gets those that it lacks."""
    if not (text := config.section("text_config")).members:
        return config
    shared = {key: level.get(key) for level in (text, config) for key in _SHARED_KEYS if key in level}
    own = {**text.members, **{key: value for key, value in shared.items() if key not in text}}
    return replace(config, members={**config.members, **shared, "text_config": own})


def _refuse_other_weights(config: ConfigReader) -> None:
    """Refuses by the config what the tensors would reveal only after their download."""
    for key in ("quantization", "quantization_bit"):
        if config.get(key):
            raise CorewiseError(
                f"{config.source} has {key}: the model is already quantized, in a way that is not supported. "
                "Use its original, unquantized weights; corewise quantizes them itself."
            )
    if "transformers_weights" in config:
        raise config.unsupported("transformers_weights", "weights under another file name")


@dataclass(frozen=True)
class GenerationConfig:
    """`sampling` has only the keywords that generation_config.json sets. A `top_k` of 0 keeps every token."""

    eos_token_ids: frozenset[int]
    sampling: Mapping[str, float | int]
    suppress_tokens: frozenset[int] = frozenset()
    """Never to be generated, such as the delimiters of images."""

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
        levels = (config, config.section("text_config"), generation)
        ends = frozenset().union(*(_token_ids(level, "eos_token_id", vocab_size) for level in levels))
        return cls(ends, MappingProxyType(sampling), _token_ids(generation, "suppress_tokens", vocab_size))


def _token_ids(fields: ConfigReader, key: str, vocab_size: int) -> frozenset[int]:
    value = fields.get(key, [])
    tokens = value if isinstance(value, list) else [value]
    if any(type(token) is not int for token in tokens):
        raise fields.invalid(key, "a token id or a list of them")
    # Placeholders such as -1 can never be sampled, and must never be used as an index.
    return frozenset(token for token in tokens if 0 <= token < vocab_size)
