"""Reads each format that tokenizers come in, and restates it as a tokenizer.json."""

from collections.abc import Mapping
from pathlib import Path

from corewise._text.vocabularies import folder, gguf
from corewise._text.vocabularies.folder import implied_template
from corewise._text.vocabularies.vocabulary import Definition

__all__ = ["Definition", "Source", "define", "gguf", "implied_template"]

Source = Path | gguf.Metadata
"""A model's folder, or a GGUF's metadata."""


def define(source: Source) -> Definition:
    return gguf.define(source) if isinstance(source, Mapping) else folder.define(source)
