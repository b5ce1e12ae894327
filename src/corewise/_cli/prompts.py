"""The user's text, from an argument or stdin, as what the model is asked."""

import sys
from contextlib import suppress

from corewise._errors import CorewiseError, format_bytes
from corewise._files import decode_text

MAX_STDIN_BYTES = 16_000_000


def read_stdin() -> str:
    """Without the final line break, which `echo` and editors add and the model would see."""
    try:
        data = sys.stdin.buffer.read(MAX_STDIN_BYTES + 1) if sys.stdin else b""
    except OSError as error:
        raise CorewiseError(f"Cannot read the prompt from stdin: {error.strerror}.") from None
    if len(data) > MAX_STDIN_BYTES:
        raise CorewiseError(f"The prompt on stdin is over the limit of {format_bytes(MAX_STDIN_BYTES)}.")
    return decode_text(data, "The prompt on stdin").removesuffix("\n")


def stdin_has_data() -> bool:
    """Asks without reading: a pipe may never end, and its data may be meant for the caller's next command."""
    if sys.platform != "win32" and sys.stdin and not sys.stdin.isatty():
        import fcntl
        import termios

        with suppress(OSError):
            return any(fcntl.ioctl(sys.stdin, termios.FIONREAD, bytes(4)))
    return False


def message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def opening(system: str | None) -> list[dict[str, str]]:
    """What comes before the first turn. An empty system message counts: it displaces a template's own."""
    return [] if system is None else [message("system", system)]


def as_request(text: str, *, system: str | None, raw: bool) -> str | list[dict[str, str]]:
    """A raw prompt or messages. The API accepts an empty message, since the template gives it tokens."""
    from corewise._text import check_unicode

    if not (text if raw else text.strip()):
        raise CorewiseError("The prompt is empty. Give the model some text.")
    check_unicode(text, "The prompt")
    return text if raw else [*opening(system), message("user", text)]
