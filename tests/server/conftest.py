import pytest

from support.server import serving


@pytest.fixture(scope="session")
def served(llm):
    with serving(llm) as started:
        yield started


@pytest.fixture
def client(served):
    return served.openai
