"""JSON and server-sent events, all in ASCII, since some clients would end a line at U+2028."""

import json

_encoder = json.JSONEncoder(separators=(",", ":"), allow_nan=False)
dumps = _encoder.encode

DONE = "data: [DONE]\n\n"
KEEP_ALIVE = ": keep-alive\n\n"


def dumps_yielding(value: object) -> str:
    """For what may be megabytes. The C encoder would hold the GIL to the end, and stall the engine."""
    return "".join(_encoder.iterencode(value))


def event(data: object) -> str:
    return f"data: {dumps(data)}\n\n"
