"""The results file of a batch, which is also its record of progress.

Each row begins with its line number and a stamp of the settings and the input, so the file alone shows which
run made it and how far that got. New rows are appended. To replace rows, the file is copied to a hidden draft
with the new ones in their places, and the draft is renamed over it. After a kill, the next run finishes it.
"""

import io
import json
import os
import re
import stat
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from corewise._engine.outputs import Output
from corewise._errors import CorewiseError
from corewise._files import json_line
from corewise._rows import Row as JsonLine
from corewise._runtime import system
from corewise._runtime.atomic import publish

_HEAD = re.compile(rb'\{"line": \d+, "stamp": "(\w+)-(\w+)"')
_HEAD_BYTES = 100
_PRIVATE = 0o600

Row: TypeAlias = Mapping[str, Any]
Lines: TypeAlias = Callable[[], Iterator[JsonLine]]
"""Reads the input from its start."""


class RunStamp(NamedTuple):
    """Digests of all that the rows depend on."""

    settings: tuple[str, ...]
    """Any of these marks a row as this run's. New rows get the first."""
    input: str

    def heads(self, line: int) -> list[dict[str, Any]]:
        return [{"line": line, "stamp": f"{settings}-{self.input}"} for settings in self.settings]


@dataclass
class RowCounts:
    rows: int = 0
    errors: int = 0
    cut_short: int = 0
    generated_tokens: int = 0
    first_error: str | None = None

    def add(self, row: Row) -> None:
        if "error" in row:
            self.errors += 1
            self.first_error = self.first_error or f"line {row['line']}: {row['error']}"
        for output in outputs_of(row):
            self.cut_short += output["finish_reason"] == "length"
            self.generated_tokens += output["stats"]["generated_tokens"]
        self.rows += 1


def as_record(result: Output | list[Output]) -> dict[str, Any]:
    """The fields of `Output`, less the reasoning, calls and log-probabilities that it does not have."""
    if isinstance(result, list):
        return {"outputs": [as_record(output) for output in result]}
    absent = {name for name in ("reasoning", "tool_calls") if not getattr(result, name)}
    return {name: value for name, value in asdict(result).items() if value is not None and name not in absent}


def outputs_of(row: Row) -> list[Row]:
    return [] if "error" in row else row.get("outputs", [row])


class ResultsFile:
    """A results file, created if need be and locked against other runs until it is closed."""

    def __init__(self, path: Path, stamp: RunStamp, lines: Lines, mode: int = 0o666) -> None:
        self._path, self._stamp, self._lines = path, stamp, lines
        self._file = _open_locked(path, mode)
        self.counts = RowCounts()

    def close(self) -> None:
        self._file.close()

    def resume(self) -> None:
        """Checks the rows against the input, cuts off a torn last one, and merges a killed run's draft."""
        self._validate()
        with _write_errors(self._path):
            if not self.counts.rows:  # the user has deleted the results, to start again
                self._draft_path.unlink(missing_ok=True)
            if self._draft_path.exists():
                with self.revising():
                    pass

    def rows(self) -> Iterator[tuple[JsonLine, Row]]:
        return zip(self._lines(), map(json.loads, self._stored()), strict=False)

    def append(self, line: int, result: Row) -> None:
        row = {**self._stamp.heads(line)[0], **result}
        self._write(json_line(row).encode())
        self.counts.add(row)

    @contextmanager
    def revising(self) -> Iterator[Callable[[int, Row], None]]:
        """Yields a function that replaces a line's row. Call it in the order of the lines."""
        with closing(ResultsFile(self._draft_path, self._stamp, self._lines, _PRIVATE)) as draft:
            draft._validate()
            stored = self._stored()
            remaining = islice(stored, draft.counts.rows, None)

            def replace(line: int, result: Row) -> None:
                for row in takewhile(lambda row: json.loads(row)["line"] != line, remaining):
                    draft._write(row)
                draft.append(line, result)

            try:
                yield replace
            finally:
                stored.close()
                draft._validate()  # an interruption can fall anywhere, so the draft says how far it got
                for row in islice(self._stored(), draft.counts.rows, None):
                    draft._write(row)
                self._replace_with(draft)

    def sync(self) -> None:
        with _write_errors(self._path):
            os.fsync(self._file.fileno())  # a network disk may only now say that it is full

    @property
    def _draft_path(self) -> Path:
        real = self._path.resolve()
        return real.with_name(f".{real.name}.draft")

    def _replace_with(self, draft: "ResultsFile") -> None:
        draft.sync()
        draft.close()
        with _write_errors(self._path):
            if not system.CAN_REPLACE_OPEN_FILES:
                self.close()
            publish(draft._path, self._path)
        self.close()
        self._file = _open_locked(self._path, _PRIVATE)
        self._validate()

    def _stored(self) -> Generator[bytes, None, None]:
        with _write_errors(self._path), self._path.open("rb") as rows:
            yield from rows

    def _write(self, row: bytes) -> None:
        data = memoryview(row)
        with _write_errors(self._path):
            while data:
                data = data[self._file.write(data) :]

    def _validate(self) -> None:
        self.counts, lines, valid_bytes = RowCounts(), self._lines(), 0
        with _write_errors(self._path), self._path.open("rb") as rows:
            while start := rows.readline(_HEAD_BYTES):  # no more, until the row is known to be one of ours
                self._validate_head(start, next(lines, None))
                row = start if start.endswith(b"\n") else start + rows.readline()
                if not row.endswith(b"\n"):
                    self._file.truncate(valid_bytes)
                    break
                try:
                    self.counts.add(json.loads(row))
                except (ValueError, LookupError, TypeError):
                    raise self._refusal(f"is damaged at row {self.counts.rows + 1:,}") from None
                valid_bytes += len(row)

    def _validate_head(self, start: bytes, line: JsonLine | None) -> None:
        for fields in self._stamp.heads(line.line) if line else ():
            head = json_line(fields).encode().removesuffix(b"}\n")
            if start.startswith(head) or head.startswith(start):
                return
        found = _HEAD.match(start)
        if found and found[2].decode() != self._stamp.input:
            raise self._refusal("holds the results of another input, or the input has changed since")
        if found and found[1].decode() not in self._stamp.settings:
            raise self._refusal("was made with another model, other flags or another version of corewise")
        if found or self.counts.rows:
            raise self._refusal(f"is damaged at row {self.counts.rows + 1:,}")
        raise self._refusal("exists, and is not the results of a batch")

    def _refusal(self, reason: str) -> CorewiseError:
        return CorewiseError(f"{self._path} {reason}. Name another --output, or delete it to start again.")


@contextmanager
def open_results(path: Path, stamp: RunStamp, lines: Lines) -> Iterator[ResultsFile]:
    with closing(ResultsFile(path, stamp, lines)) as results:
        results.resume()
        yield results
        results.sync()


def _open_locked(path: Path, mode: int) -> io.FileIO:
    with _write_errors(path), ExitStack() as on_failure:
        if path.exists() and not stat.S_ISREG(path.stat().st_mode):
            raise CorewiseError(f"{path} is not a regular file, which --output needs in order to resume.")
        file = on_failure.enter_context(io.FileIO(path, "a+", opener=partial(os.open, mode=mode)))
        # Another run may have renamed its draft over this file since it was opened.
        if not system.try_lock(file) or not os.path.samestat(os.fstat(file.fileno()), path.stat()):
            raise CorewiseError(f"Another run is writing {path}. Wait for it, or name another --output.")
        on_failure.pop_all()
    return file


@contextmanager
def _write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CorewiseError(
            f"Cannot write {path}: {error.strerror}. Put that right and run again; finished rows are kept."
        ) from None
