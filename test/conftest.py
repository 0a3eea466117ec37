import os

import pytest


@pytest.fixture
def alone_on_the_gpu(device):
    """For a test that reads the driver's free memory, which other workers would change."""
    if device == "cuda" and "PYTEST_XDIST_WORKER" in os.environ:
        pytest.skip("needs the GPU to itself: run with -n 0")
