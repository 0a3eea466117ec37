"""`autochunk doctor`. Each check returns what it found, or raises with how to mend it."""

import contextlib
import ctypes
import functools
import json
import os
import platform
import shutil
import tempfile
from collections.abc import Callable
from ctypes import byref, c_int
from pathlib import Path

import torch
from torch import nn

import autochunk
from autochunk import _native, _versions
from autochunk._native import host, runtime
from autochunk.errors import AutoChunkError

_CPU = torch.device("cpu")
_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE


def examine() -> bool:
    """Prints a line for each check, and returns whether all have passed."""
    if not _check("AutoChunk", _installation):
        return False
    results = [
        _check("PyTorch", lambda: f"{torch.__version__}, on Python {platform.python_version()}"),
        _check("host memory", lambda: f"{_gib(host.free_bytes())} free"),
        _check("cache", _cache),
    ]
    driver = _open_driver()
    if driver:
        results.append(_check("driver", lambda: _driver(driver)) and _examine_gpus())
    else:
        _print("GPU", "none found. If there is one, install NVIDIA's driver 580 or later")
    # Who has a GPU needs no C++ compiler.
    results.append(_examine_device("CPU", _CPU, is_needed=not driver))
    print("\nAutoChunk is ready." if all(results) else "\nMend what has FAILED, from the top.")
    return all(results)


def _examine_gpus() -> bool:
    results = [_check("NVRTC", _nvrtc)]
    for index in range(torch.cuda.device_count()):
        results.append(_examine_device(f"GPU {index}", torch.device("cuda", index)))
    return all(results)


def _examine_device(name: str, device: torch.device, *, is_needed: bool = True) -> bool:
    checks = [(name, _describe), *[("  link", _link)] * (device != _CPU), ("  tiny model", _run)]
    verdict = "FAILED" if is_needed else "unavailable, which a GPU's models do not mind"
    passed = all(_check(title, functools.partial(x, device), verdict) for title, x in checks)
    return passed or not is_needed


def _check(subject: str, find: Callable[[], str], verdict: str = "FAILED") -> bool:
    try:
        _print(subject, find())
    except (OSError, RuntimeError, ValueError) as error:
        _print(subject, f"{verdict}: {error}")
        return False
    return True


def _print(subject: str, text: str) -> None:
    print(f"{subject:14}{text}", flush=True)


def _gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"


def _installation() -> str:
    return f"{runtime.version()}, in {_native.find('bin/autochunk-compile').parent.parent}"


def _cache() -> str:
    advice = "Set AUTOCHUNK_CACHE_DIR to a folder that can be written"
    if not (folder := host.cache_folder()):
        raise AutoChunkError(f"this user has no home folder. {advice}")
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise AutoChunkError(f"{folder}: {error.strerror}. {advice}") from error
    return f"{folder}, with {_gib(shutil.disk_usage(folder).free)} free on its disk"


def _open_driver() -> ctypes.CDLL | None:
    """None unless there is a driver with a GPU. PyTorch would also deny one that it cannot use."""
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1")
        return None if driver.cuInit(0) == _NO_DEVICE else driver
    return None


def _driver(driver: ctypes.CDLL) -> str:
    driver.cuDriverGetVersion(byref(version := c_int()))
    found = f"for CUDA {version.value // 1000}.{version.value // 10 % 100}"
    if version.value // 1000 < _versions.CUDA:
        raise AutoChunkError(f"it is {found}. Install NVIDIA's driver 580 or later")
    if status := driver.cuInit(0):
        raise AutoChunkError(f"it does not start (error {status}). After an update, reboot")
    _versions.check_cuda(torch.version.cuda)
    return found


def _nvrtc() -> str:
    name = f"libnvrtc.so.{_versions.CUDA}"
    folders = _native.tool_environment()["LD_LIBRARY_PATH"].split(os.pathsep)
    path = next((x for folder in folders if (x := Path(folder, name)).exists()), name)
    try:
        ctypes.CDLL(str(path)).nvrtcVersion(byref(major := c_int()), byref(minor := c_int()))
    except OSError as error:
        raise AutoChunkError(f"{error}. {_versions.INSTALL_PYTORCH} installs it") from error
    return f"{major.value}.{minor.value}"


def _describe(device: torch.device) -> str:
    description = runtime.describe_device(device)
    if device == _CPU:
        return description
    free, total = torch.cuda.mem_get_info(device)
    major, minor = torch.cuda.get_device_capability(device)
    return f"{description}; sm_{major}{minor}, {_gib(free)} free of {_gib(total)}"


def _link(device: torch.device) -> str:
    rates = json.loads(runtime.describe_machine(device))
    up, down = (rates[f"{way}BytesPerSecond"] / 1e9 for way in ("upload", "download"))
    return f"{up:.1f} GB/s to the GPU, {down:.1f} GB/s back"


@torch.no_grad()
def _run(device: torch.device) -> str:
    """A convolution, a product and generated kernels, in chunks and with weights on the host."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(8, 64, 3), nn.GELU(), nn.Linear(126, 8), nn.Softmax(-1)).eval()
    x = torch.randn(8, 8, 128, 128)
    compiled = autochunk.compile(model, (x,), max_memory="50%", device=device)
    error = float(torch.dist(compiled(x), expected := model(x)) / expected.norm())
    if not error < 1e-2:  # It may use TF32.
        raise AutoChunkError(f"its result is {error:.1e} from PyTorch's. Please report this")
    return f"matches PyTorch, in {compiled.report.peak_bytes / 2**20:.1f} MiB"
