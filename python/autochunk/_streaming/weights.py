"""Lends a program weights that lie on the host, and the copies of them that its plan keeps."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Collection, Sequence

import numpy as np
from torch import Tensor

from autochunk._native.runtime import Lent, Program, TensorSpec
from autochunk._native.sides import storage_address
from autochunk._streaming import experts
from autochunk._streaming.pinning import Pins
from autochunk._streaming.residence import LOCK, Contents, Residence
from autochunk._streaming.watcher import Watcher
from autochunk.errors import AutoChunkError


class StreamedWeights:
    """It is used as `BorrowedWeights` is."""

    def __init__(
        self,
        program: Program,
        specs: Sequence[TensorSpec],
        keys: Sequence[str],
        residence: Residence,
        owner: object,
        transient: Collection[str] = (),
        in_place: Collection[str] = (),
    ) -> None:
        """`keys` names the tensors that each call brings, and `owner` the model that has them.

        Those in `transient` are made anew too often to be worth pinning. Those `in_place` are
        on the host, although the program takes them to be on the device.
        """
        self.positions = {key: i for i, key in enumerate(keys)}
        self._program = program
        self._specs = specs
        self._residence = residence
        self._order = [self.positions[spec.name] for spec in specs]
        self._transient = set(transient)
        self._in_place = [i for i, spec in enumerate(specs) if spec.name in in_place]
        program.uses_host |= bool(in_place)
        self._item_bytes = np.array([spec.dtype.itemsize for spec in specs], np.int64)
        self._contents = Contents(owner, ())
        #: Where each weight lay when it was last looked at, and the pins that it was given to.
        self._addresses: np.ndarray | None = None
        self._pins: Callable[[], Pins | None] = lambda: None
        #: The weights that the program cannot read where they lie. Those that it wants on the
        #: device are kept there, and the others are packed for each call.
        self._is_elsewhere = np.zeros(len(specs), bool)
        self._is_on_host = np.array([spec.is_on_host for spec in specs], bool)
        self._kept: list[int] = []
        self._packed: list[int] = []

    def lend(self, held: Sequence[Tensor]) -> Lent:
        """If their strides may have changed since the last call, `forget` must come first."""
        return self.lend_again(list(map(held.__getitem__, self._order)))

    def lend_again(self, tensors: Sequence[Tensor]) -> Lent:
        """Takes the tensors of an earlier `Lent`."""
        tensors = list(tensors)
        with LOCK:
            addresses = self._follow(tensors).copy()
            pins = self._residence.pins
            if block := self._residence.admit(self._program, self._contents):
                block.refresh(self._contents, list(map(tensors.__getitem__, self._kept)))
                addresses[self._kept] = block.addresses
            packed = self._packed
        copies = [self._specs[i].copy_of(tensors[i], self._program.device) for i in packed]
        addresses[packed] = list(map(Tensor.data_ptr, copies))
        pointers = (ctypes.c_void_p * len(tensors)).from_buffer_copy(addresses.data)
        return Lent(pointers, tensors, (block, pins, copies))

    def forget(self) -> None:
        with LOCK:
            self._addresses = None

    def arrange(self, held: Sequence[Tensor]) -> None:
        self.lend(held)

    def _find(self, tensors: Sequence[Tensor]) -> np.ndarray:
        """`address_of` for each, in loops that stay out of Python."""
        starts = np.fromiter(map(storage_address, tensors), np.int64)
        offsets = np.fromiter(map(Tensor.storage_offset, tensors), np.int64)
        return starts + offsets * self._item_bytes

    def _follow(self, tensors: Sequence[Tensor]) -> np.ndarray:
        """Looks again at the weights that have moved, and returns the addresses of all."""
        addresses, pins = self._find(tensors), self._residence.pins
        if self._addresses is None or self._pins() is not pins:
            moved = np.arange(len(tensors))
        elif not len(moved := np.flatnonzero(addresses != self._addresses)):
            return addresses
        watcher = Watcher()
        for i in sorted({*moved.tolist()} - {*self._in_place}):
            spec, x = self._specs[i], tensors[i]
            self._is_elsewhere[i] = not self._program.can_read(spec, x)
            if self._is_elsewhere[i] and not spec.is_on_host:
                watcher.adopt(x)
        lasting = (i for i in moved.tolist() if self._specs[i].name not in self._transient)
        pins.add(map(tensors.__getitem__, lasting), self._program.device)
        for i in self._in_place:
            if not experts.is_readable(tensors[i], pins):
                name = self._specs[i].name
                raise AutoChunkError(f"{name} can no longer be pinned; compile the model again")
        self._packed = np.flatnonzero(self._is_elsewhere & self._is_on_host).tolist()
        if not self._is_on_host[moved].all():
            self._kept = np.flatnonzero(self._is_elsewhere & ~self._is_on_host).tolist()
            self._contents = Contents(self._contents.owner, [self._specs[i] for i in self._kept])
        self._addresses, self._pins = self._find(tensors), weakref.ref(pins)
        return self._addresses
