"""Constrained output: which tokens may come next under a JSON Schema, a regex or a list of choices."""

import json
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from corewise._errors import CorewiseError
from corewise._text.budget import BudgetTracker, ReasoningBudget
from corewise._text.lark import KeyCheck, Language, LarkSource, literal, regex, start_parser
from corewise._text.masks import JsonPosition, KeyGuard, KeyTracker, token_trie
from corewise._text.regexes import check_ambiguity, check_regex
from corewise._text.schema import RuleWriter, SizeLimit, ValueSet, expand, parse_schema, schema_text
from corewise._text.tokenizer import Tokenizer, check_unicode

if TYPE_CHECKING:
    from llguidance import LLMatcher

MAX_GRAMMAR_CHARACTERS = 100_000

_NO_START = "No output that fits the constraint begins as the last message does. Change one of them."


class Grammar:
    """A compiled constraint. Any number of sequences may share it, each with its own `GrammarMatcher`."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        source: LarkSource,
        parts: Mapping[str, LarkSource] | None = None,
        *,
        vocab_size: int,
        eos_token_ids: Collection[int],
        budget: ReasoningBudget | None = None,
        written: str = "",
    ) -> None:
        """In `source`, `@name` stands for one of `parts`. The output goes on from the text `written`.

        `vocab_size` is the model's, which may be padded beyond the tokenizer's.
        """
        sources = {"root": source, **(parts or {})}
        grammars = [{"name": name, "lark_grammar": each.lark} for name, each in sources.items()]
        self._tokenizer = tokenizer  # the trie holds it only weakly
        self._trie = token_trie(tokenizer, vocab_size, frozenset(eos_token_ids))
        self._source = json.dumps({"grammars": grammars})
        self._written = self._trie.native.tokenize_bytes(written.encode()) if written else []
        self._start = self._new_parser()
        self._budget = budget
        self._guard = None
        if key_check := max(each.key_check for each in sources.values()):
            self._guard = KeyGuard(tokenizer, self._trie, lookahead=key_check == KeyCheck.LOOKAHEAD)
        if (position := JsonPosition().after(written.encode() if self._guard else b"")) is None:
            raise CorewiseError(_NO_START)
        self._position = position
        self.matcher().mask()  # llguidance finds some errors only when it computes a mask

    @classmethod
    def compile(
        cls, tokenizer: Tokenizer, *, vocab_size: int, eos_token_ids: Collection[int], **constraint: object
    ) -> Self:
        """`constraint` is one of `json_schema`, `regex` and `choice`."""
        source = constraint_source(**constraint)
        return cls(tokenizer, source, vocab_size=vocab_size, eos_token_ids=eos_token_ids)

    def matcher(self) -> "GrammarMatcher":
        return GrammarMatcher(self._start.deep_copy(), self)

    def _new_parser(self) -> "LLMatcher":
        parser = start_parser(self._trie.native, self._source)
        if self._written and not parser.is_error() and not parser.consume_tokens(self._written):
            raise CorewiseError(_NO_START)
        return parser


class GrammarMatcher:
    """One sequence's state in a grammar.

    The mask alone decides what is allowed. Where a grammar forces the text, llguidance's mask has only the
    usual tokens for it but its parser takes any, and a draft token must not pass where a sampled one cannot.
    """

    def __init__(self, parser: "LLMatcher", grammar: Grammar) -> None:
        self._parser = parser
        self._grammar = grammar
        self._trie = grammar._trie
        self._keys = KeyTracker(grammar._guard, grammar._position) if grammar._guard else None
        self._budget = grammar._budget and BudgetTracker(grammar._budget, grammar._tokenizer, self._trie)
        self._tokens: list[int] = []
        self._end_tokens = 0  # these follow the text, and the parser never sees them
        self._mask: NDArray[np.int32] | None = None

    @property
    def finished(self) -> bool:
        """Whether nothing but an end token can follow."""
        return np.array_equal(self.mask(), self._trie.end_mask)

    def accepts(self, token: int) -> bool:
        return 0 <= token < self._trie.size and bool(self.mask()[token // 32] >> token % 32 & 1)

    def try_advance(self, token: int) -> bool:
        """Moves past `token` if it is allowed, and otherwise changes nothing."""
        if not self.accepts(token):
            return False
        if token in self._trie.end_ids:
            self._end_tokens += 1
        else:
            if self._keys:
                self._keys.advance(token, self._syntax_mask())
            if self._budget:
                self._budget.advance(token)
            self._parser.consume_token(token)
            self._tokens.append(token)
        self._mask = None
        return True

    def advance(self, token: int) -> None:
        if not self.try_advance(token):
            raise CorewiseError(f"The output constraint does not allow token {token} here.")

    def rollback(self, count: int) -> None:
        """Takes back the last `count` tokens."""
        assert 0 <= count <= len(self._tokens) + self._end_tokens
        ends = min(count, self._end_tokens)
        self._end_tokens -= ends
        if count > ends:
            self._parser.rollback(count - ends)
            del self._tokens[ends - count :]
            if self._keys:
                self._keys.rollback(count - ends)
            if self._budget:
                self._budget.rollback(count - ends)
        if count:
            self._mask = None

    def mask(self) -> NDArray[np.int32]:
        """Bit `t % 32` of word `t // 32` is set if token `t` may come next. Not to be changed."""
        if self._end_tokens:
            return self._trie.end_mask
        return self._budget.restrict(self._syntax_mask()) if self._budget else self._syntax_mask()

    def _syntax_mask(self) -> NDArray[np.int32]:
        if self._mask is None:
            self._mask = self._checked_mask()
        return self._mask

    def _checked_mask(self) -> NDArray[np.int32]:
        """llguidance raises nothing. It enters an error state, in which it would let the output end."""
        mask, may_end = self._compute_mask()
        if self._parser.is_error():
            # Its lexer keeps every state that a mask has visited, up to a limit. A new one needs far fewer.
            self._parser = self._grammar._new_parser()
            self._parser.consume_tokens(self._tokens)
            mask, may_end = self._compute_mask()
        if self._parser.is_error():
            cause = RuntimeError(self._parser.get_error())
            raise CorewiseError("The output constraint is too complex to enforce. Simplify it.") from cause
        if not (may_end or mask.any()):
            raise CorewiseError("The output constraint needs text that this model has no token for.")
        return mask | self._trie.end_mask if may_end else mask

    def _compute_mask(self) -> tuple[NDArray[np.int32], bool]:
        """The text tokens that may come next, and whether the output may end instead."""
        text_mask = self._trie.text_mask
        mask = np.frombuffer(self._parser.compute_bitmask(), np.int32, count=text_mask.size) & text_mask
        if self._keys:
            self._keys.restrict(mask, self._parser)
        return mask, self._parser.is_accepting()


def constraint_source(**constraint: object) -> LarkSource:
    """The grammar of a `json_schema`, `regex` or `choice`."""
    given = [(kind, value) for kind, value in constraint.items() if value is not None]
    if len(given) != 1:
        raise CorewiseError("Give exactly one of json_schema, regex and choice.")
    [(kind, value)] = given
    if kind == "json_schema":
        size = SizeLimit()
        return RuleWriter(size, any_order=False).source(schema_values(value, size))
    if kind == "regex":
        if not isinstance(value, str):
            raise CorewiseError(f"regex must be a string, not {type(value).__name__}.")
        check_ambiguity(check_regex(_bounded(kind, value), kind), kind)
        rules = f"start: {regex(value)}"
        language = Language(rules, "regex")
        if "" not in language and not language.count(1):
            raise CorewiseError("regex matches no text. Correct it.")
        return LarkSource(rules)
    if not isinstance(value, list | tuple) or not value or not all(isinstance(text, str) for text in value):
        raise CorewiseError('choice must be a list of one or more strings, like ["yes", "no"].')
    _bounded(kind, "|".join(value))
    return LarkSource(f"start: CHOICE\nCHOICE: {' | '.join(map(literal, value))}")


def schema_values(schema: object, size: SizeLimit) -> ValueSet:
    return expand(parse_schema(_bounded("json_schema", schema_text(schema))), size)


def _bounded(kind: str, text: str) -> str:
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise CorewiseError(
            f"{kind} has {len(text):,} characters, over the limit of {MAX_GRAMMAR_CHARACTERS:,}. Shorten it."
        )
    check_unicode(text, kind)
    return text
