"""`interpolate` in all its modes, one dimension at a time."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from autochunk import _graph as g
from autochunk._graph import Value
from autochunk._lowerings.indexing import take
from autochunk._lowerings.registry import Result, UnsupportedError, lowers


def _scales(
    out: Result, x: Value, align_corners: bool, factors: Sequence[Any]
) -> Iterator[tuple[int, float]]:
    """Each dimension that changes, and its input step for one output step.

    The factors come one by one or as a list, and any may be missing.
    """
    factors = factors[0] if factors and isinstance(factors[0], Sequence) else factors
    for dim, factor in zip(range(2, x.rank), (*factors, None, None, None), strict=False):
        size, count = x.shape[dim], out.shape[dim]
        scale = 1 / factor if factor else size / count
        if align_corners:
            scale = (size - 1) / (count - 1) if count > 1 else 0
        if count != size or scale != 1:
            yield dim, scale


def _nearest(before: float, out: Result, x: Value, _: object, *factors: Any) -> Value:
    for dim, scale in _scales(out, x, False, factors):
        x = g.resize(x, "nearest", dim, out.shape[dim], scale, before, 0)
    return x


def _interpolate(
    kind: str, out: Result, x: Value, _: object, align_corners: bool, *factors: Any
) -> Value:
    if not x.dtype.is_floating_point:
        raise UnsupportedError("it interpolates integers")
    shift = 0 if align_corners else 0.5
    for dim, scale in _scales(out, x, align_corners, factors) if out.shape != x.shape else ():
        x = g.resize(x, kind, dim, out.shape[dim], scale, shift, -shift)
    return x


def _filter_weight(radius: int, distance: Value) -> Value:
    """The triangle filter for radius 1, and Keys' cubic with the coefficient -0.5 for 2."""
    if radius == 1:
        return g.apply("max", -distance + 1, 0)
    near = (distance * 1.5 - 2.5) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * -0.5
    return g.apply("select", distance < 1, near, g.apply("select", distance < 2, far, 0))


def _antialias(
    radius: int, out: Result, x: Value, _: object, align_corners: bool, *factors: Any
) -> Value:
    """Downscaling stretches the filter, which is cut off at the edges and then normalised."""
    if not x.dtype.is_floating_point:
        raise UnsupportedError("it interpolates integers")
    for dim, scale in _scales(out, x, align_corners, factors):
        x, size, stretch = g.widen(x), x.shape[dim], max(scale, 1)
        centres = (g.cast(g.iota(out.shape[dim], 0, 2), x.dtype) + 0.5) * scale
        first = g.apply("max", g.cast(centres - radius * stretch + 0.5, torch.int64), 0)
        taps = first + g.iota(2 * math.ceil(radius * stretch) + 1, 1, 2)
        distance = g.apply("abs", (g.cast(taps, x.dtype) - centres + 0.5) / stretch)
        weights = g.apply("select", taps < size, _filter_weight(radius, distance), 0)
        weights /= g.reduce("sum", weights, [1])
        weights = g.reshape(weights, weights.shape + (1,) * (x.rank - dim - 1))
        total = g.reduce("sum", take(x, dim, g.apply("min", taps, size - 1)) * weights, [dim + 1])
        x = g.reshape(total, g.resized(x.shape, dim, out.shape[dim]))
    return x


lowers(*(f"upsample_nearest{n}d" for n in "123"))(partial(_nearest, 0))
lowers(*(f"_upsample_nearest_exact{n}d" for n in "123"))(partial(_nearest, 0.5))
lowers("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")(
    partial(_interpolate, "linear")
)
lowers("upsample_bicubic2d")(partial(_interpolate, "cubic"))
lowers("_upsample_bilinear2d_aa")(partial(_antialias, 1))
lowers("_upsample_bicubic2d_aa")(partial(_antialias, 2))
