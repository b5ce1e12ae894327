"""Detects the messages that a template would drop silently, and rearranges a chat so that none is."""

import re
import secrets
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from corewise._errors import CorewiseError
from corewise._text.messages import SYSTEM_ROLES, Chat
from corewise._text.reasoning import THINK_TAGS
from corewise._text.taint import join, shadow_of

Render: TypeAlias = Callable[[Chat], str]

_TAG_DIGITS = 8
_MISTRAL_CALLS = "[TOOL_CALLS]"
_REASONING_ENDS = tuple(tags.close for tags in THINK_TAGS)


class _ChatPart(NamedTuple):
    message: int  # its index in the chat
    role: str
    is_call: bool


def render_without_loss(chat: Chat, render: Render, name: str) -> str:
    """The prompt, with every message's text and every call in it. `name` is the template's, for errors."""
    prompt = render(chat)
    if not (dropped := _dropped(chat, render)):
        return prompt
    missing = dropped
    if any(part.role == "assistant" and not part.is_call for part in missing):
        if _MISTRAL_CALLS in shadow_of(prompt):
            render = partial(_with_text_before_calls, render)
        else:
            chat = _with_calls_in_own_messages(chat)
        missing = _dropped(chat, render)
    # Older Mistral templates write the system message only into a user's message that ends the chat.
    for rearrange in (
        _with_one_system_message,
        partial(without_system, place=0 if chat[-1]["role"] == "user" else -1),
    ):
        if any(part.role in SYSTEM_ROLES for part in missing):
            chat = rearrange(chat)
            missing = _dropped(chat, render)
    if not missing:
        return render(chat)
    part = next((part for part in dropped if part[1:] == missing[0][1:]), dropped[0])
    raise CorewiseError(
        f"{name} would leave out {'a call of ' * part.is_call}messages[{part.message}], whose role is "
        f"{part.role}. Move it into another message or use another template."
    )


def without_system(chat: Chat, place: int) -> Chat:
    """Moves the system message to the start of the user's first (0) or last (-1) message."""
    system, *rest = chat
    users = [index for index, message in enumerate(rest) if message["role"] == "user"]
    if system["role"] not in SYSTEM_ROLES or not users:
        return chat
    user = rest[users[place]]
    rest[users[place]] = user | {"content": join([system["content"], user["content"]], "\n\n")}
    return rest


def _dropped(chat: Chat, render: Render) -> list[_ChatPart]:
    """The parts that the template leaves out, found by rendering with a tag on each text and call.

    Tags are digits, which filters leave alone. Equal texts get equal tags, as templates compare messages.
    """
    nonce = str(secrets.randbits(64))
    tags: dict[tuple[str, ...], str] = {}
    wanted: list[tuple[str, _ChatPart]] = []

    def tag(part: _ChatPart, side: str, text: str) -> str:
        found = tags.setdefault((part.role, side, text), f"{nonce}{len(tags):0{_TAG_DIGITS}}")
        wanted.append((found, part))
        return found

    def tagged_call(call: dict[str, Any], part: _ChatPart) -> dict[str, Any]:
        function = call.get("function", call)
        renamed: dict[str, Any] = function | {"name": function["name"] + tag(part, "call", function["name"])}
        return renamed if function is call else call | {"function": renamed}

    tagged = [dict(message) for message in chat]
    for index, message in enumerate(tagged):
        role, text = message["role"], message["content"]
        part = _ChatPart(index, role, is_call=False)
        if role != "assistant" and text.strip():
            message["content"] = tag(part, "start", text) + text + tag(part, "end", text)
        elif text.strip() and not text.rstrip().endswith(_REASONING_ENDS):
            message["content"] = text + tag(part, "end", text)  # templates rightly remove reasoning before it
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [
                tagged_call(call, _ChatPart(index, role, is_call=True)) for call in calls
            ]

    shown = Counter(re.findall(rf"{nonce}\d{{{_TAG_DIGITS}}}", render(tagged)))
    dropped = []
    for found, part in wanted:
        shown[found] -= 1
        if shown[found] < 0:
            dropped.append(part)
    return dropped


def _with_one_system_message(chat: Chat) -> Chat:
    texts = [message["content"] for message in chat if message["role"] in SYSTEM_ROLES]
    rest = [message for message in chat if message["role"] not in SYSTEM_ROLES]
    return [{"role": "system", "content": join(filter(None, texts), "\n\n")}, *rest]


def _with_calls_in_own_messages(chat: Chat) -> Chat:
    """Llama 3's templates show a message's text or its calls, never both."""
    parted = []
    for message in chat:
        if "tool_calls" in message and message["content"].strip():
            parted.append({key: value for key, value in message.items() if key != "tool_calls"})
            parted.append({"role": "assistant", "content": "", "tool_calls": message["tool_calls"]})
        else:
            parted.append(message)
    return parted


def _with_text_before_calls(render: Render, chat: Chat) -> str:
    """Some of Mistral's templates drop such text too, but their roles must alternate. It is spliced in."""
    prompt = render(chat)
    starts = [match.start() for match in re.finditer(re.escape(_MISTRAL_CALLS), shadow_of(prompt))]
    callers = [message for message in chat if "tool_calls" in message]
    texts = []
    for message in callers:  # which has one trigger for all its calls, or one for each
        texts += [message["content"], *[""] * (len(message["tool_calls"]) - 1) * (len(starts) > len(callers))]
    if len(starts) != len(texts):
        return prompt
    pieces = [prompt[start:end] for start, end in zip([0, *starts], [*starts, None], strict=True)]
    return join(piece for pair in zip(pieces, [*texts, ""], strict=True) for piece in pair)
