"""Reductions, scans and sorts."""

import math
from collections.abc import Sequence
from functools import partial
from typing import TypeAlias

import torch

from autochunk import _graph as g
from autochunk._graph import Value
from autochunk._lowerings.indexing import gather
from autochunk._lowerings.registry import Result, lowers

Dims: TypeAlias = int | Sequence[int] | None

_OF_NOTHING = {"sum": 0, "mean": math.nan, "product": 1, "max": 0, "min": 1}


def _dims(x: Value, dims: Dims) -> list[int]:
    """No dimensions stand for all of them."""
    dims = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return [d % x.rank for d in dims] if x.rank else []


def _reduce(
    reducer: str, out: Result, x: Value, dims: Dims = None, *_: object, **__: object
) -> Value:
    if not all(x.shape):
        return g.splat(_OF_NOTHING[reducer], out.dtype, out.shape)
    return g.reduce(reducer, g.cast(x, out.dtype), _dims(x, dims))


def _test(reducer: str, out: Result, x: Value, dims: Dims = None, *_: object) -> Value:
    x = g.cast(x, torch.bool)
    return x if dims == [] else _reduce(reducer, Result(out.shape, torch.bool), x, dims)


def _position(reducer: str, _: Result, x: Value, dim: int | None = None, *__: object) -> Value:
    if dim is None or not x.rank:
        x, dim = g.reshape(x, [math.prod(x.shape)]), 0
    x = g.cast(x, torch.uint8) if x.dtype == torch.bool else x
    return g.reduce(f"arg{reducer}", x, _dims(x, dim))


def _extreme(reducer: str, out: Result, x: Value, dim: int, *_: object) -> tuple[Value, Value]:
    return _reduce(reducer, out, x, dim), _position(reducer, out, x, dim)


def _scan(combiner: str, out: Result, x: Value, dim: int, **_: object) -> Value:
    return g.scan(combiner, g.cast(x, out.dtype), dim % x.rank) if x.rank else x


def _running_extreme(combiner: str, out: Result, x: Value, dim: int) -> tuple[Value, Value]:
    x = g.with_rank(x, 1)
    dim %= x.rank
    values = _scan(combiner, out, x, dim)
    is_new = g.apply("or", g.apply("eq", x, values), g.apply("ne", x, x))
    return values, g.scan(
        "max", g.apply("select", is_new, g.iota(x.shape[dim], dim, x.rank), 0), dim
    )


lowers("sum", "prims::sum")(partial(_reduce, "sum"))
lowers("mean")(partial(_reduce, "mean"))
lowers("prod", "prims::prod")(partial(_reduce, "product"))
lowers("any")(partial(_test, "max"))
lowers("all")(partial(_test, "min"))
lowers("cumsum")(partial(_scan, "sum"))
lowers("cumprod")(partial(_scan, "product"))
for _name in ("max", "min"):
    lowers(f"a{_name}", f"prims::a{_name}", f"{_name}.default")(partial(_reduce, _name))
    lowers(f"arg{_name}")(partial(_position, _name))
    lowers(f"{_name}.dim")(partial(_extreme, _name))
    lowers(f"cum{_name}")(partial(_running_extreme, _name))


@lowers("var_mean.correction")
def var_mean(
    _: Result | None, x: Value, dims: Dims = None, correction: float | None = None, **__: object
) -> tuple[Value, Value]:
    x, dims = g.widen(x), _dims(x, dims)
    mean = g.reduce("mean", x, dims)
    deviation = x - mean
    degrees = math.prod(x.shape[d] for d in dims) - (1 if correction is None else correction)
    return g.reduce("sum", deviation * deviation, dims) / max(degrees, 0), mean


@lowers("var.correction", "prims::var")
def var(
    out: Result, x: Value, dims: Dims = None, correction: float | None = None, **_: object
) -> Value:
    return var_mean(out, x, dims, correction)[0]


@lowers("sort")
def sort(
    _: Result, x: Value, dim: int = -1, descending: bool = False, **__: object
) -> tuple[Value, Value]:
    x = g.with_rank(x, 1)
    positions = g.argsort(x, dim % x.rank, descending=descending)
    return gather(None, x, dim, positions), positions


@lowers("topk")
def topk(
    out: Result, x: Value, count: int, dim: int = -1, largest: bool = True, *_: object
) -> tuple[Value, Value]:
    positions = sort(out, x, dim, largest)[1]
    positions = g.narrow(positions, dim % positions.rank, 0, count)
    return gather(None, x, dim, positions), positions
