"""The files that results are kept in."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from corewise._bench.outcome import SweepOutcome
from corewise._cache import sweeps_folder
from corewise._errors import CorewiseError
from corewise._reports import check_output, write_output


class OutputFiles:
    def __init__(self, paths: Sequence[Path], *, resumes: bool, command: str) -> None:
        """With no JSON file among `paths`, an unfinished run is kept in the cache under its `command`."""
        self._paths = list(dict.fromkeys(paths))
        for path in self._paths:
            check_output(path)
        journals = [path for path in self._paths if path.suffix.lower() == ".json"]
        if len(journals) > 1:
            raise CorewiseError("--output names two JSON files. Keep one.")
        name = hashlib.sha256(command.encode(errors="replace")).hexdigest()[:16]
        self.journal = journals[0] if journals else sweeps_folder() / f"{name}.json"
        for path in filter(os.path.exists, self._paths):
            if not os.path.exists(self.journal):  # noqa: PTH110
                raise CorewiseError(
                    f"{path} exists, and there is no JSON file of its rows to go on from. "
                    "Name that file too, with --resume, or choose another --output."
                )
            if not resumes:
                raise CorewiseError(f"{path} exists. Add --resume to go on with it, or remove it.")

    def write(self, outcome: SweepOutcome) -> None:
        if self.journal not in self._paths:
            with suppress(CorewiseError):  # a cache that cannot be written costs only the chance to resume
                _write(self.journal, outcome)
        for path in sorted(self._paths, key=lambda path: path != self.journal):
            _write(path, outcome)

    def finish(self) -> None:
        if self.journal not in self._paths:
            with suppress(OSError):
                self.journal.unlink()


def _write(path: Path, outcome: SweepOutcome) -> None:
    write_output(path, outcome, remedy="Make room, and add --resume.")
