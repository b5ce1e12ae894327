"""HTTP middleware that knows nothing of models. A request passes through it in this order:

    listening    accepts the connection, within the limit on open files
    access_log   writes one log line and one count
    guard        checks Host, Origin and the API key
    body         reads the whole body, within limits on its size, shape and memory

The application gets the body as one message, after which `receive` waits for the client to hang up.
`scope["state"]["key_id"]` is a digest of the caller's API key, or None where none was needed.
`routes` has the routes that every server shares. Nothing that needs uvicorn or FastAPI is imported here.
"""

from corewise._server.http.asgi import App, error_body
from corewise._server.http.body import BodyLimits
from corewise._server.http.guard import Access, Guard, environment_keys

__all__ = ["Access", "App", "BodyLimits", "Guard", "environment_keys", "error_body"]
