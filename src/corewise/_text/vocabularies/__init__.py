"""Reads each format that tokenizers come in, and restates it as a tokenizer.json."""

from collections.abc import Mapping
from pathlib import Path

from corewise._text.vocabularies import folder, gguf, saved
from corewise._text.vocabularies.folder import implied_template
from corewise._text.vocabularies.vocabulary import TokenizerSpec

__all__ = ["Source", "TokenizerSpec", "define", "gguf", "implied_template", "saved"]

Source = Path | gguf.Metadata
"""A model's folder, a GGUF's metadata, or a saved file's `name`, `settings` and `tokenizer`."""


def define(source: Source) -> TokenizerSpec:
    if not isinstance(source, Mapping):
        return folder.define(source)
    return saved.define(source) if saved.is_saved(source) else gguf.define(source)
