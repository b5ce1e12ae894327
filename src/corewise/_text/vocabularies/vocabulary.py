"""The readers' common output: tokens and their types, and the tokenizer.json that is built from them."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import compress, count
from typing import Any, Literal

import numpy as np

from corewise._errors import CorewiseError

MAX_TOKENS = 1_000_000  # the largest vocabularies in use have 262,000
MAX_TOKEN_CHARACTERS = 4096
MAX_MERGE_WORK = 100_000_000  # the sum of the squares of the tokens' lengths

Json = dict[str, Any]


class TokenType(IntEnum):
    """Numbered as in SentencePiece and GGUF."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3  # matched whole in a prompt, and special
    USER_DEFINED = 4  # matched whole, and not special
    UNUSED = 5  # pads the vocabulary, and has no text
    BYTE = 6


@dataclass(frozen=True)
class Replacement:
    """A `TokenizerSpec.rewrite` that a saved file can store."""

    old: str
    new: str

    def __call__(self, text: str) -> str:
        return text.replace(self.old, self.new)


@dataclass(frozen=True)
class TokenizerSpec:
    """A tokenizer in the terms of the `tokenizers` library, and what those cannot say."""

    name: str  # of the file, for errors
    definition: str | Json  # a tokenizer.json, as text or parsed
    config: Mapping[str, Any]  # as in a tokenizer_config.json
    ends: Collection[str] = ()  # tokens that end an answer, besides the config's `eos_token`
    rewrite: Callable[[str], str] | None = None  # applied to a text before it is encoded
    markers: Collection[str] = ()  # control tokens that the tokenizer.json does not list as added
    infill_tokens: tuple[str, ...] = ()  # those before a prefix, a suffix and a middle, if the file says

    @property
    def text(self) -> str:
        return self.definition if isinstance(self.definition, str) else json.dumps(self.definition)


@dataclass
class Vocabulary:
    """Token `i` has `tokens[i]` and `kinds[i]`."""

    tokens: list[str]
    types: list[int]
    prefix: Sequence[str] = ()  # the tokens that encoding puts before a text
    suffix: Sequence[str] = ()  # and after it
    flags: dict[str, dict[str, bool]] = field(default_factory=dict)  # `rstrip` and its like, by token
    pairs: Literal["plain", "typed", "doubled"] = "plain"
    """The suffix also parts two texts: as in BERT with a new token type after it, or as in RoBERTa twice."""

    def add(self, token_id: int, token: str) -> None:
        """An ordinary token, at an id that must be free."""
        if 0 <= token_id < len(self.tokens) and self.tokens[token_id]:
            raise ValueError(f"two tokens have the id {token_id}")
        self.put(token_id, token, TokenType.NORMAL)

    def put(self, token_id: int, token: str, token_type: TokenType) -> None:
        if not 0 <= token_id < MAX_TOKENS:
            raise ValueError(f"the id of {token!r:.80} is not between 0 and {MAX_TOKENS:,}")
        while len(self.tokens) <= token_id:
            self.tokens.append("")
            self.types.append(TokenType.UNUSED)
        self.tokens[token_id], self.types[token_id] = token, token_type

    def ids(self) -> dict[str, int]:
        """Unused tokens are left out, so a padded vocabulary equals the same one unpadded."""
        is_used = list(map(TokenType.UNUSED.value.__ne__, self.types))
        ids = dict(compress(zip(self.tokens, count()), is_used))
        ids.pop("", None)
        if not ids:
            raise ValueError("it has no tokens")
        if len(ids) < len(used := list(filter(None, compress(self.tokens, is_used)))):
            [(token, _)] = Counter(used).most_common(1)
            raise ValueError(f"the token {token!r:.80} has more than one id")
        if len(longest := max(ids, key=len)) > MAX_TOKEN_CHARACTERS:
            raise ValueError(f"token {ids[longest]} has more than {MAX_TOKEN_CHARACTERS:,} characters")
        return ids

    def added_ids(self) -> list[int]:
        """Of the tokens that are matched whole, before the rest of a text is cut up."""
        whole = {TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED}
        return [
            index for index, token_type in enumerate(self.types) if token_type in whole and self.tokens[index]
        ]

    def definition(self, pipeline: Json) -> Json:
        """Of a tokenizer.json. `pipeline` has the model, the decoder and whatever comes before the model."""
        added = [self._added(token_id) for token_id in self.added_ids()]
        return {"version": "1.0", "added_tokens": added, "post_processor": self._post_processor()} | pipeline

    def _added(self, token_id: int) -> Json:
        token, special = self.tokens[token_id], self.types[token_id] != TokenType.USER_DEFINED
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        return {"id": token_id, "content": token, "special": special} | flags | self.flags.get(token, {})

    def _post_processor(self) -> Json | None:
        wrappers = [*self.prefix, *self.suffix]
        if not wrappers:
            return None
        if missing := [token for token in wrappers if token not in self.tokens]:
            raise ValueError(f"it lacks the token {missing[0]!r:.80}, which every prompt needs")
        single = [{"SpecialToken": {"id": token, "type_id": 0}} for token in wrappers]
        single.insert(len(self.prefix), {"Sequence": {"id": "A", "type_id": 0}})
        second, again = (
            {"id": "B", "type_id": int(self.pairs == "typed")},
            [*self.suffix] * (self.pairs == "doubled"),
        )
        between, after = (
            [{"SpecialToken": second | {"id": token}} for token in tokens] for tokens in (again, self.suffix)
        )
        return {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, *between, {"Sequence": second}, *after],
            "special_tokens": {
                token: {"id": token, "ids": [self.tokens.index(token)], "tokens": [token]}
                for token in wrappers
            },
        }


@contextmanager
def reporting_errors(name: str) -> Iterator[None]:
    """Turns a reader's `ValueError` into a user's error that names the file."""
    try:
        yield
    except ValueError as error:
        raise CorewiseError(
            f"Cannot load {name}: {error}. Fetch it again, or use another copy of the model."
        ) from None


def split(pattern: str) -> Json:
    """A pre-tokenizer that cuts the text before and after each match."""
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def merges_by_score(scores: Mapping[str, float]) -> list[str]:
    """A merge list for a BPE that has none, and instead merges the pair with the highest-scoring result.

    Between equal scores such a BPE takes the leftmost pair. Tokens tie where they are runs of one character,
    and there the leftmost pair is the one with the longest left side.
    """
    if sum(len(token) ** 2 for token in scores) > MAX_MERGE_WORK:
        raise ValueError("its tokens are too long for their merges to be found")
    parts = {token for token in scores if " " not in token}  # by now the text's spaces have another spelling
    merges, merge_scores, cuts = [], [], []
    for token, score in scores.items():
        for cut in range(1, len(token)):
            if (left := token[:cut]) in parts and (right := token[cut:]) in parts:
                merges.append(f"{left} {right}")
                merge_scores.append(score)
                cuts.append(cut)
    return [merges[index] for index in np.lexsort((np.negative(cuts), np.negative(merge_scores))).tolist()]
