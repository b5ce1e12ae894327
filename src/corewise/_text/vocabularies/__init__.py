"""Reads each format that tokenizers come in, and restates it as a tokenizer.json."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from corewise._errors import CorewiseError
from corewise._files import read_text
from corewise._text.config import read_config
from corewise._text.vocabularies import gguf
from corewise._text.vocabularies.vocabulary import Definition

__all__ = ["Definition", "Source", "define", "faults_of", "gguf"]

Source = Path | Mapping[str, Any]
"""A model's folder, or a GGUF's metadata."""

MAX_TOKENIZER_BYTES = 128_000_000  # a vocabulary of 262,000 tokens takes 33 MB


def define(source: Source) -> Definition:
    if isinstance(source, Mapping):
        with faults_of(gguf.NAME):
            return gguf.define(source)
    path = source / "tokenizer.json"
    if not path.exists():
        raise CorewiseError(f"{source} has no tokenizer.json. Copy it from the original model.")
    return Definition(str(path), read_text(path, MAX_TOKENIZER_BYTES), read_config(source))


@contextmanager
def faults_of(name: str) -> Iterator[None]:
    """The readers say what is wrong in a `ValueError`. This says where, and what to do."""
    try:
        yield
    except ValueError as error:
        raise CorewiseError(
            f"Cannot load {name}: {error}. Fetch it again, or use another copy of the model."
        ) from None
