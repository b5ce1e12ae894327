"""Mistral's tekken.json: slots for special tokens, then a byte-level BPE whose ranks order its merges."""

import base64

from corewise._checks import ConfigReader
from corewise._text.backend import bytes_to_unicode
from corewise._text.vocabularies import byte_level
from corewise._text.vocabularies.vocabulary import MAX_TOKENS, Json, TokenType, Vocabulary, merges_by_score

NAMED_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


def parse(file: ConfigReader) -> tuple[Vocabulary, Json]:
    """The vocabulary and its pipeline. The file ranks more tokens than the model has."""
    config = file.section("config")
    size = config.integer("default_vocab_size", high=MAX_TOKENS)
    slots = config.integer("default_num_special_tokens", high=size - 1)
    names = _by_rank(file, "special_tokens", "token_str", slots)
    names += [f"<SPECIAL_{rank}>" for rank in range(len(names), slots)]
    encoded = _by_rank(file, "vocab", "token_bytes", size - slots)
    tokens = [bytes_to_unicode(base64.b64decode(data, validate=True)) for data in encoded]
    types = [TokenType.CONTROL.value] * slots + [TokenType.NORMAL.value] * len(tokens)
    vocabulary = Vocabulary(names + tokens, types, prefix=[NAMED_TOKENS["bos_token"]])
    merges = merges_by_score({token: -rank for rank, token in enumerate(tokens)})
    pre_tokenizer = byte_level.PreTokenizer((config.text("pattern"),), ignore_merges=True)
    return vocabulary, byte_level.pipeline(vocabulary.ids(), merges, pre_tokenizer)


def _by_rank(file: ConfigReader, key: str, field: str, limit: int) -> list[str]:
    if not isinstance(entries := file.get(key), list):
        raise file.invalid(key, "a list")
    for rank, entry in enumerate(entries[:limit]):
        if not (isinstance(entry, dict) and entry.get("rank") == rank and isinstance(entry.get(field), str)):
            raise ValueError(f"its {key} has no {field} for rank {rank:,}")
    return [entry[field] for entry in entries[:limit]]
