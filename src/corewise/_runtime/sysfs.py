"""The small files of /sys and /proc, of which sandboxes hide many, and the kernel's way to write a list."""

import os
import re
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path


def read_sysfs(path: Path, limit_bytes: int = -1) -> str:
    """Empty where the file is missing or hidden."""
    try:
        with path.open("rb", buffering=0) as file:
            return os.fsdecode(file.read(limit_bytes)).strip()
    except OSError:
        return ""


def read_number(path: Path) -> int | None:
    return int(text) if (text := read_sysfs(path)).isdecimal() else None


def read_list(path: Path) -> frozenset[int]:
    return parse_cpu_list(read_sysfs(path))


def parse_cpu_list(text: str) -> frozenset[int]:
    """A list such as `0-3,8`."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", text)
    return frozenset(each for first, last in spans for each in range(int(first), int(last or first) + 1))


def format_cpu_list(numbers: Iterable[int]) -> str:
    runs = groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)
