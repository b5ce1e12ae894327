"""ASGI's types and helpers, JSON encoding, and the one kind of error that clients see."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable, Coroutine, Mapping, MutableMapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from corewise._errors import CorewiseError, EngineError, WeightsError

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]

_encoder = json.JSONEncoder(separators=(",", ":"), allow_nan=False)
"""All in ASCII, since some clients would end a line at U+2028."""
dumps = _encoder.encode

ErrorBody = Callable[["ApiError"], object]
"""A dialect's shape of errors. A scope's state may have one as `error_body`. The default is OpenAI's."""

ENGINE_STOPPED = "engine_stopped"

_log = logging.getLogger("corewise")


def dumps_yielding(value: object) -> str:
    """For what may be megabytes. The C encoder would hold the GIL to the end, and stall the engine."""
    return "".join(_encoder.iterencode(value))


def error_body(
    status: int, message: str, *, code: str | None = None, param: str | None = None
) -> dict[str, dict[str, str | None]]:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def header(scope: Scope, name: str) -> str:
    """Empty if absent. Repeats are joined as HTTP prescribes, so no check sees only one of them."""
    wanted = name.encode()
    return b", ".join(value for key, value in scope["headers"] if key == wanted).decode("latin-1")


async def hang_up(receive: Receive) -> None:
    """Returns once the client has gone, or has the whole response."""
    while (await receive())["type"] != "http.disconnect":
        pass


async def while_connected(work: Coroutine[Any, Any, None], receive: Receive) -> bool:
    """Runs `work`, and cancels it if the client hangs up. Returns whether it came to its end."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(work), group.create_task(hang_up(receive))]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        has_ended = tasks[0].done()
        for task in tasks:
            task.cancel()
    return has_ended


def encode_headers(headers: Mapping[str, str]) -> list[tuple[bytes, bytes]]:
    return [(name.encode(), value.encode("latin-1")) for name, value in headers.items()]


def adding_headers(send: Send, headers: Mapping[str, str]) -> Send:
    async def sending(message: Message) -> None:
        if message["type"] == "http.response.start":
            message = {**message, "headers": [*message.get("headers", ()), *encode_headers(headers)]}
        await send(message)

    return sending


async def respond(send: Send, status: int, headers: Mapping[str, str], body: bytes = b"") -> None:
    fields = encode_headers({"content-length": str(len(body)), **headers})
    await send({"type": "http.response.start", "status": status, "headers": fields})
    await send({"type": "http.response.body", "body": body})


class ApiError(CorewiseError):
    """What a client is told instead of an answer. `body` has it in the shape of OpenAI's errors."""

    def __init__(
        self,
        message: str,
        *,
        status: int = 400,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param, self.headers = status, code, param, headers
        self.body = error_body(status, message, code=code, param=param)

    def response(self) -> Response:
        return _ErrorResponse(self)

    async def send(self, scope: Scope, send: Send) -> None:
        state = scope.get("state", {})
        if entry := state.get("entry"):
            entry.error = str(self)
        body = state["error_body"](self) if "error_body" in state else self.body
        headers = {"content-type": "application/json", **(self.headers or {})}
        await respond(send, self.status, headers, dumps(body).encode())


class _ErrorResponse(Response):
    def __init__(self, error: ApiError) -> None:
        super().__init__(status_code=error.status)
        self._error = error.with_traceback(None)  # or a cycle through its frames would keep the body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._error.send(scope, send)


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case EngineError():  # its own message is for the operator, who has it in the log
            message = "The engine has stopped. Try again once it has been restarted."
            return ApiError(message, status=503, code=ENGINE_STOPPED)
        case WeightsError():
            return ApiError(str(error), status=500, code="model_error")
        case CorewiseError():
            return ApiError(str(error))
        case HTTPException(status_code=404):
            return ApiError("There is no such path.", status=404)
        case HTTPException(status_code=405):
            return ApiError("This path does not take that method.", status=405, headers=error.headers)
    _log.error("A request has failed.", exc_info=error)
    return ApiError("The server has failed on this request. Its log has the cause.", status=500)
