"""Between text and token ids: tokenizers, chat templates, streams, stop strings, grammars and tool calls."""

from corewise._text.grammar import Grammar, GrammarMatcher
from corewise._text.messages import join_parts
from corewise._text.stream import IncrementalDetokenizer
from corewise._text.template import ChatTemplate, saved_text
from corewise._text.tokenizer import Tokenizer, check_unicode
from corewise._text.tool_parser import ParsedReply, ParsedToolCall, ReplyDelta, ReplyParser
from corewise._text.tools import ChatFormatter, PreparedChat

__all__ = [
    "ChatFormatter",
    "ChatTemplate",
    "Grammar",
    "GrammarMatcher",
    "IncrementalDetokenizer",
    "ParsedReply",
    "ParsedToolCall",
    "PreparedChat",
    "ReplyDelta",
    "ReplyParser",
    "Tokenizer",
    "check_unicode",
    "join_parts",
    "saved_text",
]
