import os

import pytest

from corewise._gpu.device import Gpu, NoGpu


@pytest.fixture(scope="package", autouse=True)
def gpu():
    """Any adapter will do. Without a GPU, Mesa's software driver gives one."""
    with Gpu() as started:
        try:
            started.open()
        except NoGpu as error:
            (pytest.fail if os.environ.get("COREWISE_TEST_ALL") else pytest.skip)(str(error))
        yield started
