"""`/v1/chat/completions`."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, SkipValidation

from corewise._api import Piece, ToolCall
from corewise._server.choices import ChoicesRequest, ChoicesWriter
from corewise._server.encoding import dumps
from corewise._server.errors import Failure
from corewise._server.fields import Fields, Object, TopLogprobs, Whole
from corewise._server.logprobs import chat_logprobs
from corewise._server.service import Order, Service


class TextPart(Fields):
    type: Literal["text"]
    text: str


class Message(Fields):
    """Further fields go to the chat template."""

    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None


class ToolFields(Fields):
    tools: SkipValidation[list[Object] | None] = None
    tool_choice: SkipValidation[Literal["none", "auto", "required"] | Object | None] = None
    parallel_tool_calls: bool | None = None

    def tool_keywords(self) -> dict[str, Any]:
        return {"tool_choice": self.tool_choice, "parallel_tool_calls": self.parallel_tool_calls}


class ChatRequest(ChoicesRequest, ToolFields):
    messages: SkipValidation[list[Message]]
    max_completion_tokens: Annotated[Whole, Field(ge=0)] | None = None
    max_tokens: Whole | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    modalities: Annotated[list[Literal["text"]], Field(max_length=1)] | None = None
    prediction: Object | None = None  # a hint for speed

    def keywords(self) -> dict[str, Any]:
        limits = {self.max_completion_tokens, self.max_tokens} - {None}
        if len(limits) > 1:
            raise Failure("max_tokens and max_completion_tokens differ. Give only one.", param="max_tokens")
        if self.top_logprobs and not self.logprobs:
            raise Failure("top_logprobs needs logprobs to be true.", param="top_logprobs")
        logprobs = self.top_logprobs if self.logprobs else None
        own = {"max_tokens": next(iter(limits), None), "logprobs": logprobs}
        return super().keywords() | self.tool_keywords() | own


class ChatWriter(ChoicesWriter):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, request: ChatRequest) -> None:
        super().__init__(service, request)
        self._request, self._keywords = request, request.keywords()
        self._named_calls: set[str] = set()

    def order(self) -> Order:
        request, keywords = self._request, self._keywords
        return Order(
            [self.service.encode_chat(request.messages, request.tools, keywords)], keywords, request.n
        )

    def choice(self, place: int, output: Piece) -> Object:
        content = output.text or (None if output.tool_calls else "")
        message: Object = {"role": "assistant", "content": content, "refusal": None}
        if output.reasoning:
            message["reasoning_content"] = output.reasoning
        if output.tool_calls:
            message["tool_calls"] = [_call(call) for call in output.tool_calls]
        return {"index": place, "message": message} | self._ending(output)

    def opening(self) -> str:
        delta = dumps({"role": "assistant", "content": None if self._request.tools else ""})
        return "".join(self._plain_chunk(place, delta) for place in range(self.samples))

    def events(self, place: int, piece: Piece) -> str:
        if not (piece.finish_reason or piece.logprobs or piece.reasoning or piece.tool_calls):
            return piece.text and self._plain_chunk(place, f'{{"content":{dumps(piece.text)}}}')
        calls = [self._call_delta(call) for call in piece.tool_calls]
        parts = {"reasoning_content": piece.reasoning, "content": piece.text, "tool_calls": calls}
        delta = {name: part for name, part in parts.items() if part}
        return self.chunk(dumps({"index": place, "delta": delta} | self._ending(piece)))

    def _plain_chunk(self, place: int, delta: str) -> str:
        return self.chunk(f'{{"index":{place},"delta":{delta},"logprobs":null,"finish_reason":null}}')

    def _call_delta(self, call: ToolCall) -> Object:
        """Clients join all the strings of a call, so its id and name are sent only once."""
        if call.id in self._named_calls:
            return {"index": call.index, "function": {"arguments": call.arguments}}
        self._named_calls.add(call.id)
        return {"index": call.index} | _call(call)

    def _ending(self, piece: Piece) -> dict[str, Any]:
        logprobs = None
        if piece.logprobs is not None:
            logprobs = {"content": chat_logprobs(self.service.tokenizer, piece.logprobs), "refusal": None}
        return {"logprobs": logprobs, "finish_reason": piece.finish_reason}


def _call(call: ToolCall) -> Object:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
