"""An answer as one object, or as a line of JSON for each piece."""

import json
from abc import abstractmethod
from datetime import UTC, datetime
from time import perf_counter, time
from typing import Generic, TypeVar

from corewise._engine.api import Piece, ToolCall
from corewise._engine.outputs import Stats, joined_calls
from corewise._server.dialect import NDJSON
from corewise._server.fields import Object
from corewise._server.generation import ResponseFormatter
from corewise._server.http.asgi import ApiError, dumps
from corewise._server.ollama.request import ChatRequest, GenerateRequest, GenerationFields
from corewise._server.openai.chat import chat_logprobs
from corewise._server.service import GenerationRequest, GenerationService

R = TypeVar("R", bound=GenerationFields)


def line(value: object) -> str:
    return dumps(value) + "\n"


def error_body(error: ApiError) -> Object:
    return {"error": str(error), "code": error.code}


def error_line(error: ApiError) -> str:
    return line(error_body(error))


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


class Stopwatch:
    """It is made as soon as the model has been leased. `started` is when the request arrived."""

    def __init__(self, started: float) -> None:
        self._started, self._load_s = started, perf_counter() - started

    def durations(self) -> dict[str, int]:
        return _nanoseconds(total_duration=perf_counter() - self._started, load_duration=self._load_s)

    def metrics(self, stats: Stats) -> dict[str, int]:
        """Clients divide each count by its duration. So the first token counts as one more of decoding."""
        first_s = (stats.ttft_s or perf_counter() - self._started) - self._load_s - (stats.queue_s or 0)
        decode_s = stats.tpot_s * stats.generated_tokens if stats.tpot_s else first_s
        counts = {"prompt_eval_count": stats.prompt_tokens, "eval_count": stats.generated_tokens}
        return self.durations() | counts | _nanoseconds(prompt_eval_duration=first_s, eval_duration=decode_s)


def _nanoseconds(**seconds: float) -> dict[str, int]:
    return {name: round(value * 1e9) for name, value in seconds.items()}


def envelope(model: str) -> Object:
    return {"model": model, "created_at": timestamp(time())}


class OllamaFormatter(ResponseFormatter, Generic[R]):
    id_prefix = "ollama-"
    stream_format = NDJSON

    def __init__(self, service: GenerationService, request: R, watch: Stopwatch) -> None:
        super().__init__(service, samples=1, streams=request.stream)
        self._request, self._watch = request, watch
        self._model = request.model or service.name

    @staticmethod
    @abstractmethod
    def content(text: str = "", thinking: str = "") -> Object:
        """The fields that hold an answer, or a piece of one."""

    def encode(self) -> GenerationRequest:
        prompt = self._request.encode(self.service, self.ignored)
        return GenerationRequest([prompt], self._request.keywords(), caller=b"")

    def body(self, outputs: list[Piece]) -> Object:
        return self._chunk(self._content_of(outputs[0]), outputs[0]) | self._ending(outputs[0])

    def events(self, index: int, piece: Piece) -> str:
        content = self._content_of(piece)
        return line(self._chunk(content, piece)) if content != self.content() or piece.logprobs else ""

    def closing_events(self, ends: list[Piece]) -> str:
        return line(envelope(self._model) | self.content() | self._ending(ends[0]))

    def error_events(self, error: ApiError) -> str:
        return error_line(error)

    def _chunk(self, content: Object, piece: Piece) -> Object:
        chunk = envelope(self._model) | content | {"done": False}
        if piece.logprobs:
            chunk["logprobs"] = chat_logprobs(self.service.tokenizer, piece.logprobs)
        return chunk

    @abstractmethod
    def _content_of(self, piece: Piece) -> Object:
        """It is called once for each piece, in order."""

    def _ending(self, end: Piece) -> Object:
        assert end.stats
        reason = "length" if end.finish_reason == "length" else "stop"
        return {"done": True, "done_reason": reason, **self._watch.metrics(end.stats)}


class ChatFormatter(OllamaFormatter[ChatRequest]):
    """Arguments are objects, so a call is sent only once it is whole."""

    def __init__(self, service: GenerationService, request: ChatRequest, watch: Stopwatch) -> None:
        super().__init__(service, request, watch)
        self._call_parts: list[ToolCall] = []

    @staticmethod
    def content(text: str = "", thinking: str = "") -> Object:
        return {
            "message": {"role": "assistant", "content": text} | ({"thinking": thinking} if thinking else {})
        }

    def _content_of(self, piece: Piece) -> Object:
        text, calls = piece.text, []
        for call in self._ended_calls(piece):
            try:
                function = {"index": call.index, "name": call.name, "arguments": json.loads(call.arguments)}
                calls.append({"id": call.id, "function": function})
            except (ValueError, RecursionError):  # it was cut short, and must not be run
                text += f'{{"name": {dumps(call.name)}, "arguments": {call.arguments}'
        content = self.content(text, piece.reasoning)
        content["message"] |= {"tool_calls": calls} if calls else {}
        return content

    def _ended_calls(self, piece: Piece) -> list[ToolCall]:
        parts = self._call_parts
        parts += piece.tool_calls
        if piece.finish_reason:
            return joined_calls(parts)
        if not parts or parts[0].index == parts[-1].index:
            return []
        *ended, last = joined_calls(parts)
        self._call_parts = [last]
        return ended


class GenerateFormatter(OllamaFormatter[GenerateRequest]):
    """`context` is the prompt and the answer as tokens. Those cannot stand for images."""

    def __init__(self, service: GenerationService, request: GenerateRequest, watch: Stopwatch) -> None:
        super().__init__(service, request, watch)
        self._has_context, self._tokens = not (request.raw or request.images), list[int]()

    @staticmethod
    def content(text: str = "", thinking: str = "") -> Object:
        return {"response": text} | ({"thinking": thinking} if thinking else {})

    def encode(self) -> GenerationRequest:
        request = super().encode()
        self._tokens += request.prompts[0].tokens
        return request

    def _content_of(self, piece: Piece) -> Object:
        self._tokens += piece.token_ids
        return self.content(piece.text, piece.reasoning)

    def _ending(self, end: Piece) -> Object:
        return super()._ending(end) | ({"context": self._tokens} if self._has_context else {})
