"""What one reply may hold, and its grammar.

In llguidance's Lark, a `lazy` rule ends at its first match and wins over any other in progress, which is how
a marker takes over from free text.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from corewise._text.budget import ReasoningBudget
from corewise._text.lark import ANY_TEXT, JSON_WHITESPACE, LarkSource, literal, raw_regex
from corewise._text.reasoning import MESSAGE_BODY, MESSAGE_ROLE, MESSAGE_START, Channels, ThinkTags
from corewise._text.schema import ValueSet
from corewise._text.tools.formats import HERMES, SPACES, CallFormat, bare_call_prefixes


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    """First reasoning, then an answer or calls."""

    think: ThinkTags | None = None
    thinking: bool = False
    """Whether the prompt has already opened the think block."""
    continues: bool = False
    """Whether the prompt ends in the middle of the reasoning if `thinking`, and else of the answer."""
    trimmed: str = ""
    """Whitespace that ends the answer so far, but not the prompt. The model is likely to write it again."""
    starts_with_gap: bool = False
    """Whether the prompt ends with a closing tag, so that the newlines after it are still to come."""
    format: CallFormat = HERMES
    names: tuple[str, ...] = ()
    """The tools that may be called."""
    given_names: Mapping[str, str] = field(default_factory=dict)
    """The caller's name for each tool that the model knows by another."""
    parameters: Mapping[str, ValueSet] = field(default_factory=dict, compare=False)
    """Each tool's arguments. They give the types of those that are written as plain text."""
    required: bool = False
    """Whether calls must take the place of an answer."""
    parallel: bool = True
    constrained: bool = False
    """Whether an answer must fit a schema or the like. Only a free one can lead up to calls."""

    @property
    def markers(self) -> tuple[str, ...]:
        return (*(self.think.markers if self.think else ()), *(self.format.markers if self.names else ()))

    @property
    def is_plain(self) -> bool:
        """Whether all that the model writes is the answer."""
        return not (self.think or self.names or self.starts_with_gap or self.trimmed)

    @property
    def answering(self) -> bool:
        return self.continues and not self.thinking

    @property
    def free(self) -> bool:
        return not (self.required or self.constrained)

    @property
    def reasoning_ends(self) -> tuple[str, ...]:
        """The closing tag, and the start of a call if that can take its place."""
        call = self.format.trigger_in_reasoning if self.names else ""
        return tuple(filter(None, (self.think.close, call))) if self.think else ()

    def budget(self, tokens: int | None) -> ReasoningBudget | None:
        if tokens is None or self.answering or not (think := self.think):
            return None
        opening = "" if self.thinking else think.open.lstrip()
        ends = tuple(end.encode() for end in self.reasoning_ends)
        return ReasoningBudget(tokens, opening.encode(), ends, (think.before_close + think.close).encode())


def reply_rules(reply_format: ReplyFormat, *, exact_gap: bool = False) -> LarkSource:
    """A reply's grammar. It refers to `@arguments_N` for the Nth tool, and to `@answer` if constrained.

    `exact_gap` is for answers that may begin with a newline, which must not pass for the gap after reasoning.
    """
    think, free = reply_format.think, reply_format.free
    rules = {"answer": "@answer" if reply_format.constrained else raw_regex(ANY_TEXT), "start": "body"}
    bodies = [] if reply_format.required else ["answer"]
    if reply_format.names:
        rules |= _call_rules(reply_format)
        bodies.append("calls")
    rules["body"] = " | ".join(bodies)
    gap = "" if free else raw_regex(r"\n\n" if exact_gap else r"\n{0,2}")
    if isinstance(think, Channels):
        rules |= _message_rules(think, bodies, reply_format)
    elif think:
        spaces = SPACES if free else f"({re.escape(think.before_open)})?"
        rules["think_open[lazy]"] = raw_regex(spaces + re.escape(think.open))
        rules["think_rest[lazy]"] = _up_to(think.close)
        rules["reasoned"] = f"think_rest {gap} body"
        for call in reply_format.reasoning_ends[1:]:
            rules["think_until_call[lazy]"] = _up_to(call)
            rules["reasoned"] += " | think_until_call from_name"
        rules["start"] = "reasoned" if reply_format.thinking else "think_open reasoned | body"
    elif reply_format.starts_with_gap:
        rules["start"] = f"{gap} body"
    return LarkSource("".join(f"{name}: {rule}\n" for name, rule in rules.items()))


def _message_rules(channels: Channels, bodies: list[str], reply_format: ReplyFormat) -> dict[str, str]:
    """Only the first message may reason, so that a model cannot take up reasoning that a budget has ended."""
    header, role = raw_regex(channels.text_header + re.escape(MESSAGE_BODY)), literal(MESSAGE_ROLE)
    earlier = f"({header} message_rest {role})*" * reply_format.free
    is_text = {"answer": True, "calls": bool(reply_format.format.trigger)}  # else a call has its own header
    thought = f"think_rest {literal(MESSAGE_START + MESSAGE_ROLE)}"
    start = f"({literal(channels.open)} {thought})? {earlier} body"
    if reply_format.thinking:
        start = f"{thought} {earlier} body"
    elif reply_format.answering:
        in_this_message = [body for body in bodies if is_text[body]]
        closing = "message_rest" if reply_format.free else literal(channels.close + MESSAGE_START)
        start = " | ".join([*in_this_message, f"{closing} {role} {earlier} body"])
    return {
        "think_rest[lazy]": _up_to(channels.close),
        "message_rest[lazy]": _up_to(channels.close + MESSAGE_START),
        "body": " | ".join(f"{header * is_text[body]} {body}" for body in bodies),
        "start": start,
    }


def _call_rules(reply_format: ReplyFormat) -> dict[str, str]:
    call_format, free = reply_format.format, reply_format.free
    space = '" "? ' * (call_format.notation is None)
    arguments = [f"{space}@arguments_{index}" for index in range(len(reply_format.names))]
    namings = [call_format.naming(name) for name in reply_format.names]
    more = f"({raw_regex(call_format.link)} call)*" if reply_format.parallel and call_format.link else ""
    rules = {
        "call": " | ".join(
            f"{raw_regex(naming)} {rest}" for naming, rest in zip(namings, arguments, strict=True)
        ),
        "rest": f"{more} {raw_regex(call_format.tail) or literal('')}",
        "from_name": "call rest",
    }
    starts = [f"{raw_regex(call_format.before_name)} from_name"]
    if call_format.trigger:
        rules["trigger[lazy]"] = raw_regex(ANY_TEXT * free + re.escape(call_format.trigger))
        starts = [f"trigger {starts[0]}"]
    else:  # one lexeme, or the lexer would be too far into ` to=self` to read ` to=search`
        heads = (raw_regex(call_format.before_name + naming) for naming in namings)
        starts = [f"{head} {rest} rest" for head, rest in zip(heads, arguments, strict=True)]
    if call_format.late_trigger and free:
        rules["late_trigger[lazy]"] = _up_to(call_format.late_trigger)
        starts.append("late_trigger from_name")
    bare = call_format.bare and not reply_format.answering
    if bare and reply_format.constrained:
        # The lexer never goes back, so a head must be cut into the same tokens as a JSON answer like it.
        gap = f" {raw_regex(JSON_WHITESPACE)}? "
        rules["last_key[lazy]"] = literal(bare_call_prefixes("")[0][-1])
        for name, rest in zip(reply_format.names, arguments, strict=True):
            for *tokens, _ in bare_call_prefixes(name):
                starts.append(f"{gap.join([*map(literal, tokens), 'last_key', literal(':')])} {rest} rest")
    elif bare:
        for index, naming in enumerate(namings):
            rules[f"bare_{index}[lazy]"] = raw_regex(SPACES * free + call_format.before_name + naming)
            starts.append(f"bare_{index} {arguments[index]} rest")
    return rules | {"calls": " | ".join(starts)}


def _up_to(marker: str) -> str:
    return raw_regex(ANY_TEXT + re.escape(marker))
