r"""Users' regular expressions: checks on them, and their translation into llguidance's (Rust's) syntax.

JSON Schema's patterns are ECMA-262's, but validators use their own language's, and these disagree on what
`\d`, `\w` and `\s` match. So a pattern has a narrow reading, which matches only where all of them would, and
a wide one, which matches where any would.
"""

import re
from collections.abc import Iterator

from corewise._errors import CorewiseError
from corewise._text.lark import Language, regex

MAX_REGEX_CHARACTERS = 5000  # some regexes take more than linear time to compile
MAX_AMBIGUOUS_REPEATS = 2000
MAX_AMBIGUOUS_UNICODE_REPEATS = 500  # the letters of Unicode take hundreds of states in UTF-8

_SPACES = r"\t-\r\p{Z}"
_NARROW = {"d": "0-9", "w": "0-9A-Za-z_", "s": _SPACES}
_WIDE = {
    "d": r"\p{Nd}",
    "w": r"0-9A-Za-z_\x80-\x{10FFFF}",
    "s": _SPACES + r"\x1C-\x1F\x85\x{FEFF}",
}
_POSIX_CLASS = r"\[:\^?[a-z]+:\]"
_TOKEN = re.compile(rf"\[\^?\]?(?:\\.|{_POSIX_CLASS}|[^\]\\])*+\]|\\.|\(\?[a-z-]+\)|\(\?:|.", re.DOTALL)
_CHARACTER = r"\\[^dwsDWS]|[^\\]"
_CLASS_MEMBER = re.compile(rf"(\\[dwsDWS]|{_POSIX_CLASS})|({_CHARACTER})(?:-({_CHARACTER}))?")
_DOTALL_FLAG = re.compile(r"\(\?[a-z]*s")
_ECMA_DOT = r"[^\n\r\x{2028}\x{2029}]"
_REPEAT = re.compile(r"[*+]|\{(\d{1,10})(?:,(\d{0,10}))?\}")
_IN_CLASS = {"[": r"\[", "&": r"\&", "~": r"\~", "-": r"\-", r"\b": r"\x08"}  # Rust has set operators
_OUTSIDE_CLASS = {r"\<": "<", r"\>": ">"}  # and takes these for word boundaries


def check_regex(pattern: str, name: str) -> str:
    if len(pattern) > MAX_REGEX_CHARACTERS:
        raise CorewiseError(
            f"{name} has {len(pattern):,} characters, over the limit of {MAX_REGEX_CHARACTERS:,}. Shorten it."
        )
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # llguidance would drop it
        raise CorewiseError(f"{name} ends in a backslash that escapes nothing. Correct it.")
    return pattern


def check_ambiguity(pattern: str, name: str) -> None:
    r"""Refuses a pattern like `(\w{1,30} ?){1,500}`, whose masks would stall every request in the batch.

    The lexer tracks each way to divide the text so far among the repetitions. If there can be several, their
    number grows to the product of the nested bounds. `pattern` is in Rust's syntax.
    """
    open_groups: list[tuple[int, int]] = []  # where each starts, and `repeats` before it
    repeats = 1  # the largest product of nested bounds so far in the innermost group
    for token in _TOKEN.finditer(pattern):
        if token[0] in ("(", "(?:"):
            open_groups.append((token.start(), repeats))
            repeats = 1
        elif token[0] == ")" and open_groups:
            start, before = open_groups.pop()
            group, repeat = pattern[start : token.end()], _REPEAT.match(pattern, token.end())
            repeats *= _bound(repeat)
            has_letters = re.search(r"\\w|\\p\{?L", group)
            limit = MAX_AMBIGUOUS_UNICODE_REPEATS if has_letters else MAX_AMBIGUOUS_REPEATS
            if repeat and repeats > limit and _is_ambiguous(group, name):
                raise CorewiseError(
                    f"{name} repeats a group that can divide one text in many ways, and its bounds multiply "
                    f"to over {limit:,}. Lower them, or require the separator, as in "
                    r"\w+( \w+){0,999}."
                )
            repeats = max(repeats, before)
        else:
            repeats = max(repeats, _bound(_REPEAT.match(pattern, token.start())))


def _bound(repeat: re.Match[str] | None) -> int:
    """How far the lexer counts for this quantifier."""
    return max(1, int(repeat[2] or repeat[1] or 1)) if repeat else 1


def _is_ambiguous(group: str, name: str) -> bool:
    """Whether some text matches both one repetition of `group` and several."""
    # The search would count up to each inner bound, so those are left out.
    group = re.sub(r"\{(\d+),\d*\}", lambda bounds: "{0,}" if bounds[1] == "0" else "{1,}", group)
    group = re.sub(r"(?<!\\[xuU])\{\d+\}", "{1}", group)
    rules = f"start: BOTH\nBOTH: ONE & (ONE ONE+)\nONE: {regex(group)}"
    return Language(rules, name).count(1) > 0


def translate_pattern(pattern: str, *, wide: bool = False) -> str:
    """The narrow or the wide reading of a JSON Schema pattern, in Rust's syntax."""
    dot = "." if wide or _DOTALL_FLAG.search(pattern) else _ECMA_DOT
    return "".join(
        dot if token == "." else _translate_token(token, wide) for token in _TOKEN.findall(pattern)
    )


def texts_matching(pattern: str) -> str:
    """A terminal for the texts in which a pattern in Rust's syntax is found."""
    tokens = _TOKEN.findall(pattern)
    flags = tokens.pop(0) if tokens and re.fullmatch(r"\(\?.+\)", tokens[0]) else ""
    return f"({' | '.join(regex(flags + each) for each in _searches(tokens))})"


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


def _translate_token(token: str, wide: bool) -> str:
    if not token.startswith("[") or token == "[":
        return _shorthand(token, wide) or _OUTSIDE_CLASS.get(token, token)
    negated = token.startswith("[^")
    members = _CLASS_MEMBER.findall(token[1 + negated : -1])
    sets = {named for named, _, _ in members}
    inside = "".join(
        _shorthand(named, wide != negated)
        or named
        or "-".join(_IN_CLASS.get(end, end) for end in ends if end)
        for named, *ends in members
    )
    if any({f"\\{letter}", f"\\{letter.upper()}"} <= sets for letter in _NARROW):
        inside = r"\x00-\x{10FFFF}"  # [\s\S] is everything, in any dialect
    return f"[{'^' * negated}{inside}]"


def _shorthand(token: str, wide: bool) -> str | None:
    if not re.fullmatch(r"\\[dwsDWS]", token):
        return None
    negated = token[1].isupper()
    return f"[{'^' * negated}{(_WIDE if wide != negated else _NARROW)[token[1].lower()]}]"
