"""The limit on the work of compiling a schema."""

from corewise._errors import CorewiseError

MAX_PARTS = 200_000
PATTERN_PARTS = 20  # compiling a pattern takes as long as expanding so many properties


class SizeLimit:
    """Counts parts: about one for each property, item or alternative. A request's tools share one."""

    def __init__(self) -> None:
        self._parts = 0.0

    def add(self, parts: float) -> None:
        self._parts += parts
        if self._parts > MAX_PARTS:
            raise CorewiseError(
                f"json_schema comes to over {MAX_PARTS:,} parts once its allOf, anyOf, oneOf, patterns and "
                "ranges are multiplied out. Simplify it."
            )
