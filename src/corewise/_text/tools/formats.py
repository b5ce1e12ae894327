"""Each family's format of tool calls.

The grammar and the parser are both built from these descriptions, so they cannot drift apart. The patterns
keep to the syntax that Python's regexes share with llguidance's.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from corewise._text.schema.notations import PYTHON, Literals, Notation, Quotes, Tags

WHITESPACE = " \t\r\n"
SPACES = r"[ \t\r\n]*"


class Spelling(NamedTuple):
    """How we write calls where a template cannot: `open`, each `call` with `between` them, and `close`."""

    open: str
    call: str
    """With NAME and ARGUMENTS in it."""
    between: str
    close: str
    after_text: str = ""


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """Calls are `trigger before_name CALL (link CALL)* tail`, and a CALL is `NAME after_name ARGUMENTS`.

    Triggers are literal, and the other parts of that are regexes.
    """

    trigger: str
    """Empty where calls are messages of their own, which begin with `before_name`."""
    before_name: str = ""
    after_name: str = ""
    """NAME in it stands for the name again."""
    notation: Notation | None = None
    """Of the arguments. None is JSON."""
    link: str | None = None
    """None if the template takes one call a turn."""
    tail: str = ""
    markers: tuple[str, ...]
    """The parts that a vocabulary may hold as special tokens."""

    bare: bool = False
    """Whether an answer that starts with a call may leave out the trigger."""
    late_trigger: str = ""
    """The text just before the name, if a model that has left out the trigger is to be understood by it."""
    trigger_in_reasoning: str = ""
    """All the text before the name, if a model may write it without having closed its reasoning."""
    short_ids: bool = False
    """Whether the template insists on call ids of nine letters and digits."""

    cue: str | None = None
    """For templates that show no calls: a regex that recognises the format in a prompt with tools."""
    spelling: Spelling | None = None

    def naming(self, name: str) -> str:
        """A regex for the text from this name to its arguments."""
        return re.escape(name) + self.after_name.replace("NAME", re.escape(name))

    def head(self, before: str, names: Iterable[str]) -> re.Pattern[str]:
        """Matches from `before` to the first character of the arguments. It has the group `name`."""
        naming = f"(?P<name>{'|'.join(map(re.escape, names))}){self.after_name.replace('NAME', '(?P=name)')}"
        first = "<" if isinstance(self.notation, Tags) else self.notation.open if self.notation else "{"
        return re.compile(before + naming + SPACES + re.escape(first))


_ID = "[A-Za-z0-9]{9}"
_NAME_KEY = r'\{"name": ?"'
_ARGUMENTS_KEY = r'", ?"arguments":'
_JSON_CALL = '{"name": "NAME", "arguments": ARGUMENTS}'
_GAP = r"[ \t\n]{0,42}"  # a bare call may get the whitespace of a JSON answer beside its own
_TOOL_CALL_TAGS = ("<tool_call>", "</tool_call>")

HERMES = CallFormat(  # Qwen3's, Granite 4's and SmolLM3's too
    trigger="<tool_call>",
    before_name=rf"\n?{_NAME_KEY}",
    after_name=_ARGUMENTS_KEY,
    link=rf"\}}\n?</tool_call>\n?<tool_call>\n?{_NAME_KEY}",
    tail=r"\}\n?</tool_call>\n?",  # a model that writes the newline may mean to end, and must be able to
    markers=_TOOL_CALL_TAGS,
    cue=rf"<tool_call>\n?{_NAME_KEY[:-1]}",
    spelling=Spelling("", f"<tool_call>\n{_JSON_CALL}\n</tool_call>", "\n", "", after_text="\n"),
)
LLAMA_3 = CallFormat(
    trigger="<|python_tag|>",
    before_name=_GAP.join([r"\{", f'("type"{_GAP}:{_GAP}"function"{_GAP},{_GAP})?"name"', ":", '"']),
    after_name=_GAP.join(['"', ",", '"parameters"', ":"]),
    tail=rf"{_GAP}\}}",
    markers=("<|python_tag|>",),
    bare=True,
)
MISTRAL_LIST = CallFormat(
    trigger="[TOOL_CALLS]",
    before_name=rf" ?\[{_NAME_KEY}",
    after_name=_ARGUMENTS_KEY,
    link=rf'(, ?"id": ?"{_ID}")?\}}, ?{_NAME_KEY}',
    tail=rf'(, ?"id": ?"{_ID}")?\}}\]',
    markers=("[TOOL_CALLS]",),
    short_ids=True,
)
MISTRAL_ARGS = CallFormat(
    trigger="[TOOL_CALLS]",
    after_name=rf"(\[CALL_ID\]{_ID})?\[ARGS\]",
    link=r"\[TOOL_CALLS\]",
    markers=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    short_ids=True,
)


def _json_list(open: str, close: str, cue: str | None = None) -> CallFormat:
    return CallFormat(
        trigger=open,
        before_name=_GAP.join(["", r"\[", r"\{", '"name": ?"']),
        after_name=_GAP.join(['",', '"arguments":']),
        link=_GAP.join(["", r"\},", r"\{", '"name": ?"']),
        tail=_GAP.join(["", r"\}", rf"\]({re.escape(close)})?\n?"]),
        markers=(open, close),
        cue=cue,
        spelling=Spelling(f"{open}[", _JSON_CALL, ", ", f"]{close}"),
    )


NEMOTRON_H = _json_list("<TOOLCALL>", "</TOOLCALL>")
PHI_4 = _json_list("<|tool_call|>", "<|/tool_call|>", cue=r"<\|/tool\|>")
GRANITE_3 = _json_list("<|tool_call|>", "", cue=r"<\|tool_call\|>|available_tools<\|end_of_role\|>")

_CALLS, _CALL, _SEP = "<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>"
_END_CALL, _END_CALLS = "<｜tool▁call▁end｜>", "<｜tool▁calls▁end｜>"
DEEPSEEK_V3_1 = CallFormat(
    trigger=_CALLS,
    before_name=_CALL,
    after_name=_SEP,
    link=_END_CALL + _CALL,
    tail=_END_CALL + _END_CALLS,
    markers=(_CALLS, _CALL, _SEP, _END_CALL, _END_CALLS),
    spelling=Spelling(_CALLS, f"{_CALL}NAME{_SEP}ARGUMENTS{_END_CALL}", "", _END_CALLS),
)
DEEPSEEK_V3 = replace(  # R1's and V2.5's too
    DEEPSEEK_V3_1,
    before_name=f"{_CALL}function{_SEP}",
    after_name=r"\n```json\n",
    link=rf"\n```{_END_CALL}\n?{_CALL}function{_SEP}",
    tail=rf"\n```{_END_CALL}({_END_CALLS})?",  # their templates leave out the last after a single call
    cue="<｜tool▁outputs▁begin｜>",
    spelling=Spelling(
        _CALLS, f"{_CALL}function{_SEP}NAME\n```json\nARGUMENTS\n```{_END_CALL}", "\n", _END_CALLS
    ),
)

_CHANNEL = r"(<\|channel\|>(commentary|analysis))?"
GPT_OSS = CallFormat(  # its template puts the channel after the recipient, and the model often before
    trigger="",
    before_name=rf"{_CHANNEL} to=functions\.",
    after_name=rf"{_CHANNEL}(( | ?<\|constrain\|>)json| code)?<\|message\|>",
    markers=(),
)
MUSE_GLIMMER = CallFormat(
    trigger="",
    before_name=" to=",
    after_name=r'<\|message\|><atem:function_calls>\n<atem:invoke name="NAME">',
    notation=Tags(r'\n<atem:parameter name="', '">', "</atem:parameter>", r"\n</atem:invoke>"),
    link=r"\n</atem:function_calls><\|eom\|><\|start\|>assistant to=",
    tail=r"\n</atem:function_calls>",
    markers=(
        *("<atem:function_calls>", "<atem:invoke", "<atem:parameter"),
        *("</atem:function_calls>", "</atem:invoke>", "</atem:parameter>"),
    ),
)
QWEN_XML = CallFormat(  # Qwen3-Coder, Qwen3.5 and later, Nemotron 3 and LFM3
    trigger="<tool_call>",
    before_name=r"\n?<function=",
    after_name=">",
    notation=Tags(r"\n{0,2}<parameter=", r">\n", "\n</parameter>", r"\n{0,2}</function>"),
    link=r"\n?</tool_call>\n{0,2}<tool_call>\n?<function=",
    tail=r"\n?</tool_call>\n{0,2}",
    markers=_TOOL_CALL_TAGS,
    late_trigger="<function=",
    trigger_in_reasoning="<tool_call>\n<function=",
)
GLM = CallFormat(
    trigger="<tool_call>",
    notation=Tags(r"\n?<arg_key>", r"</arg_key>\n?<arg_value>", "</arg_value>", r"\n?</tool_call>"),
    link=r"\n?<tool_call>",
    tail=r"\n?",
    markers=(*_TOOL_CALL_TAGS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
)
GEMMA_4 = CallFormat(
    trigger="<|tool_call>",
    before_name="call:",
    notation=Literals("{", ":", "}", (Quotes('<|"|>', '<|"|>'),), bare_keys=True),
    link=r"<tool_call\|><\|tool_call>call:",
    tail=r"<tool_call\|>",
    markers=("<|tool_call>", "<tool_call|>", '<|"|>'),
)
LFM_2 = CallFormat(
    trigger="<|tool_call_start|>",
    before_name=r"\[",
    notation=PYTHON,
    link=", ?",
    tail=r"\]<\|tool_call_end\|>",
    markers=("<|tool_call_start|>", "<|tool_call_end|>"),
    cue=r"List of tools: (<\|tool_list_start\|>)?\[",
    spelling=Spelling("<|tool_call_start|>[", "NAME(ARGUMENTS)", ", ", "]<|tool_call_end|>"),
)
OLMO_3 = CallFormat(
    trigger="<function_calls>",
    notation=PYTHON,
    link=r"\n",
    tail=r"\n?</function_calls>",
    markers=("<function_calls>", "</function_calls>"),
)

CALL_FORMATS = {
    "Hermes": HERMES,
    "Mistral list": MISTRAL_LIST,
    "Mistral": MISTRAL_ARGS,
    "Nemotron-H": NEMOTRON_H,
    "Phi-4": PHI_4,
    "Granite 3": GRANITE_3,
    "DeepSeek V3": DEEPSEEK_V3,
    "DeepSeek V3.1": DEEPSEEK_V3_1,
    "gpt-oss": GPT_OSS,
    "Muse Glimmer": MUSE_GLIMMER,
    "Qwen XML": QWEN_XML,
    "GLM": GLM,
    "Gemma 4": GEMMA_4,
    "LFM2": LFM_2,
    "Olmo 3": OLMO_3,
    "Llama 3": LLAMA_3,
}
"""In the order in which a template is tested for them."""


def bare_call_prefixes(name: str) -> list[list[str]]:
    """The ways to begin a bare call, each as the JSON tokens up to the colon before the arguments."""
    rest = ['"name"', ":", f'"{name}"', ",", '"parameters"']
    return [["{", *rest], ["{", '"type"', ":", '"function"', ",", *rest]]
