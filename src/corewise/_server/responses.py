"""The responses through which a route of any dialect reaches a model."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from inspect import isawaitable
from typing import Generic, TypeVar

from starlette.responses import Response

from corewise._server.dialect import as_api_error
from corewise._server.http.asgi import Receive, Scope, Send, adding_headers, dumps_yielding, while_connected
from corewise._server.http.body import in_thread
from corewise._server.pool import Lease
from corewise._server.service import Service

S = TypeVar("S", bound=Service)


class ModelResponse(Response, Generic[S]):
    """Waits for the lease, unless the client hangs up, and holds it until all of the answer has been sent.

    What `answer` raises is sent as a refusal. `headers` go on the answer and on a refusal alike.
    """

    def __init__(
        self,
        lease: Lease[S],
        answer: Callable[[S], Response | Awaitable[Response]],
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__()
        self._lease, self._answer, self._more_headers = lease, answer, headers or {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with AsyncExitStack() as held:
            responses: list[Response] = []

            async def prepare() -> None:
                try:
                    model = await self._lease.choose()
                    scope["state"]["entry"].model = model.name
                    service = await held.enter_async_context(self._lease.holding(model))
                    response = self._answer(service)
                    responses.append(await response if isawaitable(response) else response)
                except Exception as error:
                    responses.append(as_api_error(error).response())

            if await while_connected(prepare(), receive):
                await responses[0](scope, receive, adding_headers(send, self._more_headers))


class ThreadedResponse(Response):
    """The JSON of what `work` returns on a worker thread. Meanwhile it holds `count` slots of the queue."""

    def __init__(self, service: Service, work: Callable[[], object], count: int = 1) -> None:
        super().__init__()
        self._service, self._work, self._count = service, work, count

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._service.admitting(self._count):
                body = await in_thread(lambda: dumps_yielding(self._work()), scope["state"]["body_bytes"])
            response = Response(body, media_type="application/json")
        except Exception as error:
            response = as_api_error(error).response()
        await response(scope, receive, send)
