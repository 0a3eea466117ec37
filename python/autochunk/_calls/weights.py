"""Lends a model's own tensors to a program.

Nothing derived from a weight's values is kept, so a change in place needs no
notice. The rest is checked on every call, in loops that stay out of Python.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch._C._dynamo.guards import TensorGuards

from autochunk._native.runtime import Lent, Pointers, Program, pointers_to
from autochunk._native.sides import address_of
from autochunk._state.sandbox import TRACING_LOCK
from autochunk._state.snapshot import is_wrapper
from autochunk.errors import AutoChunkError


class _Loan(NamedTuple):
    guards: TensorGuards
    addresses: list[int]
    pointers: Pointers
    #: The weights that the program cannot read where they lie.
    copied: list[int]


class BorrowedWeights:
    def __init__(
        self,
        program: Program,
        keys: Sequence[str],
        owner: nn.Module | None = None,
        pinned: Collection[object] = (),
    ) -> None:
        """`keys` names the tensors that each call brings. Those in `pinned` are never moved."""
        self.positions = {key: i for i, key in enumerate(keys)}
        self._program = program
        self._owner = owner
        self._pinned = pinned
        self._order = [self.positions[spec.name] for spec in program.weights]
        self._loan: _Loan | None = None

    def lend(self, held: Sequence[Tensor]) -> Lent:
        """If their strides may have changed since the last call, `forget` must come first."""
        loan, tensors = self._loan, list(map(held.__getitem__, self._order))
        if loan is None:
            loan = self.arrange(held)
        elif (addresses := list(map(Tensor.data_ptr, tensors))) != loan.addresses:
            shifts = map(operator.sub, addresses, loan.addresses)
            is_alike = loan.guards.check(*tensors) and not any(shift % 16 for shift in shifts)
            moved = loan._replace(addresses=addresses, pointers=pointers_to(tensors))
            loan = self._loan = moved if is_alike else self.arrange(held)
        for i in loan.copied:
            tensors[i] = self._program.weights[i].copy_of(tensors[i], self._program.device)
        return Lent(pointers_to(tensors) if loan.copied else loan.pointers, tensors)

    def lend_again(self, tensors: Sequence[Tensor]) -> Lent:
        """Takes the tensors of an earlier `Lent`."""
        readable = self._program.readable(tensors, self._program.weights)
        return Lent(pointers_to(readable), readable)

    def forget(self) -> None:
        self._loan = None

    def arrange(self, held: Sequence[Tensor]) -> _Loan:
        """Gives each weight the strides that the program expects, in place of its old ones."""
        device, specs = self._program.device, self._program.weights
        tensors = list(map(held.__getitem__, self._order))
        with TRACING_LOCK:
            misfits = [
                i
                for i, (spec, x) in enumerate(zip(specs, tensors, strict=True))
                if x.device != device or not spec.is_laid_out(x)
            ]
            owned = (
                [*self._owner.parameters(), *self._owner.buffers()]
                if misfits and self._owner
                else []
            )
            tied = (
                {id(x) for pair in overlapping_spans([*held, *owned]) for x in pair}
                if misfits
                else ()
            )
            copied = []
            for i in misfits:
                x = tensors[i]
                is_view = x._is_view() and not isinstance(x, nn.Parameter)
                if x.device != device or is_view or id(x) in tied or specs[i].name in self._pinned:
                    copied.append(i)
                else:
                    with torch.inference_mode(x.is_inference()):
                        copy = specs[i].copy_of(x, device)
                        x.data = copy if copy.dtype == x.dtype else copy.view(x.dtype)
        guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._loan = _Loan(guards, [x.data_ptr() for x in tensors], pointers_to(tensors), copied)
        return self._loan


def check_device(name: str, weight: Tensor, device: torch.device) -> None:
    """A plain tensor may stay on the CPU, as a model can move it to the GPU as it runs."""
    if weight.device != device and (isinstance(weight, nn.Parameter) or not weight.is_cpu):
        raise AutoChunkError(
            f"the inputs are on {device}, but the weight {name} is on {weight.device}"
        )


def overlapping_spans(tensors: Iterable[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """The pairs of tensors of which one begins before the other ends."""
    spans = []
    for x in {id(x): x for x in tensors}.values():
        if x.layout == torch.strided and x.numel() and not (x.is_meta or is_wrapper(x)):
            last = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
            spans.append((address_of(x), address_of(x) + (last + 1) * x.itemsize, x))
    pairs: list[tuple[Tensor, Tensor]] = []
    unfinished: list[tuple[int, Tensor]] = []
    for start, end, x in sorted(spans, key=lambda span: span[0]):
        unfinished = [entry for entry in unfinished if entry[0] > start]
        pairs += [(other, x) for _, other in unfinished]
        unfinished.append((end, x))
    return pairs


class _Addresses:
    """Shows NumPy where a tensor's elements lie. They are never read."""

    def __init__(self, x: Tensor) -> None:
        self.__array_interface__ = {
            "version": 3,
            "shape": tuple(x.shape),
            "strides": tuple(step * x.itemsize for step in x.stride()),
            "typestr": f"|V{x.itemsize}",
            "data": (address_of(x), True),
        }


def share_elements(a: Tensor, b: Tensor) -> bool:
    return bool(np.shares_memory(np.asarray(_Addresses(a)), np.asarray(_Addresses(b))))
