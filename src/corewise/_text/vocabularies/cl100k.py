"""OpenAI's `cl100k_base`, in whose ids LangChain sends the texts that it wants embedded."""

import lzma
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from itertools import accumulate, pairwise
from typing import Any

from corewise._text.backend import bytes_to_unicode, open_backend
from corewise._text.vocabularies import byte_level
from corewise._text.vocabularies.vocabulary import Vocabulary, merges_by_score

SIZE = 100_256
ASCII_IDS = range(94)
"""Those of the printable characters, from `!` on."""


@cache
def tokens() -> list[bytes]:
    """The file has a byte for each token's length, and then all of their bytes."""
    data = lzma.decompress(files(__package__).joinpath("cl100k_base.xz").read_bytes())
    return [data[start:end] for start, end in pairwise(accumulate(data[:SIZE], initial=SIZE))]


def decode(ids: Sequence[int]) -> str | None:
    """The text that tiktoken would encode as these ids, or None if there is none.

    Versions of its pattern cut runs of white space differently, so tokens of only that are not compared.
    """
    if not all(0 <= each < SIZE for each in ids):
        return None
    table = tokens()
    try:
        text = b"".join(table[each] for each in ids).decode()
    except UnicodeDecodeError:
        return None
    again = _encoder().encode_batch([text], add_special_tokens=False)[0].ids
    given, expected = ([each for each in some if not table[each].isspace()] for some in (ids, again))
    return text if given == expected else None


@cache
def _encoder() -> Any:
    ids = {bytes_to_unicode(token): index for index, token in enumerate(tokens())}
    merges = merges_by_score({token: -index for token, index in ids.items()})
    pipeline = byte_level.pipeline(ids, merges, byte_level.PRE_TOKENIZERS["llama3"])  # which has its pattern
    return open_backend(Vocabulary([], []).definition(pipeline), {}).encoder
