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

    def frequencies(self, periods: Floats, theta: float, context: int) -> Floats:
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

    def frequencies(self, periods: Floats, theta: float, context: int) -> Floats:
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

    def frequencies(self, periods: Floats, theta: float, context: int) -> Floats:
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
class Dynamic:
    """Raises theta as far as a context longer than the trained one needs."""

    factor: float
    trained_positions: int

    def frequencies(self, periods: Floats, theta: float, context: int) -> Floats:
        dim, stretch = 2 * len(periods), max(context / self.trained_positions, 1)
        growth = (self.factor * stretch - (self.factor - 1)) ** (dim / max(dim - 2, 1))
        return 1 / _periods(theta * growth, dim)


@dataclass(frozen=True)
class Factors:
    """Each pair is slowed by a factor of its own. LongRoPE has others for a context past the trained one."""

    short: tuple[float, ...]
    long: tuple[float, ...]
    trained_positions: int

    def frequencies(self, periods: Floats, theta: float, context: int) -> Floats:
        factors = self.long if context > self.trained_positions else self.short
        return 1 / (np.array(factors, np.float32) * periods)


@dataclass(frozen=True)
class Rope:
    """At position p, pair i turns by `p * frequencies[i]`, with cos and sin multiplied by `magnitude`."""

    theta: float = 10_000.0
    scaling: Linear | Llama3 | Yarn | Dynamic | Factors | None = None
    magnitude: float = 1.0

    def frequencies(self, dim: int, context: int = 0) -> NDArray[np.float32]:
        """Radians per position, float32 [dim // 2], for sequences of up to `context` tokens."""
        periods = _periods(self.theta, dim)
        frequencies = self.scaling.frequencies(periods, self.theta, context) if self.scaling else 1 / periods
        return frequencies.astype(np.float32)

    @classmethod
    def parse(cls, config: Fields, dim: int) -> Self:
        """For `dim` turning channels, from config.json in the spelling of any version of transformers."""
        rope = _gather_parameters(config)
        theta, kind = rope.number("rope_theta", 10_000.0, low=2, high=1e15), _kind(rope)
        stated = config.integer("max_position_embeddings", high=MAX_POSITIONS)
        trained = rope.integer("original_max_position_embeddings", stated, low=2, high=MAX_POSITIONS)
        match kind:
            case "linear":
                return cls(theta, Linear(_ratio(rope, "factor")))
            case "dynamic":
                return cls(theta, Dynamic(_ratio(rope, "factor"), stated))
            case "llama3":
                return cls(theta, _llama3(rope, trained))
            case "yarn":
                yarn = _yarn(rope, _ratio(rope, "factor", stated / trained), trained)
                return cls(theta, yarn, _ratio(rope, "attention_factor", _yarn_magnitude(rope, yarn.factor)))
            case "longrope":
                short, long = (_ratios(rope, f"{reach}_factor", dim // 2) for reach in ("short", "long"))
                gain = math.sqrt(1 + math.log(max(_ratio(rope, "factor", stated / trained), 1), trained))
                return cls(theta, Factors(short, long, trained), _ratio(rope, "attention_factor", gain))
            case "factors":
                factors = _ratios(rope, "factors", dim // 2)
                return cls(theta, Factors(factors, factors, trained), _ratio(rope, "attention_factor", 1.0))
        return cls(theta)


def rotary_dim(config: Fields, head_dim: int) -> int:
    """How many of a head's channels turn."""
    return int(head_dim * _gather_parameters(config).number("partial_rotary_factor", 1.0, low=0, high=1))


def extended_context(config: Fields, stated: int) -> int:
    """Dynamic scaling and YaRN reach `factor` times the trained context, which configs often leave unsaid."""
    rope = _gather_parameters(config)
    if rope.get("rope_type") not in ("dynamic", "yarn") or "factor" not in rope:
        return stated
    trained = rope.integer("original_max_position_embeddings", stated, high=MAX_POSITIONS)
    reach = _ratio(rope, "factor") * (trained if rope.get("rope_type") == "yarn" else stated)
    return min(max(stated, int(reach)), MAX_POSITIONS)


_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope", "factors")
_SHARED_WITH_CONFIG = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
_PARAMETERS = {
    *_SHARED_WITH_CONFIG,
    *("rope_type", "factor", "low_freq_factor", "high_freq_factor", "short_factor", "long_factor", "factors"),
    *("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    "finetuned",  # a note in the first YaRN checkpoints, with no effect on a fixed factor
}


def _periods(theta: float, dim: int) -> Floats:
    """Positions per radian, before any scaling."""
    exponents = np.arange(0, dim, 2, dtype=np.float32) / dim
    # A float64 power, rounded once, has the same bits on every CPU; vectorised float32 ones differ.
    periods: Floats = np.power(np.float32(min(theta, 1e30)), exponents, dtype=np.float64).astype(np.float32)
    return periods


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
    return Fields(outer | gathered, config.source, spellings=config.spellings)


def _kind(rope: Fields) -> str:
    kind = rope.text("rope_type", "default")
    if kind in ("su", "yarn") and "long_factor" in rope:  # LongRoPE's earlier names
        kind = "longrope"
    if kind not in _TYPES:
        raise CorewiseError(
            f"{rope.source}: the RoPE type {quote(kind)} is not supported. "
            f"Choose a model with one of: {', '.join(_TYPES)}."
        )
    if unknown := sorted(key for key in rope.members if key not in _PARAMETERS):
        raise CorewiseError(
            f"{rope.source}: the RoPE parameter {quote(unknown[0])} is not supported. Choose another model."
        )
    if "rope_type" not in rope and any(key in rope for key in ("factor", "factors", "long_factor")):
        raise rope.invalid("rope_type", "given along with a factor")
    return kind


def _llama3(rope: Fields, trained: int) -> Llama3:
    low, high = _ratio(rope, "low_freq_factor"), _ratio(rope, "high_freq_factor")
    if high <= low:
        raise rope.invalid("high_freq_factor", "above low_freq_factor")
    return Llama3(_ratio(rope, "factor"), trained, low, high)


def _yarn(rope: Fields, factor: float, trained: int) -> Yarn:
    low, high = _ratio(rope, "beta_slow", 1.0), _ratio(rope, "beta_fast", 32.0)
    if high < low:
        raise rope.invalid("beta_fast", "at least beta_slow")
    return Yarn(factor, trained, low, high, rope.flag("truncate", True))


def _ratio(rope: Fields, key: str, default: float | None = None) -> float:
    return rope.number(key, default, low=1e-3, high=1e6)


def _ratios(rope: Fields, key: str, count: int) -> tuple[float, ...]:
    return rope.numbers(key, count, low=1e-3, high=1e6)


def _yarn_magnitude(rope: Fields, factor: float) -> float:
    def gain(weight: float) -> float:
        return 0.1 * weight * math.log(max(factor, 1)) + 1

    rotary, overall = (rope.number(key, 0.0, low=0, high=1e3) for key in ("mscale", "mscale_all_dim"))
    return gain(rotary) / gain(overall) if rotary and overall else gain(1)
