"""Server-sent events, and JSON that may be long."""

from corewise._web.asgi import dumps, encoder

DONE = "data: [DONE]\n\n"
KEEP_ALIVE = ": keep-alive\n\n"


def dumps_yielding(value: object) -> str:
    """For what may be megabytes. The C encoder would hold the GIL to the end, and stall the engine."""
    return "".join(encoder.iterencode(value))


def event(data: object) -> str:
    return f"data: {dumps(data)}\n\n"
