"""How the routes get their JSON. FastAPI would parse a body of any size on the event loop."""

from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from corewise._web.json_body import loads_yielding
from corewise._web.offload import scan

MAX_VALUES = 400_000
"""Beside token ids. These are copied and written out again on their way to a template or a grammar."""


class JsonRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handler(request: Request) -> Response:
            return await handle(_JsonRequest(request.scope, request.receive))

        return handler


class _JsonRequest(Request):
    async def json(self) -> Any:
        return await scan(partial(_parsed, values=self.state.json_values), await self.body())


def _parsed(body: bytes, values: int) -> Any:
    fields = loads_yielding(body)
    if values > MAX_VALUES and (others := values - _count_token_ids(fields)) > MAX_VALUES:
        del fields  # or the traceback would keep them
        message = (
            f"The request's JSON has {others:,} values beside token ids, and the limit is {MAX_VALUES:,}."
        )
        raise HTTPException(413, message)  # FastAPI reports any other exception as bad JSON
    return fields


def _count_token_ids(fields: object) -> int:
    match fields:
        case {"prompt": list(ids)} | {"tokens": list(ids)}:
            return sum(len(each) if isinstance(each, list) else 1 for each in ids)
    return 0
