"""The fields of a request that have no effect. Every response names them, and the log names each once."""

from collections.abc import Iterable, Iterator
from urllib.parse import quote

HEADER = "x-ignored-fields"
MAX_HEADER_BYTES = 2000
"""nginx refuses a response with over 4 KiB of headers."""
_MAX_NAME_CHARACTERS = 100
_MORE = "..."
_REMEMBERED = 1000


class IgnoredFields:
    """The names are a client's text, so they are percent-encoded, and only so many are kept."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._size_bytes = 0

    def add(self, name: str) -> None:
        name = name[:_MAX_NAME_CHARACTERS]
        if name in self._names or self._is_full:
            return
        encoded = quote(name, safe="[]", errors="replace") or '""'  # a header cannot end in a space
        self._size_bytes += len(encoded) + len(", ")
        self._names[name] = _MORE if self._is_full else encoded

    def update(self, names: Iterable[str]) -> None:
        for name in names:
            self.add(name)
            if self._is_full:
                return

    def include(self, other: "IgnoredFields") -> None:
        self.update(other._names)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names.values())

    def headers(self) -> list[tuple[bytes, bytes]]:
        return [(HEADER.encode(), ", ".join(self).encode())] if self._names else []

    @property
    def _is_full(self) -> bool:
        return self._size_bytes > MAX_HEADER_BYTES


class LoggedFields:
    """The names that the log has had. The oldest are forgotten, since clients can make up any number."""

    def __init__(self) -> None:
        self._names: dict[str, None] = {}

    def new(self, names: Iterable[str]) -> list[str]:
        new = [name for name in names if name not in self._names]
        self._names |= dict.fromkeys(new)
        while len(self._names) > _REMEMBERED:
            del self._names[next(iter(self._names))]
        return new
