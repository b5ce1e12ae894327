import os
from pathlib import Path

import pytest

from corewise import LLM
from corewise._jit import ISAS, host_isas
from corewise._runtime import Team, detect_topology
from support.kernels import Guarded
from support.models import write_model


@pytest.fixture(scope="session", autouse=True)
def cache_folder(tmp_path_factory):
    """Tests never touch the user's cache, and share one of their own so that each kernel compiles once."""
    folder = Path(os.environ.get("COREWISE_TEST_CACHE") or tmp_path_factory.mktemp("cache"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COREWISE_CACHE", str(folder))
        patch.delenv("COREWISE_ISA", raising=False)
        yield folder


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def llm(tiny_model, cache_folder):
    """Shared, so not to be closed. Its prefix cache holds whatever earlier tests left."""
    with LLM(tiny_model) as loaded:
        yield loaded


@pytest.fixture(scope="session", params=ISAS)
def isa(request):
    if ISAS[request.param] not in host_isas():
        pytest.skip(f"this CPU lacks {request.param}")
    return ISAS[request.param]


@pytest.fixture
def team(isa):
    with Team(isa, detect_topology(), threads=3) as started:
        yield started


@pytest.fixture
def guarded():
    arrays = Guarded()
    yield arrays
    arrays.check()
