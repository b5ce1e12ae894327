"""The grammar of a whole reply: reasoning, then an answer or calls whose arguments fit their schemas.

It is Lark, in llguidance's dialect. A `lazy` rule ends at its first match and wins over any other that is
under way, which is how a marker takes over from free text.
"""

import re

from corewise._text.lark import JSON_WHITESPACE, LarkSource, literal
from corewise._text.tool_formats import (
    HARMONY,
    HARMONY_FINAL,
    HARMONY_START,
    SPACES,
    CallFormat,
    ReplyFormat,
    bare_heads,
)

_ANY = "(?s:.*)"


def reply_rules(reply_format: ReplyFormat, *, exact_gap: bool = False) -> LarkSource:
    """Refers to `@arguments_N` for the Nth tool of the outline, and to `@answer` if that is constrained.

    `exact_gap` is for answers that may begin with a newline, which must not pass for the gap after reasoning.
    """
    free = not (reply_format.required or reply_format.constrained)
    rules = {"body": "@answer" if reply_format.constrained else _regex(_ANY)}
    if reply_format.names:
        rules |= _call_rules(reply_format, free)
        rules["body"] = "calls" if reply_format.required else f"calls | {rules['body']}"
    rules["start"] = "body"
    if reply_format.think:
        rules["think_open[lazy]"] = _regex(SPACES * free + re.escape(reply_format.think.open))
        rules["think_rest[lazy]"] = _regex(_ANY + re.escape(reply_format.think.close))
        gap = "" if free else _regex(r"\n\n" if exact_gap else r"\n{0,2}")
        header = ""
        if reply_format.think == HARMONY:
            gap, header = literal(HARMONY_START), literal(HARMONY_FINAL)
        think = f"think_rest {gap}" if reply_format.thinking else f"(think_open think_rest {gap})?"
        rules["start"] = f"{think} {header} body"
    return LarkSource("".join(f"{name}: {rule}\n" for name, rule in rules.items()))


def _call_rules(reply_format: ReplyFormat, free: bool) -> dict[str, str]:
    form = reply_format.format
    arguments = [f'" "? @arguments_{index}' for index in range(len(reply_format.names))]
    namings = [form.naming([name]) for name in reply_format.names]
    rules = {
        "trigger[lazy]": _regex(_ANY * free + re.escape(form.trigger)),
        "call": " | ".join(
            f"{_regex(naming)} {rest}" for naming, rest in zip(namings, arguments, strict=True)
        ),
    }
    first = f"trigger {_regex(form.before_name)} call"
    if form.bare and reply_format.constrained:
        # The lexer never goes back, so a head must be cut into the same tokens as a JSON answer like it.
        gap = f" {_regex(JSON_WHITESPACE)}? "
        rules["last_key[lazy]"] = literal(bare_heads("")[0][-1])
        for name, rest in zip(reply_format.names, arguments, strict=True):
            for *tokens, _ in bare_heads(name):
                first += f" | {gap.join([*map(literal, tokens), 'last_key', literal(':')])} {rest}"
    elif form.bare:
        for index, naming in enumerate(namings):
            rules[f"bare_{index}[lazy]"] = _regex(SPACES * free + form.before_name + naming)
            first += f" | bare_{index} {arguments[index]}"
    link = _link(form) if reply_format.parallel else None
    more = "" if link is None else f"({_regex(link)} call)*"
    # A model that writes a separator may mean to end there, and must not be driven into another call.
    return rules | {"calls": f"({first}) {more} {_regex(form.tail + (form.separator or ''))}"}


def _link(form: CallFormat) -> str | None:
    """What leads from one call's arguments to the next call's name."""
    if form.separator is None:
        return form.link
    return form.tail + form.separator + re.escape(form.trigger) + form.before_name


def _regex(pattern: str) -> str:
    return "/" + pattern.replace("/", r"\/") + "/" if pattern else ""
