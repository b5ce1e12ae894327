"""The tags that delimit a model's reasoning, and how earlier reasoning is passed back to its template."""

import re
import secrets
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from corewise._text.taint import UNTRUSTED, join, shadow_of, trusted


@dataclass(frozen=True)
class ThinkTags:
    open: str
    close: str
    before_close: str = ""
    before_open: str = ""
    after_close: str = ""
    """The whitespace that the model writes beside each tag."""
    answer_tags: tuple[str, str] = ("", "")
    """What the model puts around the answer that follows, if anything."""

    @property
    def markers(self) -> tuple[str, ...]:
        """The parts that a vocabulary may hold as special tokens."""
        return tuple(re.findall(r"<.*?>|\[.*?\]", "".join([self.open, self.close, *self.answer_tags])))


MESSAGE_START, MESSAGE_ROLE, MESSAGE_BODY = "<|start|>", "assistant", "<|message|>"


@dataclass(frozen=True, kw_only=True)
class Channels(ThinkTags):
    """A reply of several messages: the reasoning, text for the user, and each call.

    A message has a header that ends in `MESSAGE_BODY`, and `open` is the reasoning's. Between messages stand
    `close`, `MESSAGE_START` and `MESSAGE_ROLE`. The prompt ends with the last two.
    """

    text_header: str
    """A regex for the header of text for the user, up to `MESSAGE_BODY`."""

    @property
    def markers(self) -> tuple[str, ...]:
        return (*super().markers, MESSAGE_START, "<|constrain|>")


THINK_TAGS = (
    ThinkTags("<think>", "</think>", "\n", after_close="\n\n"),
    ThinkTags("[THINK]", "[/THINK]"),  # Mistral
    ThinkTags("<|channel>thought", "<channel|>", "\n"),  # Gemma 4
)
REASONING_ENDS = tuple(tags.close for tags in THINK_TAGS)
RESPONSE_TAGS = ("<response>", "</response>")  # Granite 3.3

HARMONY = Channels(  # gpt-oss
    "<|channel|>analysis<|message|>",
    "<|end|>",
    text_header=r"<\|channel\|>(final|commentary)( ?(<\|constrain\|>)?(json|JSON))?",
)
RECIPIENTS = Channels(" to=self<|message|>", "<|eom|>", text_header="( to=user)?")  # Muse Glimmer


# A message's field for reasoning, as named by: DeepSeek and llama.cpp; vLLM; Ollama and gpt-oss; Apriel.
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "thought")

# Templates drop all text before a message's last closing tag as reasoning. So a closing tag that is only
# text is replaced by one of these placeholders while the template runs.
_PLACEHOLDERS = {tags.close: str(secrets.randbits(64)) for tags in THINK_TAGS}


def with_reasoning(message: dict[str, Any], mentions: Collection[str]) -> dict[str, Any]:
    """An assistant's message, with its reasoning in each field that the template `mentions`."""
    if (reasoning := reasoning_of(message)) is None:
        return message
    if "[THINK]" in mentions and "thinking" in mentions and "reasoning_content" not in mentions:
        # Mistral's templates take it as a part of the content.
        parts = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": message["content"]}]
        return message | {"content": parts}
    return message | {name: message.get(name) or reasoning for name in REASONING_FIELDS if name in mentions}


def with_think_tags(message: dict[str, Any]) -> dict[str, Any]:
    """Trusts the tags of a think block that opens an answer, and masks closing tags that end no reasoning."""
    content, is_answer = message["content"], message["role"] == "assistant"
    for tags in (tags for tags in THINK_TAGS if tags.close in content):
        head, *rest = content.split(tags.close)
        close = mask = _PLACEHOLDERS[tags.close]
        if is_answer and (opening := re.match(rf"(\s*){re.escape(tags.open)}", head)):
            head, close = join([opening[1], trusted(tags.open), head[opening.end() :]]), trusted(tags.close)
        elif is_answer and not reasoning_of(message) and not shadow_of(head).strip(UNTRUSTED):
            close = tags.close  # its prompt had opened the block, and no call comes before this tag
        content = join([head, close, join(rest, mask)])
    return message | {"content": content}


def unmasked(prompt: str) -> str:
    """Restores the closing tags that `with_think_tags` masked."""
    for tag, placeholder in _PLACEHOLDERS.items():
        prompt = prompt.replace(placeholder, tag)
    return prompt


def reasoning_of(message: dict[str, Any]) -> str | None:
    return next(
        (text for name in REASONING_FIELDS if isinstance(text := message.get(name), str) and text), None
    )
