"""Memory that runs out, and memory that must come back."""

import ctypes
import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import autochunk
from benchmarks.measure import bytes_outside_allocator
from support import convnet

pytestmark = pytest.mark.usefixtures("alone_on_the_gpu")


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
        "programs": Path("/proc/self/maps").read_text().count("memfd:autochunk"),
        "tensors": torch.cuda.memory_allocated() if device == "cuda" else 0,
        "driver": bytes_outside_allocator(device),
    }


def assert_leaks_nothing(action, times, device, heap_slack):
    """A leak grows in every round, and a pool or a cache only in some."""
    after = None
    for _ in range(4):
        for _ in range(times):
            action()
        before, after = after, in_use(device)
        if before and all(after[k] <= before[k] + heap_slack * (k == "heap") for k in after):
            return
    pytest.fail(f"the last round went from {before} to {after}")


def test_ten_thousand_calls_leak_nothing(device):
    model, x = convnet(device)
    fast = autochunk.compile(model, (x,))
    # The smallest block of the heap has 32 bytes.
    assert_leaks_nothing(lambda: fast(x), 10_000, device, heap_slack=10_000 * 16)


def test_a_hundred_loads_leak_nothing(device, tmp_path):
    model, x = convnet(device)
    autochunk.compile(model, (x,)).save(tmp_path / "model")
    assert_leaks_nothing(lambda: autochunk.load(tmp_path / "model")(x), 100, device, 2**17)


_RUN_OUT = """
import contextlib, pytest, torch, autochunk
from support import assert_matches, convnet

torch.backends.cudnn.allow_tf32 = False
model, x = convnet()
expected = model(x).cuda()
fast, x = autochunk.compile(model.cuda(), (x.cuda(),)), x.cuda()

ballast, size = [], 2**36
while size >= 512:
    try:
        ballast.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
    except torch.OutOfMemoryError:
        size //= 2
with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate"):
    fast(x)

# This leaves room for the call. The libraries get what PyTorch's cache can give back, if enough.
ballast = [tensor for tensor in ballast if tensor.nbytes > 2**20]
with contextlib.suppress(torch.OutOfMemoryError):
    fast(x)

del ballast
torch.cuda.empty_cache()
assert_matches(fast(x), expected)
"""


def test_a_model_still_works_after_the_gpu_ran_out(device):
    """In a new process, where no library has taken its memory yet."""
    if device == "cpu":
        pytest.skip("Linux ends a process that runs out")
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", _RUN_OUT], env=os.environ | paths, check=True)
