import pytest
import torch

pytest.register_assert_rewrite("harness")


@pytest.fixture(autouse=True, params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, tmp_path, monkeypatch):
    """Runs each test on each backend, with seeded operands and an empty cache."""
    torch.manual_seed(0)
    monkeypatch.setenv("AUTOCHUNK_CACHE_DIR", str(tmp_path))
    with torch.device(request.param):
        yield request.param
