"""Time and memory of first and later loads: `python -m benchmarks.loading`. Needs a POSIX system."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from subprocess import DEVNULL, PIPE
from time import perf_counter

from benchmarks import baseline, report
from benchmarks.report import SMOL, spread
from corewise._engine.api.loading import ModelSource


def first_token(model: str, cache: Path) -> tuple[float, float]:
    """Seconds from the start of `corewise run` to its first byte, and its peak resident megabytes."""
    command = [sys.executable, "-m", "corewise", "run", model, "Why is the sky blue?", "--max-tokens", "20"]
    command += ["--draft", "off"]  # or the time would depend on what else is on disk
    environment, start = os.environ | {"COREWISE_CACHE": str(cache)}, perf_counter()
    child = subprocess.Popen(command, env=environment, stdin=DEVNULL, stdout=PIPE, stderr=DEVNULL)
    answered, seconds = child.stdout.read(1), perf_counter() - start
    _, child.returncode, usage = os.wait4(child.pid, 0)
    if child.returncode or not answered:
        raise SystemExit("corewise run failed.")
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def llama_conversion_s(model: str, folder: Path) -> float:
    commands = [
        baseline.convert_command(model, folder / "a.gguf"),
        baseline.quantize_command(folder / "a.gguf", folder / "b.gguf", "Q4_K_M"),
    ]
    start = perf_counter()
    for command in commands:
        baseline.run(*command)
    return perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL["1.7B"])
    parser.add_argument("--without-llama", action="store_true", help="skip llama.cpp's conversion")
    options = parser.parse_args()
    report.print_machine()
    baseline.HOME.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=baseline.HOME) as name:
        folder = Path(name)
        ModelSource.open(options.model).checkpoint.download()
        firsts = [first_token(options.model, folder / "one")]
        if not options.without_llama:
            print(
                f"llama.cpp's convert and Q4_K_M quantize: {llama_conversion_s(options.model, folder):.0f} s"
            )
        firsts.append(first_token(options.model, folder / "two"))
        os.sync()
        laters = [first_token(options.model, folder / "two") for _ in range(9)]
    for title, runs in (("first load, with no kernel cached", firsts), ("later loads", laters)):
        seconds, megabytes = zip(*runs, strict=True)
        print(f"{title}: {spread(seconds)} s to the first token, at most {max(megabytes):,.0f} MB resident")


if __name__ == "__main__":
    main()
