"""The prompt that has a model go on with the last message of a chat, in its reasoning or in its answer."""

import re
import secrets
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from corewise import _checks as check
from corewise._errors import CorewiseError
from corewise._text.messages import Chat
from corewise._text.reasoning import Channels, ThinkTags, reasoning_of
from corewise._text.taint import join, trusted

_END = str(secrets.randbits(64))


class Prefill(NamedTuple):
    """What the assistant has written of its reply."""

    reasoning: str
    answer: str | None
    """None while the reasoning goes on."""

    @classmethod
    def of(cls, message: dict[str, Any], think: ThinkTags | None) -> Self:
        """A think block may stand in the content, and may lack the tag that its prompt wrote."""
        content, reasoning = message["content"], reasoning_of(message) or ""
        if think and not reasoning and (content.lstrip().startswith(think.open) or think.close in content):
            reasoning, close, answer = content.lstrip().removeprefix(think.open).partition(think.close)
            return cls(reasoning.lstrip("\n"), answer.lstrip("\n") if close else None)
        if reasoning and not content:
            if think is None:
                raise CorewiseError("The last message has only reasoning, and this model does not reason.")
            return cls(reasoning, None)
        return cls(reasoning, content)


def is_continued(chat: Chat, continue_final_message: object) -> bool:
    """Mistral's and DeepSeek's clients ask for it with `prefix` in the message."""
    last = chat[-1]
    if continue_final_message is None:
        continue_final_message = last["role"] == "assistant" and last.get("prefix") is True
    if not check.flag("continue_final_message", continue_final_message):
        return False
    if last["role"] != "assistant":
        raise CorewiseError(
            f"continue_final_message needs a last message from the assistant, but its role is {last['role']}."
        )
    if "tool_calls" in last:
        raise CorewiseError("A message with tool_calls cannot be continued. Send their results after it.")
    return True


def continued_prompt(
    chat: Chat, prefill: Prefill, think: ThinkTags | None, render: Callable[[Chat, bool], str]
) -> tuple[str, str]:
    """The prompt, and any whitespace that the template has trimmed from its end.

    `render` takes a chat and `add_generation_prompt`. An answer is cut where transformers cuts it.
    """
    if prefill.answer is not None:
        *earlier, last = chat
        rendered = render([*earlier, last | {"content": join([last["content"], _END, " "])}], False)
        end = rendered.rindex(_END)
        is_trimmed = not rendered.startswith(" ", end + len(_END))
        prompt = rendered[:end].rstrip() if is_trimmed else rendered[:end]
        if think is None or isinstance(think, Channels) or prefill.reasoning.strip() in prompt:
            return prompt, prefill.answer[len(prefill.answer.rstrip()) :] if is_trimmed else ""
    # Many templates show no reasoning, so it is written as the model wrote it: after the generation prompt.
    assert think
    prompt = _opened(render(chat[:-1] or [{"role": "user", "content": ""}], True), think)
    if prefill.answer is None:
        return join([prompt, prefill.reasoning]), ""
    closing = trusted(think.before_close + think.close + think.after_close)
    return join([prompt, prefill.reasoning.rstrip(), closing, prefill.answer]), ""


def _opened(prompt: str, think: ThinkTags) -> str:
    """A generation prompt that ends in an open think block, though reasoning may have been turned off."""
    start, end = max(0, len(prompt) - 100), rf"({re.escape(think.open)}\s*)?{re.escape(think.close)}\s*\Z"
    if closed := re.compile(end).search(prompt, start):
        return join([prompt[: closed.start()], trusted(think.open + think.before_close)])
    if prompt.rstrip().endswith(think.open):
        return prompt
    return join([prompt, trusted(think.before_open + think.open + think.before_close)])
