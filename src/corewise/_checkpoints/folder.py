"""A model in a local folder."""

import os
from collections.abc import Sequence
from pathlib import Path

from corewise._checkpoints.tensors import stat_weights
from corewise._errors import CorewiseError


class LocalFolder:
    """The counterpart of `hub.Snapshot` for files that are all in place already."""

    def __init__(self, path: Path) -> None:
        try:
            self.folder = path.absolute()
            self._names = {entry.name for entry in path.iterdir()}
        except FileNotFoundError:
            raise CorewiseError(
                f"There is no folder or file {path}. Name a model's, or a hub id in the form owner/name."
            ) from None
        except NotADirectoryError:
            raise CorewiseError(
                f"{path} is not a folder, a GGUF or an intact file from `corewise quantize`. "
                "Name one of those, such as the folder that holds config.json."
            ) from None
        except OSError as error:
            raise CorewiseError(f"Cannot open the folder {path}: {error.strerror}.") from None

    def has(self, name: str) -> bool:
        """A broken link counts, so that reading it fails and it is not taken for an unpublished file."""
        return name in self._names

    def files(self) -> list[str]:
        return sorted(self._names)

    def find(self, pattern: str) -> list[str]:
        return sorted(path.relative_to(self.folder).as_posix() for path in self.folder.glob(pattern))

    def peek(self, name: str) -> Path:
        return self.folder / name

    def fetch(self, names: Sequence[str]) -> None:
        """There is nothing to download."""

    def adopt(self) -> None:
        """There is no revision to move."""

    def identify(self, names: Sequence[str]) -> str:
        """Text that changes whenever these files can have changed. Stored batch results depend on it."""
        return f"[{', '.join(_version(stat_weights(self.folder / name)) for name in names)}]"


def _version(status: os.stat_result) -> str:
    """A copy can restore the modification time of the file that it overwrites, but not the change time."""
    stamp = f"Stamp(size={status.st_size}, modified_ns={status.st_mtime_ns}, inode={status.st_ino})"
    return f"({stamp}, {status.st_ctime_ns})"
