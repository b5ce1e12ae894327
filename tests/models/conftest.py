from functools import cache

import pytest

from support.families import write_variant


@pytest.fixture(scope="session")
def variant(tmp_path_factory):
    """The folder of the tiny model of that name."""
    return cache(lambda name: write_variant(tmp_path_factory.mktemp(name), name))
