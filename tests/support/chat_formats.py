"""Tiny models' templates and tokenizers, one for each way of writing tool calls."""

from pathlib import Path

from corewise._text import ChatFormatter, ChatTemplate, Tokenizer
from support.tokenizer import CHATML, add_tokens, write_sentencepiece_tokenizer, write_tokenizer

VOCAB_SIZE = 330
ENDS = {0, 2}


def _template(calls: str, ending: str = "") -> str:
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}: {{ m.content }}"
        "{{ ' #' + m.tool_call_id if m.role == 'tool' }}"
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
    "Effort: {{ reasoning_effort | default('medium') }}\n{% for m in messages %}<|start|>{{ m.role }}"
    "{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>{% endfor %}"
    "<|start|>assistant"
)

# The template, and the tokens that are added to the vocabulary as special ones.
MODELS = {
    "plain": (CHATML, []),
    "hermes": (_template(_HERMES), ["<tool_call>", "</tool_call>"]),
    "thinker": (_template(_HERMES), ["<think>", "</think>"]),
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
