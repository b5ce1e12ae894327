"""Renders a chat with nothing dropped: as it is if the template allows, else with the fewest repairs.

A template's errors do not say what it wants, and its losses are silent. So repairs are tried in turn, and
each rendering is checked by a second one, in which every text and call bears a tag.
"""

import re
import secrets
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

from corewise._errors import CorewiseError
from corewise._text import history
from corewise._text.errors import RenderLimitError
from corewise._text.messages import Chat
from corewise._text.reasoning import REASONING_ENDS

Render: TypeAlias = Callable[[Chat], str]
Repair: TypeAlias = Callable[[Chat], Chat]

_TAG_DIGITS = 8


class _ChatPart(NamedTuple):
    message: int  # its index in the chat
    role: str
    is_call: bool


def render_without_loss(chat: Chat, render: Render, repairs: Sequence[Repair], name: str) -> str:
    """The prompt, with every message's text and every call in it. `name` is the template's, for errors."""
    tagged = _TaggedChat(chat)

    def attempt(chosen: Sequence[Repair]) -> str | CorewiseError:
        def rendered(chat: Chat) -> str:
            repaired = reduce(lambda chat, repair: repair(chat), chosen, chat)
            return history.spliced(render(repaired), repaired)

        try:
            prompt = rendered(chat)
            part = tagged.first_dropped(rendered(tagged.chat))
        except RenderLimitError:
            raise
        except CorewiseError as error:
            return error
        if part is None:
            return prompt
        return CorewiseError(
            f"{name} would leave out {'a call of ' * part.is_call}messages[{part.message}], whose role is "
            f"{part.role}. Move it into another message or use another template."
        )

    if isinstance(as_given := attempt([]), str):
        return as_given
    chosen, repaired = list[Repair](), chat
    for repair in repairs:
        before, repaired = repaired, repair(repaired)
        if repaired == before:
            continue
        chosen.append(repair)
        if isinstance(prompt := attempt(chosen), str):
            for earlier in chosen[:-1]:  # it may have been tried in vain
                fewer = [each for each in chosen if each is not earlier]
                if isinstance(simpler := attempt(fewer), str):
                    chosen, prompt = fewer, simpler
            return prompt
    raise as_given


class _TaggedChat:
    """Tags are digits, which filters leave alone. Equal texts get equal tags, as templates compare them."""

    def __init__(self, chat: Chat) -> None:
        self._nonce = str(secrets.randbits(64))
        self._tags: dict[tuple[str, ...], str] = {}
        self._wanted: list[tuple[str, _ChatPart]] = []
        self.chat = [self._tagged(message, index) for index, message in enumerate(chat)]

    def first_dropped(self, prompt: str) -> _ChatPart | None:
        """Text that comes only after the results of its own calls counts too: it would end the turn."""
        places = defaultdict[str, deque[int]](deque)
        for match in re.finditer(rf"{self._nonce}\d{{{_TAG_DIGITS}}}", prompt):
            places[match[0]].append(match.start())
        texts: dict[str, tuple[int, _ChatPart]] = {}  # by the id of a call: the text beside it, and where
        for tag, part in self._wanted:
            if not places[tag]:
                return part
            place, message = places[tag].popleft(), self.chat[part.message]
            if part.role == "assistant" and not part.is_call:
                texts |= {str(call.get("id")): (place, part) for call in message.get("tool_calls", ())}
            elif part.role == "tool":
                text_place, text = texts.pop(str(message.get("tool_call_id")), (0, None))
                if place < text_place:
                    return text
        return None

    def _tagged(self, message: dict[str, Any], index: int) -> dict[str, Any]:
        role, text = message["role"], message["content"]
        part = _ChatPart(index, role, is_call=False)
        if role == "tool" or (role != "assistant" and text.strip()):
            text = self._tag(part, "start", text) + text + self._tag(part, "end", text)
        elif text.strip() and not text.rstrip().endswith(REASONING_ENDS):
            text += self._tag(part, "end", text)  # templates rightly remove reasoning before it
        calls = [
            self._tagged_call(call, part._replace(is_call=True)) for call in message.get("tool_calls", ())
        ]
        return message | {"content": text} | ({"tool_calls": calls} if calls else {})

    def _tagged_call(self, call: dict[str, Any], part: _ChatPart) -> dict[str, Any]:
        function: dict[str, Any] = call.get("function", call)
        renamed = function | {"name": function["name"] + self._tag(part, "call", function["name"])}
        return renamed if function is call else call | {"function": renamed}

    def _tag(self, part: _ChatPart, side: str, text: str) -> str:
        tag = self._tags.setdefault((part.role, side, text), f"{self._nonce}{len(self._tags):0{_TAG_DIGITS}}")
        self._wanted.append((tag, part))
        return tag
