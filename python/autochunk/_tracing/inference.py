"""Finds the types of an operator's results.

PyTorch's fake tensors do that, at up to a millisecond for each operator, which
is most of what a new size costs. So the commonest operators go round
them, and as the blocks of a model repeat, each answer is kept.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses import FakeTensor, FakeTensorMode
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    in_kernel_invocation_manager,
)
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

#: What Python gets when it asks for the value of a stand-in, and what it may raise then.
UNKNOWN_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)
DATA_DEPENDENT = (
    GuardOnDataDependentSymNode,
    DataDependentOutputException,
    DynamicOutputShapeException,
)

_META = torch.device("meta")
#: Whether these give a view, and on which device or with which strides, is up to their arguments.
_CONVERSIONS = ("to", "type_as", "pin_memory", "clone", "_to_copy")
#: The result's type, for each element-wise operator and kind of arguments so far.
_ELEMENTWISE_TYPES: dict[Any, torch.dtype] = {}


def leaves_of(values: Iterable[Any]) -> list[Any]:
    """What is in nested tuples and lists. It takes a tenth of the time of a pytree."""
    leaves = []
    for value in values:
        if isinstance(value, tuple | list):
            leaves += leaves_of(value)
        else:
            leaves.append(value)
    return leaves


def storage_of(x: Tensor) -> Hashable:
    return x.untyped_storage()._cdata if x.layout == torch.strided else id(x)


def written_by(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The tensors, or nodes, that an operator changes in place."""
    given = dict(zip((x.name for x in op._schema.arguments), args, strict=False)) | dict(kwargs)
    written = [given.get(x.name) for x in op._schema.arguments if x.is_write]
    return [x for x in leaves_of(written) if x is not None]


def is_dynamic(value: object) -> bool:
    """Whether a size or a number in it depends on a tensor's values."""
    return any(
        x._has_symbolic_sizes_strides if isinstance(x, Tensor) else isinstance(x, UNKNOWN_NUMBERS)
        for x in leaves_of([value])
    )


def contiguous_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape))]


def _is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    order = sorted(zip(strides, shape, strict=True), reverse=True)
    return [stride for stride, _ in order] == contiguous_strides([size for _, size in order])


def _has_shape(shape: Sequence[int], *tensors: Tensor | None) -> bool:
    return all(x is None or x.shape == tuple(shape) for x in tensors)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Sequence[int] | None:
    fits = weight.ndim == 2 and x.shape[-1:] == weight.shape[1:]
    return (*x.shape[:-1], len(weight)) if fits and _has_shape(weight.shape[:1], bias) else None


def _layer_norm(x: Tensor, shape: Sequence[int], *rest: Any) -> Sequence[int] | None:
    fits = shape and x.shape[-len(shape) :] == tuple(shape)
    return x.shape if fits and _has_shape(shape, *rest[:2]) else None


def _group_norm(x: Tensor, groups: int, *rest: Any) -> Sequence[int] | None:
    fits = x.ndim > 2 and groups > 0 and x.shape[1] % groups == 0 and x.shape[1] > 1
    return x.shape if fits and _has_shape(x.shape[1:2], *rest[:2]) else None


#: The slowest of the common operators. Each gives its result's shape, or None if it is in doubt.
_LAYERS: dict[str, Callable[..., Sequence[int] | None]] = {
    "linear": _linear,
    "layer_norm": _layer_norm,
    "group_norm": _group_norm,
}


class _Unusual(Exception):  # noqa: N818
    pass


def _describe(value: Any) -> Any:
    if isinstance(value, FakeTensor):
        if value.constant is not None or value.layout != torch.strided or value.dtype.is_complex:
            raise _Unusual
        if value._has_symbolic_sizes_strides or value.is_neg():
            raise _Unusual
        return value.shape, value.stride(), value.storage_offset(), value.dtype, value.fake_device
    if isinstance(value, tuple | list):
        return tuple(map(_describe, value))
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        raise _Unusual
    return type(value), value


class _Result(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int
    dtype: torch.dtype
    device: torch.device
    #: The operand that it is a view of, or that it is.
    base: int | None
    is_base: bool


class Inference:
    def __init__(self, mode: FakeTensorMode) -> None:
        self.mode = mode
        self._known: dict[Hashable, Any] = {}

    @property
    def is_in_kernel(self) -> bool:
        return self.mode.in_kernel_invocation

    def make(
        self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            blank = torch.empty_strided(shape, strides, dtype=dtype, device=_META)
            return FakeTensor(self.mode, blank, device)

    def twin(self, x: Tensor) -> Tensor:
        storage = self.make([x.untyped_storage().nbytes() // x.itemsize], [1], x.dtype, x.device)
        return self._view(storage, x.shape, x.stride(), int(x.storage_offset()))

    def alias(self, x: Tensor) -> Tensor:
        return self._view(x, x.shape, x.stride(), int(x.storage_offset()))

    def _view(self, x: Any, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
        with in_kernel_invocation_manager(self.mode), torch._C.DisableTorchFunction():
            blank = torch.empty(0, dtype=x.dtype, device=_META)
            blank.set_(x.untyped_storage(), offset, shape, strides)
        return FakeTensor(self.mode, blank, x.fake_device)

    def run(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        try:
            key = op, _describe(args), tuple(kwargs), _describe(tuple(kwargs.values()))
            known = self._known.get(key)
        except (_Unusual, TypeError):
            return op(*args, **kwargs)
        operands = [x for x in leaves_of((*args, *kwargs.values())) if isinstance(x, Tensor)]
        if known is not None:
            return self._build(known, operands)
        result = self._run_quickly(op, args, kwargs, operands) if operands else None
        result = op(*args, **kwargs) if result is None else result
        storages = list(map(storage_of, operands))
        if torch.Tag.inplace_view not in op.tags and len(set(storages)) == len(storages):
            try:
                self._known[key] = self._note(result, operands, storages)
            except _Unusual:
                self._known[key] = None
        return result

    def _run_quickly(
        self, op: OpOverload, args: Any, kwargs: Mapping[str, Any], operands: Sequence[Any]
    ) -> Any:
        first, name = operands[0], op._opname
        device = first.fake_device
        if op._schema.is_mutable or name in _CONVERSIONS:
            return None
        if any(x.fake_device != device for x in operands):
            return None
        if op.is_view:
            with in_kernel_invocation_manager(self.mode):
                result = op(*args, **kwargs)
            views = [
                x if isinstance(x, FakeTensor) else FakeTensor(self.mode, x, device)
                for x in leaves_of([result])
            ]
            return views[0] if isinstance(result, Tensor) else type(result)(views)
        if torch.Tag.pointwise in op.tags:
            return self._run_elementwise(op, args, kwargs, operands)
        if (
            name in _LAYERS
            and first.is_contiguous()
            and all(x.dtype == first.dtype for x in operands)
        ):
            shape = _LAYERS[name](*args) if first.is_floating_point() and first.numel() else None
            return shape and self.make(shape, contiguous_strides(shape), first.dtype, device)
        return None

    def _run_elementwise(
        self, op: OpOverload, args: Any, kwargs: Mapping[str, Any], operands: Sequence[Any]
    ) -> Any:
        layouts = {(x.shape, x.stride()) for x in operands if x.ndim}
        if len(layouts) != 1 or not _is_dense(*(layout := layouts.pop())):
            return None
        kinds = (
            (x.dtype, x.ndim > 0) if isinstance(x, Tensor) else x if isinstance(x, str) else type(x)
            for x in leaves_of((*args, *kwargs.values()))
        )
        device = operands[0].fake_device
        key = op, device.type, torch.get_default_dtype(), *kwargs, *kinds
        if dtype := _ELEMENTWISE_TYPES.get(key):
            return self.make(*layout, dtype, device)
        result = op(*args, **kwargs)
        if isinstance(result, Tensor) and storage_of(result) not in map(storage_of, operands):
            _ELEMENTWISE_TYPES[key] = result.dtype
        return result

    def _note(self, result: Any, operands: Sequence[Tensor], storages: list[Hashable]) -> Any:
        if type(result) in (tuple, list):
            return type(result)(self._note(x, operands, storages) for x in result)
        if not isinstance(result, FakeTensor):
            raise _Unusual
        shape, strides, offset, dtype, device = _describe(result)
        storage = storage_of(result)
        if storage not in storages:
            storages.append(storage)
            if offset:
                raise _Unusual
            return _Result(shape, strides, offset, dtype, device, None, False)
        base = storages.index(storage)
        if base >= len(operands) or result.dtype != operands[base].dtype:
            raise _Unusual
        return _Result(shape, strides, offset, dtype, device, base, result is operands[base])

    def _build(self, known: Any, operands: Sequence[Tensor]) -> Any:
        if type(known) is not _Result:
            return type(known)(self._build(x, operands) for x in known)
        shape, strides, offset, dtype, device, base, is_base = known
        if base is None:
            return self.make(shape, strides, dtype, device)
        return operands[base] if is_base else self._view(operands[base], shape, strides, offset)
