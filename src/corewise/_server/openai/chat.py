"""`/v1/chat/completions`."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import Field, SkipValidation

from corewise._engine.api import Piece, ToolCall
from corewise._engine.outputs import Logprob
from corewise._server.fields import Object, RequestFields, unsupported
from corewise._server.http.asgi import ApiError, dumps
from corewise._server.openai.choices import ChoicesFormatter
from corewise._server.openai.messages import Message, encode_messages
from corewise._server.openai.protocol import ChoicesRequest, TopLogprobs, TurnFields, token_name
from corewise._server.openai.tools import Function, Toolset
from corewise._server.service import GenerationRequest, GenerationService
from corewise._text import Tokenizer

_Audio: Any = unsupported("audio output", "null")
_Echo: Any = unsupported("echo in chats", "false", False)


class NamedFunction(RequestFields):
    name: str


class ChatRequest(ChoicesRequest, TurnFields):
    messages: SkipValidation[list[Message]]
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    modalities: Annotated[list[Literal["text"]], Field(max_length=1)] | None = None
    audio: _Audio = None
    echo: _Echo = None

    # What OpenAI had before tools: one call a turn, under other names.
    functions: SkipValidation[list[Function] | None] = None
    function_call: SkipValidation[Literal["none", "auto"] | NamedFunction | None] = None

    def keywords(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        own = {"logprobs": self.top_logprobs if self.logprobs else None, "tool_choice": self.tool_choice}
        return super().keywords() | self.turn_keywords() | own | self._function_keywords()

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
        self._request = request
        self._tools = Toolset(self.ignored)
        self._named_calls: set[str] = set()
        self._has_begun = False

    def encode(self) -> GenerationRequest:
        request, keywords = self._request, self._request.keywords()
        self._tools.extend(request.functions or request.tools)
        keywords["tool_choice"] = self._tools.choice(keywords["tool_choice"])
        prompt = encode_messages(self.service, request.messages, self._tools, keywords, self.ignored)
        return GenerationRequest([prompt], keywords, request.caller(), request.n)

    def choice(self, index: int, output: Piece) -> Object:
        content = output.text or (None if output.tool_calls else "")
        message: Object = {"role": "assistant", "content": content, "refusal": None}
        if output.reasoning:
            message["reasoning_content"] = output.reasoning
        message |= self._calls([self._call(call) for call in output.tool_calls])
        return {"index": index, "message": message} | self._finish_fields(output)

    def events(self, index: int, piece: Piece) -> str:
        if not self._has_begun:
            self._has_begun = True
            return self._roles() + self.events(index, piece)
        if not (piece.finish_reason or piece.logprobs or piece.reasoning or piece.tool_calls):
            return piece.text and self._plain_chunk(index, f'{{"content":{dumps(piece.text)}}}')
        parts = {"reasoning_content": piece.reasoning, "content": piece.text}
        delta: Object = {name: part for name, part in parts.items() if part}
        delta |= self._calls([{"index": call.index} | self._call(call) for call in piece.tool_calls])
        return self.chunk(dumps({"index": index, "delta": delta} | self._finish_fields(piece)))

    def _roles(self) -> str:
        """These wait for the first token, since benchmarks take the first chunk's time for that token's."""
        delta = dumps({"role": "assistant", "content": None if self._tools.functions else ""})
        return "".join(self._plain_chunk(index, delta) for index in range(self.samples))

    def _calls(self, calls: list[Object]) -> Object:
        if not calls:
            return {}
        is_legacy = self._request.functions and "function" in calls[0]
        return {"function_call": calls[0]["function"]} if is_legacy else {"tool_calls": calls}

    def _plain_chunk(self, index: int, delta: str) -> str:
        return self.chunk(f'{{"index":{index},"delta":{delta},"logprobs":null,"finish_reason":null}}')

    def _call(self, call: ToolCall) -> Object:
        """Clients join all the strings of a streamed call, so its id and name are sent only once."""
        callee, text = self._tools.read(call)
        kind, field = ("custom", "input") if callee.is_custom else ("function", "arguments")
        if call.id in self._named_calls:
            return {kind: {field: text}}
        self._named_calls.add(call.id)
        return {"id": call.id, "type": kind, kind: {"name": call.name, field: text}}

    def _finish_fields(self, piece: Piece) -> dict[str, Any]:
        logprobs = None
        if piece.logprobs is not None:
            logprobs = {"content": chat_logprobs(self.service.tokenizer, piece.logprobs), "refusal": None}
        is_function = piece.finish_reason == "tool_calls" and self._request.functions
        return {
            "logprobs": logprobs,
            "finish_reason": "function_call" if is_function else piece.finish_reason,
        }


def chat_logprobs(
    tokenizer: Tokenizer, logprobs: Iterable[Logprob], *, with_ids: bool = False
) -> list[Object]:
    def entry(token: int, logprob: float) -> Object:
        data = list(tokenizer.token_bytes(token))
        fields = {"token": token_name(tokenizer, token), "logprob": logprob, "bytes": data}
        return {"id": token} | fields if with_ids else fields

    return [
        entry(each.token_id, each.logprob) | {"top_logprobs": [entry(*pair) for pair in each.top.items()]}
        for each in logprobs
    ]
