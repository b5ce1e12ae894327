"""Server-sent events."""

from corewise._web.asgi import dumps

DONE = "data: [DONE]\n\n"
KEEP_ALIVE = ": keep-alive\n\n"


def event(data: object) -> str:
    return f"data: {dumps(data)}\n\n"
