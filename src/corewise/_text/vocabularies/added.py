"""Applies the files beside a bare vocabulary: the tokens that they add, and those that wrap every text."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from corewise._text.config import named_tokens, read_optional
from corewise._text.vocabularies.vocabulary import TokenType, Vocabulary

_FLAGS = ("single_word", "lstrip", "rstrip")


def add_tokens(vocabulary: Vocabulary, folder: Path, config: Mapping[str, Any]) -> None:
    """An added token may also rename one that the vocabulary holds in reserve."""
    unknown = [index for index, kind in enumerate(vocabulary.kinds) if kind == TokenType.UNKNOWN]
    for token_id, entry in _listed(folder, config):
        token = entry["content"]
        vocabulary.put(token_id, token, TokenType.CONTROL if entry.get("special") else TokenType.USER_DEFINED)
        vocabulary.flags[token] = {flag: bool(entry.get(flag)) for flag in _FLAGS}
    special = {*named_tokens(config).values(), *_additional(config)}
    for index, token in enumerate(vocabulary.tokens):
        if token in special:
            vocabulary.kinds[index] = TokenType.CONTROL
    for index in unknown:
        vocabulary.kinds[index] = TokenType.UNKNOWN


def wrap(vocabulary: Vocabulary, config: Mapping[str, Any], *, bos_by_default: bool) -> None:
    named = named_tokens(config)
    if config.get("add_bos_token", bos_by_default) and "bos_token" in named:
        vocabulary.prefix = [named["bos_token"]]
    if config.get("add_eos_token") and "eos_token" in named:
        vocabulary.suffix = [named["eos_token"]]


def _listed(folder: Path, config: Mapping[str, Any]) -> Iterator[tuple[int, Mapping[str, Any]]]:
    """As in transformers, added_tokens.json counts only where the config has no list of its own."""
    listed = config.get("added_tokens_decoder")
    if listed is None:
        for token, token_id in read_optional(folder / "added_tokens.json").items():
            if type(token_id) is not int:
                raise ValueError(f"added_tokens.json has no id for {token!r:.80}")
            yield token_id, {"content": token}
        return
    if not isinstance(listed, dict):
        raise ValueError("added_tokens_decoder in tokenizer_config.json is not an object")
    for key, entry in listed.items():
        if not (key.isdecimal() and isinstance(entry, dict) and isinstance(entry.get("content"), str)):
            raise ValueError(f"added_tokens_decoder in tokenizer_config.json has a bad entry, {key!r:.80}")
        yield int(key), entry


def _additional(config: Mapping[str, Any]) -> list[str]:
    listed = config.get("additional_special_tokens") or []
    if not isinstance(listed, list):
        raise ValueError("additional_special_tokens in its config is not a list")
    texts = (token.get("content") if isinstance(token, dict) else token for token in listed)
    return [text for text in texts if isinstance(text, str)]
