import os
import subprocess
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


class ForeignPython:
    """Another platform's Python, with the wheel installed: see `.ci/foreign-python`."""

    def __init__(self, kind, cache_folder):
        self._program = _installed(kind)
        self.environment = {
            name: value for name, value in os.environ.items() if not name.startswith("PYTEST")
        }
        for name in ("PYTHONPATH", "COREWISE_TEST_CACHE", "HF_HUB_ETAG_TIMEOUT"):
            self.environment.pop(name, None)
        self.environment["HF_HUB_DISABLE_SYMLINKS"] = "1"  # wine 8 reports links that it does not make
        self.cache_folder, self.environment["COREWISE_CACHE"] = cache_folder, str(cache_folder)
        (cache_folder / "kernels").mkdir()

    def start(self, *arguments, **variables):
        """Wine needs pipes for all three streams."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [self._program, *map(str, arguments)]
        return subprocess.Popen(command, env=self.environment | variables, cwd=ROOT, **pipes)

    def run(self, *arguments, stdin=b"", **variables):
        """Its stdout. It must succeed."""
        with self.start(*arguments, **variables) as process:
            out, err = process.communicate(stdin)
        assert process.returncode == 0, (out[-30_000:] + err[-4000:]).decode(errors="replace")
        return out


@cache
def _installed(kind):
    subprocess.run([ROOT / ".ci" / "foreign-python", kind], check=True)
    return ROOT / ".foreign" / f"{kind}-python"


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    return ForeignPython("windows", tmp_path_factory.mktemp("windows-cache"))


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    return ForeignPython("arm", tmp_path_factory.mktemp("arm-cache"))
