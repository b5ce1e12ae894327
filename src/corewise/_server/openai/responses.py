"""`/v1/responses`, without state: each request brings its whole conversation."""

import secrets
import time
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import Field, SkipValidation

from corewise import _checks as check
from corewise._engine.api import Piece
from corewise._server.fields import Integer, Object, RequestFields
from corewise._server.generation import ResponseFormatter, TokenUsage
from corewise._server.http.asgi import ApiError, dumps
from corewise._server.openai.protocol import (
    FormatType,
    GenerationFields,
    JsonSchema,
    TurnFields,
    event,
    output_schema,
)
from corewise._server.service import GenerationRequest, GenerationService
from corewise._text import join_parts

_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "summary_text")


class TextFormat(JsonSchema):
    type: FormatType


class Text(RequestFields):
    format: TextFormat = TextFormat(type="text")
    verbosity: Literal["medium"] = "medium"


class ResponseRequest(GenerationFields, TurnFields):
    input: SkipValidation[str | list[Object]]
    instructions: str | None = None
    max_output_tokens: Annotated[Integer, Field(ge=0)] | None = None
    text: Text = Text()
    max_tool_calls: Integer | None = None  # it counts only built-in tools
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False
    top_logprobs: Literal[0] = 0
    # Stateless clients ask for this in order to replay reasoning. It is returned and accepted unencrypted.
    include: Annotated[list[Literal["reasoning.encrypted_content"]], Field(max_length=1)] | None = None

    def keywords(self) -> dict[str, Any]:
        schema = output_schema(self.text.format.type, self.text.format.schema_, "text.format.schema")
        own: Object = {"max_tokens": self.max_output_tokens, "json_schema": schema}
        return super().keywords() | self.turn_keywords() | own


class ResponsesFormatter(ResponseFormatter):
    id_prefix = "resp_"

    def __init__(self, service: GenerationService, request: ResponseRequest) -> None:
        super().__init__(service, samples=1, streams=request.stream)
        self._request, self._keywords = request, request.keywords()
        self._items = OutputItems()
        self._constant = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": service.name,
            "store": False,
            "metadata": request.metadata or {},
            "tools": request.tools or [],
            "tool_choice": request.tool_choice or "auto",
            "parallel_tool_calls": request.parallel_tool_calls is not False,
            "text": request.text.model_dump(by_alias=True, exclude_none=True),
            **request.model_dump(include={"instructions", "max_output_tokens", "temperature", "top_p"}),
        }

    def encode(self) -> GenerationRequest:
        request = self._request
        try:
            dumps(self._constant)
        except ValueError:
            raise ApiError("The request holds NaN or an infinity, which JSON does not have.") from None
        messages = _instructed(_messages(request.input), request.instructions)
        prompt = self.service.encode_chat(messages, request.tools, self._keywords)
        return GenerationRequest([prompt], self._keywords, request.caller())

    def body(self, outputs: list[Piece]) -> Object:
        self._items.add(outputs[0])
        return self._finished(outputs[0])

    def opening_events(self) -> str:
        response = self._response("in_progress")
        return "".join(self._items.event(kind, response=response) for kind in ("created", "in_progress"))

    def events(self, index: int, piece: Piece) -> str:
        return self._items.add(piece)

    def closing_events(self, ends: list[Piece]) -> str:
        response = self._finished(ends[0])
        return self._items.event(response["status"], response=response)

    def error_events(self, error: ApiError) -> str:
        return self._items.event("failed", **failed_fields(self._response("in_progress"), error))

    def _finished(self, end: Piece) -> Object:
        counts = TokenUsage.of([end])
        usage = {
            "input_tokens": counts.prompt,
            "input_tokens_details": {"cached_tokens": counts.cached, "cache_write_tokens": 0},
            "output_tokens": counts.generated,
            "output_tokens_details": {"reasoning_tokens": counts.reasoning},
            "total_tokens": counts.prompt + counts.generated,
        }
        if end.finish_reason == "length":
            return self._response(
                "incomplete", usage=usage, incomplete_details={"reason": "max_output_tokens"}
            )
        return self._response("completed", usage=usage)

    def _response(self, status: str, **fields: Any) -> Object:
        unset = dict.fromkeys(("error", "incomplete_details", "usage"))
        return self._constant | unset | {"status": status, "output": self._items.finished, **fields}


def failed_fields(response: Object, error: ApiError) -> Object:
    """The official clients raise at an event that has `error`, and others wait for `response.failed`."""
    fields = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
    return {"response": response | {"status": "failed", "error": fields}, **error.body}


def _instructed(messages: list[Object], instructions: str | None) -> list[Object]:
    """Many templates have room for only one system message."""
    if not instructions:
        return messages
    first, *rest = messages
    if first["role"] in ("system", "developer"):
        return [first | {"content": f"{instructions}\n\n{first['content']}"}, *rest]
    return [{"role": "system", "content": instructions}, *messages]


def _messages(given: object) -> list[Object]:
    """A turn of the assistant is several items here (reasoning, text, calls), and one message in a chat."""
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    if not isinstance(given, list) or not given:
        raise check.invalid("input", given, "text, or a list of messages, function calls and their outputs")
    messages: list[Object] = []

    def turn(*unused: str) -> Object:
        """The assistant's last message, or a new one if that has any of these fields already."""
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, unused)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for index, item in enumerate(given):
        where = f"input[{index}]"
        match item:
            case {
                "type": "function_call",
                "call_id": str(id),
                "name": str(name),
                "arguments": str(arguments),
            }:
                call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
                turn().setdefault("tool_calls", []).append(call)
            case {"type": "function_call_output", "call_id": str(id), "output": output}:
                messages.append(
                    {"role": "tool", "tool_call_id": id, "content": _text(output, f"{where}.output")}
                )
            case {"type": "reasoning"}:
                field = "content" if item.get("content") else "summary"  # some clients keep only that
                reasoning = _text(item.get(field) or "", f"{where}.{field}")
                turn("reasoning_content", "content", "tool_calls")["reasoning_content"] = reasoning
            case {"role": "assistant", "content": content}:
                turn("content", "tool_calls")["content"] = _text(content, f"{where}.content")
            case {"role": "user" | "system" | "developer" as role, "content": content}:
                messages.append({"role": role, "content": _text(content, f"{where}.content")})
            case _:
                raise check.invalid(where, item, "a message, reasoning, a function_call or its output")
    return messages


def _text(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise check.invalid(where, content, "text or a list of text parts")
    texts = []
    for index, part in enumerate(content):
        match part:
            case {"type": kind, "text": str(text)} if kind in _TEXT_PARTS:
                texts.append(text)
            case {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case _:
                raise check.invalid(f"{where}[{index}]", part, 'a text part like {"type": "input_text", ...}')
    return join_parts(texts)


_ID_PREFIXES = {"reasoning": "rs_", "message": "msg_", "function_call": "fc_"}
_TEXT_KINDS = {
    "reasoning": "reasoning_text",
    "message": "output_text",
    "function_call": "function_call_arguments",
}


def numbered_event(kind: str, number: int, fields: Object) -> str:
    kind = f"response.{kind}"
    return f"event: {kind}\n" + event({"type": kind, "sequence_number": number, **fields})


class OutputItems:
    """One item is open at a time. Methods return their events, which a plain answer throws away."""

    def __init__(self) -> None:
        self.finished: list[Object] = []
        self._item: Object = {}  # the open one, without its text
        self._texts: list[str] = []
        self._numbers = count()

    def event(self, kind: str, **fields: Any) -> str:
        return numbered_event(kind, next(self._numbers), fields)

    def add(self, piece: Piece) -> str:
        events = ""
        if piece.reasoning:
            events += self._extend(piece.reasoning, type="reasoning", summary=[])
        if piece.text or (piece.finish_reason and not (self._item or piece.tool_calls)):
            events += self._extend(piece.text, type="message", role="assistant")
        for call in piece.tool_calls:
            events += self._extend(call.arguments, type="function_call", call_id=call.id, name=call.name)
        if piece.finish_reason:
            events += self._finish("incomplete" if piece.finish_reason == "length" else "completed")
        return events

    def _extend(self, text: str, **item: Any) -> str:
        events = "" if item.items() <= self._item.items() else self._finish("completed") + self._open(item)
        self._texts.append(text)
        return events + self._text_event("delta", delta=text)

    def _open(self, item: Object) -> str:
        self._item = {"id": _ID_PREFIXES[item["type"]] + secrets.token_hex(12), **item}
        if item["type"] == "function_call":
            return self._item_event("added", status="in_progress", arguments="")
        return self._item_event("added", status="in_progress", content=[]) + self._part_event("added", "")

    def _finish(self, status: str) -> str:
        if not self._item:
            return ""
        text = "".join(self._texts)
        if self._item["type"] == "function_call":
            filled: Object = {"status": status, "arguments": text}
            events = self._text_event("done", name=self._item["name"], arguments=text)
        else:
            filled = {"status": status, "content": [self._part(text)]}
            events = self._text_event("done", text=text) + self._part_event("done", text)
        events += self._item_event("done", **filled)
        self.finished.append(self._item | filled)
        self._item, self._texts = {}, []
        return events

    def _part(self, text: str) -> Object:
        part: Object = {"type": _TEXT_KINDS[self._item["type"]], "text": text}
        return part | {"annotations": [], "logprobs": []} if self._item["type"] == "message" else part

    def _item_event(self, stage: str, **fields: Any) -> str:
        return self.event(f"output_item.{stage}", output_index=len(self.finished), item=self._item | fields)

    def _part_event(self, stage: str, text: str) -> str:
        return self.event(f"content_part.{stage}", **self._location(), part=self._part(text))

    def _text_event(self, stage: str, **fields: Any) -> str:
        if self._item["type"] == "message":
            fields["logprobs"] = []
        return self.event(f"{_TEXT_KINDS[self._item['type']]}.{stage}", **self._location(), **fields)

    def _location(self) -> Object:
        location = {"item_id": self._item["id"], "output_index": len(self.finished)}
        return location if self._item["type"] == "function_call" else location | {"content_index": 0}
