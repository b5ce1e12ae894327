"""Medians with their spread, and the files that results are kept in."""

import json
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.baseline import HOME
from corewise._runtime.cpu import choose_isa
from corewise._runtime.topology import detect_topology

SMOL = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}


def spread(values: Sequence[float], digits: int = 2) -> str:
    return f"{median(values):.{digits}f} ({min(values):.{digits}f}–{max(values):.{digits}f})"


def print_machine() -> None:
    topology = detect_topology()
    print(f"{topology.cpu_name}, {topology.threads} threads, {choose_isa().name}", flush=True)


def _path(name: str) -> Path:
    return HOME / "results" / f"{name}.json"


def save(name: str, results: Any) -> None:
    _path(name).parent.mkdir(parents=True, exist_ok=True)
    _path(name).write_text(json.dumps(results, indent=1))


def load(name: str) -> Any:
    return json.loads(_path(name).read_text())
