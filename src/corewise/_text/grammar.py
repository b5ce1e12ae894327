"""Constrained output: which tokens may come next under a JSON Schema, a regex or a list of choices."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from corewise._errors import CorewiseError
from corewise._text.schema import MAX_REGEX_CHARACTERS, enforceable_schema, schema_text
from corewise._text.tokenizer import Tokenizer, check_unicode
from corewise._text.trie import TokenTrie, token_trie

if TYPE_CHECKING:
    from llguidance import LLMatcher

MAX_GRAMMAR_CHARACTERS = 100_000

# Room for indented JSON, but not for a small model that pads for ever.
JSON_WHITESPACE = r" |\n[ \t]{0,20}"


class Grammar:
    """A compiled constraint. Any number of sequences may share it, each with its own `Matcher`."""

    def __init__(self, start: "LLMatcher", trie: TokenTrie, tokenizer: Tokenizer) -> None:
        self._start = start
        self._trie = trie
        self._tokenizer = tokenizer  # the trie holds it only weakly

    @classmethod
    def compile(
        cls,
        tokenizer: Tokenizer,
        *,
        vocab_size: int,
        eos_token_ids: Collection[int],
        json_schema: Mapping[str, Any] | str | None = None,
        regex: str | None = None,
        choice: Sequence[str] | None = None,
    ) -> Self:
        """`vocab_size` is the model's, which may be padded beyond the tokenizer's."""
        source = constraint_source(json_schema=json_schema, regex=regex, choice=choice)
        kind = "choice" if choice is not None else "regex" if regex is not None else "json_schema"
        return cls._build(tokenizer, source, kind, vocab_size, eos_token_ids)

    @classmethod
    def compose(
        cls,
        tokenizer: Tokenizer,
        rules: str,
        parts: Mapping[str, str],
        *,
        vocab_size: int,
        eos_token_ids: Collection[int],
    ) -> Self:
        """`rules` are Lark, in which `@name` stands for one of `parts`, each from `constraint_source`."""
        named = [json.loads(source)["grammars"][0] | {"name": name} for name, source in parts.items()]
        source = json.dumps({"grammars": [{"lark_grammar": rules}, *named]})
        return cls._build(tokenizer, source, "the grammar of the reply", vocab_size, eos_token_ids)

    @classmethod
    def _build(
        cls, tokenizer: Tokenizer, source: str, kind: str, vocab_size: int, eos_token_ids: Collection[int]
    ) -> Self:
        from llguidance import LLMatcher, LLParserLimits

        trie = token_trie(tokenizer, vocab_size, frozenset(eos_token_ids))
        start = LLMatcher(trie.native, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
        if problem := start.get_error() or "; ".join(start.get_grammar_warnings()):
            raise CorewiseError(f"Cannot compile {kind}: {_one_line(problem)}. Correct or simplify it.")
        grammar = cls(start, trie, tokenizer)
        grammar.matcher().mask()  # some faults show only now
        return grammar

    def matcher(self) -> "Matcher":
        return Matcher(self._start.deep_copy(), self)


class Matcher:
    """One sequence's place in a grammar.

    The mask alone decides what is allowed. Where a grammar forces the text, llguidance's mask has only the
    usual tokens for it but its parser takes any, and a draft token must not pass where a sampled one cannot.
    """

    def __init__(self, parser: "LLMatcher", grammar: Grammar) -> None:
        self._parser = parser
        self._grammar = grammar
        self._trie = grammar._trie
        self._text_tokens = 0
        self._end_tokens = 0  # these follow the text, and the parser never sees them
        self._mask: NDArray[np.int32] | None = None

    @property
    def finished(self) -> bool:
        """Whether nothing but an end token can follow."""
        return self._parser.is_accepting() and np.array_equal(self.mask(), self._trie.end_mask)

    def accepts(self, token: int) -> bool:
        return 0 <= token < self._trie.size and bool(self.mask()[token // 32] >> token % 32 & 1)

    def try_advance(self, token: int) -> bool:
        """Moves past `token` if it is allowed, and otherwise changes nothing."""
        if not self.accepts(token):
            return False
        if token in self._trie.end_ids:
            self._end_tokens += 1
        else:
            self._parser.consume_token(token)
            self._text_tokens += 1
        self._moved()
        return True

    def advance(self, token: int) -> None:
        if not self.try_advance(token):
            raise CorewiseError(f"The output constraint does not allow token {token} here.")

    def rollback(self, count: int) -> None:
        """Takes back the last `count` tokens."""
        assert 0 <= count <= self._text_tokens + self._end_tokens
        ends = min(count, self._end_tokens)
        self._end_tokens -= ends
        self._text_tokens -= count - ends
        if count > ends:
            self._parser.rollback(count - ends)
        if count:
            self._moved()

    def _moved(self) -> None:
        self._mask = None
        self._check()

    def mask(self) -> NDArray[np.int32]:
        """Bit `t % 32` of word `t // 32` is set if token `t` may come next. Not to be changed."""
        end_mask = self._trie.end_mask
        if self._end_tokens:
            return end_mask
        if self._mask is None:
            words = np.frombuffer(self._parser.compute_bitmask(), np.int32, count=end_mask.size)
            self._check()
            mask = words & self._trie.text_mask
            if self._parser.is_accepting():
                mask |= end_mask
            elif not mask.any():
                raise CorewiseError("The output constraint needs text that this model has no token for.")
            self._mask = mask
        return self._mask

    def _check(self) -> None:
        """llguidance raises nothing. It enters an error state, in which it would let the output end."""
        if self._parser.is_error():
            problem = _one_line(self._parser.get_error())
            raise CorewiseError(
                f"The output constraint cannot be followed: {problem}. Correct or simplify it."
            )


def constraint_source(**constraint: object) -> str:
    """A `json_schema`, `regex` or `choice` in llguidance's own notation."""
    from llguidance import LLMatcher

    given = [(kind, value) for kind, value in constraint.items() if value is not None]
    if len(given) != 1:
        raise CorewiseError("Give exactly one of json_schema, regex and choice.")
    [(kind, value)] = given
    if kind == "json_schema":
        schema = enforceable_schema(_bounded(kind, schema_text(value)))
        try:
            return LLMatcher.grammar_from_json_schema(
                schema, overrides={"whitespace_pattern": JSON_WHITESPACE}
            )
        except ValueError as error:
            raise CorewiseError(f"Cannot compile json_schema: {_one_line(str(error))}. Correct it.") from None
    if kind == "regex":
        if not isinstance(value, str):
            raise CorewiseError(f"regex must be a string, not {type(value).__name__}.")
        return LLMatcher.grammar_from_regex(_bounded(kind, value, MAX_REGEX_CHARACTERS))
    if not isinstance(value, list | tuple) or not value or not all(isinstance(text, str) for text in value):
        raise CorewiseError('choice must be a list of one or more strings, like ["yes", "no"].')
    _bounded(kind, "|".join(value))
    literals = ("".join(f"\\x{{{ord(character):x}}}" for character in text) for text in value)
    return LLMatcher.grammar_from_regex(f"({'|'.join(literals)})")


def _bounded(kind: str, text: str, limit: int = MAX_GRAMMAR_CHARACTERS) -> str:
    if len(text) > limit:
        raise CorewiseError(f"{kind} has {len(text):,} characters, over the limit of {limit:,}. Shorten it.")
    check_unicode(text, kind)
    return text


def _one_line(message: str) -> str:
    line = " ".join(message.split())
    return line if len(line) <= 400 else f"{line[:200]} ... {line[-200:]}"
