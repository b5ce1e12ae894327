"""A response's output items, and the events that announce, fill and finish each of them."""

import secrets
from itertools import count
from typing import Any

from corewise._api import Piece
from corewise._server.encoding import event
from corewise._server.fields import Object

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
        return self.event(f"content_part.{stage}", **self._place(), part=self._part(text))

    def _text_event(self, stage: str, **fields: Any) -> str:
        if self._item["type"] == "message":
            fields["logprobs"] = []
        return self.event(f"{_TEXT_KINDS[self._item['type']]}.{stage}", **self._place(), **fields)

    def _place(self) -> Object:
        place = {"item_id": self._item["id"], "output_index": len(self.finished)}
        return place if self._item["type"] == "function_call" else place | {"content_index": 0}
