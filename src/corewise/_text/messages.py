"""Checks chat messages and tools, and copies them into the plain JSON values that templates expect.

A template may call the methods of whatever it is given, so none of the caller's objects gets through.
"""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

from corewise._errors import CorewiseError
from corewise._text.images import AddImage, image_source, slot
from corewise._text.taint import Traced, join, plain

Chat: TypeAlias = list[dict[str, Any]]

SYSTEM_ROLES = ("system", "developer")
ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool")
_EXAMPLE = '{"role": "user", "content": "Hello"}'


def clean_messages(messages: object, add_image: AddImage | None = None) -> Chat:
    """Each message with a known role, its content as one string, and no null fields.

    Each image goes to `add_image`, and leaves a slot in the string.
    """
    if not isinstance(messages, list | tuple):
        raise CorewiseError(f"messages must be a list like [{_EXAMPLE}], not {type(messages).__name__}.")
    if not messages:
        raise CorewiseError(f"messages is empty. Give at least one, like {_EXAMPLE}.")
    return [
        _clean_message(message, f"messages[{index}]", add_image) for index, message in enumerate(messages)
    ]


def clean_tools(tools: object) -> list[dict[str, Any]] | None:
    """The tools' descriptions, or None if there are none."""
    if tools is None:
        return None
    if not isinstance(tools, list | tuple) or not all(isinstance(tool, Mapping) for tool in tools):
        raise CorewiseError('tools must be a list of objects like {"type": "function", "function": {...}}.')
    return as_json_values(tools, "tools") or None


def join_parts(texts: Iterable[str]) -> str:
    """A message's text parts, one to a line, as in vLLM and llama.cpp."""
    return plain("\n".join(filter(None, texts)))


def _clean_message(message: object, where: str, add_image: AddImage | None) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise CorewiseError(f"{where} must be an object like {_EXAMPLE}, not {type(message).__name__}.")
    fields = {key: value for key, value in message.items() if value is not None}
    content = fields.pop("content", None)
    cleaned = _with_tool_fields(as_json_values(fields, where))
    if "audio" in cleaned:
        raise CorewiseError(f"{where} has audio, and only text is supported. Give its transcript as content.")
    if (role := cleaned.get("role")) not in ROLES:
        raise CorewiseError(f"{where} has the role {role!r:.40}. Use one of: {', '.join(ROLES)}.")
    if (calls := cleaned.pop("tool_calls", [])) != []:
        if role != "assistant":
            raise CorewiseError(f"{where} has tool_calls, which only the assistant can make.")
        cleaned["tool_calls"] = _decode_calls(calls, f"{where}.tool_calls")
    if role not in ("assistant", "tool"):  # a reply may hold only calls or reasoning, and a result nothing
        return cleaned | {
            "content": _text(content, f"{where}.content", None if role in SYSTEM_ROLES else add_image)
        }
    text = "" if content is None else _text(content, f"{where}.content", add_image)
    if refusal := _text(cleaned.pop("refusal", ""), f"{where}.refusal"):
        text = join(filter(None, [text, refusal]), "\n")
    return cleaned | {"content": text}


def _with_tool_fields(message: dict[str, Any]) -> dict[str, Any]:
    """Converts OpenAI's legacy `function_call` and `function` role, which templates would skip."""
    if message.get("role") == "function":
        message["role"] = "tool"
    if (call := message.pop("function_call", None)) and not message.get("tool_calls"):
        message["tool_calls"] = [{"type": "function", "function": call}]
    return message


def _text(content: object, where: str, add_image: AddImage | None = None) -> str:
    if type(content) is Traced:  # our own instructions, calls and results
        return content
    if isinstance(content, str):
        return plain(content)  # a subclass would bring its own methods
    if not isinstance(content, list | tuple):
        found = "missing" if content is None else type(content).__name__
        raise CorewiseError(f"{where} must be a string or a list of parts, but is {found}.")
    pieces: list[str] = []
    texts: list[str] = []
    for index, part in enumerate(content):
        place = f"{where}[{index}]"
        match part:
            case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case {"type": "image" | "image_url"} if add_image:
                pieces += join_parts(texts), slot(add_image(image_source(part, place), place))
                texts = []
            case {"type": "image" | "image_url"}:
                raise CorewiseError(f"{place} is an image, and only text can stand there.")
            case _:
                raise CorewiseError(f'{place} is not a text part. Give {{"type": "text", "text": "..."}}.')
    return join([*pieces, join_parts(texts)])


def _decode_calls(calls: object, where: str) -> list[dict[str, Any]]:
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise CorewiseError(f"{where} must be a list of objects.")
    for index, call in enumerate(calls):
        match call.get("function", call):
            case {"name": str(), "arguments": arguments} as function:
                function["arguments"] = _decode_arguments(arguments)
            case {"name": str()}:
                pass
            case _:
                raise CorewiseError(f"{where}[{index}] must name the function that it calls.")
    return calls


def _decode_arguments(arguments: object) -> dict[str, Any]:
    """OpenAI clients send arguments as JSON text, which a template would quote a second time.

    Templates take only an object, so any other text, such as that of a call that was cut short, goes in one.
    """
    value = arguments
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(arguments.strip() or "{}")
    if isinstance(value, dict) or value in (None, []):  # PHP and Lua write an empty object as a list
        return value if isinstance(value, dict) else {}
    return {"invalid_arguments": arguments}


def as_json_values(value: object, where: str) -> Any:
    try:
        return json.loads(json.dumps(value, default=_as_dict))
    except (TypeError, ValueError, RecursionError) as error:
        raise CorewiseError(f"{where} must hold only JSON values: {error}.") from None


def _as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"found {type(value).__name__}")
    return dict(value)
