"""Reads each format that tokenizers come in, and restates it as a tokenizer.json."""

from collections.abc import Mapping
from pathlib import Path

from corewise._text.vocabularies import folder, gguf, saved
from corewise._text.vocabularies.folder import implied_template
from corewise._text.vocabularies.vocabulary import TokenizerSpec

__all__ = ["TokenizerSource", "TokenizerSpec", "gguf", "implied_template", "read_spec", "saved"]

TokenizerSource = Path | gguf.Metadata
"""A model's folder, a GGUF's metadata, or a saved file's `name`, `settings` and `tokenizer`."""


def read_spec(source: TokenizerSource) -> TokenizerSpec:
    if not isinstance(source, Mapping):
        return folder.read_spec(source)
    return saved.read_spec(source) if saved.is_saved(source) else gguf.read_spec(source)
