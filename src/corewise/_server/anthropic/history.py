"""Messages made of blocks, as the chat that a template takes."""

import base64
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from operator import attrgetter
from typing import Annotated, Literal, TypeAlias, TypeVar

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter

from corewise._server.chats import ListOf, function_call, image_part, text_part, validated
from corewise._server.fields import Object, RequestFields
from corewise._server.http.asgi import ApiError
from corewise._server.http.ignored import IgnoredFields
from corewise._text import join_parts

B = TypeVar("B")

Blocks: TypeAlias = Annotated[
    ListOf[B], BeforeValidator(lambda given: [text_part(given)] if isinstance(given, str) else given)
]
"""A string is short for one text block."""


class Cacheable(RequestFields):
    cache_control: Object | None = None  # every prefix is cached, unasked


class Text(Cacheable):
    type: Literal["text"]
    text: str


class Source(RequestFields):
    type: str
    media_type: str | None = None
    data: str = ""


class Image(Cacheable):
    type: Literal["image"]
    source: Source


class DocumentSource(Source):
    content: Blocks[Annotated[Text | Image, Field(discriminator="type")]] = Field(default_factory=list)


class Document(Cacheable):
    type: Literal["document"]
    source: DocumentSource
    title: str = ""
    context: str = ""


class SearchResult(Cacheable):
    type: Literal["search_result"]
    source: str
    title: str
    content: Blocks[Text]


class ToolReference(Cacheable):
    type: Literal["tool_reference"]
    tool_name: str


Content: TypeAlias = Text | Image | Document | SearchResult | ToolReference


class ToolUse(Cacheable):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Object


class ToolResult(Cacheable):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Blocks[Annotated[Content, Field(discriminator="type")]] = Field(default_factory=list)
    is_error: bool = False
    status: str | None = None


class Thinking(Cacheable):
    type: Literal["thinking"]
    thinking: str
    signature: str = ""


class Hosted(RequestFields):
    """What Anthropic's own servers leave in a conversation that was begun with them. Much is encrypted."""

    model_config = ConfigDict(extra="allow")

    type: Literal[
        "redacted_thinking",
        "server_tool_use",
        "web_search_tool_result",
        "web_fetch_tool_result",
        "code_execution_tool_result",
        "bash_code_execution_tool_result",
        "text_editor_code_execution_tool_result",
        "tool_search_tool_result",
    ]


Block: TypeAlias = Content | ToolUse | ToolResult | Thinking | Hosted


class Message(RequestFields):
    role: Literal["user", "assistant", "system"]
    content: Blocks[Annotated[Block, Field(discriminator="type")]]


_SYSTEM: TypeAdapter[list[Text]] = TypeAdapter(Blocks[Text])
_MESSAGES: TypeAdapter[list[Message]] = TypeAdapter(ListOf[Message])

_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:(?: ?\w+=[^;\n]*;)*\s*")
"""Claude Code starts its system prompt with this, and a nonce in it would make every prefix a new one."""


def chat_of(system: object, messages: object, ignored: IgnoredFields) -> list[Object]:
    """Successive messages of one role are one turn, as they are for Anthropic."""
    if not (given := validated(_MESSAGES, "messages", messages)):
        raise ApiError("messages is empty. Give at least one.", param="messages")
    texts = [_BILLING_LINE.sub("", block.text) for block in validated(_SYSTEM, "system", system)]
    chat = [{"role": "system", "content": join_parts(texts)}] if any(texts) else []
    place = 0
    for role, run in groupby(given, attrgetter("role")):
        turn = list(run)
        blocks = [block for message in turn for block in message.content]
        ignored.update(f"messages[].content[{each.type}]" for each in blocks if isinstance(each, Hosted))
        readable = [block for block in blocks if not isinstance(block, Hosted)]
        where, place = f"messages[{place}]", place + len(turn)
        chat += [_reply(readable, where)] if role == "assistant" else _inputs(role, readable, where)
    return chat


def _reply(blocks: Iterable[Block], where: str) -> Object:
    thoughts, calls, others = [], [], []
    for block in blocks:
        if isinstance(block, Thinking):
            thoughts.append(block.thinking or _hidden_in(block.signature))
        elif isinstance(block, ToolUse):
            calls.append(function_call(block.id, block.name, block.input))
        else:
            others.append(block)
    fields = {"reasoning_content": join_parts(thoughts) or None, "tool_calls": calls or None}
    return {"role": "assistant", "content": list(_parts(others, where)), **fields}


def _inputs(role: str, blocks: Iterable[Block], where: str) -> list[Object]:
    """Each result is a message of its own, and they come first, right after their calls."""
    results, others = [], []
    for block in blocks:
        if isinstance(block, ToolResult):
            has_failed = block.is_error or block.status == "failed"
            parts = [*[text_part("Error:")] * has_failed, *_parts(block.content, where)]
            results.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": parts})
        else:
            others.append(block)
    rest: Object = {"role": role, "content": list(_parts(others, where))}
    return [*results, rest] if others or not results else results


def _parts(blocks: Iterable[Block], where: str) -> Iterator[Object]:
    for block in blocks:
        match block:
            case Text(text=text) | ToolReference(tool_name=text):
                yield text_part(text)
            case Image(source=Source(type="base64", data=data)):
                yield image_part(data, where)
            case Image():
                raise ApiError(
                    f"An image in {where} is not inline. This server fetches nothing, so send base64."
                )
            case Document(source=DocumentSource(type="text" | "content") as source):
                yield from map(text_part, (block.title, block.context, source.data))
                yield from _parts(source.content, where)
            case Document():
                raise ApiError(
                    f"A document in {where} is a PDF or a link. Send its text, or images of its pages."
                )
            case SearchResult():
                yield from map(text_part, (block.title, block.source))
                yield from _parts(block.content, where)
            case _:
                raise ApiError(f"The role of {where} cannot have a {block.type} block.")


_SIGNED = b"corewise:"


def signature(hidden: str) -> str:
    """Clients replay only thinking that has one. It proves nothing, and holds what was not to be shown."""
    return base64.b64encode(_SIGNED + hidden.encode()).decode()


def _hidden_in(signature: str) -> str:
    with suppress(ValueError):  # another server's
        if (data := base64.b64decode(signature)).startswith(_SIGNED):
            return data.removeprefix(_SIGNED).decode()
    return ""
