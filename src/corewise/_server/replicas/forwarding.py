"""One request's way through the front: to an instance, and to another if that one dies first."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing, suppress
from time import monotonic
from typing import Protocol

import httpx2

from corewise._checkpoints.cached_models import known_name
from corewise._server.affinity import EVERY_INSTANCE
from corewise._server.app import dialect_of
from corewise._server.http.access_log import AccessLogEntry
from corewise._server.http.asgi import ApiError, Scope, Send
from corewise._server.replicas.link import InstanceHandle
from corewise._server.replicas.relay import STREAM_TYPES, EngineStopped, StreamRelay, is_engine_stopped
from corewise._server.replicas.routing import Hints, Router

WAIT_S = 60.0
"""The longest that a request waits for an instance to be restarted."""
_POLL_S = 0.05

_BROKEN = (httpx2.NetworkError, httpx2.RemoteProtocolError, EngineStopped)
_HOP_HEADERS = ("connection", "date", "transfer-encoding", EVERY_INSTANCE)


class InstancePool(Protocol):
    """What the front needs of a `Supervisor`."""

    @property
    def restarts(self) -> list[int]:
        """Of each instance."""

    def ready(self) -> list[InstanceHandle]: ...

    def expects_more(self) -> bool: ...


class ForwardedRequest:
    """A request may be what crashed its instance, so it is retried only once."""

    def __init__(
        self, pool: InstancePool, router: Router[InstanceHandle], scope: Scope, body: bytes, send: Send
    ) -> None:
        self._pool, self._router = pool, router
        self._scope, self._body, self._send = scope, body, send
        self._entry: AccessLogEntry = scope["state"]["entry"]
        self._relay = StreamRelay(dialect_of(scope["path"]))
        self._has_sent_head = False
        self._crashed: InstanceHandle | None = None
        self._declined: dict[InstanceHandle, httpx2.Response | None] = {}  # a 429, or None for no connection
        self._deadline = monotonic() + WAIT_S

    @property
    def was_lost(self) -> bool:
        """Whether an instance stopped with the request, before the client had any of the answer."""
        return self._crashed is not None

    async def run(self, hints: Hints) -> None:
        try:
            while True:
                among, model = await self._candidates(hints.instance), hints.model
                cold = [each for each in among if model and not known_name(model, each.models)]
                with self._router.route(hints.prefix, among, cold) as instance:
                    if model:
                        instance.models |= {model}
                    self._entry.is_passed_on = True
                    if await self._attempt(instance):
                        return
                    self._entry.is_passed_on = False
        except ApiError as failure:
            await self._fail(failure)

    async def _candidates(self, holder: int | None) -> Sequence[InstanceHandle]:
        """`holder` has state that the request needs. If it is down, any other can say that it is lost."""
        while True:
            ready = [instance for instance in self._pool.ready() if instance is not self._crashed]
            able = [instance for instance in ready if instance.index == holder] or ready
            untried = [instance for instance in able if instance not in self._declined]
            if untried and not self._must_protect_last(ready):
                return untried
            if refusal := next(filter(None, self._declined.values()), None):
                self._entry.is_passed_on = True
                raise _api_error_of(refusal)
            if monotonic() > self._deadline or not (ready or self._pool.expects_more()):
                raise self._unavailable()
            await asyncio.sleep(_POLL_S)
            self._declined.clear()

    def _must_protect_last(self, ready: Sequence[InstanceHandle]) -> bool:
        """After a fault that the request may have caused, it does not get the only instance that is left."""
        is_suspect = self._crashed is not None and not self._crashed.was_killed
        return is_suspect and len(ready) == 1 < len(self._pool.restarts)

    async def _attempt(self, instance: InstanceHandle) -> bool:
        """Whether the client has been answered."""
        try:
            async with aclosing(await instance.send(self._scope, self._body)) as response:
                if response.headers.get("content-type", "").startswith(STREAM_TYPES):
                    await self._pass_stream(response)
                    return True
                return await self._pass_whole(instance, response)
        except httpx2.ConnectError:
            self._declined[instance] = None
        except _BROKEN:
            if self._relay.has_ended:
                await self._write(b"", is_last=True)
                return True
            self._note_crash(instance)
        return False

    def _note_crash(self, instance: InstanceHandle) -> None:
        self._entry.is_passed_on = False
        if self._relay.has_begun:
            raise _crash("The instance that was answering has stopped. Send the request again.")
        if self._crashed:
            raise _crash("Two instances have stopped while they had this request, so no other was tried.")
        self._crashed, self._deadline = instance, monotonic() + WAIT_S
        self._relay.restart()

    async def _pass_stream(self, response: httpx2.Response) -> None:
        async for data in response.aiter_raw():
            if events := self._relay.feed(data, response.headers["content-type"]):
                await self._write_head(response)
                await self._write(events)
        await self._write_head(response)
        await self._write(b"", is_last=True)

    async def _pass_whole(self, instance: InstanceHandle, response: httpx2.Response) -> bool:
        body = await response.aread()
        if response.status_code == 429:
            self._declined[instance] = response
            return False
        if response.status_code == 503 and _is_api_error(response) and is_engine_stopped(response.json()):
            raise EngineStopped
        if self._has_sent_head:  # a stream's, with comments from the instance that crashed
            raise _api_error_of(response)
        if response.is_error and _is_api_error(response):  # it is sent in the shape of the path's dialect
            await _api_error_of(response).send(self._scope, self._send)
            return True
        if EVERY_INSTANCE in response.headers:
            await asyncio.gather(*(self._repeat(each) for each in self._pool.ready() if each is not instance))
        await self._write_head(response)
        await self._write(body, is_last=True)
        return True

    async def _repeat(self, instance: InstanceHandle) -> None:
        with suppress(httpx2.TransportError):
            await (await instance.send(self._scope, self._body)).aread()

    def _unavailable(self) -> ApiError:
        if self._crashed:
            return _crash("The instance that had this request has stopped, and no other could take it.")
        return no_instance()

    async def _fail(self, failure: ApiError) -> None:
        if self._has_sent_head:
            self._entry.status = failure.status
            await self._write(self._relay.failing(failure), is_last=True)
        else:
            await failure.send(self._scope, self._send)

    async def _write_head(self, response: httpx2.Response) -> None:
        if not self._has_sent_head:
            self._has_sent_head = True
            headers = [
                (name, value)
                for name, value in response.headers.raw
                if name.lower().decode() not in _HOP_HEADERS
            ]
            await self._send(
                {"type": "http.response.start", "status": response.status_code, "headers": headers}
            )

    async def _write(self, data: bytes, *, is_last: bool = False) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})


def no_instance() -> ApiError:
    message = "No instance is running. Try again shortly."
    return ApiError(message, status=503, code="no_instance", headers={"retry-after": "5"})


def _crash(message: str) -> ApiError:
    """The header keeps OpenAI's clients from taking the request to yet more instances by themselves."""
    return ApiError(message, status=503, code="instance_stopped", headers={"x-should-retry": "false"})


def _is_api_error(response: httpx2.Response) -> bool:
    with suppress(ValueError):
        match response.json():
            case {"error": {"message": str(), "code": _, "param": _}, **others}:
                return not others
    return False


def _api_error_of(response: httpx2.Response) -> ApiError:
    error = response.json()["error"] if _is_api_error(response) else {"message": "The request was refused."}
    own = (*_HOP_HEADERS, "content-length", "content-type")
    headers = {name: value for name, value in response.headers.items() if name not in own}
    return ApiError(
        error["message"],
        status=response.status_code,
        code=error.get("code"),
        param=error.get("param"),
        headers=headers,
    )
