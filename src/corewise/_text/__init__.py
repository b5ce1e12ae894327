"""Between text and token ids: tokenizers, chat templates, streams, stop strings, grammars and tool calls."""

from corewise._text.chat import ChatFormatter, PreparedChat
from corewise._text.grammar import Grammar, GrammarMatcher
from corewise._text.messages import join_parts
from corewise._text.template import ChatTemplate, saved_text
from corewise._text.tokenizer import IncrementalDetokenizer, Tokenizer, check_unicode
from corewise._text.tools.parser import ParsedReply, ParsedToolCall, ReplyDelta, ReplyParser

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
