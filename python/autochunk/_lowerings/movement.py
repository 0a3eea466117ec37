"""Views, copies and other operators that rearrange elements by a fixed rule."""

import itertools
import math
from collections.abc import Sequence
from functools import partial

import torch

from autochunk._dialect import complex_numbers as c
from autochunk._dialect import graph as g
from autochunk._dialect.graph import Operand, Value
from autochunk._lowerings.bits import view_integers_as
from autochunk._lowerings.registry import Result, UnsupportedError, lowers


@lowers(
    *("alias", "clone", "contiguous", "detach", "detach_", "lift_fresh", "lift_fresh_copy"),
    *("to", "_to_copy", "type_as", "prims::convert_element_type", "resolve_conj", "resolve_neg"),
    *("view", "view_as", "_unsafe_view", "reshape", "reshape_as", "flatten", "unflatten"),
    *("squeeze", "unsqueeze", "prims::squeeze", "prims::split_dim", "prims::collapse_view"),
    *("prims::view_of", "prims::reshape"),
)
def same_elements(_: Result, x: Value, *__: object, **___: object) -> Value:
    return x


@lowers("view.dtype")
def reinterpret(out: Result, x: Value, _: torch.dtype) -> Value:
    is_real = all(dtype != torch.bool and not dtype.is_complex for dtype in (x.dtype, out.dtype))
    if is_real and not x.dtype.is_floating_point:
        return view_integers_as(x, out.dtype)
    if out.dtype.to_real() != x.dtype.to_real():
        raise UnsupportedError("it reinterprets bits")
    if out.dtype.is_complex:
        return c.unpack(g.reshape(c.pack(x), (*out.shape, 2)))
    return c.pack(x)


@lowers("permute", "prims::transpose")
def permute(_: Result, x: Value, dims: Sequence[int]) -> Value:
    return g.transpose(x, [d % x.rank for d in dims])


@lowers("transpose", "t")
def transpose(_: Result, x: Value, first: int = 0, second: int = -1) -> Value:
    order = list(range(x.rank))
    if order:
        order[first], order[second] = order[second], order[first]
    return g.transpose(x, order)


@lowers("expand", "expand_as", "broadcast_to")
def expand(out: Result, x: Value, *_: object, **__: object) -> Value:
    return g.broadcast(x, out.shape)


@lowers("prims::broadcast_in_dim")
def broadcast_in_dim(out: Result, x: Value, _: object, dims: Sequence[int]) -> Value:
    sizes = dict(zip(dims, x.shape, strict=True))
    return g.broadcast(g.reshape(x, [sizes.get(d, 1) for d in range(out.rank)]), out.shape)


@lowers("repeat")
def repeat(_: Result, x: Value, repeats: Sequence[int]) -> Value:
    x = g.with_rank(x, len(repeats))
    for dim, count in enumerate(repeats):
        before, after = x.shape[:dim], x.shape[dim:]
        if count > 1:
            copies = g.broadcast(g.reshape(x, (*before, 1, *after)), (*before, count, *after))
            x = g.reshape(copies, g.resized(x.shape, dim, count * x.shape[dim]))
    return x


def _positions(size: int, start: int | None, end: int | None, step: int) -> range:
    return range(size)[start:end:step]


@lowers("slice")
def slice_(
    _: Result,
    x: Value,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Value:
    taken = _positions(x.shape[dim], start, end, step)
    return g.narrow(x, dim % x.rank, taken.start, len(taken), step)


@lowers("select")
def select(_: Result, x: Value, dim: int, index: int) -> Value:
    return g.narrow(x, dim % x.rank, index % x.shape[dim], 1)


@lowers("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")
def split(_: Result, x: Value, sizes: int | Sequence[int], dim: int = 0) -> list[Value]:
    if isinstance(sizes, int):
        sizes = [min(sizes, left) for left in range(x.shape[dim], 0, -sizes)]
    starts = itertools.accumulate(sizes, initial=0)
    return [g.narrow(x, dim % x.rank, *piece) for piece in zip(starts, sizes, strict=False)]


@lowers("chunk")
def chunk(out: Result, x: Value, _: int, dim: int = 0) -> list[Value]:
    return split(out, x, out.shape[dim], dim)


@lowers("unbind")
def unbind(out: Result, x: Value, dim: int = 0) -> list[Value]:
    return split(out, x, 1, dim)


@lowers("flip", "prims::rev")
def flip(_: Result, x: Value, dims: Sequence[int]) -> Value:
    for dim in dims if x.rank else ():
        x = g.narrow(x, dim % x.rank, x.shape[dim] - 1, x.shape[dim], -1)
    return x


@lowers("cat", "concat", "concatenate")
def cat(out: Result, pieces: Sequence[Value], dim: int = 0) -> Value:
    return g.concat([g.cast(x, out.dtype) for x in pieces if all(x.shape)], dim % out.rank)


@lowers("roll")
def roll(out: Result, x: Value, shifts: Sequence[int], dims: Sequence[int] = ()) -> Value:
    if not dims or not x.rank:
        x, dims = g.reshape(x, [math.prod(x.shape)]), [0]
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift % x.shape[dim]
        pieces = slice_(out, x, dim, cut), slice_(out, x, dim, 0, cut)
        x = g.concat([piece for piece in pieces if piece.shape[dim]], dim % x.rank)
    return x


@lowers("stack")
def stack(out: Result, pieces: Sequence[Value], dim: int = 0) -> Value:
    shape = g.resized(out.shape, dim % out.rank, 1)
    return cat(out, [g.reshape(x, shape) for x in pieces], dim)


@lowers("slice_scatter")
def slice_scatter(
    out: Result,
    x: Value,
    update: Value,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Value:
    dim %= x.rank
    taken = _positions(x.shape[dim], start, end, step)
    if not taken:
        return x
    if step == 1:
        rest = g.narrow(x, dim, taken.stop, x.shape[dim] - taken.stop)
        return cat(out, [g.narrow(x, dim, 0, taken.start), update, rest], dim)
    if len(taken) * step == x.shape[dim]:  # As in rotary embeddings, whose halves interleave.
        runs = g.reshape(x, (*x.shape[:dim], len(taken), step, *x.shape[dim + 1 :]))
        update = g.reshape(update, g.resized(runs.shape, dim + 1, 1))
        phase = taken.start
        joined = slice_scatter(
            out._replace(shape=runs.shape), runs, update, dim + 1, phase, phase + 1
        )
        return g.reshape(joined, x.shape)
    offset = g.iota(x.shape[dim], dim, x.rank) - taken.start
    source = g.apply("min", g.apply("max", offset // step, 0), len(taken) - 1)
    spread = g.gather(update, [source], g.resized(range(x.rank), dim, -1), x.shape)
    return g.apply("select", g.apply("eq", source * step, offset), g.cast(spread, x.dtype), x)


@lowers("select_scatter")
def select_scatter(out: Result, x: Value, update: Value, dim: int, index: int) -> Value:
    index %= x.shape[dim]
    update = g.reshape(update, g.resized(x.shape, dim % x.rank, 1))
    return slice_scatter(out, x, update, dim, index, index + 1)


def _pad(mode: str, out: Result, x: Value, amounts: Sequence[int], fill: Operand = 0) -> Value:
    """`amounts` holds pairs, from the last dimension backward; a negative one crops."""
    if not all(x.shape):
        return g.broadcast(g.cast(fill, x.dtype), out.shape)
    amounts = [*amounts, *[0] * (2 * x.rank - len(amounts))]
    low, high = amounts[-2::-2], amounts[::-2]
    x = g.pad(x, mode, [max(n, 0) for n in low], [max(n, 0) for n in high], fill)
    return g.strided_slice(x, [max(-n, 0) for n in low], [1] * x.rank, out.shape)


lowers("constant_pad_nd")(partial(_pad, "constant"))
lowers(*(f"reflection_pad{n}d" for n in "123"))(partial(_pad, "reflect"))
lowers(*(f"replication_pad{n}d" for n in "123"))(partial(_pad, "replicate"))


@lowers("pad")
def pad(
    out: Result, x: Value, amounts: Sequence[int], mode: str = "constant", fill: float | None = None
) -> Value:
    if mode != "circular":
        return _pad(mode, out, x, amounts, fill or 0)
    for dim, low, high in zip(reversed(range(x.rank)), amounts[::2], amounts[1::2], strict=False):
        x = g.narrow(x, dim, max(-low, 0), x.shape[dim] + min(low, 0) + min(high, 0))
        low, high = max(low, 0), max(high, 0)
        if max(low, high) > x.shape[dim]:
            raise UnsupportedError("it wraps more elements than its cropping leaves")
        x = cat(out, [g.narrow(x, dim, x.shape[dim] - low, low), x, g.narrow(x, dim, 0, high)], dim)
    return x
