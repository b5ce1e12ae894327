"""What steps cost on this machine right now, learnt from the steps themselves."""

import math
from bisect import bisect_left
from collections.abc import Sequence

from corewise._engine.scheduler import TokenBudget

_TOKENS_PER_READ = 8
"""Until it is measured: about this many tokens' arithmetic takes as long as one read of the weights."""

_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)

_GAP_STEPS = 4
"""How many decode steps a running stream may be kept waiting by a chunk of somebody's prompt."""


class DecodeCostModel:
    """The time of a decode step by its token count, as a level times a shape.

    A machine's speed drifts far more than the shape does. So the level follows every step, and the shape
    learns only where a step's size differs from that of the step just before.
    """

    def __init__(self) -> None:
        self._level: float | None = None
        self._shape = [1.0] * (len(_SIZES) + 1)
        self._last_size = 0

    @property
    def is_measured(self) -> bool:
        return self._level is not None

    def seconds(self, tokens: int) -> float:
        guess = math.hypot(1, tokens / _TOKENS_PER_READ)  # flat while memory sets the pace, then linear
        return (self._level or 1.0) * guess * self._shape[bisect_left(_SIZES, tokens)]

    def observe(self, tokens: int, seconds: float) -> None:
        size, surprise = bisect_left(_SIZES, tokens), seconds / self.seconds(tokens)
        if self._level is None:
            self._level = surprise
        else:
            error = min(max(math.log(surprise), -0.7), 0.4)  # a stall says little about the next step
            reshapes = size not in (0, self._last_size)
            self._level *= math.exp(error * (0.15 if reshapes else 0.4))
            self._shape[size] *= math.exp(error * 0.25 * reshapes)
        self._last_size = size


class PrefillChunker:
    """Sizes prompt chunks so that streams keep flowing beside them."""

    def __init__(
        self, decode: DecodeCostModel, attention_breakeven_len: float, windows: Sequence[int | None]
    ) -> None:
        self._decode = decode
        self._unpaced = TokenBudget(math.inf, attention_breakeven_len, tuple(windows))
        self._token_s: float | None = None

    def token_budget(self, decoding: int) -> TokenBudget:
        if self._token_s is None or not self._decode.is_measured:
            return self._unpaced._replace(tokens=_GAP_STEPS * _TOKENS_PER_READ)
        return self._unpaced._replace(tokens=_GAP_STEPS * self._decode.seconds(decoding) / self._token_s)

    def observe(self, chunks: list[tuple[int, int]], seconds: float) -> None:
        """`chunks` are the position and length of each span of a step that held prompt tokens."""
        work = sum(length * self._unpaced.weight(position + length // 2) for position, length in chunks)
        # Any step reads the weights, so a tiny chunk counts as the tokens that it could have had for free.
        measured = seconds / max(work, _TOKENS_PER_READ)
        self._token_s = measured if self._token_s is None else math.sqrt(self._token_s * measured)
