"""Operators that make a tensor from numbers alone."""

from functools import partial

import torch

from autochunk._dialect import graph as g
from autochunk._dialect.graph import Operand, Scalar, Value
from autochunk._lowerings.registry import Result, UnsupportedError, lowers


def _filled(fill: Operand, out: Result, *_: object, **__: object) -> Value:
    return g.broadcast(g.cast(fill, out.dtype), out.shape)


lowers("ones", "ones_like", "new_ones")(partial(_filled, 1))
lowers("zeros", "zeros_like", "new_zeros", "zero")(partial(_filled, 0))
lowers("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "empty_permuted")(
    partial(_filled, 0)
)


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
    if not out.dtype.is_floating_point:
        start, step = int(start), int(step)
    return progression(out, start=start, step=step)


@lowers("linspace")
def integer_linspace(out: Result, start: Operand, end: Operand, count: int, **_: object) -> Value:
    """Unlike their decomposition, PyTorch's kernels truncate the ends first."""
    if not g.is_exact(out.dtype):
        raise UnsupportedError
    real = torch.float64 if out.is_on_cpu else torch.float32
    first, last = (g.cast(g.cast(x, out.dtype), real) for x in (start, end))
    steps, step = g.iota(count), (last - first) / max(count - 1, 1)
    from_first = first + step * g.cast(steps, real)
    from_last = last - step * g.cast(-steps + (count - 1), real)
    return g.apply("select", steps < max(count // 2, 1), from_first, from_last)


@lowers("logspace")
def integer_logspace(
    out: Result, start: Operand, end: Operand, count: int, base: float = 10, **_: object
) -> Value:
    return g.apply("pow", base, integer_linspace(out, start, end, count))
