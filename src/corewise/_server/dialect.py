"""What one of the server's APIs decides for itself, and what all are told of a request that has failed."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from corewise._errors import ContextError
from corewise._server.http import asgi
from corewise._server.http.asgi import ApiError, ErrorBody

if TYPE_CHECKING:
    from corewise._server.pool import ModelPool


class StreamFormat(NamedTuple):
    content_type: str
    keep_alive: str
    """What is sent between two events through a long silence. Clients must pass over it."""


SSE = StreamFormat("text/event-stream; charset=utf-8", ": keep-alive\n\n")
NDJSON = StreamFormat("application/x-ndjson", " ")
"""Clients parse every line, even an empty one. A space only indents the next."""


class Dialect(NamedTuple):
    add_routes: Callable[[FastAPI, "ModelPool"], None]
    prefix: str
    """Of the paths whose errors take its shape, the guards' refusals included. The longest match decides."""
    error_body: ErrorBody
    error_events: Callable[[ApiError], str]
    """How the front of several instances ends a stream whose instance has stopped."""
    is_always_json: bool = False
    """Whether bodies are JSON whatever type they claim, as `curl -d` needs.

    Another site's page can post those with no preflight, but not without the Origin that the guard checks.
    """


_NOT_JSON = "The body must be a JSON object, sent with the header Content-Type: application/json."
_NO_PATH = (
    "There is no such path. OpenAI's clients need a base URL that ends in /v1, "
    "and Anthropic's and Ollama's one that does not."
)


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ContextError():  # LiteLLM knows this fault by the words of the first sentence, not by its code
            message = f"The input is longer than the model's context length. {error}"
            return ApiError(message, code="context_length_exceeded")
        case RequestValidationError():
            return _invalid(error.errors()[0], error.body)
        case HTTPException(status_code=400) if type(error.__cause__) is ValueError:  # from `int`
            return ApiError("The body has a number with too many digits.")
        case HTTPException(status_code=400):
            return ApiError(_NOT_JSON)
        case HTTPException(status_code=404):
            return ApiError(_NO_PATH, status=404)
        case HTTPException(status_code=413):
            return ApiError(error.detail, status=413, code="request_too_large")
    return asgi.as_api_error(error)


def _invalid(problem: Mapping[str, Any], body: object) -> ApiError:
    kind, path = problem["type"], problem["loc"][1:]
    if kind == "json_invalid":
        return ApiError(f"The body is not JSON: {problem['ctx']['error']} at character {path[0]:,}.")
    if not isinstance(body, dict):
        return ApiError(_NOT_JSON)
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step:.100}" for step in path)[1:]
    if kind == "missing":
        return ApiError(f"{param} is required.", code="missing_required_parameter", param=param)
    if kind == "unsupported":
        message = f"{param} is not supported: {problem['msg']}."
        return ApiError(message, code="unsupported_parameter", param=param)
    message = f"{param or 'The body'} is not valid. {problem['msg']:.300}."
    return ApiError(message, code="invalid_value", param=param or None)
