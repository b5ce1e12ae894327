"""Files of vectors, in NumPy's format or as JSON Lines, which a later run can go on with after a kill."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import numpy as np

from corewise._errors import CorewiseError
from corewise._files import json_line, unwritable
from corewise._models.graph.ops.base import Floats
from corewise._runtime import system
from corewise._runtime.atomic import publish


def json_vector(vector: Floats) -> str:
    """Nine digits are enough to read each `float32` back exactly."""
    return "[" + ",".join(["%.9g"] * len(vector)) % tuple(vector.tolist()) + "]"


class VectorFormat(Protocol):
    header: bytes

    def encode(self, labels: Sequence[dict[str, Any]], vectors: Floats) -> bytes:
        """`labels` say which row of the input each vector is for."""

    def whole_rows(self, file: BinaryIO) -> tuple[int, int]:
        """How many rows a file holds whole, and where they end. It is read from just after the header."""


class JsonLines:
    header = b""

    def encode(self, labels: Sequence[dict[str, Any]], vectors: Floats) -> bytes:
        heads = (json_line(label).rstrip().removesuffix("}") for label in labels)
        rows = zip(heads, map(json_vector, vectors), strict=True)
        return "".join(f'{head}, "embedding": {vector}}}\n' for head, vector in rows).encode()

    def whole_rows(self, file: BinaryIO) -> tuple[int, int]:
        rows = end = 0
        for line in file:
            if not line.endswith(b"]}\n") or b"\0" in line:  # a power cut can leave zeros
                break
            rows, end = rows + 1, end + len(line)
        return rows, end


class Npy:
    def __init__(self, rows: int, dimensions: int) -> None:
        header, self._row_bytes = io.BytesIO(), 4 * dimensions
        fields = {"descr": "<f4", "fortran_order": False, "shape": (rows, dimensions)}
        np.lib.format.write_array_header_1_0(header, fields)
        self.header = header.getvalue()

    def encode(self, labels: Sequence[dict[str, Any]], vectors: Floats) -> bytes:
        return vectors.astype("<f4").tobytes()

    def whole_rows(self, file: BinaryIO) -> tuple[int, int]:
        rows, zeros = 0, bytes(self._row_bytes)
        while len(row := file.read(self._row_bytes)) == self._row_bytes and not row.endswith(zeros[:64]):
            rows += 1
        return rows, len(self.header) + rows * self._row_bytes


@contextmanager
def resuming(path: Path, stamp: str, format: VectorFormat) -> Iterator[tuple[BinaryIO, int]]:
    """A file to append rows to, and how many it has. It becomes `path` only if the block succeeds.

    Until then its name holds the `stamp`, so only a run with the same input and settings goes on with it.
    """
    target = path.resolve()
    partial = target.with_name(f"{target.name}.{stamp}.partial")
    try:
        with io.BufferedRandom(raw := io.FileIO(partial, "a+")) as file:
            if not system.try_lock(raw):
                raise CorewiseError(f"Another run is writing {path}. Wait for it, or name another output.")
            file.seek(0)
            is_begun = file.read(len(format.header)) == format.header
            rows, end = format.whole_rows(file) if is_begun else (0, 0)
            file.truncate(end)
            file.write(b"" if is_begun else format.header)
            yield file, rows
            file.flush()
            os.fsync(file.fileno())
        publish(partial, path)
    except OSError as error:
        raise unwritable(path, error) from None
