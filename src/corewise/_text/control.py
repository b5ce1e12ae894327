"""Control tokens, and where a prompt must be cut so that its untrusted text cannot spell one."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from os.path import commonprefix

from corewise._text.traced import UNTRUSTED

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


class ControlNames:
    """The library matches added tokens wherever they occur, but never across two texts.

    So a name that has any untrusted character is cut in two, and the parts are encoded apart.
    """

    def __init__(self, names: Mapping[int, str], unknown_ids: Iterable[int]) -> None:
        self._names = names
        self._unknown_ids = frozenset(unknown_ids)  # any text may need these
        self._pattern = re.compile(f"(?=({_longest_of(sorted(set(names.values())))}))" if names else "(?!)")

    def cuts(self, text: str, shadow: str) -> Iterator[list[int]]:
        """Places at which to cut `text`: first the fewest, and then more, in case those do not do."""
        spans = (match.span(1) for match in self._pattern.finditer(text))
        cuts = {_cut_within(text, shadow, a, b) for a, b in spans if shadow[a:b] != text[a:b]}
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


def _cut_within(text: str, shadow: str, start: int, end: int) -> int:
    """At the end of a word if possible. Pre-tokenizers cut there anyway, so the text keeps its usual ids."""
    places = [place for place in range(start + 1, end) if UNTRUSTED in shadow[place - 1 : place + 1]]
    word_ends = [place for place in places if text[place - 1].isalnum() and not text[place].isalnum()]
    return (word_ends or places or [end])[0]


def _longest_of(names: list[str]) -> str:
    """A regex for sorted names, as a trie: some vocabularies have thousands, which all begin alike."""
    prefix = commonprefix(names)  # noqa: RUF071
    endings = [name[len(prefix) :] for name in names if name != prefix]
    if not endings:
        return re.escape(prefix)
    branches = (_longest_of(list(group)) for _, group in groupby(endings, lambda ending: ending[0]))
    return f"{re.escape(prefix)}(?:{'|'.join(branches)}){'?' * (prefix in names)}"
