"""The rows of a user's data file, streamed: plain lines, JSON Lines, or CSV under a header."""

import codecs
import csv
import io
import json
import os
import re
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import chain, dropwhile
from pathlib import Path
from typing import IO, Any, NamedTuple

from corewise import _checks as check
from corewise._errors import CorewiseError
from corewise._files import reject_duplicate_keys, text_reader, unreadable

ROW_FORMATS = ("jsonl", "csv", "lines")
STANDARD_STREAM = "-"
MAX_LINE_CHARACTERS = 4_000_000

_SUFFIXES = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv"}
_DELIMITERS = "\x1f,\t;"
"""The first is in no text, and wins for a header of one column, whose rows may then hold bare commas."""
_JSON_ROW = re.compile(r'\s*(\{\s*".*|"([^"\\]|\\.)*+"\s*)')
_JSON_ARRAY = re.compile(r"\s*\[\s*(\{.*)?")

_BAD_BYTES = "\udfff"
"""Stands for bytes that do not decode. No valid bytes give a lone surrogate."""
codecs.register_error("corewise.mark", lambda error: (_BAD_BYTES, error.end))


class Row(NamedTuple):
    """Its faults are raised by `parse`, so a bad row spoils only itself."""

    line: int
    """Where it begins: from 1, counting blank lines, as an editor does."""
    text: str
    convert: Callable[[str], Any]

    def parse(self) -> Any:
        """A plain line's text, a JSON line's value, or a CSV row's cells by column, all of them strings."""
        if len(self.text) > MAX_LINE_CHARACTERS:
            raise CorewiseError(f"The line is over the limit of {MAX_LINE_CHARACTERS:,} characters.")
        if (column := self.text.find(_BAD_BYTES)) >= 0:
            raise CorewiseError(
                f"The line has bytes that are not text at column {column + 1}. Save it as UTF-8."
            )
        return self.convert(self.text)


class RowFile:
    """Yields the rows that are not blank. Each pass starts from the top and ends the one before."""

    def __init__(
        self, file: IO[bytes], name: str, format: str | None, columns: Collection[str], hint: str
    ) -> None:
        self._file, self.name = file, name
        self._version = self._current_version()
        first = next((text for text in self._lines() if text.strip()), "").removesuffix("\n")
        self.format = format or _SUFFIXES.get(Path(name).suffix.lower()) or self._format_of(first, columns)
        self.columns: list[str] = []
        """The names in a CSV file's header."""
        if self.format == "jsonl" and _JSON_ARRAY.fullmatch(first):
            raise CorewiseError(f"{name} is one JSON array. Put each item on a line, as `jq -c '.[]'` does.")
        if self.format == "csv" and first:
            self.columns = self._header(next(self._records(), (0, []))[1], columns, hint)

    def __iter__(self) -> Iterator[Row]:
        if self.format == "csv":
            yield from self._csv_rows()
            return
        for number, text in enumerate(self._lines(), 1):
            if text.strip() or len(text) > MAX_LINE_CHARACTERS:
                yield Row(number, text.removesuffix("\n"), _json_value if self.format == "jsonl" else str)

    def is_file(self, path: Path) -> bool:
        with suppress(OSError):
            return os.path.samestat(os.fstat(self._file.fileno()), path.stat())
        return False

    def _format_of(self, first: str, columns: Collection[str]) -> str:
        if "\0" in first or _BAD_BYTES in first:
            raise CorewiseError(f"{self.name} is not text. Save it as JSON Lines or CSV, in UTF-8.")
        if _JSON_ROW.fullmatch(first) or _JSON_ARRAY.fullmatch(first):
            return "jsonl"
        names = [name.strip('"') for name in re.split("[,\t;]", first)]
        is_header = len(names) > 1 and all(name == name.strip() for name in names)
        return "csv" if is_header and any(find_column(names, name) for name in columns) else "lines"

    def _header(self, cells: list[str], wanted: Collection[str], hint: str) -> list[str]:
        names = [name or f"column {place}" for place, name in enumerate(_trimmed(cells), 1)]
        if _BAD_BYTES in "".join(names):
            raise CorewiseError(f"The header of {self.name} has bytes that are not text. Save it as UTF-8.")
        if wanted and not any(find_column(names, name) for name in wanted):
            raise CorewiseError(
                f"{self.name} has no column {' or '.join(wanted)}. Its first row must name the columns, and "
                f"is {check.quote(names)}. {hint}".rstrip()
            )
        if len(set(names)) < len(names):
            raise CorewiseError(f"Two columns of {self.name} have one name, in {check.quote(names)}.")
        return names

    def _csv_rows(self) -> Iterator[Row]:
        records = self._records()
        _, header = next(records, (0, []))
        for line, cells in records:
            if cells != header or len(header) == 1:  # files that were joined have several headers
                yield Row(line, ",".join(cells), partial(_by_column, self.columns, cells))

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        """Bad quoting hides where the later rows begin, so it spoils the file and not just one row."""
        lines = dropwhile(lambda each: not each[1].strip(), enumerate(self._lines(), 1))
        top, header = next(lines, (1, ""))
        delimiters = _DELIMITERS
        if hint := re.fullmatch(r"sep=([,\t;|])\n", header):  # written for Excel
            delimiters, (top, header) = hint[1], next(lines, (1, ""))
        delimiter = max(delimiters, key=re.sub(r'"[^"]*"', "", header).count)
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
        reader = csv.reader(
            map(_whole, chain([header], (text for _, text in lines))),
            delimiter=delimiter,
            skipinitialspace=f"{delimiter} " in header,
            strict=True,
        )
        line = top
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield line, cells
                line = top + reader.line_num
        except csv.Error as error:
            raise CorewiseError(
                f"{self.name} is not valid CSV in the row that begins on line {line:,}: {error}. Put a cell "
                'that holds a quote between quotes, and double its own, as in "a ""b"" c".'
            ) from None

    def _lines(self) -> Iterator[str]:
        """With their line feeds, in any encoding and line ending that `decode_text` takes."""

        def read() -> str:
            text = reader.readline(MAX_LINE_CHARACTERS + 2)
            if self._current_version() != self._version:
                raise CorewiseError(
                    f"{self.name} changed while it was being read. Run again once it is complete."
                )
            return text

        try:
            file = io.FileIO(self._file.fileno(), closefd=False)
            file.seek(0)
            with text_reader(io.BufferedReader(file), "corewise.mark") as reader:
                for text in iter(read, ""):
                    rest = text
                    while rest and not rest.endswith("\n"):  # pass over what is beyond the limit
                        rest = read()
                    yield text.removeprefix("\ufeff")  # files that were joined have several marks
        except OSError as error:
            raise unreadable(self.name, error) from None

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns


@contextmanager
def open_rows(
    path: str | os.PathLike[str], format: str | None = None, columns: Collection[str] = (), hint: str = ""
) -> Iterator[RowFile]:
    """Opens a file, or stdin for `-`. A pipe is first copied to a temporary file, to allow several passes.

    Without a `format`, the suffix decides, or else the first line. A CSV file must have one of `columns`,
    and `hint` tells the user what else to do if it has none.
    """
    if format is not None:
        check.choice("--input-format", format, ROW_FORMATS)
    is_stdin = os.fspath(path) == STANDARD_STREAM
    name = "stdin" if is_stdin else os.fspath(path)
    with ExitStack() as stack:
        try:
            if is_stdin and sys.stdin is None:
                raise OSError("it is closed")
            mode = stat.S_IFIFO if is_stdin else Path(path).stat().st_mode
            if not (stat.S_ISREG(mode) or stat.S_ISFIFO(mode)):
                raise OSError("it is not a regular file")
            file: IO[bytes] = sys.stdin.buffer if is_stdin else stack.enter_context(Path(path).open("rb"))
            if stat.S_ISFIFO(mode):
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                with suppress(OSError, AttributeError):  # a parent may have left it non-blocking
                    os.set_blocking(pipe.fileno(), True)
                shutil.copyfileobj(pipe, file)
                file.flush()
        except OSError as error:
            raise unreadable(name, error) from None
        yield RowFile(file, name, format, columns, hint)


def read_json_lines(path: Path) -> Iterator[Row]:
    with open_rows(path, "jsonl") as rows:
        yield from rows


def find_column(names: Iterable[str], wanted: str) -> str | None:
    """The name that is `wanted`, or else one that differs only in case, spaces, hyphens or underscores."""
    if wanted in (names := list(names)):
        return wanted
    return next((name for name in names if column_key(name) == column_key(wanted)), None)


def column_key(name: str) -> str:
    """`Max Tokens` as `max_tokens`."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def _json_value(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=reject_duplicate_keys)
    except json.JSONDecodeError as error:
        reason = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    except RecursionError:
        reason = "it nests too deeply"
    except ValueError as error:
        reason = str(error)
    raise CorewiseError(f"The line is not valid JSON: {reason}. Write one whole object or string a line.")


def _by_column(columns: list[str], cells: list[str], _text: str) -> dict[str, str]:
    if len(cells) < len(columns) or any(map(str.strip, cells[len(columns) :])):
        raise CorewiseError(
            f"The row has {len(cells):,} cell{'s' * (len(cells) > 1)}, and the header has {len(columns):,}. "
            "Put a cell that holds a separator or a line break between quotes."
        )
    return dict(zip(columns, cells, strict=False))


def _trimmed(cells: list[str]) -> list[str]:
    """Without the spaces round each, and without the empty ones that a spreadsheet leaves at the end."""
    return list(dropwhile(lambda cell: not cell, map(str.strip, reversed(cells))))[::-1]


def _whole(text: str) -> str:
    if len(text) > MAX_LINE_CHARACTERS + 1:
        raise csv.Error(f"a line is over the limit of {MAX_LINE_CHARACTERS:,} characters")
    return text
