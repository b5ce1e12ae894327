"""Between text and token ids: tokenizers, chat templates, constrained decoding and tool calls.

tokenizer.py  encoding and incremental detokenization, on backend.py and the readers in vocabularies/
template.py   messages -> prompt, with Jinja in sandbox.py and control tokens guarded by taint.py
history.py    repairs for a chat that a template cannot show, which dropped_messages.py chooses among
infill.py     a prefix and a suffix -> a prompt that fills in the middle
grammar.py    a constraint -> token masks, through llguidance; schema/ compiles JSON Schema
chat.py       one request's prompt, grammar and reply parser, with tools/, reasoning*.py, budget.py and
              continuation.py
"""

from corewise._text.chat import ChatFormatter, PreparedChat
from corewise._text.grammar import Grammar, GrammarMatcher
from corewise._text.infill import Infiller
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
    "Infiller",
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
