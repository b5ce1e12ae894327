"""What Anthropic's and Ollama's chats have in common, beside OpenAI's, whose shape templates take."""

import base64
from typing import Annotated, Any, TypeAlias, TypeVar

from fastapi.exceptions import RequestValidationError
from pydantic import Field, TypeAdapter, ValidationError

from corewise._server.fields import Object
from corewise._server.http.asgi import ApiError

T = TypeVar("T")

ListOf: TypeAlias = Annotated[list[T], Field(fail_fast=True)]
"""Otherwise pydantic would build an error for each of a hundred thousand bad items."""


def validated(adapter: TypeAdapter[T], name: str, value: object) -> T:
    """For a field that may be too long to validate on the event loop. It is refused in the usual words."""
    try:
        return adapter.validate_python(value)
    except ValidationError as error:
        problem = error.errors()[0]
        raise RequestValidationError([{**problem, "loc": ("body", name, *problem["loc"])}], body={}) from None


def image_part(data: str, where: str) -> Object:
    """From base64, which may be broken into lines."""
    try:
        image = base64.b64decode(data.replace("\n", "").replace("\r", ""), validate=True)
    except ValueError:
        raise ApiError(f"An image in {where} is not base64. Send the file's bytes, not its name.") from None
    return {"type": "image", "image": image}


def text_part(text: str) -> Object:
    return {"type": "text", "text": text}


def function_call(id: str | None, name: str, arguments: object) -> Object:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def continuation(chat: list[Object]) -> dict[str, Any]:
    """In both APIs, a last message from the assistant is the start of the answer."""
    is_begun = bool(chat) and chat[-1]["role"] == "assistant" and not chat[-1].get("tool_calls")
    return {"continue_final_message": True} if is_begun else {}


def reasoning_keywords(wish: bool | str | None) -> dict[str, Any]:
    """For on, off, a level of effort, or the template's default. On leaves the level to the template."""
    if wish is True:
        return {"chat_template_kwargs": {"enable_thinking": True}}
    return {"reasoning_effort": "none" if wish is False else wish}
