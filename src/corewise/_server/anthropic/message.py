"""An answer as a message of blocks, or as the events that build one."""

from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from corewise._engine.api import Piece
from corewise._server.anthropic.history import signature
from corewise._server.anthropic.request import MessageRequest, too_long
from corewise._server.dialect import SSE
from corewise._server.fields import Object
from corewise._server.generation import ResponseFormatter, TokenUsage
from corewise._server.http.asgi import ApiError, dumps
from corewise._server.service import GenerationRequest, GenerationService

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def error_body(error: ApiError) -> Object:
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error), "code": error.code}}


def error_event(error: ApiError) -> str:
    return _event("error", **error_body(error))


def _event(kind: str, **fields: Any) -> str:
    return f"event: {kind}\ndata: {dumps({'type': kind, **fields})}\n\n"


class MessageFormatter(ResponseFormatter):
    id_prefix = "msg_"
    stream_format = SSE._replace(keep_alive=_event("ping"))

    def __init__(self, service: GenerationService, request: MessageRequest) -> None:
        super().__init__(service, samples=1, streams=request.stream)
        self._request, self._prompt_tokens = request, 0
        self._blocks = ContentBlocks(bool(request.thinking and request.thinking.display == "omitted"))

    def encode(self) -> GenerationRequest:
        prompt = self._request.encode(self.service, self.ignored)
        self._prompt_tokens = len(prompt.tokens)
        if self._prompt_tokens >= self.service.context:
            raise too_long(self._prompt_tokens, self.service.context)
        return GenerationRequest([prompt], self._request.keywords(), self._request.metadata.caller())

    def body(self, outputs: list[Piece]) -> Object:
        self._blocks.add(outputs[0])
        return self._message(TokenUsage.of(outputs)) | self._stop(outputs[0])

    def opening_events(self) -> str:
        """How much of the prompt is cached is not known yet. The last counts replace these."""
        return _event("message_start", message=self._message(TokenUsage(self._prompt_tokens, 0, 0, 0)))

    def events(self, index: int, piece: Piece) -> str:
        return self._blocks.add(piece)

    def closing_events(self, ends: list[Piece]) -> str:
        delta = _event("message_delta", delta=self._stop(ends[0]), usage=_usage(TokenUsage.of(ends)))
        return delta + _event("message_stop")

    def error_events(self, error: ApiError) -> str:
        return error_event(error)

    def _message(self, usage: TokenUsage) -> Object:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.service.name,
            "content": self._blocks.finished,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(usage),
        }

    def _stop(self, end: Piece) -> Object:
        if end.finish_reason == "tool_calls":
            reason = "tool_use"
        elif end.finish_reason == "length":
            is_spent = TokenUsage.of([end]).generated == self._request.max_tokens
            reason = "max_tokens" if is_spent else "model_context_window_exceeded"
        elif end.stop_string in (self._request.stop_sequences or ()):  # a template may have its own
            return {"stop_reason": "stop_sequence", "stop_sequence": end.stop_string}
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}


def _usage(usage: TokenUsage) -> Object:
    """The three counts of input add up to the prompt."""
    return {
        "input_tokens": usage.prompt - usage.cached,
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.generated,
        "output_tokens_details": {"thinking_tokens": usage.reasoning},
    }


_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool_use": ("input_json_delta", "partial_json"),
}


class ContentBlocks:
    """One block is open at a time. Methods return their events, which a plain answer throws away."""

    def __init__(self, hides_thinking: bool) -> None:
        self.finished: list[Object] = []
        self._hides_thinking = hides_thinking
        self._block: Object = {}  # the open one, as it started
        self._texts: list[str] = []

    def add(self, piece: Piece) -> str:
        events = ""
        if piece.reasoning:
            events += self._extend(piece.reasoning, type="thinking", thinking="", signature="")
        if piece.text:
            events += self._extend(piece.text, type="text", text="")
        for call in piece.tool_calls:
            events += self._extend(call.arguments, type="tool_use", id=call.id, name=call.name, input={})
        return events + self._finish() if piece.finish_reason else events

    def _extend(self, text: str, /, **block: Any) -> str:
        events = ""
        if block != self._block:
            events = self._finish() + self._event("start", content_block=block)
            self._block = block
        self._texts.append(text)
        if not text or (self._hides_thinking and block["type"] == "thinking"):
            return events
        kind, field = _DELTAS[block["type"]]
        return events + self._event("delta", delta={"type": kind, field: text})

    def _finish(self) -> str:
        if not (block := self._block):
            return ""
        text, events = "".join(self._texts), self._event("stop")
        if block["type"] == "thinking":
            shown, hidden = ("", text) if self._hides_thinking else (text, "")
            block = block | {"thinking": shown, "signature": signature(hidden)}
            signed = {"type": "signature_delta", "signature": block["signature"]}
            events = self._event("delta", delta=signed) + events
        else:
            block = block | ({"text": text} if block["type"] == "text" else {"input": _input(text)})
        self.finished.append(block)
        self._block, self._texts = {}, []
        return events

    def _event(self, stage: str, **fields: Any) -> str:
        return _event(f"content_block_{stage}", index=len(self.finished), **fields)


def _input(arguments: str) -> Any:
    """Of a call that was cut short, the values that are whole, as the official clients read a stream."""
    with suppress(ValueError):
        return from_json(arguments, allow_partial=True)
    return {}
