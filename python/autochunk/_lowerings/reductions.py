"""Reductions, scans and sorts."""

import math
from collections.abc import Sequence
from functools import partial
from typing import TypeAlias

import torch

from autochunk._dialect import complex_numbers as c
from autochunk._dialect import graph as g
from autochunk._dialect.graph import Value
from autochunk._lowerings.indexing import gather, take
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
lowers("logcumsumexp", "_logcumsumexp")(partial(_scan, "logaddexp"))
for _name in ("max", "min"):
    lowers(f"a{_name}", f"prims::a{_name}", f"{_name}.default")(partial(_reduce, _name))
    lowers(f"arg{_name}")(partial(_position, _name))
    lowers(f"{_name}.dim")(partial(_extreme, _name))
    lowers(f"cum{_name}")(partial(_running_extreme, _name))


@lowers("var_mean.correction")
def var_mean(
    _: Result | None, x: Value, dims: Dims = None, correction: float | None = None, **__: object
) -> tuple[Value, Value]:
    if x.dtype.is_complex:
        real, imag = (var_mean(None, part, dims, correction) for part in c.parts(x))
        return real[0] + imag[0], c.pair(real[1], imag[1])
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


@lowers("kthvalue")
def kthvalue(out: Result, x: Value, k: int, dim: int = -1, *_: object) -> list[Value]:
    return [g.narrow(part, dim % part.rank, k - 1, 1) for part in sort(out, x, dim)]


@lowers("median")
def median(out: Result, x: Value, dim: int | None = None, *_: object) -> list[Value]:
    if dim is None or not x.rank:
        x, dim = g.reshape(x, [math.prod(x.shape)]), 0
    middle = kthvalue(out, x, (x.shape[dim] + 1) // 2, dim)
    last = kthvalue(out, x, x.shape[dim], dim)
    has_nan = g.apply("ne", last[0], last[0])
    return [g.apply("select", has_nan, *choices) for choices in zip(last, middle, strict=True)]


@lowers("nanmedian")
def nanmedian(out: Result, x: Value, dim: int | None = None, *_: object) -> list[Value]:
    if dim is None or not x.rank:
        x, dim = g.reshape(x, [math.prod(x.shape)]), 0
    numbers = g.reduce("sum", g.cast(g.apply("eq", x, x), torch.int64), [dim % x.rank])
    middle = g.apply("min", g.apply("max", numbers - 1, 0) // 2, x.shape[dim] - 1)
    return [gather(None, part, dim, middle) for part in sort(out, x, dim)]


@lowers("mode")
def mode(out: Result, x: Value, dim: int = -1, *_: object) -> list[Value]:
    """The end of the first of the longest runs in the sorted values."""
    values, positions = sort(out, x, dim)
    dim %= values.rank
    steps = g.iota(values.shape[dim], dim, values.rank)
    previous = take(values, dim, g.apply("max", g.iota(values.shape[dim]) - 1, 0))
    starts = g.scan("max", g.apply("select", g.apply("ne", values, previous), steps, 0), dim)
    end = g.reduce("argmax", steps - starts, [dim])
    return [gather(None, part, dim, end) for part in (values, positions)]


@lowers("histc")
def histc(out: Result, x: Value, bins: int = 100, low: float = 0, high: float = 0) -> Value:
    counts, size = g.splat(0, torch.int64, out.shape), math.prod(x.shape)
    if not size:
        return counts
    x = g.reshape(g.widen(x), [size])
    least, most = g.splat(low, x.dtype), g.splat(high, x.dtype)
    if low == high:
        least, most = g.reduce("min", x, [0]), g.reduce("max", x, [0])
        margin = g.cast(g.apply("eq", least, most), x.dtype)
        least, most = least - margin, most + margin
    bin_ = g.apply("min", g.cast((x - least) * bins / (most - least), torch.int64), bins - 1)
    bin_ = g.apply("select", (x >= least) & (most >= x), bin_, bins)
    return g.scatter("sum", counts, bin_, g.splat(1, torch.int64, x.shape), 0)


@lowers("repeat_interleave.Tensor")
def repeat_interleave(out: Result, repeats: Value, **_: object) -> Value:
    """Counts the runs that have ended before each element."""
    ends = g.scan("sum", g.cast(repeats, torch.int64), 0)
    zeros, ones = g.splat(0, torch.int64, out.shape), g.splat(1, torch.int64, ends.shape)
    return g.scan("sum", g.scatter("sum", zeros, ends, ones, 0), 0)


@lowers("searchsorted.Tensor")
def searchsorted(
    _: Result,
    edges: Value,
    x: Value,
    right: bool = False,
    side: str | None = None,
    **__: object,
) -> Value:
    """Counts the edges before each element, for which their order does not matter."""
    dtype = torch.promote_types(edges.dtype, x.dtype)
    edges = g.reshape(g.cast(edges, dtype), (*edges.shape[:-1], 1, edges.shape[-1]))
    x = g.reshape(g.cast(x, dtype), (*x.shape, 1))
    is_after = g.apply("gt" if right or side == "right" else "ge", edges, x)
    return g.reduce("sum", g.cast(g.apply("not", is_after), torch.int64), [is_after.rank - 1])


@lowers("bucketize.Tensor")
def bucketize(out: Result, x: Value, edges: Value, right: bool = False, **_: object) -> Value:
    return searchsorted(out, edges, x, right)


@lowers("_cdist_forward")
def cdist(_: Result, x: Value, y: Value, power: float, *__: object) -> Value:
    rows = g.reshape(g.widen(x), (*x.shape[:-1], 1, x.shape[-1]))
    columns = g.reshape(g.widen(y), (*y.shape[:-2], 1, *y.shape[-2:]))
    return _length(rows - columns, power)


@lowers("_pdist_forward")
def pdist(_: Result, x: Value, power: float = 2) -> Value:
    # Pair k, counted from the end, joins the row that has n rows after it to one of those.
    last = x.shape[0] - 1
    count = last * (last + 1) // 2
    k = -g.iota(count) + (count - 1)
    n = g.cast((g.apply("sqrt", g.cast(k, torch.float64) * 8 + 1) + 1) / 2, torch.int64)
    first, second = -n + last, n * (n - 1) // 2 - k + last
    return _length(g.widen(take(x, 0, first)) - g.widen(take(x, 0, second)), power)


def _length(vectors: Value, power: float) -> Value:
    """The p-norm along the last dimension."""
    sizes, last = g.apply("abs", vectors), [vectors.rank - 1]
    if power == math.inf:
        return g.reduce("max", sizes, last)
    if power == 0:
        return g.reduce("sum", g.apply("sign", sizes), last)
    if power == 2:
        return g.apply("sqrt", g.reduce("sum", sizes * sizes, last))
    return g.apply("pow", g.reduce("sum", g.apply("pow", sizes, power), last), 1 / power)
