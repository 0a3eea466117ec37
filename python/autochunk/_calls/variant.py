"""Runs one program on a call's tensors, and makes the model's changes in place."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor

from autochunk._calls.weights import BorrowedWeights, overlapping_spans, share_elements
from autochunk._native.runtime import Program, TensorSpec
from autochunk._native.sides import address_of, storage_address
from autochunk._streaming.weights import StreamedWeights
from autochunk.errors import AutoChunkError


@dataclass
class Variant:
    """The program for one form of call."""

    program: Program
    weights: BorrowedWeights | StreamedWeights
    #: What each of the last outputs is copied to: an input's position, or a weight's key.
    updates: Sequence[int | str]
    #: Whether the program reads only the first of several inputs that are one tensor.
    merges_twins: bool = field(default=False, kw_only=True)
    #: The program's inputs, with the shapes that they have in Python.
    inputs: Sequence[TensorSpec] = field(init=False)
    _apart: list[int] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self.inputs = self.program.inputs

    def run(self, inputs: Sequence[Tensor], held: Sequence[Tensor]) -> Sequence[Tensor]:
        """`held` has a tensor for each of the keys of `weights`."""
        self.check_updates(inputs, held)
        lent = self.weights.lend(held)
        outputs = self.program.run(self.program.readable(inputs, self.inputs), lent.pointers)
        return without_backward(self.apply_updates(inputs, held, outputs), inputs)

    def find(self, source: int | str, inputs: Sequence[Tensor], held: Sequence[Tensor]) -> Tensor:
        return inputs[source] if isinstance(source, int) else held[self.weights.positions[source]]

    def check_updates(self, inputs: Sequence[Tensor], held: Sequence[Tensor]) -> None:
        """Refuses to change a tensor that the program would also read under another name."""
        if not self.updates:
            return
        tensors = [*inputs, *held]
        storages = list(map(storage_address, tensors))
        if len(set(storages)) == len(storages):
            return
        if (addresses := [*map(address_of, tensors), *map(id, tensors)]) == self._apart:
            return
        sources = [*range(len(inputs)), *self.weights.positions]
        names: dict[int, list[int | str]] = {}
        for source, x in zip(sources, tensors, strict=True):
            if not (self.merges_twins and isinstance(source, int) and id(x) in names):
                names.setdefault(id(x), []).append(source)
        changed = {id(self.find(source, inputs, held)) for source in self.updates}
        pairs = (x for x in overlapping_spans(tensors) if changed & set(map(id, x)))
        clashes = [names[id(a)] + names[id(b)] for a, b in pairs if share_elements(a, b)]
        for clash in (*clashes, *(names[x] for x in changed if len(names[x]) > 1)):
            clash.sort(key=lambda source: source not in self.updates)
            first, second = (
                f"input {self.program.inputs[x].name}" if isinstance(x, int) else x
                for x in clash[:2]
            )
            raise AutoChunkError(
                f"the model changes {first} in place, which shares memory with {second}; "
                "give one of them its own with clone()"
            )
        self._apart = addresses

    def apply_updates(
        self, inputs: Sequence[Tensor], held: Sequence[Tensor], outputs: list[Tensor]
    ) -> list[Tensor]:
        """Makes the model's changes in place, and returns the outputs before those."""
        count = len(outputs) - len(self.updates)
        if self.updates:
            targets = [self.find(target, inputs, held).detach() for target in self.updates]
            torch._foreach_copy_(targets, outputs[count:])
        return outputs[:count]


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, outputs: list[Tensor], *__: Tensor) -> tuple[Tensor, ...]:
        return tuple(outputs)

    @staticmethod
    def backward(_: Any, *__: Tensor) -> NoReturn:
        raise AutoChunkError(
            "no gradient passes through a model that is compiled for inference; "
            "use autochunk.compile(..., training=True)"
        )


def without_backward(outputs: list[Tensor], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Makes `backward` fail, where it would otherwise skip `inputs` in silence."""
    if outputs and torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
        tracked: Sequence[Tensor] = _NoBackward.apply(outputs, *inputs)  # type: ignore[no-untyped-call]
        return tracked
    return outputs


def device_of(tensors: Sequence[Any]) -> torch.device | None:
    """As in PyTorch, a CPU tensor of no dimensions can go with tensors on a GPU."""
    devices = {x.device for x in tensors if x.shape or x.device.type != "cpu"}
    if len(devices) > 1:
        raise AutoChunkError(f"the inputs are on several devices: {sorted(map(str, devices))}")
    device = devices.pop() if devices else None
    if device and device.type not in ("cpu", "cuda"):
        raise AutoChunkError(f"the inputs are on {device}; AutoChunk runs on cpu and cuda")
    return device
