"""`/v1/responses`."""

import json
import time
from collections.abc import Hashable
from functools import cache
from typing import Any

from pydantic import SkipValidation

from corewise import _checks as check
from corewise._engine.api import Piece
from corewise._server.affinity import instance_tag
from corewise._server.fields import Object, RequestFields, unsupported
from corewise._server.generation import ResponseFormatter, TokenUsage
from corewise._server.http.asgi import ApiError, dumps
from corewise._server.openai.input_items import Item, Transcript
from corewise._server.openai.output_items import RESPONSE_PREFIX, OutputItems, failed_fields, response_of
from corewise._server.openai.protocol import GenerationFields, OutputFormat, TurnFields
from corewise._server.openai.store import ResponseStore, StoredResponse
from corewise._server.openai.tools import Toolset
from corewise._server.service import GenerationRequest, GenerationService

_Background: Any = unsupported("background responses", "false", False)
_Logprobs: Any = unsupported("log-probabilities in responses, only in chats", "0", 0)
_Conversation: Any = unsupported("conversations, only previous_response_id", "null")
_Prompt: Any = unsupported("stored prompts", "null")


class Text(RequestFields):
    format: OutputFormat = OutputFormat(type="text")


class ResponseRequest(GenerationFields, TurnFields):
    input: SkipValidation[str | list[Item] | None] = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    metadata: SkipValidation[dict[str, str] | None] = None
    text: Text = Text()
    background: _Background = None
    top_logprobs: _Logprobs = None
    conversation: _Conversation = None
    prompt: _Prompt = None

    def keywords(self) -> dict[str, Any]:
        return super().keywords() | self.turn_keywords()

    def own_schema(self) -> dict[str, Any]:
        return {"text.format": self.text.format.output_schema("text.format.schema")}

    def items(self) -> list[object]:
        if isinstance(self.input, str):
            return [{"role": "user", "content": self.input}]
        if not isinstance(self.input, list | None) or not (self.input or self.previous_response_id):
            raise check.invalid("input", self.input, "text, or a list of messages, calls and their outputs")
        return list(self.input or ())


def not_stored(what: str, **details: Any) -> ApiError:
    return ApiError(
        f"{what} is not stored here. It was made with store set to false or with another key, it has been "
        "deleted or evicted, or the server has restarted.",
        **details,
    )


class ResponsesFormatter(ResponseFormatter):
    id_prefix = RESPONSE_PREFIX

    def __init__(
        self, service: GenerationService, request: ResponseRequest, store: ResponseStore, owner: Hashable
    ) -> None:
        super().__init__(service, samples=1, streams=request.stream)
        self.id += instance_tag()  # only this process will have it
        self._request, self._store, self._owner = request, store, owner
        self._tools = Toolset(self.ignored)
        self._items = OutputItems(self.id, self._tools)
        self._input_json = ""
        echoed = {
            "instructions",
            "max_output_tokens",
            "previous_response_id",
            "store",
            "temperature",
            "top_p",
        }
        self._constant = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": service.name,
            "metadata": request.metadata or {},
            "tools": request.tools or [],
            "tool_choice": request.tool_choice or "auto",
            "parallel_tool_calls": request.parallel_tool_calls is not False,
            "text": request.text.model_dump(by_alias=True, exclude_none=True),
            **request.model_dump(include=echoed),
        }

    def encode(self) -> GenerationRequest:
        request, keywords = self._request, self._request.keywords()
        try:
            dumps(self._constant)
        except ValueError:
            raise ApiError("The request holds NaN or an infinity, which JSON does not have.") from None
        new = Transcript(self._dereferenced(request.items()), self.ignored)
        messages, tools = self._earlier_turns()
        for each in (request.tools, tools, new.tools):
            self._tools.extend(each)
        keywords["tool_choice"] = self._tools.choice(request.tool_choice)
        chat = _instructed(messages + new.messages, request.instructions)
        prompt = self.service.encode_chat(chat, self._tools.functions, keywords, self.ignored)
        if request.store:
            self._input_json = json.dumps([new.messages, new.tools])
        return GenerationRequest([prompt], keywords, request.caller())

    def _earlier_turns(self) -> tuple[list[Object], list[object]]:
        """Their messages, and the tools that their items added. Instructions are not carried over."""
        id = self._request.previous_response_id
        if (turns := self._store.conversation(self._owner, id) if id else []) is None:
            raise not_stored(
                "The previous response, or one before it,",
                code="previous_response_not_found",
                param="previous_response_id",
            )
        messages, tools = [], []
        for turn in turns:
            asked, added = json.loads(turn.input)
            messages += asked + Transcript(json.loads(turn.output), self.ignored).messages
            tools += added
        return messages, tools

    def _dereferenced(self, items: list[object]) -> list[object]:
        """An item may be named only once, or a small request could ask for a vast prompt."""

        @cache
        def unused_items(response_id: str) -> dict[str, Object]:
            stored = self._store.get(self._owner, response_id)
            return {item["id"]: item for item in json.loads(stored.output)} if stored else {}

        def resolved(index: int, item: object) -> object:
            match item:
                case {"type": "item_reference", "id": str(id)}:
                    if found := unused_items(response_of(id)).pop(id, None):
                        return found
                    raise not_stored(f"The item that input[{index}] names is named twice, or", param="input")
            return item

        return [resolved(*each) for each in enumerate(items)]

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
            response = self._response(
                "incomplete", usage=usage, incomplete_details={"reason": "max_output_tokens"}
            )
        else:
            response = self._response("completed", usage=usage)
        if self._request.store:  # before the client can know of the end, and go on from it
            previous_id, output = self._request.previous_response_id or None, dumps(response["output"])
            self._store.put(
                self._owner, self.id, StoredResponse(previous_id, self._input_json, output, dumps(response))
            )
        return response

    def _response(self, status: str, **fields: Any) -> Object:
        unset = dict.fromkeys(("error", "incomplete_details", "usage"))
        return self._constant | unset | {"status": status, "output": self._items.finished, **fields}


def _instructed(messages: list[Object], instructions: str | None) -> list[Object]:
    """Many templates have room for only one system message."""
    if not instructions:
        return messages
    match messages:
        case [{"role": "system" | "developer", "content": str(content)} as first, *rest]:
            return [first | {"content": f"{instructions}\n\n{content}"}, *rest]
    return [{"role": "system", "content": instructions}, *messages]
