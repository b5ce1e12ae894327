"""How each family of models writes tool calls and reasoning.

The grammar and the parser are both built from these descriptions, so they cannot drift apart. The patterns
keep to the syntax that Python's regexes share with llguidance's.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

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


def bare_heads(name: str) -> list[list[str]]:
    """The ways to begin a bare call, each as the JSON tokens up to the colon before the arguments."""
    rest = ['"name"', ":", f'"{name}"', ",", '"parameters"']
    return [["{", *rest], ["{", '"type"', ":", '"function"', ",", *rest]]


class ThinkTags(NamedTuple):
    open: str
    close: str


THINK_TAGS = (ThinkTags("<think>", "</think>"), ThinkTags("[THINK]", "[/THINK]"))

# gpt-oss replies in messages, each after a header that names its channel. The prompt ends with the first
# HARMONY_START. Reasoning is a message in the channel `analysis`, and the answer one in `final`.
HARMONY = ThinkTags("<|channel|>analysis<|message|>", "<|end|>")
HARMONY_START, HARMONY_FINAL = "<|start|>assistant", "<|channel|>final<|message|>"
HARMONY_BODY, HARMONY_NEXT = "<|message|>", HARMONY.close + HARMONY_START
_HARMONY_MARKERS = ("<|start|>", "<|channel|>", HARMONY_BODY, HARMONY.close)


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
        think = _HARMONY_MARKERS if self.think == HARMONY else self.think or ()
        return (*think, *(self.format.markers if self.names else ()))
