"""How a model's publisher means it to be sampled, and which tokens end its output."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Self

from corewise._checkpoints.fields import ConfigReader

_RANGES = {"temperature": (0, 1e3), "top_p": (1e-9, 1), "min_p": (0, 1), "repetition_penalty": (1e-3, 1e3)}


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
