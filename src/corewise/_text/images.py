"""Images in chats: their parts in a message, and their way through a chat template.

While a chat is prepared, a message's content is one string, in which each image is a numbered *slot*. A slot
is trusted text, so a user cannot write one. The template turns it into the model's marker, which is a control
token, so a user cannot write that either.
"""

import base64
import os
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import unquote

from corewise._errors import CorewiseError
from corewise._text.taint import join, shadow_of, trusted

AddImage: TypeAlias = Callable[[object, str], int]
"""Takes an image's bytes, path or Pillow image, and its place for messages. Returns its number."""

Chat: TypeAlias = list[dict[str, Any]]
Render: TypeAlias = Callable[[Chat], str]

_PROBE_TEXT = "What is this?"
_SLOT = re.compile("\ufffc(\\d+)\ufffc")
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


class ImageMarkup(NamedTuple):
    """What a model's own template writes for an image."""

    marker: str
    """The control token that the image's tokens replace."""
    before: str = ""
    after: str = ""
    padding: str = ""
    """What the model's processor adds on both sides of the marker."""


def image_source(part: Mapping[str, Any], where: str) -> object:
    """A string is never a path here, since it may have come from a client."""
    source = part.get(part["type"])
    if part["type"] == "image_url" and isinstance(source, Mapping):
        source = source.get("url")
    if source is None:
        raise CorewiseError(
            f'{where} has no image. Give {{"type": "image_url", "image_url": {{"url": "data:..."}}}}.'
        )
    return _from_data_url(source, where) if isinstance(source, str) else source


def with_paths(messages: Any) -> Any:
    """For a program's own chat, or a list of them: an `image` that is a string and no URL is a path."""

    def convert(value: Any, depth: int) -> Any:
        match value:
            case {"type": "image", "image": str(name)} if not re.match(
                r"data:|https?://", name, re.IGNORECASE
            ):
                return {**value, "image": _Path(name)}
            case {"content": [*parts]} if depth:
                return {**value, "content": [convert(part, 0) for part in parts]}
            case [*items] if depth > 1:
                return [convert(item, depth - 1) for item in items]
        return value

    return convert(messages, 3)


class _Path(os.PathLike[str]):
    """Unlike `pathlib`, it leaves the empty string as it is, to be refused."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __fspath__(self) -> str:
        return self._name


def slot(number: object) -> str:
    return trusted(f"\ufffc{number}\ufffc")


class ImageRenderer:
    """Shows a template the images of a chat, and puts their slots where it has written its markers."""

    def __init__(self, markup: ImageMarkup, probe: Render) -> None:
        """`probe` renders with the template alone, and gives nothing if that fails."""
        self._markup, self._probe = markup, probe

    def render(self, chat: Chat, render: Render) -> str:
        texts = (message["content"] for message in chat if isinstance(message["content"], str))
        numbers = [number for text in texts for number in _SLOT.findall(shadow_of(text))]
        prompt = render(list(map(self._shown, chat)))
        if not numbers:
            return prompt
        first, *pieces = _split(prompt, re.compile(re.escape(self._markup.marker)))
        if len(pieces) != len(numbers):
            raise CorewiseError(
                "The chat template would leave out an image, or show one twice. Put images in the user's "
                "messages, or use the model's own template."
            )
        return join(
            [first, *(each for pair in zip(map(slot, numbers), pieces, strict=True) for each in pair)]
        )

    def marked(self, prompt: str) -> tuple[str, list[int]]:
        """The rendered prompt with markers again, and the number of the image that each stands for."""
        marker, _, _, padding = self._markup
        numbers = [int(number) for number in _SLOT.findall(shadow_of(prompt))]
        return join(_split(prompt, _SLOT), trusted(padding + marker + padding)), numbers

    def _shown(self, message: dict[str, Any]) -> dict[str, Any]:
        """Most templates show images only in the user's messages. Any others we write in ourselves."""
        if not isinstance(message["content"], str):  # its reasoning has become a part
            return message
        texts = list(_split(message["content"], _SLOT))
        if self._needs_parts or (texts[1:] and message["role"] == "user" and self._takes_parts):
            return message | {"content": _as_parts(texts)}
        marker, before, after, _ = self._markup
        return message | {"content": join(texts, trusted(before + marker + after))}

    @cached_property
    def _takes_parts(self) -> bool:
        prompt = self._probe([{"role": "user", "content": _as_parts(["", _PROBE_TEXT])}])
        return _PROBE_TEXT in prompt and shadow_of(prompt).count(self._markup.marker) == 1

    @cached_property
    def _needs_parts(self) -> bool:
        """SmolVLM's first templates show nothing of a message that is a plain string."""
        return (
            _PROBE_TEXT not in self._probe([{"role": "user", "content": _PROBE_TEXT}]) and self._takes_parts
        )


def _as_parts(texts: list[str]) -> list[dict[str, str]]:
    """With an image between each two, as transformers' processors give them to a template."""
    parts: list[dict[str, str]] = []
    for text in texts:
        parts += [{"type": "text", "text": text}] * bool(text) + [{"type": "image"}]
    return parts[:-1] or [{"type": "text", "text": ""}]


def _split(text: str, pattern: re.Pattern[str]) -> Iterator[str]:
    """At the matches that are wholly trusted."""
    start = 0
    for match in pattern.finditer(shadow_of(text)):
        yield text[start : match.start()]
        start = match.end()
    yield text[start:]


def _from_data_url(url: str, where: str) -> bytes:
    if not (header := _DATA_URL.match(url)):
        raise CorewiseError(
            f"{where} must hold the image itself, as a URL that begins data:image/png;base64, or the like. "
            "corewise fetches no URL, and opens no file for a request."
        )
    try:  # some clients wrap the lines, or escape the padding
        return base64.b64decode("".join(unquote(url[header.end() :]).split()), validate=True)
    except ValueError:
        raise CorewiseError(f"{where} is not valid base64.") from None
