"""Pins weights where they lie, so that they cross the link at its full rate and exist once.

A pin must end before its memory is freed. Otherwise CUDA would take whatever comes to lie at
that address for the old pages.
"""

from __future__ import annotations

import functools
import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from autochunk._native import runtime, sides
from autochunk._streaming.mappings import Mappings
from autochunk.errors import AutoChunkError

#: The methods that give a storage other memory.
_MOVES = ("resize_", "_share_fd_cpu_", "_share_filename_cpu_")


class _Pin(NamedTuple):
    address: int
    #: None if the memory could not be pinned.
    end: Callable[[], object] | None = None


class Pins:
    """Each lasts as long as this and its storage do."""

    _all: ClassVar[weakref.WeakSet[Pins]] = weakref.WeakSet()

    def __init__(self) -> None:
        self._pins: weakref.WeakKeyDictionary[UntypedStorage, _Pin] = weakref.WeakKeyDictionary()
        self._is_refused = False
        weakref.finalize(self, _end_all, self._pins).atexit = False

    def add(self, tensors: Iterable[Tensor], device: torch.device) -> None:
        mappings = Mappings()
        for x in tensors:
            storage, address = x.untyped_storage(), sides.storage_address(x)
            if not x.is_cpu or (storage in self._pins and self._pins[storage].address == address):
                continue
            self._end(storage)
            self._pins[storage] = _Pin(address)
            # Pinning gives a private mapping pages of its own.
            if self._is_refused or (mappings.has(x) and not mappings.take_room(storage.nbytes())):
                continue
            try:
                unpin = runtime.pin(device, address, storage.nbytes())
            except AutoChunkError as error:
                self._is_refused = True
                warnings.warn(f"weights will stream more slowly: {error}", stacklevel=1)
                continue
            _follow_moves()
            self._all.add(self)
            end = weakref.finalize(storage, _in_process, os.getpid(), unpin)
            end.atexit = False
            self._pins[storage] = _Pin(address, end)

    def has(self, x: Tensor) -> bool:
        pin = self._pins.get(x.untyped_storage())
        return bool(pin and pin.end and pin.address == sides.storage_address(x))

    def _end(self, storage: UntypedStorage) -> None:
        if (pin := self._pins.pop(storage, None)) and pin.end:
            pin.end()


def _end_all(pins: Mapping[UntypedStorage, _Pin]) -> None:
    for pin in list(pins.values()):
        if pin.end:
            pin.end()


def _in_process(process: int, unpin: Callable[[], None]) -> None:
    if os.getpid() == process:  # A forked one cannot use CUDA.
        unpin()


@functools.cache
def _follow_moves() -> None:
    def unpinning(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def move(storage: UntypedStorage, *args: Any, **kwargs: Any) -> Any:
            for pins in list(Pins._all):
                pins._end(storage)
            return method(storage, *args, **kwargs)

        return move

    for name in _MOVES:
        setattr(UntypedStorage, name, unpinning(getattr(UntypedStorage, name)))
