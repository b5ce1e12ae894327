"""Taint tracking for prompts, so that only the chat template can write control tokens.

The template's literals are trusted, and may spell control tokens. A plain `str` is not, so whatever comes
from a request, or through an operation that is not traced, can only be text.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from os.path import commonprefix
from typing import SupportsIndex

UNTRUSTED = "\0"

plain = str.__str__
"""Converts any string to an exact `str`, which drops its trust."""


class Traced(str):
    """A string with a shadow that marks its trusted characters. To a template it is an ordinary `str`."""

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
        """The pieces of a split, each with its part of the shadow."""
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


# Many control tokens are not flagged special: Qwen's <tool_call> and <think>, DeepSeek's <｜User｜>. Their
# brackets tell them from added tokens that are ordinary text, such as runs of spaces. Gemma adds HTML too.
_BRACKETED = re.compile(r"<.+>|\[.+\]")
_HTML_TAG = re.compile(
    "</?(a|b|blockquote|body|br|caption|code|div|em|footer|h[1-6]|html|i|iframe|img|li|ol|p|s|span|strong"
    "|sub|sup|table|tbody|td|tfoot|th|thead|tr|u|ul)>"
)
_CLOSING_BRACKET = re.compile("[>\ufe65\uff1e\\]\ufe48\uff3d]")  # with those that NFKC maps to them


def is_marker(token: str) -> bool:
    """Whether an added token is a control token even if it is not flagged special."""
    return bool(_BRACKETED.fullmatch(token)) and not _HTML_TAG.fullmatch(token)


class ControlTokenGuard:
    """Keeps untrusted text from being encoded as a control token.

    `tokenizers` matches added tokens wherever they occur, but never across two calls. So a token's name with
    any untrusted character is split in two, and the parts are encoded separately.
    """

    def __init__(self, names: Mapping[int, str], unknown_ids: Iterable[int]) -> None:
        self._names = names
        self._unknown_ids = frozenset(unknown_ids)  # any text may need these
        self._pattern = re.compile(f"(?=({_trie_regex(sorted(set(names.values())))}))" if names else "(?!)")

    def cuts(self, text: str, shadow: str) -> Iterator[list[int]]:
        """Sets of offsets at which to split `text`: a minimal one, then a larger one to fall back on."""
        spans = (match.span(1) for match in self._pattern.finditer(text))
        cuts = {_split_point(text, shadow, a, b) for a, b in spans if shadow[a:b] != text[a:b]}
        yield sorted(cuts)
        # A normalizer can make a name of other characters, such as full-width ones.
        brackets = (match.start() for match in _CLOSING_BRACKET.finditer(text, 1))
        yield sorted(cuts.union(place for place in brackets if shadow[place] == UNTRUSTED))

    def first_forged(self, ids: Iterable[int], shadow: str) -> str | None:
        """The name of the first control token in `ids` that the trusted text does not account for."""
        start = 0
        for token_id in ids:
            if token_id in self._names and token_id not in self._unknown_ids:
                name = self._names[token_id]
                if (start := shadow.find(name, start)) < 0:
                    return name
                start += len(name)
        return None


def _split_point(text: str, shadow: str, start: int, end: int) -> int:
    """At the end of a word if possible. Pre-tokenizers cut there anyway, so the text keeps its usual ids."""
    places = [place for place in range(start + 1, end) if UNTRUSTED in shadow[place - 1 : place + 1]]
    word_ends = [place for place in places if text[place - 1].isalnum() and not text[place].isalnum()]
    return (word_ends or places or [end])[0]


def _trie_regex(names: list[str]) -> str:
    """A regex for sorted names, as a trie: some vocabularies have thousands, which all begin alike."""
    prefix = commonprefix(names)  # noqa: RUF071
    endings = [name[len(prefix) :] for name in names if name != prefix]
    if not endings:
        return re.escape(prefix)
    branches = (_trie_regex(list(group)) for _, group in groupby(endings, lambda ending: ending[0]))
    return f"{re.escape(prefix)}(?:{'|'.join(branches)}){'?' * (prefix in names)}"
