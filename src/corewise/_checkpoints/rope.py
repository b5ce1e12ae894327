"""Rotary position embeddings: a config's parameters, and the frequencies that they stand for.

Positions multiply any error in a frequency, so the arithmetic is float32 and rounds where transformers
does. That is why `a / x` is sometimes spelled `1 / x * a`.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from corewise._checks import ConfigReader, quote
from corewise._errors import CorewiseError

MAX_POSITIONS = 2**30

Floats = NDArray[np.floating[Any]]


@dataclass(frozen=True)
class LinearScaling:
    """Position interpolation: every frequency is divided by `factor`."""

    factor: float

    def frequencies(self, periods: Floats, theta: float, length: int) -> Floats:
        return 1 / periods / self.factor


@dataclass(frozen=True)
class Llama3Scaling:
    """Divides by `factor` the frequencies that make fewer than `low_rotations` in the trained context.

    Those that make more than `high_rotations` are kept, and the ones between are blended.
    """

    factor: float
    trained_positions: int
    low_rotations: float
    high_rotations: float

    def frequencies(self, periods: Floats, theta: float, length: int) -> Floats:
        plain = 1 / periods
        wavelengths = 1 / plain * math.tau
        rotations = 1 / wavelengths * self.trained_positions
        kept = np.clip((rotations - self.low_rotations) / (self.high_rotations - self.low_rotations), 0, 1)
        return (1 - kept) * plain / self.factor + kept * plain


@dataclass(frozen=True)
class YarnScaling:
    """As `Llama3Scaling`, but the ramp is linear in a pair's index, between whole indices if `truncate`."""

    factor: float
    trained_positions: int
    low_rotations: float
    high_rotations: float
    truncate: bool

    def frequencies(self, periods: Floats, theta: float, length: int) -> Floats:
        pairs = len(periods)
        first, last = (
            pairs * math.log(self.trained_positions / (rotations * math.tau)) / math.log(theta)
            for rotations in (self.high_rotations, self.low_rotations)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        ramp = (np.arange(pairs, dtype=np.float32) - first) / (last - first or 0.001)
        kept = 1 - np.clip(ramp, 0, 1)
        blend: Floats = 1 / (self.factor * periods) * (1 - kept) + 1 / periods * kept
        return blend


@dataclass(frozen=True)
class DynamicNtkScaling:
    """Dynamic NTK: raises theta as far as a sequence longer than the trained context needs.

    Every change of theta makes all cached keys stale, so the length is rounded up to a doubling of the
    trained context, and at most to `factor` times it.
    """

    factor: float
    trained_positions: int

    @property
    def thresholds(self) -> tuple[int, ...]:
        doublings = math.ceil(math.log2(max(self.factor, 1)))
        return tuple(self.trained_positions << doubling for doubling in range(doublings))

    def frequencies(self, periods: Floats, theta: float, length: int) -> Floats:
        dim, stretch = 2 * len(periods), min(2 ** bisect_left(self.thresholds, length), max(self.factor, 1))
        growth = (self.factor * stretch - (self.factor - 1)) ** (dim / max(dim - 2, 1))
        return 1 / _periods(theta * growth, dim)


@dataclass(frozen=True)
class FactorScaling:
    """Divides each frequency by its own factor, as a GGUF's `rope_freqs` does."""

    factors: tuple[float, ...]

    def frequencies(self, periods: Floats, theta: float, length: int) -> Floats:
        return 1 / (np.array(self.factors, np.float32) * periods)


@dataclass(frozen=True)
class ProportionalScaling:
    """p-RoPE: only the first `pairs`, the fastest, rotate. Their frequencies are divided by `factor`."""

    pairs: int
    factor: float = 1.0

    def frequencies(self, periods: Floats, theta: float, length: int) -> Floats:
        return 1 / periods[: self.pairs] / self.factor


@dataclass(frozen=True)
class LongRopeScaling:
    """One set of factors for sequences within the trained context, and another for longer ones."""

    short: FactorScaling
    long: FactorScaling
    trained_positions: int

    @property
    def thresholds(self) -> tuple[int, ...]:
        return () if self.short == self.long else (self.trained_positions,)

    def frequencies(self, periods: Floats, theta: float, length: int) -> Floats:
        factors = self.long if length > self.trained_positions else self.short
        return factors.frequencies(periods, theta, length)


@dataclass(frozen=True)
class Rope:
    """At position p, pair i rotates by `p * frequencies[i]`, with cos and sin scaled by `magnitude`."""

    theta: float = 10_000.0
    scaling: (
        LinearScaling
        | Llama3Scaling
        | YarnScaling
        | DynamicNtkScaling
        | FactorScaling
        | ProportionalScaling
        | LongRopeScaling
        | None
    ) = None
    magnitude: float = 1.0

    @property
    def thresholds(self) -> tuple[int, ...]:
        """The sequence lengths past which the frequencies change, in rising order."""
        return (
            self.scaling.thresholds if isinstance(self.scaling, DynamicNtkScaling | LongRopeScaling) else ()
        )

    def frequencies(self, dim: int, length: int = 0) -> NDArray[np.float32]:
        """Radians per position of each pair that rotates, for a sequence of `length` tokens."""
        periods = _periods(self.theta, dim)
        frequencies = self.scaling.frequencies(periods, self.theta, length) if self.scaling else 1 / periods
        return frequencies.astype(np.float32)

    @classmethod
    def parse(cls, config: ConfigReader, dim: int) -> Self:
        """For `dim` rotary channels, from config.json in the spelling of any version of transformers."""
        rope = _gather_parameters(config)
        theta, kind = rope.number("rope_theta", 10_000.0, low=2, high=1e15), _kind(rope)
        max_positions = config.integer("max_position_embeddings", high=MAX_POSITIONS)
        trained = rope.integer("original_max_position_embeddings", max_positions, low=2, high=MAX_POSITIONS)
        match kind:
            case "linear":
                return cls(theta, LinearScaling(_positive(rope, "factor")))
            case "dynamic":
                return cls(theta, DynamicNtkScaling(_positive(rope, "factor"), max_positions))
            case "llama3":
                return cls(theta, _llama3(rope, trained))
            case "yarn":
                yarn = _yarn(rope, _positive(rope, "factor", max_positions / trained), trained)
                return cls(theta, yarn, _yarn_magnitude(rope, yarn.factor))
            case "longrope":
                short, long = (_factors(rope, f"{reach}_factor", dim) for reach in ("short", "long"))
                gain = math.sqrt(
                    1 + math.log(max(_positive(rope, "factor", max_positions / trained), 1), trained)
                )
                return cls(
                    theta, LongRopeScaling(short, long, trained), _positive(rope, "attention_factor", gain)
                )
            case "proportional":
                return cls(theta, _proportional(rope, dim))
            case "factors":
                return cls(theta, _gguf_factors(rope, dim), _positive(rope, "attention_factor", 1.0))
        return cls(theta)


def rotary_dim(config: ConfigReader, head_dim: int) -> int:
    """How many of a head's channels RoPE pairs up. Proportional RoPE pairs all, and rotates only some."""
    rope = _gather_parameters(config)
    return head_dim if rope.get("rope_type") == "proportional" else int(head_dim * _rotary_share(rope))


def score_gain(config: ConfigReader) -> float:
    """Latent attention applies YaRN's gain to whole scores, and not only to the channels that rotate."""
    rope = _gather_parameters(config)
    mscale = rope.number("mscale_all_dim", 0.0, low=0, high=1e3)
    return yarn_gain(_positive(rope, "factor"), mscale) ** 2 if mscale and _kind(rope) != "default" else 1.0


def extended_context(config: ConfigReader, max_positions: int) -> int:
    """Dynamic scaling and YaRN reach `factor` times the trained context, which configs often leave unsaid."""
    rope = _gather_parameters(config)
    if rope.get("rope_type") not in ("dynamic", "yarn") or "factor" not in rope:
        return max_positions
    trained = rope.integer("original_max_position_embeddings", max_positions, high=MAX_POSITIONS)
    reach = _positive(rope, "factor") * (trained if rope.get("rope_type") == "yarn" else max_positions)
    return min(max(max_positions, int(reach)), MAX_POSITIONS)


_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional", "factors")
_UNROTATED = 1e30
"""The factor by which a GGUF marks a pair that does not rotate."""
_SHARED_WITH_CONFIG = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
_PARAMETERS = {
    *_SHARED_WITH_CONFIG,
    *("rope_type", "factor", "low_freq_factor", "high_freq_factor", "short_factor", "long_factor", "factors"),
    *("attention_factor", "attn_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    "finetuned",  # a note in the first YaRN checkpoints, with no effect on a fixed factor
    *("mrope_section", "mrope_interleaved"),  # M-RoPE, whose three positions are all the same for text
}


def _periods(theta: float, dim: int) -> Floats:
    """The inverse frequencies `theta ** (2i / dim)`, before any scaling."""
    exponents = np.arange(0, dim, 2, dtype=np.float32) / dim
    # A float64 power, rounded once, has the same bits on every CPU; vectorised float32 ones differ.
    periods: Floats = np.power(np.float32(min(theta, 1e30)), exponents, dtype=np.float64).astype(np.float32)
    return periods


def _gather_parameters(config: ConfigReader) -> ConfigReader:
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
    return ConfigReader(outer | gathered, config.source, spellings=config.spellings)


def _kind(rope: ConfigReader) -> str:
    kind = rope.text("rope_type", "default")
    if kind in ("su", "yarn") and "long_factor" in rope:  # LongRoPE's earlier names
        kind = "longrope"
    if kind not in _TYPES:
        raise CorewiseError(
            f"{rope.source}: the RoPE type {quote(kind)} is not supported. "
            f"Choose a model with one of: {', '.join(_TYPES)}."
        )
    if "attn_factor" in rope and kind != "yarn":
        raise rope.unsupported("attn_factor", "its use with any type but yarn")
    if unknown := sorted(key for key in rope.members if key not in _PARAMETERS):
        raise CorewiseError(
            f"{rope.source}: the RoPE parameter {quote(unknown[0])} is not supported. Choose another model."
        )
    if "rope_type" not in rope and any(key in rope for key in ("factor", "factors", "long_factor")):
        raise rope.invalid("rope_type", "given along with a factor")
    return kind


def _llama3(rope: ConfigReader, trained: int) -> Llama3Scaling:
    low, high = _positive(rope, "low_freq_factor"), _positive(rope, "high_freq_factor")
    if high <= low:
        raise rope.invalid("high_freq_factor", "above low_freq_factor")
    return Llama3Scaling(_positive(rope, "factor"), trained, low, high)


def _yarn(rope: ConfigReader, factor: float, trained: int) -> YarnScaling:
    low, high = _positive(rope, "beta_slow", 1.0), _positive(rope, "beta_fast", 32.0)
    if high < low:
        raise rope.invalid("beta_fast", "at least beta_slow")
    return YarnScaling(factor, trained, low, high, rope.flag("truncate", True))


def _positive(rope: ConfigReader, key: str, default: float | None = None) -> float:
    return rope.number(key, default, low=1e-3, high=1e6)


def _factors(rope: ConfigReader, key: str, dim: int) -> FactorScaling:
    return FactorScaling(rope.numbers(key, dim // 2, low=1e-3, high=1e6))


def _gguf_factors(rope: ConfigReader, dim: int) -> FactorScaling | ProportionalScaling:
    factors = rope.numbers("factors", dim // 2, low=1e-3, high=2 * _UNROTATED)
    rotating = [factor for factor in factors if factor < _UNROTATED / 2]
    if len(rotating) < len(factors) and len(set(rotating)) == 1 and factors[: len(rotating)] == (*rotating,):
        return ProportionalScaling(len(rotating), factors[0])
    return _factors(rope, "factors", dim)


def _rotary_share(rope: ConfigReader) -> float:
    return rope.number("partial_rotary_factor", 1.0, low=0, high=1)


def _proportional(rope: ConfigReader, dim: int) -> ProportionalScaling:
    if not (pairs := int(_rotary_share(rope) * dim // 2)):
        raise rope.invalid("partial_rotary_factor", f"large enough to rotate two of the {dim} channels")
    return ProportionalScaling(pairs, _positive(rope, "factor", 1.0))


def yarn_gain(factor: float, mscale: float = 1) -> float:
    """YaRN's own correction of attention's temperature."""
    return 0.1 * mscale * math.log(max(factor, 1)) + 1


def _yarn_magnitude(rope: ConfigReader, factor: float) -> float:
    """transformers' `attention_factor` replaces the gain. `attn_factor`, from YaRN's own code, scales it."""
    rotary, overall = (rope.number(key, 0.0, low=0, high=1e3) for key in ("mscale", "mscale_all_dim"))
    gain = yarn_gain(factor, rotary) / yarn_gain(factor, overall) if rotary and overall else yarn_gain(factor)
    return _positive(rope, "attention_factor", gain * _positive(rope, "attn_factor", 1.0))
