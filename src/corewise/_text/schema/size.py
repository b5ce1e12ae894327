"""The limit on the work of compiling a schema."""

from corewise._text.errors import SchemaSizeError

MAX_PARTS = 200_000
PATTERN_PARTS = 20  # compiling a pattern takes as long as expanding so many properties


class SizeLimit:
    """Counts parts: about one for each property, item or alternative. A request's tools share one."""

    def __init__(self, parts: float = MAX_PARTS, parent: "SizeLimit | None" = None) -> None:
        self.left, self._parent = parts, parent

    def add(self, parts: float) -> None:
        if parts > self.left:
            raise SchemaSizeError(
                f"json_schema comes to over {MAX_PARTS:,} parts once its allOf, anyOf, oneOf, patterns and "
                "ranges are multiplied out. Simplify it."
            )
        self.left -= parts
        if self._parent:
            self._parent.left -= parts

    def share(self, at_least: float = 0) -> "SizeLimit":
        """For an attempt that may fail. It gets half of what is left, so that later ones are not starved."""
        return SizeLimit(max(self.left / 2, at_least), self)
