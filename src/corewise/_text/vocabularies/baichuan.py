"""Baichuan's chat models have no template, but a token for each role, named in the generation config."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from corewise._text.backend import read_optional
from corewise._text.vocabularies.vocabulary import TokenType, Vocabulary

TEMPLATE = """\
{% for message in messages %}
    {% if message.role == "system" and not loop.first %}
        {{ raise_exception("it takes a system message only at the start") }}
    {% elif message.role == "tool" %}
        {{ raise_exception("it has no place for a message from a tool") }}
    {% endif %}
    {{- {"system": "", "user": user_token, "assistant": assistant_token}[message.role] + message.content -}}
{% endfor %}
{{- assistant_token -}}
"""

_KEYS = {"user_token": "user_token_id", "assistant_token": "assistant_token_id"}


def role_ids(folder: Path, config: Mapping[str, Any]) -> dict[str, Any]:
    """Empty for a base model, and for another family."""
    if config.get("tokenizer_class") not in ("BaichuanTokenizer", "BaiChuanTokenizer"):
        return {}
    generation = read_optional(folder / "generation_config.json")
    ids = {role: generation.get(key) for role, key in _KEYS.items()}
    return {} if None in ids.values() else ids


def mark_roles(vocabulary: Vocabulary, ids: Mapping[str, Any]) -> dict[str, str]:
    """Makes the roles' tokens special, since no merge leads to them, and returns their text."""
    for role, token_id in ids.items():
        if type(token_id) is not int or not 0 <= token_id < len(vocabulary.tokens):
            raise ValueError(f"{_KEYS[role]} in generation_config.json names none of its tokens")
        vocabulary.types[token_id] = TokenType.CONTROL
    return {role: vocabulary.tokens[token_id] for role, token_id in ids.items()}
