"""Taint tracking for prompts: a string that knows which of its characters are trusted.

The template's literals are trusted, and may spell control tokens. A plain `str` is not, so whatever comes
from a request, or through an operation that is not traced, can only be text.
"""

from collections.abc import Iterable
from typing import SupportsIndex

UNTRUSTED = "\0"

plain = str.__str__
"""Any string as an exact `str`, of which nothing is trusted."""


class Traced(str):
    """Compares, hashes and prints as its text, so a template does with it just what it would with that."""

    __slots__ = ("_shadow",)  # the underscore hides it from templates
    _shadow: str

    def __str__(self) -> str:
        return self  # Jinja calls str() on all that it outputs

    def __getitem__(self, key: SupportsIndex | slice) -> str:
        return with_shadow(super().__getitem__(key), shadow_of(self)[key])

    def lstrip(self, chars: str | None = None, /) -> str:
        return self[len(self) - len(super().lstrip(chars)) :]

    def rstrip(self, chars: str | None = None, /) -> str:
        return self[: len(super().rstrip(chars))]

    def strip(self, chars: str | None = None, /) -> str:
        return self.lstrip(chars).rstrip(chars)

    def split(self, sep: str | None = None, maxsplit: SupportsIndex = -1) -> list[str]:
        return self._located(super().split(sep, maxsplit), sep)

    def rsplit(self, sep: str | None = None, maxsplit: SupportsIndex = -1) -> list[str]:
        return self._located(super().rsplit(sep, maxsplit), sep)

    def replace(self, old: str, new: str, /, count: SupportsIndex = -1) -> str:
        return join(self.split(old, count), new) if old else super().replace(old, new, count)

    def _located(self, pieces: list[str], separator: str | None) -> list[str]:
        located, start = [], 0
        for piece in pieces:
            start = start if separator else self.index(piece, start)
            located.append(self[start : start + len(piece)])
            start += len(piece) + len(separator or "")
        return located


def with_shadow(text: str, shadow: str, kind: type[Traced] = Traced) -> Traced:
    traced = kind(plain(text))
    traced._shadow = plain(shadow)
    return traced


def trusted(text: str) -> Traced:
    return with_shadow(text, text)


def is_traced(value: object) -> bool:
    return isinstance(value, Traced) and hasattr(value, "_shadow")  # Jinja also makes instances of its own


def shadow_of(text: str) -> str:
    """`text` with `UNTRUSTED` in place of each character that is not trusted."""
    return getattr(text, "_shadow", None) or UNTRUSTED * len(text)


def join(pieces: Iterable[str], separator: str = "") -> str:
    pieces = list(pieces)
    text = str.join(separator, pieces)
    if not any(map(is_traced, (separator, *pieces))):
        return plain(text)
    return with_shadow(text, shadow_of(separator).join(map(shadow_of, pieces)))
