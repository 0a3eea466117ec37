"""Operators that make a tensor from numbers alone."""

from functools import partial

import torch

from autochunk import _graph as g
from autochunk._graph import Operand, Scalar, Value
from autochunk._lowerings.registry import Result, lowers


def _filled(fill: Operand, out: Result, *_: object, **__: object) -> Value:
    return g.broadcast(g.cast(fill, out.dtype), out.shape)


lowers("ones", "ones_like", "new_ones")(partial(_filled, 1))
lowers("zeros", "zeros_like", "new_zeros", "zero")(partial(_filled, 0))
lowers("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "empty_permuted")(
    partial(_filled, 0)
)


lowers("_make_dep_token", "_functional_assert_async")(partial(_filled, 0))


@lowers("full", "full_like", "fill", "copy")
def full(out: Result, _: object, fill: Operand, *__: object, **___: object) -> Value:
    return _filled(fill, out)


@lowers("new_full")
def new_full(out: Result, _: Value, __: object, fill: Operand, **___: object) -> Value:
    return _filled(fill, out)


@lowers("scalar_tensor")
def scalar_tensor(out: Result, number: Operand, **_: object) -> Value:
    return _filled(number, out)


@lowers("prims::iota")
def progression(out: Result, *_: int, start: Scalar, step: Scalar, **__: object) -> Value:
    values = g.iota(out.shape[0])
    if isinstance(start, float) or isinstance(step, float):
        values = g.cast(values, torch.float64)
    values = values if step == 1 else values * step
    return values + start if start else values


@lowers("arange")
def arange(out: Result, *bounds: Scalar, **_: object) -> Value:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    return progression(out, start=start, step=step)
