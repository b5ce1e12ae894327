"""Tokenizers in SentencePiece's style: scored pieces of text, `▁` for a space, and bytes for the rest."""

from collections.abc import Mapping, Sequence
from typing import Literal

from corewise._text.vocabularies.vocabulary import Json, TokenType, Vocabulary, merges_by_score

SPACE = "▁"

PrependScheme = Literal["always", "first", "never"]
"""Which stretches of text get a space before them: all between added tokens, the opening one, or none."""


def spacing(prefix: PrependScheme, normalizers: Sequence[Json] = (), splits: Sequence[Json] = ()) -> Json:
    """The normalizer, pre-tokenizer and decoder. `normalizers` see spaces, and `splits` see `▁`."""
    decoders = [replace(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if prefix != "never":
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    if prefix == "first":
        splits = [
            {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": prefix, "split": False},
            *splits,
        ]
    else:  # unlike Metaspace, and like SentencePiece, this also adds a space to a text that starts with one
        prepend = [{"type": "Prepend", "prepend": SPACE}] if prefix == "always" else []
        normalizers = [*normalizers, *prepend, replace(" ", SPACE)]
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers} if normalizers else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splits} if splits else None,
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def replace(pattern: str, content: str, syntax: Literal["String", "Regex"] = "String") -> Json:
    return {"type": "Replace", "pattern": {syntax: pattern}, "content": content}


def has_bytes(ids: Mapping[str, int]) -> bool:
    return all(f"<0x{byte:02X}>" in ids for byte in range(256))


def bpe(vocabulary: Vocabulary, scores: Mapping[str, float]) -> Json:
    """A model that merges the pieces in `scores`."""
    ids = vocabulary.ids()
    merges = merges_by_score({piece: score for piece, score in scores.items() if piece in ids})
    return bpe_with_merges(vocabulary, ids, merges)


def bpe_with_merges(vocabulary: Vocabulary, ids: Mapping[str, int], merges: Sequence[str]) -> Json:
    types = vocabulary.types
    unknown = vocabulary.tokens[types.index(TokenType.UNKNOWN)] if TokenType.UNKNOWN in types else None
    if not has_bytes(ids) and unknown not in ids:
        raise ValueError("it has neither a token for every byte nor one for unknown text")
    fallback = {"byte_fallback": has_bytes(ids), "unk_token": unknown or None, "fuse_unk": True}
    return {"type": "BPE", "vocab": ids, "merges": merges} | fallback
