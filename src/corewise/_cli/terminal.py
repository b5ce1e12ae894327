"""The standard streams: results go to stdout, everything else to stderr, and no text drives a terminal."""

import errno
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TextIO

import typer

from corewise._errors import CorewiseError

PIPE_CLOSED = 141
"""What a shell reports for a program that SIGPIPE ended."""

# Terminals obey C1 codes as they do escapes, and a carriage return lets text overwrite what came before.
_VISIBLE = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}
_VISIBLE[ord("\r")] = ""


def is_terminal(stream: TextIO | None) -> bool:
    """A stream is None if the process was started with it closed."""
    return stream is not None and stream.isatty()


def write(text: str) -> None:
    """To stdout, at once: exact UTF-8 in any locale, or on a terminal with control codes spelled out."""
    if sys.stdout is None:
        raise CorewiseError("Stdout is closed, so the result has nowhere to go.")
    if sys.stdout.isatty():
        data = text.translate(_VISIBLE).encode(sys.stdout.encoding, "replace")
    else:
        data = text.encode(errors="backslashreplace")
    try:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
    except OSError as error:
        _discard(sys.stdout)
        if isinstance(error, BrokenPipeError) or error.errno == errno.EINVAL:  # as Windows says it
            raise typer.Exit(PIPE_CLOSED) from None
        raise CorewiseError(f"Cannot write to stdout: {error.strerror}.") from None


def write_table(rows: Sequence[Sequence[str]]) -> None:
    """In plain columns that are never wrapped or cut, so that they can be searched and pasted."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    write("".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in rows))


def note(text: str = "", *, end: str = "\n") -> None:
    """One line on stderr, even if a name in it has line breaks."""
    aside(text.replace("\n", " "), end=end)


def aside(text: str, *, end: str = "") -> None:
    """To stderr, at once. What cannot be shown there stops nothing."""
    if sys.stderr is None:
        return
    try:
        print(text.translate(_VISIBLE) + end, end="", file=sys.stderr, flush=True)
    except OSError:
        _discard(sys.stderr)


@contextmanager
def showing_log() -> Iterator[None]:
    """Warnings, and on a terminal also the choices that were made for the user, such as a draft model."""
    logger, handler = logging.getLogger("corewise"), _Notes()
    before = logger.level
    logger.setLevel(logging.INFO if is_terminal(sys.stderr) else logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        for line in f"{record.levelname.lower()}: {self.format(record)}".splitlines():
            note(line)


def _discard(stream: TextIO) -> None:
    """Python flushes the standard streams as it exits, and would report the same failure again."""
    with suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), stream.fileno())
