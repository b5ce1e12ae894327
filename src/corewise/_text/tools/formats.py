"""Each family's format of tool calls, and the grammar of a reply in it.

The grammar and the parser are both built from these descriptions, so they cannot drift apart. The patterns
keep to the syntax that Python's regexes share with llguidance's.

In llguidance's Lark, a `lazy` rule ends at its first match and wins over any other in progress, which is how
a marker takes over from free text.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from corewise._text.lark import JSON_WHITESPACE, LarkSource, literal
from corewise._text.reasoning import HARMONY, HARMONY_FINAL, HARMONY_MARKERS, HARMONY_START, ThinkTags

WHITESPACE = " \t\r\n"
SPACES = r"[ \t\r\n]*"


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """A call is `trigger before_name NAME after_name {ARGUMENTS} tail`. All but the trigger are regexes."""

    trigger: str
    before_name: str = ""
    after_name: str
    tail: str = ""
    separator: str | None = None
    """What stands between a tail and the next trigger, if each call has a trigger of its own."""
    link: str | None = None
    """What leads from one call's arguments to the next name, if the calls form a list."""
    bare: bool = False
    """Whether an answer that starts with a call may leave out the trigger."""
    markers: tuple[str, ...]
    """The parts that a vocabulary may hold as special tokens."""
    short_ids: bool = False
    """Whether the template insists on call ids of nine letters and digits."""

    def naming(self, names: Iterable[str]) -> str:
        """A regex for the text from any of these names to its arguments. The name is its first group."""
        return f"({'|'.join(map(re.escape, names))}){self.after_name}"

    def occurs(self, text: str, name: str, arguments: str) -> bool:
        """Whether `text` has this call in this format."""
        trigger = r"(^|[>\s])" if self.bare else re.escape(self.trigger)
        head = trigger + self.before_name + self.naming([name])
        return re.search(head + SPACES + re.escape(arguments) + self.tail, text) is not None


_ID = "[A-Za-z0-9]{9}"
_NAME_KEY = r'\{"name": ?"'
_ARGUMENTS_KEY = r'", ?"arguments":'
_LISTED_TAIL = rf'(, ?"id": ?"{_ID}")?\}}'
_GAP = r"[ \t\n]{0,42}"  # a bare call may get the whitespace of a JSON answer beside its own

HERMES = CallFormat(  # Qwen's too
    trigger="<tool_call>",
    before_name=rf"\n?{_NAME_KEY}",
    after_name=_ARGUMENTS_KEY,
    tail=r"\}\n?</tool_call>",
    separator=r"\n?",
    markers=("<tool_call>", "</tool_call>"),
)
LLAMA_3 = CallFormat(  # its templates take one call a turn
    trigger="<|python_tag|>",
    before_name=_GAP.join([r"\{", f'("type"{_GAP}:{_GAP}"function"{_GAP},{_GAP})?"name"', ":", '"']),
    after_name=_GAP.join(['"', ",", '"parameters"', ":"]),
    tail=rf"{_GAP}\}}",
    bare=True,
    markers=("<|python_tag|>",),
)
MISTRAL_LIST = CallFormat(
    trigger="[TOOL_CALLS]",
    before_name=rf" ?\[{_NAME_KEY}",
    after_name=_ARGUMENTS_KEY,
    tail=rf"{_LISTED_TAIL}\]",
    link=rf"{_LISTED_TAIL}, ?{_NAME_KEY}",
    markers=("[TOOL_CALLS]",),
    short_ids=True,
)
MISTRAL_ARGS = CallFormat(
    trigger="[TOOL_CALLS]",
    after_name=rf"(\[CALL_ID\]{_ID})?\[ARGS\]",
    separator="",
    markers=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    short_ids=True,
)
CALL_FORMATS = (HERMES, MISTRAL_LIST, MISTRAL_ARGS, LLAMA_3)


def bare_call_prefixes(name: str) -> list[list[str]]:
    """The ways to begin a bare call, each as the JSON tokens up to the colon before the arguments."""
    rest = ['"name"', ":", f'"{name}"', ",", '"parameters"']
    return [["{", *rest], ["{", '"type"', ":", '"function"', ",", *rest]]


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    """What one reply may hold: first reasoning, then an answer or calls."""

    think: ThinkTags | None = None
    thinking: bool = False
    """Whether the prompt has already opened the think block."""
    format: CallFormat = HERMES
    names: tuple[str, ...] = ()
    """The tools that may be called."""
    required: bool = False
    """Whether calls must take the place of an answer."""
    parallel: bool = True
    constrained: bool = False
    """Whether an answer must fit a schema or the like. Only a free one can lead up to calls."""

    @property
    def markers(self) -> tuple[str, ...]:
        think = HARMONY_MARKERS if self.think == HARMONY else self.think or ()
        return (*think, *(self.format.markers if self.names else ()))


_ANY = "(?s:.*)"


def reply_rules(reply_format: ReplyFormat, *, exact_gap: bool = False) -> LarkSource:
    """A reply's grammar. It refers to `@arguments_N` for the Nth tool, and to `@answer` if constrained.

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
    call_format = reply_format.format
    arguments = [f'" "? @arguments_{index}' for index in range(len(reply_format.names))]
    namings = [call_format.naming([name]) for name in reply_format.names]
    rules = {
        "trigger[lazy]": _regex(_ANY * free + re.escape(call_format.trigger)),
        "call": " | ".join(
            f"{_regex(naming)} {rest}" for naming, rest in zip(namings, arguments, strict=True)
        ),
    }
    first = f"trigger {_regex(call_format.before_name)} call"
    if call_format.bare and reply_format.constrained:
        # The lexer never goes back, so a head must be cut into the same tokens as a JSON answer like it.
        gap = f" {_regex(JSON_WHITESPACE)}? "
        rules["last_key[lazy]"] = literal(bare_call_prefixes("")[0][-1])
        for name, rest in zip(reply_format.names, arguments, strict=True):
            for *tokens, _ in bare_call_prefixes(name):
                first += f" | {gap.join([*map(literal, tokens), 'last_key', literal(':')])} {rest}"
    elif call_format.bare:
        for index, naming in enumerate(namings):
            rules[f"bare_{index}[lazy]"] = _regex(SPACES * free + call_format.before_name + naming)
            first += f" | bare_{index} {arguments[index]}"
    link = _link(call_format) if reply_format.parallel else None
    more = "" if link is None else f"({_regex(link)} call)*"
    # A model that writes a separator may mean to end there, and must not be driven into another call.
    return rules | {"calls": f"({first}) {more} {_regex(call_format.tail + (call_format.separator or ''))}"}


def _link(call_format: CallFormat) -> str | None:
    """What leads from one call's arguments to the next call's name."""
    if call_format.separator is None:
        return call_format.link
    return call_format.tail + call_format.separator + re.escape(call_format.trigger) + call_format.before_name


def _regex(pattern: str) -> str:
    return "/" + pattern.replace("/", r"\/") + "/" if pattern else ""
