"""The results file of a batch, which is also its record of progress.

Each row is appended as soon as it is finished, so a kill loses none, and the file is put in order at the end.
A row's stamp is a digest of the run's settings and one of its own request, by which a later run finds it
wherever its line has moved. An answer that no line needs any more moves to a second file, and can come back.
"""

import codecs
import io
import json
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias

from corewise._errors import CorewiseError
from corewise._files import json_line
from corewise._runtime import system
from corewise._runtime.atomic import write_atomically

Result: TypeAlias = Mapping[str, Any]

_HEAD = re.compile(rb'\{"line": ?\d+, ?"stamp": ?"\w+-\w+"')
_EXAMPLE_HEAD = b'{"line": 1, "stamp": "0-0"'
_HEAD_BYTES = 100
_LABELS = ("id", "custom_id", "columns")


class Outcome(NamedTuple):
    """What decides whether a stored result can stay."""

    is_error: bool
    longest: int = 0
    """The most tokens of any of its answers."""
    cut_at: int | None = None
    """The tokens of an answer that was cut short."""
    context: int | None = None
    """The context that refused the prompt, or that an answer which was cut short would have filled."""

    @classmethod
    def of(cls, result: Result) -> Self:
        outputs = [] if "response" in result else _outputs_of(result)
        if not outputs:
            return cls(error_of(result) is not None, context=result.get("max_context"))
        longest = max(int(output["stats"]["generated_tokens"]) for output in outputs)
        if any(output["finish_reason"] == "length" for output in outputs):
            return cls(False, longest, longest, outputs[0]["stats"]["prompt_tokens"] + longest)
        return cls(False, longest)

    def lacks_room(self, max_tokens: int | None, context: int) -> bool:
        """Whether it would go further within these limits."""
        is_at_limit = max_tokens is not None and self.cut_at == max_tokens
        return self.context is not None and self.context < context and not is_at_limit

    def is_final(self, max_tokens: int | None, context: int) -> bool:
        """Any error may have been its run's doing, and one that was the row's own costs little to repeat."""
        is_too_long = max_tokens is not None and self.longest > max_tokens
        return not (self.is_error or is_too_long or self.lacks_room(max_tokens, context))


@dataclass
class RowCounts:
    rows: int = 0
    errors: int = 0
    cut_short: int = 0
    generated_tokens: int = 0
    first_error: str | None = None

    def add(self, result: Result) -> None:
        self.rows += 1
        if (error := error_of(result)) is not None:
            self.errors += 1
            self.first_error = self.first_error or f"line {result['line']}: {error}"
        elif "response" in result:
            body = result["response"]["body"]
            self.cut_short += count_cut_short(body)
            self.generated_tokens += body["usage"].get(
                "completion_tokens", body["usage"].get("output_tokens")
            )
        else:
            for output in _outputs_of(result):
                self.cut_short += output["finish_reason"] == "length"
                self.generated_tokens += output["stats"]["generated_tokens"]


def error_of(result: Result) -> str | None:
    """In corewise's shape or in either of OpenAI's."""
    error = result.get("error") or (result.get("response") or {}).get("body", {}).get("error")
    message: str | None = error["message"] if isinstance(error, Mapping) else error
    return message


def count_cut_short(body: Result) -> int:
    """Of the answers in the body of one of OpenAI's responses."""
    choices = body.get("choices", ())
    return sum(choice["finish_reason"] == "length" for choice in choices) + (
        body.get("status") == "incomplete"
    )


def _outputs_of(result: Result) -> list[Result]:
    return [] if "error" in result else result.get("outputs", [result])


def labels_hash(labels: Result) -> int:
    return hash(json_line([labels.get(key) for key in _LABELS]))


class Stored(NamedTuple):
    """A row of a `RowLog`."""

    log: "RowLog"
    offset: int
    size: int
    line: int
    settings: str
    request: str
    labels: int
    outcome: Outcome

    def result(self) -> Result:
        result: Result = json.loads(self.log.read(self))
        return result

    def relabelled(self, head: Result) -> dict[str, Any]:
        """Its answer, under the line, stamp and labels that its request has now."""
        stale = (*head, *_LABELS)
        return {**head, **{key: value for key, value in self.result().items() if key not in stale}}


class RowLog:
    """A file of results, created if need be and locked against other runs until it is closed."""

    def __init__(self, path: Path, mode: int = 0o666) -> None:
        """Nothing is written until `repair`, so a file that is refused stays as it is."""
        self.path, self.rows = path, list[Stored]()
        self._strings: dict[str, str] = {}
        self._file = _open_locked(path, mode)
        try:
            self._end = self._scan()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._file.close()

    def repair(self) -> None:
        """Cuts off a torn last row, or ends one that lacks only its line feed."""
        with _write_errors(self.path):
            if self._end < self._file.seek(0, os.SEEK_END):
                self._file.truncate(self._end)
        if self.rows and not self.read(self.rows[-1]).endswith(b"\n"):
            self._write(b"\n")

    def read(self, row: Stored) -> bytes:
        with _write_errors(self.path):
            self._file.seek(row.offset)
            return self._file.read(row.size)

    def append(self, result: Result) -> Stored:
        data, offset = json_line(result).encode(), self._end
        self._write(data)
        self.rows.append(self._stored(result, offset, len(data)))
        return self.rows[-1]

    def sync(self) -> None:
        with _write_errors(self.path):
            os.fsync(self._file.fileno())  # a network disk may only now say that it is full

    def finish(self, results: Callable[[], Iterable[Result]]) -> None:
        """Closes it with just these rows, which may be read from it. If it has others, it is replaced."""

        def encoded() -> Iterator[bytes]:
            return (json_line(result).encode() for result in results())

        self.sync()
        if not all(new == old for new, old in zip_longest(encoded(), map(self.read, self.rows))):
            with _write_errors(self.path), write_atomically(self.path) as file:
                file.writelines(encoded())
                if not system.CAN_REPLACE_OPEN_FILES:
                    self.close()
        self.close()

    def refusal(self, reason: str) -> CorewiseError:
        return CorewiseError(f"{self.path} {reason}. Name another --output, or delete it to start again.")

    def _write(self, data: bytes) -> None:
        unwritten = memoryview(data)
        with _write_errors(self.path):
            try:
                while unwritten:
                    unwritten = unwritten[self._file.write(unwritten) :]
            except BaseException:  # or the next row would follow a torn one
                self._file.truncate(self._end)
                raise
        self._end += len(data)

    def _scan(self) -> int:
        """Returns where the last whole row ends."""
        with _write_errors(self.path), self.path.open("rb") as file:
            end = file.seek(len(codecs.BOM_UTF8) * (file.read(3) == codecs.BOM_UTF8))
            while start := file.readline(_HEAD_BYTES):  # no more, until the row is known to be one of ours
                is_ours = bool(_HEAD.match(start))
                data = start + file.readline() if is_ours and not start.endswith(b"\n") else start
                try:
                    if data.strip():
                        self.rows.append(self._stored(json.loads(data) if is_ours else {}, end, len(data)))
                except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                    if not data.endswith(b"\n") and (is_ours or _is_torn_head(data)):
                        break
                    if is_ours or self.rows:
                        raise self.refusal(f"is damaged at row {len(self.rows) + 1:,}") from None
                    raise self.refusal("exists, and is not the results of a batch") from None
                end += len(data)
        return end

    def _stored(self, result: Result, offset: int, size: int) -> Stored:
        RowCounts().add(result)  # which reads all else that a run will need of it
        settings, request = result["stamp"].split("-")
        settings = self._strings.setdefault(settings, settings)
        return Stored(
            self, offset, size, result["line"], settings, request, labels_hash(result), Outcome.of(result)
        )


def _is_torn_head(start: bytes) -> bool:
    return any(_HEAD.fullmatch(start + _EXAMPLE_HEAD[cut:]) for cut in range(len(_EXAMPLE_HEAD)))


class ResultsFile(ExitStack):
    """The results, and beside them those that have been superseded."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.main = RowLog(path)
        self.callback(self.main.close)
        self.archive_path = path.with_name(f"{path.name}.superseded")
        self._archive: RowLog | None = None

    def resume(self) -> list[Stored]:
        """The rows to choose from, the best first. One who has deleted the results wants no old answer."""
        self.main.repair()
        has_archive = self.main.rows and self.archive_path.exists()
        return [*self.main.rows, *(reversed(self._opened_archive().rows) if has_archive else ())]

    def finish(self, kept: Sequence[Stored], results: Callable[[], Iterable[Result]]) -> int:
        """Leaves `results`, which are made of the rows `kept`. Returns how many answers were superseded.

        At every moment, each answer is in at least one of the two files.
        """
        used = {(row.log, row.offset) for row in kept}
        superseded = [
            row for row in self.main.rows if not row.outcome.is_error and (row.log, row.offset) not in used
        ]
        for row in superseded:
            self._opened_archive().append(row.result())
        if archive := self._archive:
            archive.sync()
        self.main.finish(results)
        if archive:
            remaining = [row for row in archive.rows if (archive, row.offset) not in used]
            archive.finish(lambda: (row.result() for row in remaining))
            if not remaining:
                with _write_errors(self.archive_path):
                    self.archive_path.unlink()
        return len(superseded)

    def _opened_archive(self) -> RowLog:
        if self._archive is None:
            with _write_errors(self.main.path):
                mode = stat.S_IMODE(self.main.path.stat().st_mode)
            self._archive = RowLog(self.archive_path, mode)
            self.callback(self._archive.close)
            self._archive.repair()
        return self._archive


def _open_locked(path: Path, mode: int) -> io.FileIO:
    with _write_errors(path), ExitStack() as on_failure:
        if path.exists() and not stat.S_ISREG(path.stat().st_mode):
            raise CorewiseError(
                f"{path} is not a regular file, which --output needs in order to resume. For stdout, use -."
            )
        file = on_failure.enter_context(io.FileIO(path, "a+", opener=partial(os.open, mode=mode)))
        # Another run may have replaced this file since it was opened.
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
