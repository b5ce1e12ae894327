"""Running tokens through a loaded model for their logits."""

from collections.abc import Sequence

from corewise._api import LLM, Stream
from corewise._api.submission import ScoringPass
from corewise._errors import EngineError
from corewise._progress import progress


def run_passes(llm: LLM, passes: Sequence[ScoringPass], costs: Sequence[int], description: str) -> int:
    """Returns how many tokens were computed. The bar advances by each pass's cost."""
    computed = 0
    with (
        progress(description, sum(costs)) as advance,
        Stream(llm._open().prepare_passes(llm, passes)) as stream,
    ):
        for _ in passes:
            place, piece = stream._receive()
            if piece.finish_reason == "cancelled" or not piece.stats:
                raise EngineError("The LLM was closed while it was being evaluated.")
            computed += piece.stats.prompt_tokens - piece.stats.cached_tokens
            advance(costs[place])
    return computed
