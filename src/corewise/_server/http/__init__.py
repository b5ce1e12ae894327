"""What stands between the network and an ASGI application. It knows nothing of models.

    access = Access(host, keys=keys, hosts=allowed_hosts, origins=allowed_origins)  # checks its arguments
    if warning := access.warning():
        log.warning(warning)
    site = Site(app, importlib.resources.files(__package__) / "static")  # the page, in front of the routes
    guarded = Guard(site, access, open_paths={"/health", *site.paths}, limits=BodyLimits(max_bytes=2**24))
    uvicorn.run(guarded, host=host)

The application gets only requests that passed, each with its whole body as one message, after which
`receive` waits for the client to hang up. `scope["state"]["key_index"]`, which Starlette calls
`request.state.key_index`, is the place in `keys` of the caller's key, or None where none was needed.
Refusals have OpenAI's error shape, and `error_body` gives the application's own errors the same one.

The rest of a server is in modules that bring in uvicorn, FastAPI or Prometheus, and so are not imported here:
`listening`, `connections`, `journal`, `metrics`, `routes`, `admission` and `errors`.
"""

from corewise._server.http.asgi import App, error_body
from corewise._server.http.body import BodyLimits
from corewise._server.http.guard import Access, Guard, environment_keys

__all__ = ["Access", "App", "BodyLimits", "Guard", "environment_keys", "error_body"]
