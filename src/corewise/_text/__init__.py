"""Between text and token ids: tokenizers, chat templates, incremental decoding and stop strings."""

from corewise._text.stream import TextStream
from corewise._text.template import ChatTemplate
from corewise._text.tokenizer import Tokenizer

__all__ = ["ChatTemplate", "TextStream", "Tokenizer"]
