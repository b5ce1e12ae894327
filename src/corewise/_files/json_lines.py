"""A JSON Lines file that someone else wrote, read a line at a time. A bad line spoils only itself."""

import codecs
import io
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from corewise._errors import CorewiseError
from corewise._files.text import detect_encoding, open_regular, reject_duplicate_keys

MAX_LINE_CHARACTERS = 4_000_000

_BAD_BYTES = "\udfff"
"""Stands for bytes that do not decode. No valid bytes give a lone surrogate."""
codecs.register_error("corewise.mark", lambda error: (_BAD_BYTES, error.end))


class JsonLine(NamedTuple):
    number: int
    """From 1, counting blank lines, as an editor does."""
    text: str

    def parse(self) -> Any:
        if len(self.text) > MAX_LINE_CHARACTERS:
            raise CorewiseError(f"The line is over the limit of {MAX_LINE_CHARACTERS:,} characters.")
        if (place := self.text.find(_BAD_BYTES)) >= 0:
            raise CorewiseError(
                f"The line has bytes that are not text at column {place + 1}. Save it as UTF-8."
            )
        try:
            return json.loads(self.text, object_pairs_hook=reject_duplicate_keys)
        except json.JSONDecodeError as error:
            reason = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        except RecursionError:
            reason = "it nests too deeply"
        except ValueError as error:
            reason = str(error)
        raise CorewiseError(f"The line is not valid JSON: {reason}. Write one whole object or string a line.")


def read_json_lines(path: Path) -> Iterator[JsonLine]:
    """The lines that are not blank, in any usual encoding and with any line ending."""
    try:
        with io.BufferedReader(open_regular(path)) as file:
            _, encoding = detect_encoding(file.peek())
            with io.TextIOWrapper(file, encoding, "corewise.mark") as text:
                yield from _lines(text, path)
    except OSError as error:
        raise CorewiseError(f"Cannot read {path}: {error.strerror or error}.") from None


def _lines(file: io.TextIOWrapper, path: Path) -> Iterator[JsonLine]:
    def version() -> tuple[int, int]:
        status = os.fstat(file.fileno())
        return status.st_size, status.st_mtime_ns

    def read() -> str:
        text = file.readline(MAX_LINE_CHARACTERS + 2)
        if version() != opened:
            raise CorewiseError(f"{path} changed while it was being read. Run again once it is complete.")
        return text

    opened = version()
    for number, text in enumerate(iter(read, ""), 1):
        rest = text
        while rest and not rest.endswith("\n"):  # pass over what is beyond the limit without holding it
            rest = read()
        text = text.removesuffix("\n").removeprefix("\ufeff")  # files that were joined have several marks
        if text.strip() or len(text) > MAX_LINE_CHARACTERS:
            yield JsonLine(number, text)
