"""XLM-R's Unigram: of all the ways to cut a word into pieces, the one whose scores add up highest."""

import base64
from collections.abc import Sequence

from corewise._text.vocabularies.pieces import SPACE
from corewise._text.vocabularies.vocabulary import Json, TokenType, Vocabulary


def pipeline(
    vocabulary: Vocabulary, scores: Sequence[float], character_map: bytes, *, adds_space: bool
) -> Json:
    """`character_map` is SentencePiece's compiled normalization, if there is one."""
    if TokenType.UNKNOWN not in vocabulary.types:
        raise ValueError("it has no token for unknown text")
    pieces = [
        (f" {index}" if kind == TokenType.UNUSED else token, score)  # no piece of a text holds a space
        for index, (token, kind, score) in enumerate(
            zip(vocabulary.tokens, vocabulary.types, scores, strict=True)
        )
    ]
    compiled = {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(character_map).decode()}
    spaces = {
        "type": "Metaspace",
        "replacement": SPACE,
        "prepend_scheme": "always" if adds_space else "never",
    }
    return {
        "normalizer": compiled if character_map else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, spaces]},
        "model": {"type": "Unigram", "vocab": pieces, "unk_id": vocabulary.types.index(TokenType.UNKNOWN)},
        "decoder": spaces,
    }
