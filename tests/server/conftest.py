import pytest

from support.replies import thinker
from support.server import serving


@pytest.fixture(scope="session")
def served(llm):
    with serving(llm) as started:
        yield started


@pytest.fixture(scope="session")
def thinking_llm(tmp_path_factory):
    """Its template reasons, and its context has room for tools."""
    with thinker(tmp_path_factory.mktemp("thinker")) as loaded:
        yield loaded


@pytest.fixture(scope="session")
def thinking_server(thinking_llm):
    with serving(thinking_llm) as started:
        yield started


@pytest.fixture
def client(served):
    return served.openai
