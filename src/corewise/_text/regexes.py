r"""Users' regular expressions: checks on them, and their translation into llguidance's (Rust's) syntax.

JSON Schema's patterns are ECMA-262's, but validators use their own language's, and these disagree on what
`\d`, `\w` and `\s` match. So a pattern has a narrow reading, which matches only where all of them would, and
a wide one, which matches where any would.
"""

import re
from collections.abc import Iterator

from corewise._errors import CorewiseError
from corewise._text.lark import regex

MAX_REGEX_CHARACTERS = 5000  # some regexes take more than linear time to compile

_SPACES = r"\t-\r\p{Z}"
_NARROW = {"d": "0-9", "w": "0-9A-Za-z_", "s": _SPACES}
_WIDE = {
    "d": r"\p{Nd}",
    "w": r"0-9A-Za-z_\x80-\x{10FFFF}",
    "s": _SPACES + r"\x1C-\x1F\x85\x{FEFF}",
}
_POSIX_CLASS = r"\[:\^?[a-z]+:\]"
_TOKEN = re.compile(rf"\[\^?\]?(?:\\.|{_POSIX_CLASS}|[^\]\\])*+\]|\\.|\(\?[a-z-]+\)|\(\?:|.", re.DOTALL)
_CLASS_TOKEN = re.compile(rf"\\.|{_POSIX_CLASS}|--|.", re.DOTALL)
_IN_CLASS = {"[": r"\[", "&": r"\&", "~": r"\~", "--": r"-\-", r"\b": r"\x08"}  # Rust has set operators
_OUTSIDE_CLASS = {r"\<": "<", r"\>": ">"}  # and takes these for word boundaries


def check_regex(pattern: str, name: str) -> str:
    if len(pattern) > MAX_REGEX_CHARACTERS:
        raise CorewiseError(
            f"{name} has {len(pattern):,} characters, over the limit of {MAX_REGEX_CHARACTERS:,}. Shorten it."
        )
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # llguidance would drop it
        raise CorewiseError(f"{name} ends in a backslash that escapes nothing. Correct it.")
    return pattern


def reading(pattern: str, *, wide: bool = False) -> str:
    """The narrow or the wide reading of a pattern, in Rust's syntax."""
    return "".join(_read_token(token, wide) for token in _TOKEN.findall(pattern))


def matching_strings(pattern: str) -> str:
    """Among strings without escapes, a terminal for those in which a pattern in Rust's syntax is found."""
    tokens = _TOKEN.findall(pattern)
    flags = tokens.pop(0) if tokens and re.fullmatch(r"\(\?.+\)", tokens[0]) else ""
    return rf'("\"" ({" | ".join(regex(flags + each) for each in _searches(tokens))}) "\"")'


def _searches(tokens: list[str]) -> Iterator[str]:
    """For each alternative of a pattern, a regex for the whole of a text in which that is found."""
    pending = [tokens]
    while pending:
        tokens = pending.pop()
        outermost = list(_outermost(tokens))
        if bars := [index for index in outermost if tokens[index] == "|"]:
            pending += (tokens[a + 1 : b] for a, b in zip([-1, *bars], [*bars, len(tokens)], strict=True))
        elif outermost == [len(tokens) - 1] and tokens[0] in ("(", "(?:") and tokens[1] != "?":
            pending.append(tokens[1:-1])
        else:
            before, after = tokens[:1] != ["^"], tokens[-1:] != ["$"]
            yield "(?s:.*)" * before + "".join(tokens) + "(?s:.*)" * after


def _outermost(tokens: list[str]) -> Iterator[int]:
    """The indices of the tokens after which no group is open."""
    depth = 0
    for index, token in enumerate(tokens):
        depth += (token in ("(", "(?:")) - (token == ")")
        if depth == 0:
            yield index


def _read_token(token: str, wide: bool) -> str:
    if not token.startswith("[") or token == "[":
        return _shorthand(token, wide) or _OUTSIDE_CLASS.get(token, token)
    negated = token.startswith("[^")
    members = _CLASS_TOKEN.findall(token[1 + negated : -1])
    if any({f"\\{letter}", f"\\{letter.upper()}"} <= set(members) for letter in _NARROW):
        members = [r"\x00-\x{10FFFF}"]  # [\s\S] is everything, in any dialect
    inside = "".join(_shorthand(each, wide != negated) or _IN_CLASS.get(each, each) for each in members)
    return f"[{'^' * negated}{inside}]"


def _shorthand(token: str, wide: bool) -> str | None:
    if not re.fullmatch(r"\\[dwsDWS]", token):
        return None
    negated = token[1].isupper()
    return f"[{'^' * negated}{(_WIDE if wide != negated else _NARROW)[token[1].lower()]}]"
