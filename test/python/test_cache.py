"""Each program is compiled once, and then found in memory or on disk."""

import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import autochunk
from autochunk._calls import builder
from autochunk._native import compiler, progress
from support import Function, assert_matches, mlp


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOCHUNK_CACHE_DIR", str(tmp_path / "a cache"))
    return tmp_path / "a cache"


def test_a_new_shape_or_constant_compiles_once(device, cache, compilations, monkeypatch):
    model = Function(lambda x, power: x**power)
    small, large = torch.randn(3, device=device), torch.randn(2, 500, device=device)
    fast = autochunk.compile(model, (small, 2))
    calls = [(small, 2), (large, 2), (large, 3)]
    for args in calls:
        assert_matches(fast(*args), model(*args))
    assert len(compilations) == 3
    assert fast.report.output_bytes >= large.nbytes

    monkeypatch.delattr(builder, "Capture")
    for args in calls:
        assert_matches(fast(*args), model(*args))


def test_the_disk_cache_knows_graph_and_limit_but_not_weights(device, cache, compilations):
    model, x = mlp(device)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: autochunk.compile(model, (x,)), range(2)))
    other, _ = mlp(device)
    assert_matches(autochunk.compile(other, (x,))(x), other(x))
    assert len(compilations) == 1
    autochunk.compile(other, (x,), max_memory="50%")
    assert len(compilations) == 2


def test_auto_follows_free_memory(cache, compilations, monkeypatch):
    model, x = mlp()
    for free, runs in [(10**9, 1), (10**8, 1), (200_000, 2), (205_000, 2), (10**7, 2)]:
        monkeypatch.setattr(compiler, "automatic_limit", lambda _, free=free: free)
        report = autochunk.compile(model, (x,)).report
        assert report.peak_bytes <= report.limit_bytes == free
        assert len(compilations) == runs


def test_a_damaged_entry_is_rebuilt(cache, compilations):
    def build():
        return autochunk.compile(model, (x,), max_memory=None)

    model, x = mlp()
    build()
    from_the_cache = build()
    (program,) = cache.glob("*/*/kernels.bin")
    program.write_bytes(b"not a library")
    assert_matches(from_the_cache(x), model(x))
    assert_matches(build()(x), model(x))
    assert len(compilations) == 2
    program.with_name("program.mlir").unlink()
    build()
    assert len(compilations) == 3


def test_works_without_a_usable_cache_folder(cache):
    cache.write_text("a file")
    model, x = mlp()
    with pytest.warns(UserWarning, match="AUTOCHUNK_CACHE_DIR"):
        assert_matches(autochunk.compile(model, (x,))(x), model(x))


def test_a_missing_host_compiler_is_named(cache, monkeypatch):
    monkeypatch.setenv("CXX", str(cache / "no-such-compiler"))
    with pytest.raises(autochunk.AutoChunkError, match="no-such-compiler"):
        autochunk.compile(*mlp())


@pytest.mark.parametrize("quiet", ["0", "1"])
def test_a_long_compile_shows_progress(quiet, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_PATIENCE_SECONDS", 0)
    monkeypatch.setenv("AUTOCHUNK_QUIET", quiet)
    autochunk.compile(*mlp())
    assert ("autochunk: Sequential: done" in capsys.readouterr().err) == (quiet == "0")


def test_the_tools_start_without_importing_pytorch():
    script = "import sys, autochunk._native; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=f"{autochunk.__path__[0]}/..")


def test_the_least_recently_used_program_goes_first(cache, compilations, monkeypatch):
    def use(factor):
        x = torch.randn(4)
        assert_matches(autochunk.compile(Function(lambda x: x * factor), (x,))(x), x * factor)
        return len(compilations)

    def bytes_on_disk(pattern="*/plan*/*"):
        return sum(path.stat().st_blocks * 512 for path in cache.glob(pattern))

    use(3)
    (cache / "notes.txt").write_text("mine")
    bound = int(2.8 * bytes_on_disk() + 1.2 * bytes_on_disk("kernels/*"))
    monkeypatch.setenv("AUTOCHUNK_CACHE_SIZE", str(bound))
    assert [use(factor) for factor in (5, 3, 7, 3, 7)] == [2, 2, 3, 3, 3]
    assert bytes_on_disk() <= bound
    assert len(list(cache.glob("*/lock"))) == 2
    assert (cache / "notes.txt").exists()


def test_a_bad_bound_is_named(cache, monkeypatch):
    monkeypatch.setenv("AUTOCHUNK_CACHE_SIZE", "plenty")
    with pytest.raises(ValueError, match=r"AUTOCHUNK_CACHE_SIZE.*plenty"):
        autochunk.compile(*mlp())


def test_a_cache_that_is_emptied_all_the_time_costs_only_time(cache, tmp_path):
    model, x = mlp()
    done = threading.Event()

    def empty():
        while not done.wait(0.002):
            shutil.rmtree(cache, ignore_errors=True)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(empty)
        try:
            autochunk.compile(model, (x,)).save(tmp_path / "model")
        finally:
            done.set()
    assert_matches(autochunk.load(tmp_path / "model")(x), model(x))
