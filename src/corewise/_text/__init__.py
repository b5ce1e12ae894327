"""Between text and token ids: tokenizers, chat templates, streams, stop strings and grammars."""

from corewise._text.grammar import Grammar, Matcher
from corewise._text.stream import TextStream
from corewise._text.template import ChatTemplate
from corewise._text.tokenizer import Tokenizer, check_unicode

__all__ = ["ChatTemplate", "Grammar", "Matcher", "TextStream", "Tokenizer", "check_unicode"]
