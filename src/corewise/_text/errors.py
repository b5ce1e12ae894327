"""Errors that this package recovers from in ways of their own. To a caller each is a `CorewiseError`."""

from corewise._errors import CorewiseError


class RenderLimitError(CorewiseError):
    """A template ran out of time or memory, as it would on any other arrangement of the same chat."""


class SchemaSizeError(CorewiseError):
    """A schema is too much work to compile."""


class UnsatisfiableError(CorewiseError):
    """The schema at the JSON pointer `where` has no finite value."""

    def __init__(self, message: str, where: str = "#") -> None:
        super().__init__(message)
        self.where = where
