"""Tiny models' templates and tokenizers, one for each way of writing tool calls."""

from pathlib import Path

from corewise._text import ChatFormatter, ChatTemplate, Tokenizer
from support.tokenizer import CHATML, add_tokens, write_sentencepiece_tokenizer, write_tokenizer

VOCAB_SIZE = 332
ENDS = {0, 2}


def _template(calls: str, ending: str = "", content: str = "{{ m.content }}") -> str:
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}: "
        + content
        + "{{ ' #' + m.tool_call_id if m.role == 'tool' }}"
        "{% for c in m.tool_calls %}{% set f = c.function %}" + calls + "{% endfor %};{% endfor %}"
        "assistant: " + ending
    )


_HERMES = "<tool_call>\n{{ f | tojson }}\n</tool_call>"
_NINE = "{{ raise_exception('ids have nine characters') if c.id | length != 9 }}"
_LISTED = (
    "{{ '[TOOL_CALLS] [' if loop.first else ', ' }}{{ dict(f, id=c.id) | tojson }}{{ ']' if loop.last }}"
)
_LLAMA = "{{ {'name': f.name, 'parameters': f.arguments} | tojson }}"
_SWITCH = "{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false }}"
_HARMONY = (
    "Effort: {{ reasoning_effort | default('medium') }}\n{{ tools | tojson if tools }}{% for m in messages %}"
    "{{ raise_exception('one or the other') if m.tool_calls and m.content and m.thinking }}"
    "{% if m.tool_calls %}{% set f, aside = m.tool_calls[0].function, m.content or m.thinking %}"
    "{{ '<|start|>assistant<|channel|>analysis<|message|>' + aside + '<|end|>' if aside }}"
    "<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
    "{{ f.arguments | tojson }}<|call|>{% else %}<|start|>{{ m.role }}"
    "{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}<|start|>assistant"
)
_THINKS = "{{ '<think>\\n' + m.reasoning_content + '\\n</think>' if m.reasoning_content }}{{ m.content }}"


def _each_argument(text: str) -> str:
    return "{% for k, v in f.arguments.items() %}" + text + "{% endfor %}"


_VALUE = "{{ v if v is string else v | tojson }}"
_XML = (
    "{{ '<tool_call>\\n<function=' + f.name + '>\\n' }}"
    + _each_argument("<parameter={{ k }}>\n{{ v }}\n</parameter>\n")
    + "</function>\n</tool_call>"
)
_PAIRS = "<tool_call>{{ f.name }}" + _each_argument(
    f"<arg_key>{{{{ k }}}}</arg_key><arg_value>{_VALUE}</arg_value>"
)
_PYTHON = "{{ f.name }}(" + _each_argument("{{ k }}={{ v | tojson }}{{ ', ' if not loop.last }}") + ")"
_GEMMA_VALUE = (
    '{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for k in v %}{{ k }}:{{ show(v[k]) }}{{ ',' if not loop.last }}{% endfor %}}{% elif v is sequence %}["
    "{% for e in v %}{{ show(e) }}{{ ',' if not loop.last }}{% endfor %}]{% else %}{{ v | tojson }}"
    "{% endif %}{% endmacro %}"
)
_GEMMA_THINKS = "{{ '<|channel>thought\\n' + m.reasoning + '\\n<channel|>' if m.reasoning }}{{ m.content }}"
_RECIPIENTS = (
    "Strength: {{ reasoning_strength }}{{ tools | tojson if tools }}{% for m in messages %}"
    "{{ '<|start|>assistant to=self<|message|>' + m.reasoning_content + '<|eom|>' if m.reasoning_content }}"
    "{% for c in m.tool_calls %}{% set f = c.function %}<|start|>assistant to={{ f.name }}<|message|>"
    '<atem:function_calls>\n<atem:invoke name="{{ f.name }}">\n'
    + _each_argument(f'<atem:parameter name="{{{{ k }}}}">{_VALUE}</atem:parameter>\n')
    + "</atem:invoke>\n</atem:function_calls>{{ ';' if loop.last else '<|eom|>' }}"
    "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }};{% endfor %}{% endfor %}<|start|>assistant"
)


def _listed(open: str, call: str, between: str, close: str) -> str:
    return f"{{{{ {open!r} if loop.first else {between!r} }}}}{call}{{{{ {close!r} if loop.last }}}}"


def _deepseek(call: str) -> str:
    """It shows no tools, and takes arguments only as text."""
    calls = _listed(
        "<｜tool▁calls▁begin｜>",
        f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>",
        "",
        "<｜tool▁calls▁end｜>",
    )
    return _template(calls).replace("{{ tools | tojson if tools }}", "")


def _without_calls(tools: str) -> str:
    return "{% for m in messages %}" + tools + "{{ m.role }}: {{ m.content }};{% endfor %}assistant: "


# The template, and the tokens that are added to the vocabulary as special ones.
MODELS = {
    "plain": (CHATML, []),
    "hermes": (_template(_HERMES), ["<tool_call>", "</tool_call>"]),
    "tokens_only": (_template(_HERMES), ["<think>", "</think>"]),
    "thinker": (_template(_HERMES, content=_THINKS), ["<think>", "</think>"]),
    "opened": (_template(_HERMES, "<think>\n\n"), []),
    "closed": (_template(_HERMES, "<think>\n\n</think>\n\n"), ["<think>", "</think>"]),
    "switched": (_template(_HERMES, _SWITCH), ["<think>", "</think>"]),
    "harmony": (_HARMONY, ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"]),
    "llama": (_template(_LLAMA), ["<|python_tag|>"]),
    "mistral_list": (_template(_NINE + _LISTED), ["[TOOL_CALLS]"]),
    "mistral_args": (
        _template(_NINE + "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
        ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]"],
    ),
    "xml": (_template(_XML, content=_THINKS), ["<tool_call>", "</tool_call>", "<think>", "</think>"]),
    "pairs": (
        _template(_PAIRS + "</tool_call>"),
        ["<tool_call>", "</tool_call>", "<arg_value>", "</arg_value>"],
    ),
    "gemma": (
        _GEMMA_VALUE
        + _template(
            "<|tool_call>call:{{ f.name }}{{ show(f.arguments) }}<tool_call|>", content=_GEMMA_THINKS
        ),
        ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"],
    ),
    "python": (
        _template(_listed("<|tool_call_start|>[", _PYTHON, ", ", "]<|tool_call_end|>")),
        ["<|tool_call_start|>", "<|tool_call_end|>"],
    ),
    "python_lines": (_template(_listed("<function_calls>", _PYTHON, "\n", "</function_calls>")), []),
    "recipients": (_RECIPIENTS, ["<|start|>", "<|message|>", "<|eom|>"]),
    "json_list": (_template(_listed("<TOOLCALL>[", "{{ f | tojson }}", ", ", "]</TOOLCALL>")), []),
    "separated": (_deepseek("{{ f.name + '<｜tool▁sep｜>' + f.arguments }}"), ["<｜tool▁sep｜>"]),
    "fenced": (_deepseek("{{ 'function<｜tool▁sep｜>' + f.name + '\\n```json\\n' + f.arguments }}\n```"), []),
    # These show no calls, and give only a cue.
    "cued_hermes": (
        _without_calls("""{{ tools ~ '<tool_call>{"name": ...' if tools and loop.first }}"""),
        [],
    ),
    "cued_list": (
        _without_calls("{{ tools ~ 'Use <|tool_call|>' if tools and loop.first }}"),
        ["<|tool_call|>"],
    ),
    "cued_python": (_without_calls("{{ 'List of tools: ' ~ tools if tools and loop.first }}"), []),
    "system_field": (
        _without_calls("{{ '<|tool|>' + m.tools + '<|/tool|>' if m.tools }}"),
        ["<|tool|>", "<|/tool|>", "<|tool_call|>", "<|/tool_call|>"],
    ),
}


def write_formatter(folder: Path, model: str, template: str | None = None) -> tuple[ChatFormatter, Tokenizer]:
    source, markers = MODELS[model]
    write = write_sentencepiece_tokenizer if model == "mistral_list" else write_tokenizer
    write(folder, chat_template=template or source)
    add_tokens(folder, markers)
    tokenizer = Tokenizer.load(folder)
    return ChatFormatter(
        ChatTemplate.load(folder), tokenizer, vocab_size=VOCAB_SIZE, eos_token_ids=ENDS
    ), tokenizer


def prompt_of(turn) -> str:
    return b"".join(map(turn.tokenizer.token_bytes, turn.prompt)).decode()
