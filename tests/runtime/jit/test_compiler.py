"""The cache of compiled kernels, and the instructions that each set is compiled to."""

import platform
import subprocess
import sys

import numpy as np
import pytest

from corewise._cache import source_digest
from corewise._runtime import jit
from corewise._runtime.jit import ISAS, compiler


def fill(out, *, number):
    for index in jit.loop(out.length):
        out[index] = number


def filled(number):
    out = np.zeros(3, np.int64)
    jit.bind(fill, ISAS["generic"], out, number=number)()
    return out.tolist()


@pytest.fixture
def restart(tmp_path, monkeypatch):
    """Forgets what is loaded, as a new process would have. Its `compiled` lists what had to be compiled."""
    monkeypatch.setenv("COREWISE_CACHE", str(tmp_path / "cache"))
    compile_image = compiler._compile

    def forget():
        monkeypatch.setattr(compiler, "_loaded", {})
        forget.compiled = []

    monkeypatch.setattr(
        compiler, "_compile", lambda *given: forget.compiled.append(1) or compile_image(*given)
    )
    forget()
    return forget


def test_a_loaded_kernel_never_waits_for_llvm(restart, monkeypatch):
    filled(1)
    monkeypatch.setattr(compiler, "llvm", None)
    assert filled(1) == [1] * 3


def test_a_second_process_compiles_nothing(restart):
    assert (filled(1), filled(2), filled(1)) == ([1] * 3, [2] * 3, [1] * 3)
    assert len(restart.compiled) == 2
    restart()
    assert (filled(1), filled(2)) == ([1] * 3, [2] * 3)
    assert not restart.compiled


@pytest.mark.parametrize("damage", ["flip", "cut", "empty", "swap"])
def test_a_damaged_object_is_compiled_again(restart, tmp_path, damage):
    filled(1)
    (path,) = (tmp_path / "cache/kernels").iterdir()
    filled(2)
    (other,) = set((tmp_path / "cache/kernels").iterdir()) - {path}
    good = path.read_bytes()
    flipped = good[:70] + bytes([good[70] ^ 1]) + good[71:]
    path.write_bytes({"flip": flipped, "cut": good[:100], "empty": b"", "swap": other.read_bytes()}[damage])
    restart()
    assert filled(1) == [1] * 3
    assert path.read_bytes() == good


def test_a_cache_that_cannot_be_written_is_no_obstacle(restart, tmp_path):
    (tmp_path / "cache").write_text("a file, where the folder should be")
    assert filled(5) == [5] * 3


def dotting(sums, u, s):
    sums[0, :] = jit.dot4(sums[0, :], u[0, :], s[0, :])


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="x86 only")
@pytest.mark.parametrize(
    ("name", "wanted", "banned"),
    [
        ("generic", "xmm", ["ymm", "zmm", "vp"]),
        ("avx2", "vpmaddwd\t%ymm", ["zmm", "vpdpbusd"]),
        ("avxvnni", "{vex}\tvpdpbusd", ["zmm"]),
        ("avx512", "vpmaddwd\t%zmm", ["vpdpbusd"]),
        ("avx512vnni", "vpdpbusd", ["ymm"]),
    ],
)
def test_each_set_uses_its_own_instructions_and_no_later_ones(name, wanted, banned):
    arrays = np.zeros((1, 16), np.int32), np.zeros((1, 64), np.uint8), np.zeros((1, 64), np.int8)
    text = jit.assembly(jit.trace(dotting, ISAS[name], *arrays))
    assert wanted in text
    assert not [word for word in banned if word in text]


def test_forbidden_executable_memory_is_a_clear_error():
    script = """
import ctypes, sys
from corewise import CorewiseError
from corewise._runtime.cpu import choose_isa
from corewise._runtime.team import Team
from corewise._runtime.topology import detect_topology
if sys.platform != "linux" or ctypes.CDLL(None).prctl(65, 1, 0, 0, 0):  # PR_SET_MDWE, since Linux 6.3
    sys.exit(77)
try:
    Team(choose_isa(), detect_topology(), 1)
except CorewiseError as error:
    print(error)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    if done.returncode == 77:
        pytest.skip("this system cannot forbid it")
    assert "needs executable memory" in done.stdout, done.stderr


def test_a_source_glob_that_matches_nothing_is_an_error():
    with pytest.raises(AssertionError, match=r"matches _moved/\*\.py"):
        source_digest("_errors.py", "_moved/*.py")
