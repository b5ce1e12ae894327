import os
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from corewise import LLM
from corewise._runtime.cpu import host_isas
from corewise._runtime.jit import ISAS
from corewise._runtime.team import Team
from corewise._runtime.topology import detect_topology
from support.kernels import TARGETS, Guarded, runnable
from support.models import write_model
from support.qemu import QemuTeam

if "PYTEST_XDIST_WORKER" in os.environ:  # torch's idle threads would spin on the other workers' cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")

_PORTABLE = (
    *("runtime/", "test_files.py", "test_rows.py", "engine/test_prompt_cache.py", "engine/api/"),
    *(
        f"cli/test_{name}.py"
        for name in ("batch", "cache", "chat", "models", "output_files", "quantize", "run")
    ),
)
"""The tests of what differs between systems. On Windows only these run, as CI does under wine."""


def _can_link():
    with tempfile.TemporaryDirectory() as folder, suppress(OSError):
        Path(folder, "link").symlink_to(folder)
        return Path(folder, "link").is_symlink()
    return False


def pytest_ignore_collect(collection_path):
    if sys.platform == "win32" and collection_path.is_file():
        return not collection_path.relative_to(Path(__file__).parent).as_posix().startswith(_PORTABLE) or None
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("symlinks") and not _can_link():
        pytest.skip("this system makes no symbolic links")


@pytest.fixture(scope="session", autouse=True)
def cache_folder(tmp_path_factory):
    """Tests never touch the user's cache, and share one of their own so that each kernel compiles once."""
    folder, kernels = tmp_path_factory.mktemp("cache"), os.environ.get("COREWISE_TEST_CACHE")
    if not kernels and "PYTEST_XDIST_WORKER" in os.environ:
        kernels = tmp_path_factory.getbasetemp().parent / "kernels"
    if kernels:  # only they are shared between processes, since tests count the files of weights
        Path(kernels).mkdir(parents=True, exist_ok=True)
        with suppress(OSError):  # Windows may not allow links
            (folder / "kernels").symlink_to(Path(kernels).resolve(), target_is_directory=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COREWISE_CACHE", str(folder))
        patch.delenv("COREWISE_ISA", raising=False)
        yield folder


@pytest.fixture(scope="session", autouse=True)
def _interruptible():
    """A shell's background jobs ignore Ctrl-C, and the processes that tests start would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def llm(tiny_model, cache_folder):
    """Shared, so not to be closed. Its prefix cache holds whatever earlier tests left."""
    with LLM(tiny_model) as loaded:
        yield loaded


@pytest.fixture(scope="session", params=[isa.name for isa in host_isas()])
def host_isa(request):
    return runnable(request.param)


@pytest.fixture(scope="session", params=TARGETS)
def isa(request):
    """Every instruction set: this CPU's, AMX in emulation, and with `-m arm`, Arm's under QEMU."""
    return runnable(request.param)


@pytest.fixture
def team(isa):
    if isa.triple != ISAS["generic"].triple:
        yield QemuTeam(isa)
        return
    with Team(isa, detect_topology(), threads=3) as started:
        yield started


@pytest.fixture
def guarded():
    arrays = Guarded()
    yield arrays
    arrays.check()
