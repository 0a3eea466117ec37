"""Tells whether a tensor on the host may have been written to.

A version counter misses a write through `.data`. But PyTorch can mark a storage as
copy-on-write, and takes the mark off whenever it hands out a pointer for writing: to an
operator, to NumPy, or to `data_ptr()`. If nothing else shares the memory by then, it copies
nothing. So the mark is a dirty bit, which is sound while no such pointer is out from before.
"""

from __future__ import annotations

import collections
import functools
import gc
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from autochunk._streaming.mappings import Mappings

_is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]
_count_owners = Tensor._use_count  # type: ignore[attr-defined]
_TOKENS: weakref.WeakKeyDictionary[torch.UntypedStorage, object] = weakref.WeakKeyDictionary()


class Watcher:
    """One look at some tensors. What it learns of the process holds only for the moment."""

    #: How many marks have been set. Another model may mark a tensor again after a write.
    marks = 0

    def __init__(self) -> None:
        self._mappings = Mappings()

    @staticmethod
    def are_untouched(tensors: Iterable[Tensor], marks: int) -> bool:
        """Whether none has changed since all were watched, when there were so many `marks`."""
        return marks == Watcher.marks and all(map(_is_marked, tensors))

    def watch(self, x: Tensor) -> object:
        """An object that stays the same while the storage of `x` does. None if it cannot tell."""
        storage = x.untyped_storage()
        if _is_marked(x) and storage in _TOKENS:
            return _TOKENS[storage]
        if not (x.is_cpu and self._has_no_pointer_out(x) and _mark(x)):
            return None
        Watcher.marks += 1
        _TOKENS[storage] = token = object()
        return token

    def can_watch(self, x: Tensor) -> bool:
        """Whether `watch` would succeed, after `adopt`."""
        if _is_marked(x):
            return True
        if not self._has_no_pointer_out(x):
            return False
        if not _mark(x):
            return self._mappings.has(x)
        x.data_ptr()  # Takes the mark off.
        return True

    def adopt(self, x: Tensor) -> None:
        """Reads a tensor that is mapped from a checkpoint into PyTorch's own memory.

        Only that can be marked. Nothing else refers to the mapping, so no change is lost.
        """
        if self._mappings.has(x) and _is_alone(x) and self._mappings.take_room(x.nbytes):
            with torch.inference_mode(x.is_inference()):
                x.data = x.detach().clone()

    def _has_no_pointer_out(self, x: Tensor) -> bool:
        """NumPy and DLPack hold a tensor for as long as they hold its pointer."""
        storage = x.untyped_storage()
        if _is_alone(x):
            return True
        if not storage.resizable():  # As NumPy makes it.
            return False
        # DLPack's tensor is not Python's alone, as a state_dict's is. Nor is the base of a view.
        others = _count_tensors(x) - (x._base is not None and _count_owners(x._base) == 2)
        return bool(
            others == _count_owners(x) == 1 or others == self._held_by_python[storage._cdata]
        )

    @functools.cached_property
    def _held_by_python(self) -> collections.Counter[int]:
        """For each storage, how many tensors have no owner but their Python object."""
        tensors = (x for x in gc.get_objects() if type(x) is Tensor or type(x) is nn.Parameter)
        plain = (x for x in tensors if torch._C._has_storage(x) and _count_owners(x) == 1)
        return collections.Counter(map(torch._C._storage_address, plain))  # type: ignore[attr-defined]


def _count_tensors(x: Tensor) -> int:
    """Those that share its storage, which the storage's Python object holds too."""
    storage = x.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 1


def _is_alone(x: Tensor) -> bool:
    return _count_tensors(x) == 1 and bool(_count_owners(x) == 1)


def _mark(x: Tensor) -> bool:
    try:
        torch._lazy_clone(x.detach())
    except RuntimeError:  # The memory is not from PyTorch's allocator.
        return False
    return True
