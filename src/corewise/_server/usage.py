"""What a request's samples came to, for its client and for the log."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from corewise._engine import Piece


class TokenUsage(NamedTuple):
    """In tokens."""

    prompt: int
    cached: int
    generated: int
    reasoning: int

    @classmethod
    def of(cls, ends: Sequence[Piece]) -> Self:
        """A prompt counts once, however many samples share it."""
        samples = [end.stats for end in ends if end.stats]
        prompts = [end.stats for end in ends if end.stats and not end.index]
        return cls(
            sum(stats.prompt_tokens for stats in prompts),
            sum(stats.cached_tokens for stats in prompts),
            sum(stats.generated_tokens for stats in samples),
            sum(stats.reasoning_tokens for stats in samples),
        )


def log_details(ends: Sequence[Piece]) -> dict[str, object]:
    if not ends:
        return {}
    usage = TokenUsage.of(ends)
    ttfts_s = [end.stats.ttft_s for end in ends if end.stats and end.stats.ttft_s is not None]
    return {
        "prompt_tokens": usage.prompt,
        "cached_tokens": usage.cached,
        "generated_tokens": usage.generated,
        "ttft_s": f"{min(ttfts_s):.3f}" if ttfts_s else None,
        "finish": ",".join(sorted({str(end.finish_reason) for end in ends})),
    }
