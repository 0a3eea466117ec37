"""Convolution and pooling."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias

import torch

from autochunk._dialect import graph as g
from autochunk._dialect.graph import Value
from autochunk._lowerings.indexing import gather, take
from autochunk._lowerings.registry import Result, UnsupportedError, lowers, per_dim

Sizes: TypeAlias = int | Sequence[int]


@lowers("convolution", "_convolution")
def convolution(
    out: Result,
    x: Value,
    kernel: Value,
    bias: Value | None,
    strides: Sizes,
    padding: Sizes | str,
    dilations: Sizes,
    transposed: bool = False,
    *_: object,
) -> Value:
    if g.is_exact(out.dtype):
        raise UnsupportedError("it convolves integers")
    rank = kernel.rank - 2
    x, kernel = (
        g.move_dim(g.cast(g.with_rank(v, rank + 2), out.dtype), 1, -1) for v in (x, kernel)
    )
    strides, dilations = per_dim(strides, rank), per_dim(dilations, rank)
    shape = (x.shape[0], *out.shape[-rank:], out.shape[-rank - 1])
    if padding == "same":
        totals = [d * (size - 1) for d, size in zip(dilations, kernel.shape[1:-1], strict=True)]
        low, high = [n // 2 for n in totals], [n - n // 2 for n in totals]
    else:
        low = high = per_dim(0 if isinstance(padding, str) else padding, rank)
    if transposed:
        result = g.conv_transpose(x, kernel, shape, strides=strides, dilations=dilations, low=low)
    else:
        result = g.conv(x, kernel, shape, strides=strides, dilations=dilations, low=low, high=high)
    return g.move_dim(result + g.cast(bias, out.dtype) if bias else result, -1, 1)


@lowers("conv1d", "conv2d", "conv3d")
def conv(
    out: Result,
    x: Value,
    kernel: Value,
    bias: Value | None = None,
    strides: Sizes = 1,
    padding: Sizes | str = 0,
    dilations: Sizes = 1,
    *_: object,
) -> Value:
    return convolution(out, x, kernel, bias, strides, padding, dilations)


def _max_pool_with_indices(
    rank: int,
    out: Result,
    x: Value,
    window: Sizes,
    strides: Sizes = (),
    padding: Sizes = 0,
    dilations: Sizes = 1,
    *_: object,
) -> tuple[Value, Value]:
    geometry = [per_dim(sizes, rank) for sizes in (window, strides or window, dilations, padding)]
    taps = g.pool("argmax", x, out.shape, *geometry)
    # PyTorch numbers the winner within the whole image, and not within its window.
    index = g.splat(0, torch.int64)
    for i, (size, stride, dilation, low) in enumerate(zip(*geometry, strict=True)):
        dim = x.rank - rank + i
        tap = taps // math.prod(geometry[0][i + 1 :]) % size
        position = g.iota(out.shape[dim], dim, x.rank) * stride - low + tap * dilation
        index = index * x.shape[dim] + position
    return g.pool("max", x, out.shape, *geometry), index


def _max_pool(*arguments: Any) -> Value:
    return _max_pool_with_indices(*arguments)[0]


def _avg_pool(
    rank: int,
    out: Result,
    x: Value,
    window: Sizes,
    strides: Sizes = (),
    padding: Sizes = 0,
    _: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Value:
    window, strides, padding = (per_dim(s, rank) for s in (window, strides or window, padding))
    total = g.pool("sum", g.widen(x), out.shape, window, strides, [1] * rank, padding)
    return total / (divisor or count_taps(x, out.shape, window, strides, padding, count_padding))


def count_taps(
    x: Value,
    pooled: g.Shape,
    window: Sequence[int],
    strides: Sequence[int],
    padding: Sequence[int],
    count_padding: bool,
) -> g.Operand:
    """What an average pool divides each window by."""
    whole_windows = 1
    counts = []
    for dim, size, stride, low in zip(
        range(x.rank - len(window), x.rank), window, strides, padding, strict=True
    ):
        first, end = (-low, x.shape[dim] + low) if count_padding else (0, x.shape[dim])
        if first == -low and (pooled[dim] - 1) * stride - low + size <= end:
            whole_windows *= size
        else:
            starts = g.iota(pooled[dim], dim, x.rank) * stride - low
            counts.append(g.apply("min", starts + size, end) - g.apply("max", starts, first))
    count: g.Operand = whole_windows
    for factor in counts:
        count = g.cast(factor, g.compute_type(x.dtype)) * count
    return count


def _adaptive_taps(size: int, count: int) -> tuple[Value, Value]:
    """[count, tap] positions, with a window's last one repeated, and each window's length."""
    longest = max(-(-(i + 1) * size // count) - i * size // count for i in range(count))
    windows = g.iota(count, 0, 2)
    starts, ends = windows * size // count, ((windows + 1) * size + (count - 1)) // count
    return g.apply("min", starts + g.iota(longest, 1, 2), ends - 1), ends - starts


def adaptive_avg_pool(rank: int, out: Result, x: Value, *_: object) -> Value:
    dims = range(x.rank - rank, x.rank)
    if all(out.shape[d] == 1 for d in dims):
        return g.reduce("mean", x, dims)
    if out.shape == x.shape:
        return x
    if all(x.shape[d] % out.shape[d] == 0 for d in dims):
        return _avg_pool(rank, out, x, [x.shape[d] // out.shape[d] for d in dims])
    x = g.widen(x)
    for dim in dims:
        taps, lengths = _adaptive_taps(x.shape[dim], out.shape[dim])
        trailing = (1,) * (x.rank - dim - 1)
        inside = g.reshape(g.iota(taps.shape[1], 1, 2) < lengths, taps.shape + trailing)
        total = g.reduce("sum", g.apply("select", inside, take(x, dim, taps), 0), [dim + 1])
        mean = total / g.reshape(g.cast(lengths, x.dtype), lengths.shape + trailing)
        x = g.reshape(mean, g.resized(x.shape, dim, out.shape[dim]))
    return x


def _adaptive_max_pool(rank: int, out: Result, x: Value, _: object) -> tuple[Value, Value]:
    image = x.shape[-rank:]
    index = g.broadcast(g.reshape(g.iota(math.prod(image)), image), x.shape)
    for dim in reversed(range(x.rank - rank, x.rank)):
        taps = _adaptive_taps(x.shape[dim], out.shape[dim])[0]
        windows, shape = take(x, dim, taps), g.resized(x.shape, dim, out.shape[dim])
        winner = g.reduce("argmax", windows, [dim + 1])
        index = g.reshape(gather(None, take(index, dim, taps), dim + 1, winner), shape)
        x = g.reshape(g.reduce("max", windows, [dim + 1]), shape)
    return x, index


for _n in (1, 2, 3):
    lowers(f"max_pool{_n}d")(partial(_max_pool, _n))
    lowers(f"max_pool{_n}d_with_indices")(partial(_max_pool_with_indices, _n))
    lowers(f"avg_pool{_n}d")(partial(_avg_pool, _n))
    lowers(f"adaptive_avg_pool{_n}d")(partial(adaptive_avg_pool, _n))
    lowers(f"adaptive_max_pool{_n}d")(partial(_adaptive_max_pool, _n))
for _n in (2, 3):
    lowers(f"_adaptive_avg_pool{_n}d")(partial(adaptive_avg_pool, _n))
