"""Grammars in llguidance's dialect of Lark: writing them, and starting a parser on them."""

import json
from enum import IntEnum
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from corewise._errors import CorewiseError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# Room for indented JSON, but not for a small model that pads for ever.
JSON_WHITESPACE = r" |\n[ \t]{0,20}"

ANY_TEXT = "(?s:.*)"

# Conditions of a parametric rule. With a plain `true`, llguidance would not see that it has a parameter.
ALWAYS, NEVER = "ge(_, 0)", "lt(_, 0)"


class KeyCheck(IntEnum):
    """What it takes, beyond a grammar, to keep a JSON object from repeating a key."""

    NONE = 0
    REPEATS = 1
    """Ban the token that would complete a duplicate. The key always has another continuation."""
    LOOKAHEAD = 2
    """An object can run out of keys, so tokens that lead only to repeats must be banned too."""


class LarkSource(NamedTuple):
    lark: str
    key_check: KeyCheck = KeyCheck.NONE


class LarkBuilder:
    """The rules and terminals of a grammar that is being written."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[str, str] = {}

    def __str__(self) -> str:
        return "\n".join(self._lines)

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def parametric(self, name: str, *alternatives: tuple[str, str]) -> None:
        """A rule with a 64-bit parameter. Each alternative comes with a condition on that."""
        self.define(f"{name}::_", "\n | ".join(f"{body} %if {when}" for body, when in alternatives))

    def shared(self, prefix: str, body: str) -> str:
        """A name for `body`, the same for equal bodies. An upper-case prefix makes it a terminal."""
        if body not in self._names:
            self._names[body] = f"{prefix}_{len(self._names)}"
            self.define(self._names[body], body)
        return self._names[body]


def literal(text: str) -> str:
    return json.dumps(text)


def regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, '')}/" if pattern else '""'


def raw_regex(pattern: str) -> str:
    """One of our own patterns, which keep to the syntax that Python's regexes share with llguidance's."""
    return "/" + pattern.replace("/", r"\/").replace("\\\n", r"\n") + "/" if pattern else ""


def start_parser(tokenizer: "LLTokenizer", source: str) -> "LLMatcher":
    """llguidance raises nothing: ask the parser's `is_error`.

    Its default limits end legal schemas in mid-answer. These are wide enough for any that we accept.
    """
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(
        max_items_in_row=200_000,
        step_max_items=20_000_000,
        initial_lexer_fuel=20_000_000,
        step_lexer_fuel=10_000_000,
        max_grammar_size=2_000_000,
        verbose_errors=False,
    )
    return LLMatcher(tokenizer, source, log_level=0, limits=limits)


def _regex_error(name: str, problem: str) -> CorewiseError:
    """Rewords llguidance's reason for rejecting a regular expression."""
    if "look-around" in problem or "lookarounds" in problem:
        cause = r"uses look-around, \b, or an anchor away from its ends, which cannot be enforced"
    elif "backreferences" in problem:
        cause = "uses a backreference, which cannot be enforced"
    elif "regex parse error" in problem and "\nerror: " in problem:
        fault = problem.rpartition("\nerror: ")[2].partition("\n")[0]
        cause = f"is not a valid regular expression ({fault})"
    else:
        cause = "is too complex to enforce"
    return CorewiseError(f"Cannot compile {name}: it {cause}. Correct or simplify it.")


class Language:
    """The set of texts that a Lark grammar matches, for membership and emptiness tests at compile time."""

    def __init__(self, rules: str, name: str) -> None:
        self._parser = start_parser(_byte_tokenizer(), rules)
        problem = self._parser.get_error()
        if problem and "Unsatisfiable" not in problem:
            raise _regex_error(name, problem)

    def __contains__(self, text: str) -> bool:
        tokens = [*text.encode(), _byte_tokenizer().eos_token]
        return not self._parser.is_error() and self._parser.validate_tokens(tokens) == len(tokens)

    def count(self, most: int) -> int:
        """How many texts there are, up to `most`. None may be a prefix of another."""
        if self._parser.is_error():
            return 0
        # Prefixes of one length lead to different texts, so a wide enough level of the trie is proof.
        level, complete = [b""], 0
        while level:
            longer: list[bytes] = []
            for prefix in level:
                following = self._following(prefix)
                complete += bool(prefix) and not following
                longer += (prefix + bytes([byte]) for byte in following)
                if complete + len(longer) >= most:
                    return most
            level = longer
        return complete

    def _following(self, prefix: bytes) -> list[int]:
        parser = self._parser.deep_copy()
        parser.consume_tokens(list(prefix))
        return [byte for byte, allowed in enumerate(parser.compute_logit_bias()[:255]) if allowed]


@cache
def _byte_tokenizer() -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer("byte")
