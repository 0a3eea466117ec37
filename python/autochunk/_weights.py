"""Lends a model's own tensors to a program, and notices when they change.

Nothing derived from a weight's values is kept, so a change in place needs no
notice. The rest is checked on every call, in loops that stay out of Python.
"""

from __future__ import annotations

import itertools
import operator
import threading
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch._C._dynamo.guards import TensorGuards

from autochunk._runtime import Pointers, Program, pointers_to
from autochunk.errors import AutoChunkError

#: Where a weight is looked up: a dictionary, and the key in it.
Slot: TypeAlias = tuple[dict[str, Any], str]

#: Held while tracing, which swaps a model's tensors for stand-ins, and while weights move.
TRACING_LOCK = threading.RLock()

_is_training = operator.attrgetter("training")


def find_slot(model: nn.Module, path: str) -> Slot:
    owner_path, _, name = path.rpartition(".")
    owner = model.get_submodule(owner_path)
    for holder in (owner._parameters, owner._buffers, vars(owner)):
        if name in holder:
            return holder, name
    return {name: getattr(owner, name)}, name


class ModelWatch:
    """Tells whether a model would now trace to another graph."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = list(model.modules())
        holders = (
            holder
            for m in self._modules
            for holder in (
                m._modules,
                m._parameters,
                m._buffers,
                m._forward_hooks,
                m._forward_pre_hooks,
            )
        )
        self._filled: list[Mapping[Any, Any]] = []
        self._empty: list[Mapping[Any, Any]] = []
        for holder in holders:
            (self._filled if holder else self._empty).append(holder)
        self._views = [holder.values() for holder in self._filled]
        self._members = self._member_ids()
        self._modes = list(map(_is_training, self._modules))
        self.parameters = list(model.parameters())
        #: Equal for two watches if at most tensors were swapped for others like them.
        self.architecture = _architecture(model)

    def _member_ids(self) -> list[int]:
        return list(map(id, itertools.chain.from_iterable(self._views)))

    def is_training(self) -> bool:
        return any(self._modes)

    def sees_change(self) -> bool:
        return (
            self._member_ids() != self._members
            or any(self._empty)
            or list(map(_is_training, self._modules)) != self._modes
        )


def _architecture(model: nn.Module) -> list[Hashable]:
    modules = model.named_modules(remove_duplicate=False)
    tensors = itertools.chain(
        model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)
    )
    first_names: dict[int, str] = {}  # Tells which weights are tied.
    return [
        *((name, m, m.training, *m._forward_hooks, *m._forward_pre_hooks) for name, m in modules),
        *((name, first_names.setdefault(id(tensor), name)) for name, tensor in tensors),
    ]


class StaleProgramError(Exception):
    """A weight no longer has the shape or type for which the program was compiled."""


class _Loan(NamedTuple):
    guards: TensorGuards
    addresses: list[int]
    pointers: Pointers
    #: The weights that the program cannot read where they lie.
    copied: list[int]

    def holds_for(self, tensors: list[Tensor]) -> bool:
        return self.guards.check(*tensors) and list(map(Tensor.data_ptr, tensors)) == self.addresses


class BorrowedWeights:
    def __init__(self, program: Program, slots: Mapping[str, Slot], model: nn.Module) -> None:
        self.slots = slots
        self._program = program
        self._model = model
        self._holders = [slots[spec.name][0] for spec in program.weights]
        self._keys = [slots[spec.name][1] for spec in program.weights]
        self._loan: _Loan | None = None

    def _tensors(self) -> list[Any]:
        return list(map(dict.get, self._holders, self._keys))

    def lend(self) -> tuple[Pointers, list[Tensor]]:
        """The weights' addresses, and the tensors to keep until the call is on its stream."""
        loan, tensors = self._loan, self._tensors()
        if loan is None or not loan.holds_for(tensors):
            with TRACING_LOCK:
                loan, tensors = self.arrange(), self._tensors()
        for i in loan.copied:
            tensors[i] = self._program.weights[i].copy_of(tensors[i], self._program.device)
        return pointers_to(tensors) if loan.copied else loan.pointers, tensors

    def check_types(self) -> None:
        for spec, x in zip(self._program.weights, self._tensors(), strict=True):
            if not isinstance(x, Tensor) or (x.shape, x.dtype) != (spec.shape, spec.dtype):
                raise StaleProgramError(f"{spec.name} must be {spec.dtype} {list(spec.shape)}")

    def arrange(self) -> _Loan:
        """Gives each weight the strides that the program expects, in place of its old ones."""
        self.check_types()
        device, specs, tensors = self._program.device, self._program.weights, self._tensors()
        for spec, tensor in zip(specs, tensors, strict=True):
            check_device(spec.name, tensor, device)
        overlapping = _overlapping([*tensors, *self._model.parameters(), *self._model.buffers()])
        copied = []
        for i, (spec, tensor) in enumerate(zip(specs, tensors, strict=True)):
            if tensor.device == device and spec.is_laid_out(tensor):
                continue
            if tensor.device != device or id(tensor) in overlapping:
                copied.append(i)
            else:
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data = spec.copy_of(tensor, device)
        guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._loan = _Loan(guards, [x.data_ptr() for x in tensors], pointers_to(tensors), copied)
        return self._loan


def check_device(name: str, weight: Tensor, device: torch.device) -> None:
    """A plain tensor may stay on the CPU, as a model can move it to the GPU as it runs."""
    if weight.device != device and (isinstance(weight, nn.Parameter) or not weight.is_cpu):
        raise AutoChunkError(
            f"the inputs are on {device}, but the weight {name} is on {weight.device}"
        )


def _overlapping(tensors: Iterable[Tensor]) -> set[int]:
    """The ids of tensors that share elements with another, which moving one would untie."""
    spans = set()
    for x in tensors:
        if x.layout == torch.strided and x.numel():
            last = sum(
                (size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)
            )
            spans.add((x.data_ptr(), x.data_ptr() + (last + 1) * x.itemsize, id(x)))
    found = set()
    reach, reacher = 0, 0
    for start, end, identity in sorted(spans):
        if start < reach:
            found |= {identity, reacher}
        if end > reach:
            reach, reacher = end, identity
    return found
