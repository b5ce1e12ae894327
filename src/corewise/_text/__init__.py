"""Between text and token ids: tokenizers, chat templates, streams, stop strings, grammars and tool calls."""

from corewise._text.grammar import Grammar, Matcher
from corewise._text.messages import join_parts
from corewise._text.stream import TextStream
from corewise._text.template import ChatTemplate, saved_text
from corewise._text.tokenizer import Tokenizer, check_unicode
from corewise._text.tool_parser import Delta, Reply, ReplyParser, ToolCall
from corewise._text.tools import Dialect, Turn

__all__ = [
    "ChatTemplate",
    "Delta",
    "Dialect",
    "Grammar",
    "Matcher",
    "Reply",
    "ReplyParser",
    "TextStream",
    "Tokenizer",
    "ToolCall",
    "Turn",
    "check_unicode",
    "join_parts",
    "saved_text",
]
