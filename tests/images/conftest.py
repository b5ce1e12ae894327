from functools import cache

import pytest

from corewise import LLM
from support.vision import EXACT, write_vision_model


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """Gives a model's folder, which is shared, so not to be changed."""
    return cache(lambda name: write_vision_model(tmp_path_factory.mktemp("vision"), name))


@pytest.fixture(scope="session")
def smolvlm(vision_model, cache_folder):
    """Shared, so not to be closed."""
    with LLM(vision_model("smolvlm"), **EXACT) as loaded:
        yield loaded
