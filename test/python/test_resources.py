"""Memory that runs out, and memory that must come back."""

import contextlib
import ctypes
import gc
import os
from pathlib import Path

import pytest
import torch

import autochunk
from benchmarks.measure import bytes_outside_allocator
from support import assert_matches, convnet


@pytest.fixture(autouse=True)
def _alone_on_the_gpu(device):
    if device == "cuda" and "PYTEST_XDIST_WORKER" in os.environ:
        pytest.skip("needs the GPU to itself: run with -n 0")


class _HeapInfo(ctypes.Structure):
    """glibc's mallinfo2."""

    _fields_ = (
        ("others", ctypes.c_size_t * 7),
        ("used", ctypes.c_size_t),
        ("_", ctypes.c_size_t * 2),
    )


def in_use(device):
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _HeapInfo
    return {
        "heap": mallinfo().used,
        "files": len(list(Path("/proc/self/fd").iterdir())),
        "programs": Path("/proc/self/maps").read_text().count("program"),
        "tensors": torch.cuda.memory_allocated() if device == "cuda" else 0,
        "driver": bytes_outside_allocator(device),
    }


def assert_leaks_nothing(action, times, device, heap_slack):
    """Pools and caches reach their size in a first round."""
    readings = []
    for _ in range(2):
        for _ in range(times):
            action()
        readings.append(in_use(device))
    before, after = readings
    assert after.pop("heap") < before.pop("heap") + heap_slack
    assert after == before


def test_ten_thousand_calls_leak_nothing(device):
    model, x = convnet(device)
    fast = autochunk.compile(model, (x,))
    # The smallest block of the heap has 32 bytes.
    assert_leaks_nothing(lambda: fast(x), 10_000, device, heap_slack=10_000 * 16)


def test_a_hundred_loads_leak_nothing(device, tmp_path):
    model, x = convnet(device)
    autochunk.compile(model, (x,)).save(tmp_path / "model")
    assert_leaks_nothing(lambda: autochunk.load(tmp_path / "model")(x), 100, device, 2**17)


@contextlib.contextmanager
def full_gpu():
    ballast, size = [], 2**36
    while size >= 512:
        try:
            ballast.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
        except torch.OutOfMemoryError:
            size //= 2
    yield
    ballast.clear()
    torch.cuda.empty_cache()


@pytest.mark.parametrize("short", ["PyTorch's allocator", "the libraries"])
def test_a_model_still_works_after_the_gpu_ran_out(short, device):
    if device == "cpu":
        pytest.skip("Linux ends a process that runs out")
    model, x = convnet(device)
    expected = model(x)
    fast = autochunk.compile(model, (x,))
    reserve = torch.empty(2**18 * (short == "the libraries"), device=device)
    with full_gpu():
        del reserve
        with pytest.raises(torch.OutOfMemoryError):
            fast(x)
    assert_matches(fast(x), expected)
