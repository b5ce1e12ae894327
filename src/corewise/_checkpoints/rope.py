"""Rotary position embeddings: a config's parameters, and the frequencies that they stand for.

Positions multiply any error in a frequency, so the arithmetic is float32 and rounds where transformers
does. That is why `a / x` is sometimes spelled `1 / x * a`.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from corewise._checkpoints.fields import Fields, quote
from corewise._errors import CorewiseError

MAX_POSITIONS = 2**30

Floats = NDArray[np.floating[Any]]


@dataclass(frozen=True)
class Linear:
    """Every pair of channels turns `factor` times more slowly."""

    factor: float

    def frequencies(self, periods: Floats, theta: float) -> Floats:
        return 1 / periods / self.factor


@dataclass(frozen=True)
class Llama3:
    """Slows the pairs that turned fewer than `low_turns` times in the trained context.

    Those that turned more than `high_turns` times are kept, and the ones between are blended.
    """

    factor: float
    trained_positions: int
    low_turns: float
    high_turns: float

    def frequencies(self, periods: Floats, theta: float) -> Floats:
        plain = 1 / periods
        wavelengths = 1 / plain * math.tau
        turns = 1 / wavelengths * self.trained_positions
        kept = np.clip((turns - self.low_turns) / (self.high_turns - self.low_turns), 0, 1)
        return (1 - kept) * plain / self.factor + kept * plain


@dataclass(frozen=True)
class Yarn:
    """As `Llama3`, but the blend is linear in a pair's index, between whole indices if `truncate`."""

    factor: float
    trained_positions: int
    low_turns: float
    high_turns: float
    truncate: bool

    def frequencies(self, periods: Floats, theta: float) -> Floats:
        pairs = len(periods)
        first, last = (
            pairs * math.log(self.trained_positions / (turns * math.tau)) / math.log(theta)
            for turns in (self.high_turns, self.low_turns)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        ramp = (np.arange(pairs, dtype=np.float32) - first) / (last - first or 0.001)
        kept = 1 - np.clip(ramp, 0, 1)
        blend: Floats = 1 / (self.factor * periods) * (1 - kept) + 1 / periods * kept
        return blend


@dataclass(frozen=True)
class Rope:
    """At position p, pair i turns by `p * frequencies[i]`, with cos and sin multiplied by `magnitude`."""

    theta: float = 10_000.0
    scaling: Linear | Llama3 | Yarn | None = None
    magnitude: float = 1.0

    def frequencies(self, head_dim: int) -> NDArray[np.float32]:
        """Radians per position, float32 [head_dim // 2]."""
        exponents = np.arange(0, head_dim, 2, dtype=np.float32) / head_dim
        # A float64 power, rounded once, has the same bits on every CPU; vectorised float32 ones differ.
        periods = np.power(np.float32(self.theta), exponents, dtype=np.float64).astype(np.float32)
        frequencies = self.scaling.frequencies(periods, self.theta) if self.scaling else 1 / periods
        return frequencies.astype(np.float32)

    @classmethod
    def parse(cls, config: Fields, max_positions: int) -> Self:
        """From config.json, in the spelling of transformers 5 or of earlier versions."""
        rope = _gather_parameters(config)
        theta = rope.number("rope_theta", 10_000.0, low=2, high=1e15)
        kind = rope.text("rope_type", "default")
        if kind not in _TYPES:
            raise CorewiseError(
                f"{config.source}: the RoPE type {quote(kind)} is not supported. "
                f"Choose a model with one of: {', '.join(_TYPES)}."
            )
        if unknown := sorted(key for key in rope.members if key not in _PARAMETERS):
            raise CorewiseError(
                f"{config.source}: the RoPE parameter {quote(unknown[0])} is not supported. "
                "Choose another model."
            )
        if rope.get("partial_rotary_factor", 1) != 1:
            raise rope.unsupported("partial_rotary_factor", "rotating only part of a head")
        if "factor" in rope and "rope_type" not in rope:
            raise rope.invalid("rope_type", "given along with a factor")
        if kind == "default":
            return cls(theta)

        trained = rope.integer("original_max_position_embeddings", max_positions, high=MAX_POSITIONS)
        factor = _ratio(rope, "factor", max_positions / trained if kind == "yarn" else None)
        if kind == "linear":
            return cls(theta, Linear(factor))
        if kind == "llama3":
            low, high = _ratio(rope, "low_freq_factor"), _ratio(rope, "high_freq_factor")
            if high <= low:
                raise rope.invalid("high_freq_factor", "above low_freq_factor")
            return cls(theta, Llama3(factor, trained, low, high))
        low, high = _ratio(rope, "beta_slow", 1.0), _ratio(rope, "beta_fast", 32.0)
        if high < low:
            raise rope.invalid("beta_fast", "at least beta_slow")
        scaling = Yarn(factor, trained, low, high, rope.flag("truncate", True))
        return cls(theta, scaling, _ratio(rope, "attention_factor", _yarn_magnitude(rope, factor)))


_TYPES = ("default", "linear", "llama3", "yarn")
_SHARED_WITH_CONFIG = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
_PARAMETERS = {
    *_SHARED_WITH_CONFIG,
    *("rope_type", "factor", "low_freq_factor", "high_freq_factor"),
    *("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    "finetuned",  # a note in the first YaRN checkpoints, with no effect on a fixed factor
}


def _gather_parameters(config: Fields) -> Fields:
    """Every RoPE parameter in one table. Where two spellings disagree, neither is trusted."""
    gathered: dict[str, Any] = {}
    for spelling in ("rope_parameters", "rope_scaling"):
        table = dict(config.table(spelling))
        older_type = table.pop("type", None)
        table["rope_type"] = table.get("rope_type") or older_type
        for key, value in table.items():
            if value is not None and gathered.setdefault(key, value) != value:
                raise CorewiseError(
                    f"{config.source}: rope_parameters and rope_scaling disagree on {quote(key)}. "
                    "Keep only one of them."
                )
    outer = {key: config.get(key) for key in _SHARED_WITH_CONFIG if key in config}
    if "original_max_position_embeddings" in outer:  # the one key whose outer value wins in transformers
        gathered.pop("original_max_position_embeddings", None)
    return Fields(outer | gathered, config.source)


def _ratio(rope: Fields, key: str, default: float | None = None) -> float:
    return rope.number(key, default, low=1e-3, high=1e6)


def _yarn_magnitude(rope: Fields, factor: float) -> float:
    def gain(weight: float) -> float:
        return 0.1 * weight * math.log(max(factor, 1)) + 1

    rotary, overall = (rope.number(key, 0.0, low=0, high=1e3) for key in ("mscale", "mscale_all_dim"))
    return gain(rotary) / gain(overall) if rotary and overall else gain(1)
