"""Finds the fewest layers that must stay in float for a target to hold."""

from collections.abc import Callable


def fewest(holds: Callable[[int], bool], most: int) -> int | None:
    """The least count from 1 to `most` that holds, if greater ones do too. None if none that was tried does.

    A trial is a run over all held-out images, so counts double until one holds, and then the gap is halved.
    """
    failed, count = 0, 1
    while failed < most and not holds(count):
        failed, count = count, min(2 * count, most)
    if failed == most:
        return None
    while count - failed > 1:
        middle = (failed + count) // 2
        failed, count = (failed, middle) if holds(middle) else (middle, count)
    return count
