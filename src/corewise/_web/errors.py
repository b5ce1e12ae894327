"""An application's failures, each as a status and an error in OpenAI's shape."""

import logging
from collections.abc import Mapping

from starlette.exceptions import HTTPException
from starlette.responses import Response

from corewise._errors import CorewiseError, EngineError, WeightsError
from corewise._web.asgi import dumps, error_body

ENGINE_STOPPED = "engine_stopped"

_log = logging.getLogger("corewise")


class ApiError(CorewiseError):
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
        self.status, self.headers = status, headers
        self.body = error_body(status, message, code=code, param=param)

    def response(self) -> Response:
        return Response(dumps(self.body), self.status, self.headers, "application/json")


def as_failure(error: Exception) -> ApiError:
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
