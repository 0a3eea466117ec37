"""What a model holds between its calls: copies of weights on the device, and pinned memory."""

from __future__ import annotations

import itertools
import math
import threading
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from autochunk._native import sides
from autochunk._native.files import as_stored
from autochunk._native.options import Budget
from autochunk._native.runtime import OUTPUT_ALIGNMENT, Program, TensorSpec
from autochunk._streaming.pinning import Pins
from autochunk._streaming.watcher import Watcher

#: Held while weights are watched, pinned or uploaded. Models may share them.
LOCK = threading.RLock()


class Contents:
    """The weights that one program keeps. It is made anew when one of them moves."""

    def __init__(self, owner: object, specs: Sequence[TensorSpec]) -> None:
        self.owner = owner
        self.specs = tuple(specs)


class _Stamp(NamedTuple):
    """What a copy was made from."""

    token: object
    address: int
    strides: Sequence[int]


class Block:
    """The copies of the weights that a plan keeps, in one allocation."""

    def __init__(self, program: Program, contents: Contents) -> None:
        self.contents = contents
        sizes = (-(-x.nbytes // OUTPUT_ALIGNMENT) * OUTPUT_ALIGNMENT for x in contents.specs)
        *self._offsets, size = itertools.accumulate(sizes, initial=0)
        with torch.inference_mode(False):
            self._memory = program.allocate(TensorSpec("", torch.uint8, (size,)))
        self.addresses = np.array(self._offsets, np.int64) + self._memory.data_ptr()
        report = program.report
        #: With what the allocator may add.
        self.charged_bytes = max(size, report.peak_bytes - report.arena_bytes - report.output_bytes)
        self._stamps: list[_Stamp | None] = [None] * len(self._offsets)
        #: The contents that were up to date when `Watcher.marks` was `_marks`.
        self._checked: weakref.WeakSet[Contents] = weakref.WeakSet()
        self._marks = 0
        self._streams: set[torch.cuda.Stream] = set()

    def serves(self, contents: Contents) -> bool:
        ours = self.contents
        return contents in self._checked or (ours.owner, ours.specs) == (
            contents.owner,
            contents.specs,
        )

    def refresh(self, contents: Contents, tensors: Sequence[Tensor]) -> None:
        """Brings the copies up to date, for a call on the current stream."""
        if self._memory.is_cuda:
            stream = torch.cuda.current_stream(self._memory.device)
            if stream not in self._streams:
                self._streams.add(stream)
                self._memory.record_stream(stream)
        if contents in self._checked and Watcher.are_untouched(tensors, self._marks):
            return
        watcher = Watcher()
        stamps = [_Stamp(watcher.watch(x), sides.address_of(x), x.stride()) for x in tensors]
        stale = [i for i, x in enumerate(stamps) if x.token is None or x != self._stamps[i]]
        if stale or self._marks != Watcher.marks:
            self._checked.clear()
        if stale:
            self._wait()
            for i in stale:
                self._stamps[i] = None
                self._upload(i, tensors[i])
            self._wait()
        self._stamps, self._marks = list(stamps), Watcher.marks
        if all(x.token is not None for x in stamps):
            self._checked.add(contents)

    def _wait(self) -> None:
        for stream in self._streams:
            stream.synchronize()

    def _upload(self, index: int, x: Tensor) -> None:
        spec, offset = self.contents.specs[index]._replace(is_on_host=True), self._offsets[index]
        x = as_stored(x) if spec.is_laid_out(x) else spec.copy_of(x, sides.HOST)
        x = x.permute(spec.order) if spec.order else x
        copy = self._memory[offset : offset + spec.nbytes].view(spec.dtype).view(x.shape)
        copy.copy_(x, non_blocking=True)


class Residence:
    """Several programs share it, and so do the parts of a pipeline. One limit covers them all."""

    def __init__(self) -> None:
        self.pins = Pins()
        #: In both, the most recently used comes last.
        self._blocks: list[Block] = []
        self._on_host: weakref.WeakKeyDictionary[Program, None] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[object, ...]:
        return Residence, ()

    def admit(self, program: Program, contents: Contents) -> Block | None:
        """Gives back the blocks that leave `program` no room, and returns its own."""
        own = next((x for x in self._blocks if x.serves(contents)), None)
        others = [x for x in self._blocks if x is not own]
        if own is None and others:  # No weight is to be on the device twice.
            names = {x.name for x in contents.specs}
            others = [
                block
                for block in others
                if block.contents.owner is not contents.owner
                or names.isdisjoint(x.name for x in block.contents.specs)
            ]
        while others and sum(x.charged_bytes for x in others) > _spare_bytes(program):
            del others[0]
        self._blocks = others
        if contents.specs:
            self._blocks.append(own := own or Block(program, contents))
        return own

    def shrink(self, size: int) -> None:
        """Gives back blocks until the others take at most `size` bytes."""
        with LOCK:
            while self._blocks and sum(x.charged_bytes for x in self._blocks) > size:
                del self._blocks[0]

    def admit_to_host(self, program: Program) -> None:
        """Has other programs free as much of the host's memory as `program` needs of its limit."""
        if not program.host_bytes:
            return
        with LOCK:
            others = [x for x in self._on_host if x is not program]
            room = (program.report.host_limit_bytes or math.inf) - program.host_bytes
            while others and sum(x.host_bytes for x in others) > room:
                others.pop(0).release_host_memory()
            self._on_host = weakref.WeakKeyDictionary(dict.fromkeys([*others, program]))

    def vacate(self, budget: Budget) -> None:
        """Frees what a plan for "auto" is to count as free."""
        with LOCK:
            if budget.limit == "auto":
                self._blocks = []
            if budget.host_limit == "auto":
                self._free_host()

    def release(self) -> None:
        with LOCK:
            self._blocks = []
            self._free_host()
            self.pins = Pins()

    def _free_host(self) -> None:
        for program in list(self._on_host):
            program.release_host_memory()
        self._on_host.clear()


def _spare_bytes(program: Program) -> float:
    report = program.report
    if report.limit_bytes is not None:
        return report.limit_bytes - report.peak_bytes
    return 0 if report.peak_bytes < report.unchunked_bytes else math.inf
