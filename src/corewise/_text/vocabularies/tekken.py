"""Mistral's tekken.json: slots for special tokens, then a byte-level BPE whose ranks order its merges."""

import base64

from corewise._text.backend import bytes_to_unicode
from corewise._text.vocabularies import byte_level
from corewise._text.vocabularies.vocabulary import MAX_TOKENS, Json, TokenType, Vocabulary, merges_by_score

NAMED_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


def parse(file: Json) -> tuple[Vocabulary, Json]:
    """The vocabulary and its pipeline. The file ranks more tokens than the model has."""
    match file:
        case {
            "config": {
                "pattern": str(pattern),
                "default_vocab_size": int(size),
                "default_num_special_tokens": int(slots),
            },
            "special_tokens": list(specials),
            "vocab": list(ranked),
        } if len(specials) <= slots < size <= MAX_TOKENS:
            names = [_text(entry, rank, "token_str") for rank, entry in enumerate(specials)]
            names += [f"<SPECIAL_{rank}>" for rank in range(len(names), slots)]
            encoded = (_text(entry, rank, "token_bytes") for rank, entry in enumerate(ranked[: size - slots]))
            tokens = [bytes_to_unicode(base64.b64decode(data, validate=True)) for data in encoded]
        case _:
            raise ValueError("it lacks its pattern, its vocab, its special_tokens or sizes that fit them")
    types = [TokenType.CONTROL.value] * slots + [TokenType.NORMAL.value] * len(tokens)
    vocabulary = Vocabulary(names + tokens, types, prefix=[NAMED_TOKENS["bos_token"]])
    merges = merges_by_score({token: -rank for rank, token in enumerate(tokens)})
    pre_tokenizer = byte_level.PreTokenizer((pattern,), ignore_merges=True)
    return vocabulary, byte_level.pipeline(vocabulary.ids(), merges, pre_tokenizer)


def _text(entry: object, rank: int, key: str) -> str:
    if isinstance(entry, dict) and entry.get("rank") == rank and isinstance(text := entry.get(key), str):
        return text
    raise ValueError(f"it has no {key} for rank {rank:,}")
