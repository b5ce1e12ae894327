"""Digests of source files, for cache keys."""

import hashlib
from functools import cache
from pathlib import Path


@cache
def file_digest(path: str | Path) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


@cache
def source_digest(*patterns: str) -> str:
    """Of the package's own files. A cache that is keyed on the code that fills it cannot go stale."""
    package = Path(__file__).parents[1]
    matches = {pattern: list(package.glob(pattern)) for pattern in patterns}
    if unmatched := [pattern for pattern, found in matches.items() if not found]:
        raise AssertionError(f"no source file matches {unmatched[0]}, so its cache could go stale")
    files = sorted(file for found in matches.values() for file in found)
    return hashlib.sha256("".join(map(file_digest, files)).encode()).hexdigest()
