"""What ChatGLM3 and GLM-4 keep in their tokenizers' code, which is never run."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from corewise._text.backend import read_optional
from corewise._text.vocabularies.vocabulary import Replacement, TokenizerSpec, TokenType, Vocabulary

SENTENCEPIECE_CLASS, TIKTOKEN_CLASS = "ChatGLMTokenizer", "ChatGLM4Tokenizer"
PREFIX = ("[gMASK]", "<sop>")
ENDS = ("<|user|>", "<|observation|>")
"""An answer ends where the model opens the next turn."""

_ROLES = ("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>")
_SPECIALS = ("[MASK]", "[gMASK]", "[sMASK]", "sop", "eop", *_ROLES)
# Under their own names these would be found inside "philosophy" and "people". They get GLM-4's.
_RENAMED = {"sop": "<sop>", "eop": "<eop>"}

# A turn's first line names the tool that it calls. Leaving that line empty asks for a plain answer.
_TEMPLATE = """\
[gMASK]sop
{%- for message in messages %}
    {{- "<|" + ("observation" if message.role == "tool" else message.role) + "|>\\n" }}
    {{- " " + message.content if message.content else "" }}
{%- endfor %}
{{- "<|assistant|>\\n" -}}
"""


def append_specials(vocabulary: Vocabulary) -> None:
    """ChatGLM3's special tokens are in no file. They follow the pieces."""
    for token in _SPECIALS:
        vocabulary.put(len(vocabulary.tokens), token, TokenType.CONTROL)


def mark_specials(vocabulary: Vocabulary) -> None:
    for index, token in enumerate(vocabulary.tokens):
        if token in _SPECIALS and vocabulary.types[index] != TokenType.NORMAL:
            vocabulary.put(index, _RENAMED.get(token, token), TokenType.CONTROL)
    vocabulary.prefix, vocabulary.suffix = PREFIX, ()


def with_chat_settings(spec: TokenizerSpec) -> TokenizerSpec:
    return replace(spec, ends={*spec.ends, *ENDS}, rewrite=Replacement("[gMASK]sop", "".join(PREFIX)))


def chat_template(folder: Path, config: Mapping[str, Any]) -> str | None:
    """For ChatGLM3's early releases. ChatGLM2 has the same tokenizer, but never saw the roles' tokens."""
    if config.get("tokenizer_class") != SENTENCEPIECE_CLASS:
        return None
    origin = read_optional(folder / "config.json").get("_name_or_path") or config.get("name_or_path")
    return None if "chatglm2" in str(origin).lower() else _TEMPLATE
