"""The failures that are particular to OpenAI's API."""

from collections.abc import Mapping
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from corewise._errors import ContextError
from corewise._server.encoding import DONE, event
from corewise._web import errors
from corewise._web.errors import ApiError

_NOT_JSON = "The body must be a JSON object, sent with the header Content-Type: application/json."
_NO_PATH = "There is no such path. OpenAI's clients need a base URL that ends in /v1."


def as_failure(error: Exception) -> ApiError:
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
    return errors.as_failure(error)


def failure_events(failure: ApiError) -> str:
    """The end of a stream of a chat or a completion."""
    return event(failure.body) + DONE


def _invalid(problem: Mapping[str, Any], body: object) -> ApiError:
    kind, path = problem["type"], problem["loc"][1:]
    if kind == "json_invalid":
        return ApiError(f"The body is not JSON: {problem['ctx']['error']} at character {path[0]:,}.")
    if not isinstance(body, dict):
        return ApiError(_NOT_JSON)
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step:.100}" for step in path)[1:]
    if kind == "missing":
        return ApiError(f"{param} is required.", code="missing_required_parameter", param=param)
    if kind == "extra_forbidden":
        return ApiError(f"{param} is not supported. Leave it out.", code="unsupported_parameter", param=param)
    message = f"{param or 'The body'} is not valid. {problem['msg']:.300}."
    return ApiError(message, code="invalid_value", param=param or None)
