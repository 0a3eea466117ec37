"""The backward operators for which PyTorch has no decomposition, or only one that scatters."""

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from functools import partial, reduce

import torch

from autochunk._dialect import graph as g
from autochunk._dialect.graph import Value
from autochunk._lowerings.registry import Result, UnsupportedError, lowers, per_dim
from autochunk._lowerings.resampling import transpose_of
from autochunk._lowerings.windows import Sizes, adaptive_avg_pool, count_taps


def _filter_gradient(
    x: Value, gradient: Value, shape: g.Shape, low: Sequence[int], **geometry: Sequence[int]
) -> Value:
    if not all(x.shape) or not all(gradient.shape):
        return g.splat(0, x.dtype, shape)
    spans = [(n - 1) * step for n, step in zip(shape[1:-1], geometry["dilations"], strict=True)]
    if any(amount > span for amount, span in zip(low, spans, strict=True)):
        # The op wants an element of its input in every window.
        x, low = g.pad(x, "constant", [0, *low, 0], [0, *low, 0]), [0] * len(low)
    return g.filter_gradient(x, gradient, shape, **geometry, low=low)


@lowers("convolution_backward")
def convolution_backward(
    _: Result,
    gradient: Value,
    x: Value,
    kernel: Value,
    __: object,
    strides: Sizes,
    padding: Sizes,
    dilations: Sizes,
    transposed: bool,
    *___: object,
) -> tuple[Value, Value, Value]:
    """A transposed convolution is the gradient of a plain one, and so the roles swap."""
    rank = kernel.rank - 2
    gradient, x, kernel = (g.move_dim(v, 1, -1) for v in (gradient, x, kernel))
    geometry = {"strides": per_dim(strides, rank), "dilations": per_dim(dilations, rank)}
    low = per_dim(padding, rank)
    if transposed:
        # Output padding as large as the stride gives windows beyond the input's.
        sizes = zip(gradient.shape[1:], kernel.shape[1:], low, *geometry.values(), strict=False)
        windows = [(n + 2 * p - (k - 1) * d - 1) // s + 1 for n, k, p, s, d in sizes]
        shape = (x.shape[0], *windows, x.shape[-1])
        of_input = g.conv(gradient, kernel, shape, **geometry, low=low, high=low)
        of_input = g.strided_slice(of_input, [0] * x.rank, [1] * x.rank, x.shape)
        of_kernel = _filter_gradient(gradient, x, kernel.shape, low, **geometry)
    else:
        of_input = g.conv_transpose(gradient, kernel, x.shape, **geometry, low=low)
        of_kernel = _filter_gradient(x, gradient, kernel.shape, low, **geometry)
    of_bias = g.reduce("sum", gradient, range(rank + 1))
    return g.move_dim(of_input, -1, 1), g.move_dim(of_kernel, -1, 1), of_bias


@lowers("unfold_backward")
def overlap_add(out: Result, frames: Value, _: object, dim: int, size: int, step: int) -> Value:
    """Each run of `step` elements sums one piece of each of the frames that cover it."""
    if not out.rank or not size:
        raise UnsupportedError
    dim %= out.rank
    before, count, after = out.shape[:dim], frames.shape[dim], out.shape[dim + 1 :]
    pieces, zeros = -(-size // step), (0,) * frames.rank
    frames = g.pad(frames, "constant", zeros, (*zeros[1:], pieces * step - size))
    frames = g.reshape(g.move_dim(frames, -1, dim + 1), (*before, count, pieces, step, *after))
    rank, runs = frames.rank, max(-(-out.shape[dim] // step), count + pieces - 1)
    low, high = (g.resized((0,) * rank, dim, n) for n in (pieces - 1, runs - count))
    sources = g.iota(runs, dim, rank) - g.iota(pieces, dim + 1, rank) + (pieces - 1)
    shifted = g.gather(
        g.pad(frames, "constant", low, high),
        [sources],
        g.resized(range(rank), dim, -1),
        g.resized(frames.shape, dim, runs),
    )
    signal = g.reshape(g.reduce("sum", shifted, [dim + 1]), (*before, runs * step, *after))
    return g.narrow(signal, dim, 0, out.shape[dim])


@lowers("col2im")
def fold(out: Result, columns: Value, _: object, *geometry: Sizes) -> Value:
    """Adds up the patches along their rows, and then along their columns."""
    window, dilations, paddings, strides = (per_dim(sizes, 2) for sizes in geometry)
    spans = [(n - 1) * step + 1 for n, step in zip(window, dilations, strict=True)]
    padded = [size + 2 * low for size, low in zip(out.shape[-2:], paddings, strict=True)]
    counts = [(n - span) // step + 1 for n, span, step in zip(padded, spans, strides, strict=True)]
    first = out.rank - 2
    x = g.reshape(columns, (*out.shape[:first], *window, *counts))
    x = g.transpose(x, [*range(first), first + 2, first + 3, first, first + 1])
    for i in (1, 0):
        zeros, dim = (0,) * x.rank, first + i
        spread = g.pad(
            g.reshape(x, (*x.shape, 1)), "constant", (*zeros, 0), (*zeros, dilations[i] - 1)
        )
        x = g.reshape(spread, (*x.shape[:-1], window[i] * dilations[i]))
        whole = Result(g.resized(x.shape[:-1], dim, padded[i]), x.dtype)
        x = overlap_add(
            whole, g.narrow(x, x.rank - 1, 0, spans[i]), None, dim, spans[i], strides[i]
        )
        x = g.narrow(x, dim, paddings[i], out.shape[dim])
    return x


@lowers("hardsigmoid_backward")
def hardsigmoid_backward(_: Result, gradient: Value, x: Value) -> Value:
    """PyTorch's kernels round the slope to f32 in every type, unlike its decomposition."""
    slope = torch.tensor(1 / 6, dtype=torch.float32, device="cpu").item()
    return g.apply("select", g.apply("abs", x) < 3, gradient * slope, 0)


@lowers("_weight_norm_interface_backward")
def weight_norm_backward(
    _: Result, gradient: Value, direction: Value, length: Value, norms: Value, dim: int
) -> tuple[Value, Value]:
    gradient, direction, length = map(g.widen, (gradient, direction, length))
    others = [d for d in range(direction.rank) if d != dim % direction.rank]
    of_length = g.reduce("sum", gradient * direction, others) / norms
    return (gradient - direction * of_length / norms) * length / norms, of_length


def _place(piece: Value, dim: int, start: int, size: int) -> Value:
    """`piece` from `start` on, among zeros, in a dimension of `size`."""
    before, after = max(start, 0), max(size - start - piece.shape[dim], 0)
    low, high = (g.resized([0] * piece.rank, dim, n) for n in (before, after))
    return g.narrow(g.pad(piece, "constant", low, high), dim, before - start, size)


def _padding_backward(
    reflects: bool, _: Result, gradient: Value, x: Value, padding: Sequence[int]
) -> Value:
    """Folds each border back onto the elements that it copied."""
    for dim, low, high in zip(reversed(range(x.rank)), padding[::2], padding[1::2], strict=False):
        size = x.shape[dim]
        terms = [_place(gradient, dim, -low, size)]
        for end, count, is_first in ((low, low, True), (gradient.shape[dim], high, False)):
            if count <= 0:
                continue
            border = g.narrow(gradient, dim, end - 1, count, -1)
            if reflects:
                terms.append(_place(border, dim, 1 if is_first else size - 1 - count, size))
            else:
                total = g.reduce("sum", border, [dim])
                terms.append(_place(total, dim, 0 if is_first else size - 1, size))
        gradient = _total(terms)
    return gradient


# Pooling. Each element gathers from the few windows that hold it.


def _from_windows(
    pooled: Value, dim: int, size: int, span: int, stride: int, low: int
) -> Iterator[Value]:
    """For each of `size` elements: the last window that begins by it, the one before, ..."""
    length = pooled.shape[dim] * stride
    repeated = g.resample(pooled, "nearest", dim, length, 1 / stride, 0.5, 0)
    for start in range(low, low - span, -stride):
        yield _place(repeated, dim, -start, size)


def _max_pool_backward(
    rank: int,
    out: Result,
    gradient: Value,
    x: Value,
    window: Sizes,
    strides: Sizes,
    padding: Sizes,
    dilations: Sizes,
    _: bool,
    winners: Value,
) -> Value:
    index_type = torch.int32 if math.prod(out.shape[-rank:]) < 2**31 else torch.int64
    terms = [(gradient, g.cast(winners, index_type))]
    position = g.splat(0, index_type)
    geometry = (per_dim(sizes, rank) for sizes in (window, strides or window, padding, dilations))
    for dim, (taps, stride, low, dilation) in enumerate(zip(*geometry, strict=True), x.rank - rank):
        place = dim, x.shape[dim], (taps - 1) * dilation + 1, stride, low
        terms = [
            pair
            for values, won in terms
            for pair in zip(_from_windows(values, *place), _from_windows(won, *place), strict=True)
        ]
        position = position * x.shape[dim] + g.cast(g.iota(x.shape[dim], dim, x.rank), index_type)
    return _total(
        g.apply("select", g.apply("eq", won, position), values, 0) for values, won in terms
    )


def _avg_pool_backward(
    rank: int,
    _: Result,
    gradient: Value,
    x: Value,
    window: Sizes,
    strides: Sizes,
    padding: Sizes,
    __: bool,
    count_padding: bool,
    divisor: int | None,
) -> Value:
    window, strides, padding = (per_dim(s, rank) for s in (window, strides or window, padding))
    gradient /= divisor or count_taps(x, gradient.shape, window, strides, padding, count_padding)
    geometry = zip(window, strides, padding, strict=True)
    for dim, (taps, stride, low) in enumerate(geometry, x.rank - rank):
        *terms, last = _from_windows(gradient, dim, x.shape[dim], taps, stride, low)
        if taps % stride:  # The earliest window ends before some elements.
            phase = (g.iota(x.shape[dim], dim, x.rank) + low) % stride
            last = g.apply("select", phase < taps % stride, last, 0)
        gradient = _total([*terms, last])
    return gradient


def _total(terms: Iterable[Value]) -> Value:
    return reduce(operator.add, terms)


def _adaptive_avg_pool_backward(rank: int, out: Result, gradient: Value, _: Value) -> Value:
    for dim in range(out.rank - rank, out.rank):
        pooled = Result((1, out.shape[dim], gradient.shape[dim]), gradient.dtype)
        forward = partial(adaptive_avg_pool, 1, pooled)
        gradient = transpose_of(forward, gradient, dim, out.shape[dim])
    return gradient


def _adaptive_max_pool_backward(
    rank: int, out: Result, gradient: Value, _: Value, winners: Value
) -> Value:
    images = math.prod(out.shape[:-rank])
    winners, gradient = (
        g.reshape(v, (images, math.prod(v.shape[-rank:]))) for v in (winners, gradient)
    )
    zeros = g.splat(0, out.dtype, (images, math.prod(out.shape[-rank:])))
    return g.scatter("sum", zeros, winners, gradient, 1)


lowers(*(f"reflection_pad{n}d_backward" for n in "123"))(partial(_padding_backward, True))
lowers(*(f"replication_pad{n}d_backward" for n in "123"))(partial(_padding_backward, False))
for _n in (2, 3):
    lowers(f"max_pool{_n}d_with_indices_backward")(partial(_max_pool_backward, _n))
    lowers(f"avg_pool{_n}d_backward")(partial(_avg_pool_backward, _n))
    lowers(f"adaptive_max_pool{_n}d_backward")(partial(_adaptive_max_pool_backward, _n))
    lowers(f"_adaptive_avg_pool{_n}d_backward")(partial(_adaptive_avg_pool_backward, _n))
