"""Sharing a GPU with PyTorch: its allocator, and its waits for the whole device."""

import ctypes
import functools
import re
from collections.abc import Callable

import torch

from autochunk import _native

#: Ample for the libraries' handles, kernels and graphs, which do not come from PyTorch's allocator.
_ROOM_FOR_THE_DRIVER = 2**30
#: All of `torch._C` that may call cudaDeviceSynchronize.
_DEVICE_WAITS = (
    *("_cuda_synchronize", "_accelerator_synchronizeDevice"),
    *("_cuda_emptyCache", "_accelerator_emptyCache"),
)


def _surround(name: str, before: Callable[[], object], after: Callable[[], object]) -> None:
    """PyTorch has no hook for a function of `torch._C`, but looks it up there at each call."""
    function = getattr(torch._C, name)

    @functools.wraps(function)
    def surrounded(*args: object, **kwargs: object) -> object:
        before()
        try:
            return function(*args, **kwargs)
        finally:
            after()

    setattr(torch._C, name, surrounded)


@functools.cache
def keep_recordings_apart_from_waits() -> None:
    """Otherwise `torch.cuda.synchronize()` would crash while another thread records a graph."""
    # These keep the GIL, which a recording does not need, and so never queue for it.
    library, signature = _native.open_runtime(), ctypes.PYFUNCTYPE(None)
    pause, resume = (signature((f"autochunk_{x}_recording", library)) for x in ("pause", "resume"))
    for name in _DEVICE_WAITS:
        _surround(name, pause, resume)


def make_room(device: torch.device, size: int) -> None:
    """Empties PyTorch's cache if, after `size` more bytes, the driver might have too little."""
    with torch.cuda.device(device):
        if torch.cuda.is_current_stream_capturing():
            return
        if torch.cuda.mem_get_info()[0] < size + _ROOM_FOR_THE_DRIVER:
            torch.cuda.empty_cache()


@functools.cache
def _follow_allocator() -> None:
    _surround("_accelerator_setAllocatorSettings", lambda: None, _read_rounding.cache_clear)


def allocator_rounding() -> tuple[int, ...]:
    """The settings that enlarge blocks, as include/autochunk/Analysis/Target.h lists them."""
    return _read_rounding() if torch.cuda.is_initialized() else ()


@functools.cache
def _read_rounding() -> tuple[int, ...]:
    _follow_allocator()
    if torch.cuda.get_allocator_backend() != "native":
        return ()
    settings = torch.cuda.memory._snapshot()["allocator_settings"]
    max_split = max(settings["max_split_size"], 0)
    by_size = settings["roundup_power2_divisions"]
    divisions = [by_size[size] for size in sorted(by_size, key=int)]
    if not max_split and max(divisions) <= 1:
        return ()
    named = r"(?:max_non_split_rounding|large_segment_size)_mb\s*:\s*(\d+)"
    excess = max([20, *map(int, re.findall(named, settings["PYTORCH_CUDA_ALLOC_CONF"]))])
    return max_split, excess * 2**20, *divisions
