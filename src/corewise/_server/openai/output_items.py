"""A response's output items, and the events that build them."""

from itertools import count
from typing import Any

from corewise._engine.api import Piece, ToolCall
from corewise._server.fields import Object
from corewise._server.http.asgi import ApiError
from corewise._server.openai.protocol import event
from corewise._server.openai.tools import Toolset

RESPONSE_PREFIX = "resp_"
_ID_PREFIXES = {"reasoning": "rs_", "message": "msg_", "function_call": "fc_", "custom_tool_call": "ctc_"}
_TEXT_KINDS = {
    "reasoning": "reasoning_text",
    "message": "output_text",
    "function_call": "function_call_arguments",
    "custom_tool_call": "custom_tool_call_input",
}
_CALL_FIELDS = {"function_call": "arguments", "custom_tool_call": "input"}


def response_of(item_id: str) -> str:
    """An item's id is its kind, its index and its response's id."""
    return RESPONSE_PREFIX + item_id.split("_", 2)[-1]


def numbered_event(kind: str, number: int, fields: Object) -> str:
    kind = f"response.{kind}"
    return f"event: {kind}\n" + event({"type": kind, "sequence_number": number, **fields})


class OutputItems:
    """One item is open at a time. Methods return their events, which a plain answer throws away."""

    def __init__(self, response_id: str, tools: Toolset) -> None:
        self._id_ending, self._tools = response_id.removeprefix(RESPONSE_PREFIX), tools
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
            events += self._extend_call(call)
        if piece.finish_reason:
            events += self._finish("incomplete" if piece.finish_reason == "length" else "completed")
        return events

    def _extend_call(self, call: ToolCall) -> str:
        callee, text = self._tools.read(call)
        kind = "custom_tool_call" if callee.is_custom else "function_call"
        namespace = {"namespace": callee.namespace} if callee.namespace else {}
        return self._extend(text, type=kind, call_id=call.id, name=callee.name, **namespace)

    def _extend(self, text: str, **item: Any) -> str:
        events = "" if item.items() <= self._item.items() else self._finish("completed") + self._open(item)
        self._texts.append(text)
        return events + self._text_event("delta", delta=text)

    def _open(self, item: Object) -> str:
        self._item = {"id": f"{_ID_PREFIXES[item['type']]}{len(self.finished)}_{self._id_ending}", **item}
        if field := _CALL_FIELDS.get(item["type"]):
            return self._item_event("added", status="in_progress", **{field: ""})
        return self._item_event("added", status="in_progress", content=[]) + self._part_event("added", "")

    def _finish(self, status: str) -> str:
        if not self._item:
            return ""
        text = "".join(self._texts)
        if field := _CALL_FIELDS.get(self._item["type"]):
            filled: Object = {"status": status, field: text}
            events = self._text_event("done", name=self._item["name"], **{field: text})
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
        return location if self._item["type"] in _CALL_FIELDS else location | {"content_index": 0}


def failed_fields(response: Object, error: ApiError) -> Object:
    """The official clients raise at an event that has `error`, and others wait for `response.failed`."""
    fields = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
    return {"response": response | {"status": "failed", "error": fields}, **error.body}
