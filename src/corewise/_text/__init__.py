"""Between text and token ids: tokenizers, chat templates, streams, stop strings and grammars."""

from corewise._text.grammar import Grammar, Matcher
from corewise._text.stream import TextStream
from corewise._text.template import ChatTemplate
from corewise._text.tokenizer import Tokenizer

__all__ = ["ChatTemplate", "Grammar", "Matcher", "TextStream", "Tokenizer"]
