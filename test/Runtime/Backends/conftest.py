import re

import pytest
import torch

pytest.register_assert_rewrite("harness")
from harness import assert_matches  # noqa: E402


@pytest.fixture(autouse=True, params=["cpu", "cuda"])
def device(request, tmp_path, monkeypatch):
    """Runs each test on each backend, with seeded operands and an empty cache."""
    torch.manual_seed(0)
    monkeypatch.setenv("AUTOCHUNK_CACHE_DIR", str(tmp_path))
    with torch.device(request.param):
        yield request.param


@pytest.fixture
def check_every_plan(tmp_path_factory, monkeypatch, capfd):
    """Checks the call that `make` returns with each plan that is timed for it, as any may win."""
    monkeypatch.setenv("AUTOCHUNK_CUDA_LOG", "1")

    def check(make):
        monkeypatch.setenv("AUTOCHUNK_CACHE_DIR", str(cache := tmp_path_factory.mktemp("cache")))
        capfd.readouterr()
        assert_matches(make())
        log = capfd.readouterr().err
        assert " fails: " not in log
        for rivals, key in re.findall(r"((?:.* takes .*\n)+)autochunk: (.*): ", log):
            (choices,) = (cache / "engines").iterdir()
            for name in re.findall(r"(\S+) takes ", rivals):
                # A process keeps to what it has read from one cache.
                folder = tmp_path_factory.mktemp("choices")
                (folder / "engines").mkdir()
                forced = f"{choices.read_text()}{key}\t{name}\n"
                (folder / "engines" / choices.name).write_text(forced)
                monkeypatch.setenv("AUTOCHUNK_CACHE_DIR", str(folder))
                assert_matches(make())
                # A problem within a plan that lost is not met again.
                used = re.findall(rf"{re.escape(key)}: (.*)", capfd.readouterr().err)
                assert used in ([], [f"{name}, untimed"])

    return check
