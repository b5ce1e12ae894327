"""Model quality: perplexity and KL divergence on text, and tasks through lm-evaluation-harness.

`harness` and `tasks` import lm-eval, which is an extra.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from corewise._errors import CorewiseError


@contextmanager
def needing_lm_eval() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise CorewiseError(
            f"Tasks need lm-eval ({error}). Run `pip install '.[eval]'` in a clone of corewise."
        ) from None
