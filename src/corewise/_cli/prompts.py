"""The user's text, from an argument or stdin, as what the model is asked."""

import errno
import select
import sys
import threading
from contextlib import suppress

from corewise._cli import terminal
from corewise._engine.parallel.launcher import joined_size
from corewise._errors import CorewiseError, format_bytes
from corewise._files import decode_text

MAX_STDIN_BYTES = 16_000_000
_QUIET_WAIT_S = 2.0


def with_stdin(prompt: str | None) -> str:
    """Piped or redirected text, then a blank line, then the PROMPT argument. Ollama has the same order."""
    if terminal.is_terminal(sys.stdin):
        return prompt or ""
    # A launcher relays even an idle terminal as a pipe, which never ends.
    if prompt and joined_size() and not _is_readable(_QUIET_WAIT_S):
        terminal.note(f"[The launcher sent nothing on stdin in {_QUIET_WAIT_S:g} s, so it is not read.]")
        return prompt
    advice = " To answer PROMPT alone, add `< /dev/null`." if prompt else ""
    notice = threading.Timer(_QUIET_WAIT_S, terminal.note, [f"[Waiting for the end of stdin.{advice}]"])
    notice.start()
    try:
        data = _read_stdin()
    finally:
        notice.cancel()
        notice.join()
    # The final line break is the work of `echo` or an editor, and the model would see it.
    text = decode_text(data, "The prompt on stdin").removesuffix("\n")
    if not prompt:
        return text
    return f"{text}\n\n{prompt}" if text.strip() else prompt


def _read_stdin() -> bytes:
    data = bytearray()
    try:
        while sys.stdin and (chunk := sys.stdin.buffer.read(MAX_STDIN_BYTES + 1 - len(data))) != b"":
            if chunk is None:  # the parent process left the pipe non-blocking
                _is_readable(None)
            data += chunk or b""
    except OSError as error:
        if error.errno != errno.EBADF:  # nohup leaves stdin open for writing only
            raise CorewiseError(f"Cannot read the prompt from stdin: {error.strerror}.") from None
    if len(data) > MAX_STDIN_BYTES:
        raise CorewiseError(f"The prompt on stdin is over the limit of {format_bytes(MAX_STDIN_BYTES)}.")
    return bytes(data)


def _is_readable(timeout_s: float | None) -> bool:
    """Waits for data or the end of stdin. True where that cannot be asked, as on Windows."""
    with suppress(OSError, TypeError):
        return bool(select.select([sys.stdin], [], [], timeout_s)[0])
    return True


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
