import pytest

from support.dialects import recorded_requests
from support.replies import thinker
from support.server import serving


@pytest.fixture(scope="session")
def reasoner(tmp_path_factory):
    with thinker(tmp_path_factory.mktemp("thinker")) as loaded:
        yield loaded


@pytest.fixture(scope="session")
def server(reasoner):
    """Unlike `served`, it has a model that reasons, and a key."""
    with serving(reasoner, keys=["secret"]) as started:
        yield started


@pytest.fixture
def requests(reasoner):
    with recorded_requests(reasoner) as recorded:
        yield recorded
