"""`/v1/chat/completions`."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import Field, SkipValidation

from corewise._engine.api import Piece, ToolCall
from corewise._engine.outputs import Logprob
from corewise._server.fields import Integer, Object, RequestFields
from corewise._server.http.asgi import ApiError, dumps
from corewise._server.openai.choices import ChoicesFormatter
from corewise._server.openai.protocol import (
    ChoicesRequest,
    Message,
    TopLogprobs,
    TurnFields,
    token_name,
)
from corewise._server.service import GenerationRequest, GenerationService
from corewise._text import Tokenizer


class NamedFunction(RequestFields):
    name: str


class ChatRequest(ChoicesRequest, TurnFields):
    messages: SkipValidation[list[Message]]
    max_completion_tokens: Annotated[Integer, Field(ge=0)] | None = None
    max_tokens: Integer | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    modalities: Annotated[list[Literal["text"]], Field(max_length=1)] | None = None
    verbosity: Literal["medium"] = "medium"
    prediction: Object | None = None  # a hint for speed

    # What OpenAI had before tools: one call a turn, under other names.
    functions: SkipValidation[list[Object] | None] = None
    function_call: SkipValidation[Literal["none", "auto"] | NamedFunction | None] = None

    def keywords(self) -> dict[str, Any]:
        limits = {self.max_completion_tokens, self.max_tokens} - {None}
        if len(limits) > 1:
            raise ApiError("max_tokens and max_completion_tokens differ. Give only one.", param="max_tokens")
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        logprobs = self.top_logprobs if self.logprobs else None
        own = {"max_tokens": next(iter(limits), None), "logprobs": logprobs}
        return super().keywords() | self.turn_keywords() | self._function_keywords() | own

    def _function_keywords(self) -> dict[str, Any]:
        choice: object = self.function_call
        if not self.functions and choice in (None, "none", "auto"):
            return {}
        if self.tools or self.tool_choice:
            raise ApiError("Give tools and tool_choice, or their older forms, not both.", param="functions")
        if isinstance(choice, dict):
            choice = {"type": "function", "function": choice}
        return {"tool_choice": choice, "parallel_tool_calls": False}


class ChatCompletionFormatter(ChoicesFormatter):
    id_prefix, body_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: GenerationService, request: ChatRequest) -> None:
        super().__init__(service, request)
        self._request, self._keywords = request, request.keywords()
        self._tools = request.functions or request.tools
        self._named_calls: set[str] = set()
        self._has_begun = False

    def encode(self) -> GenerationRequest:
        request, keywords = self._request, self._keywords
        prompt = self.service.encode_chat(request.messages, self._tools, keywords)
        return GenerationRequest([prompt], keywords, request.caller(), request.n)

    def choice(self, index: int, output: Piece) -> Object:
        content = output.text or (None if output.tool_calls else "")
        message: Object = {"role": "assistant", "content": content, "refusal": None}
        if output.reasoning:
            message["reasoning_content"] = output.reasoning
        message |= self._calls([_call(call) for call in output.tool_calls])
        return {"index": index, "message": message} | self._finish_fields(output)

    def events(self, index: int, piece: Piece) -> str:
        if not self._has_begun:
            self._has_begun = True
            return self._roles() + self.events(index, piece)
        if not (piece.finish_reason or piece.logprobs or piece.reasoning or piece.tool_calls):
            return piece.text and self._plain_chunk(index, f'{{"content":{dumps(piece.text)}}}')
        parts = {"reasoning_content": piece.reasoning, "content": piece.text}
        delta: Object = {name: part for name, part in parts.items() if part}
        delta |= self._calls([self._call_delta(call) for call in piece.tool_calls])
        return self.chunk(dumps({"index": index, "delta": delta} | self._finish_fields(piece)))

    def _roles(self) -> str:
        """These wait for the first token, since benchmarks take the first chunk's time for that token's."""
        delta = dumps({"role": "assistant", "content": None if self._tools else ""})
        return "".join(self._plain_chunk(index, delta) for index in range(self.samples))

    def _calls(self, calls: list[Object]) -> Object:
        if not calls:
            return {}
        return {"function_call": calls[0]["function"]} if self._request.functions else {"tool_calls": calls}

    def _plain_chunk(self, index: int, delta: str) -> str:
        return self.chunk(f'{{"index":{index},"delta":{delta},"logprobs":null,"finish_reason":null}}')

    def _call_delta(self, call: ToolCall) -> Object:
        """Clients join all the strings of a call, so its id and name are sent only once."""
        if call.id in self._named_calls:
            return {"index": call.index, "function": {"arguments": call.arguments}}
        self._named_calls.add(call.id)
        return {"index": call.index} | _call(call)

    def _finish_fields(self, piece: Piece) -> dict[str, Any]:
        logprobs = None
        if piece.logprobs is not None:
            logprobs = {"content": chat_logprobs(self.service.tokenizer, piece.logprobs), "refusal": None}
        is_function = piece.finish_reason == "tool_calls" and self._request.functions
        return {
            "logprobs": logprobs,
            "finish_reason": "function_call" if is_function else piece.finish_reason,
        }


def _call(call: ToolCall) -> Object:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def chat_logprobs(tokenizer: Tokenizer, logprobs: Iterable[Logprob]) -> list[dict[str, Any]]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        data = list(tokenizer.token_bytes(token))
        return {"token": token_name(tokenizer, token), "logprob": logprob, "bytes": data}

    return [
        entry(each.token_id, each.logprob) | {"top_logprobs": [entry(*pair) for pair in each.top.items()]}
        for each in logprobs
    ]
