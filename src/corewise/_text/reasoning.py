"""The tags that delimit a model's reasoning, and how earlier reasoning is passed back to its template."""

import re
import secrets
from collections.abc import Collection
from typing import Any, NamedTuple

from corewise._text.taint import UNTRUSTED, join, shadow_of, trusted


class ThinkTags(NamedTuple):
    open: str
    close: str


THINK_TAGS = (ThinkTags("<think>", "</think>"), ThinkTags("[THINK]", "[/THINK]"))

# gpt-oss replies in messages, each after a header that names its channel. The prompt ends with the first
# HARMONY_START. Reasoning is a message in the channel `analysis`, and the answer one in `final`.
HARMONY = ThinkTags("<|channel|>analysis<|message|>", "<|end|>")
HARMONY_START, HARMONY_FINAL = "<|start|>assistant", "<|channel|>final<|message|>"
HARMONY_BODY, HARMONY_NEXT = "<|message|>", HARMONY.close + HARMONY_START
HARMONY_MARKERS = ("<|start|>", "<|channel|>", HARMONY_BODY, HARMONY.close)


# A message's field for reasoning, as named by: DeepSeek and llama.cpp; vLLM; Ollama and gpt-oss; Apriel.
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "thought")

# Templates drop all text before a message's last closing tag as reasoning. So a closing tag that is only
# text is replaced by one of these placeholders while the template runs.
_PLACEHOLDERS = {tags.close: str(secrets.randbits(64)) for tags in THINK_TAGS}


def with_reasoning(message: dict[str, Any], mentions: Collection[str]) -> dict[str, Any]:
    """An assistant's message, with its reasoning in each field that the template `mentions`."""
    if (reasoning := _reasoning_of(message)) is None:
        return message
    if "[THINK]" in mentions and "thinking" in mentions and "reasoning_content" not in mentions:
        # Mistral's templates take it as a part of the content.
        parts = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": message["content"]}]
        return message | {"content": parts}
    return message | {name: message.get(name) or reasoning for name in _REASONING_FIELDS if name in mentions}


def with_think_tags(message: dict[str, Any]) -> dict[str, Any]:
    """Trusts the tags of a think block that opens an answer, and masks closing tags that end no reasoning."""
    content, is_answer = message["content"], message["role"] == "assistant"
    for tags in (tags for tags in THINK_TAGS if tags.close in content):
        head, *rest = content.split(tags.close)
        close = mask = _PLACEHOLDERS[tags.close]
        if is_answer and (opening := re.match(rf"(\s*){re.escape(tags.open)}", head)):
            head, close = join([opening[1], trusted(tags.open), head[opening.end() :]]), trusted(tags.close)
        elif is_answer and not _reasoning_of(message) and not shadow_of(head).strip(UNTRUSTED):
            close = tags.close  # its prompt had opened the block, and no call comes before this tag
        content = join([head, close, join(rest, mask)])
    return message | {"content": content}


def unmasked(prompt: str) -> str:
    """Restores the closing tags that `with_think_tags` masked."""
    for tag, placeholder in _PLACEHOLDERS.items():
        prompt = prompt.replace(placeholder, tag)
    return prompt


def _reasoning_of(message: dict[str, Any]) -> str | None:
    return next(
        (text for name in _REASONING_FIELDS if isinstance(text := message.get(name), str) and text), None
    )
