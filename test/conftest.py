import os

import pytest
import torch


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    has_gpu = torch.cuda.is_available()
    for item in items:
        if hasattr(item, "callspec") and item.callspec.params.get("device") == "cuda":
            item.add_marker(pytest.mark.gpu)
        if item.get_closest_marker("gpu") and not has_gpu:
            item.add_marker(pytest.mark.skip("there is no GPU"))


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Each run starts with an empty cache. Its workers share the kernels, and nothing else."""
    run = tmp_path_factory.getbasetemp()
    kernels = (run.parent if "PYTEST_XDIST_WORKER" in os.environ else run) / "kernels"
    kernels.mkdir(exist_ok=True)
    cache = tmp_path_factory.mktemp("cache")
    (cache / "kernels").symlink_to(kernels)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AUTOCHUNK_CACHE_DIR", str(cache))
        yield


@pytest.fixture
def alone_on_the_gpu(device):
    """For a test that reads the driver's free memory, which other workers would change."""
    if device == "cuda" and "PYTEST_XDIST_WORKER" in os.environ:
        pytest.skip("needs the GPU to itself: run with -n 0")
