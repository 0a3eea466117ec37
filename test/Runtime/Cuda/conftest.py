import pytest
import torch


@pytest.fixture(autouse=True)
def gpu(tmp_path, monkeypatch):
    """Skips without a GPU; otherwise seeds the operands and starts from an empty cache."""
    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    torch.manual_seed(0)
    monkeypatch.setenv("AUTOCHUNK_CACHE_DIR", str(tmp_path))
