"""The two sides of the link: the host's memory, and the device's."""

import contextlib
import weakref
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

HOST = torch.device("cpu")

#: During a simulation, the storages that count as the device's.
_simulated: weakref.WeakSet[torch.UntypedStorage] | None = None


@contextlib.contextmanager
def simulation() -> Iterator[None]:
    """Gives `device="cpu"` a host of its own, so that streaming can be tested without a GPU.

    Every tensor is then on the host, but for those that have passed `put_on_device`.
    """
    global _simulated
    before, _simulated = _simulated, weakref.WeakSet()
    try:
        yield
    finally:
        _simulated = before


def has_host(device: torch.device) -> bool:
    """Whether `device` has memory apart from the host's."""
    return device.type == "cuda" or _simulated is not None


def is_on_host(x: Tensor) -> bool:
    return x.is_cpu and (_simulated is None or x.untyped_storage() not in _simulated)


def put_on_device(x: Tensor) -> Tensor:
    """Tells a simulation, if there is one, that the memory of `x` is the device's."""
    if _simulated is not None:
        _simulated.add(x.untyped_storage())
    return x


#: Where the storage of a tensor begins.
storage_address: Callable[[Tensor], int] = torch._C._data_address  # type: ignore[attr-defined]


def address_of(x: Tensor) -> int:
    """`x.data_ptr()` for reading. PyTorch takes that for a write, and so does a `Watcher`."""
    return storage_address(x) + int(x.storage_offset()) * x.itemsize


def to_host(x: Tensor) -> Tensor:
    """As `x.cpu()`, which would first pack a strided tensor on the device."""
    if x.is_cpu or not x.numel():
        return x.cpu()
    last = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    return x.as_strided((last + 1,), (1,)).cpu().as_strided(x.shape, x.stride())
