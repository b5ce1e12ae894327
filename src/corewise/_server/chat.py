"""`/v1/chat/completions`."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, SkipValidation

from corewise._api import Piece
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


class ChatRequest(ChoicesRequest):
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
        return super().keywords() | {"max_tokens": next(iter(limits), None), "logprobs": logprobs}


class ChatWriter(ChoicesWriter):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, request: ChatRequest) -> None:
        super().__init__(service, request)
        self._request, self._keywords = request, request.keywords()

    def order(self) -> Order:
        request = self._request
        return Order([self.service.encode_chat(request.messages, None)], self._keywords, request.n)

    def choice(self, place: int, output: Piece) -> dict[str, Any]:
        message = {"role": "assistant", "content": output.text, "refusal": None}
        return {"index": place, "message": message} | self._ending(output)

    def opening(self) -> str:
        delta = '{"role":"assistant","content":""}'
        return "".join(self._delta(place, delta) for place in range(self.samples))

    def events(self, place: int, piece: Piece) -> str:
        if not (piece.finish_reason or piece.logprobs):
            return piece.text and self._delta(place, f'{{"content":{dumps(piece.text)}}}')
        delta = {"content": piece.text} if piece.text else {}
        return self.chunk(dumps({"index": place, "delta": delta} | self._ending(piece)))

    def _delta(self, place: int, delta: str) -> str:
        return self.chunk(f'{{"index":{place},"delta":{delta},"logprobs":null,"finish_reason":null}}')

    def _ending(self, piece: Piece) -> dict[str, Any]:
        logprobs = None
        if piece.logprobs is not None:
            logprobs = {"content": chat_logprobs(self.service.tokenizer, piece.logprobs), "refusal": None}
        return {"logprobs": logprobs, "finish_reason": piece.finish_reason}
