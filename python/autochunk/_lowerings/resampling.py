"""`interpolate` in all its modes, one dimension at a time, and its gradient.

A fractional `scale_factor` may leave a size as it is, or double it exactly. Some of PyTorch's
kernels then ignore the factor and others do not, so each device's are followed, in each pass.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from autochunk._dialect import graph as g
from autochunk._dialect.graph import Value
from autochunk._lowerings.registry import Result, UnsupportedError, lowers


class _Axis(NamedTuple):
    """A dimension that goes from `size` elements to `length`."""

    dim: int
    size: int
    length: int
    factor: float | None

    @property
    def step(self) -> float:
        return 1 / self.factor if self.factor else self.size / self.length

    def without_factor(self, *ratios: int) -> "_Axis":
        """Drops the factor if the sizes are in one of these ratios."""
        return self._replace(factor=None) if self.length / self.size in ratios else self


def _axes(source: g.Shape, target: g.Shape, factors: Sequence[Any]) -> Iterator[_Axis]:
    """The factors come one by one or as a list, and any may be missing."""
    factors = factors[0] if factors and isinstance(factors[0], Sequence) else factors
    for dim, factor in zip(range(2, len(source)), (*factors, None, None, None), strict=False):
        yield _Axis(dim, source[dim], target[dim], factor)


def _in_f32(number: float) -> float:
    return torch.tensor(number, dtype=torch.float32, device="cpu").item()


def transpose_of(forward: Callable[[Value], Value], gradient: Value, dim: int, size: int) -> Value:
    """The gradient of a linear map of `dim`. `forward` applies it to dimension 2 of three."""
    identity = g.cast(g.apply("eq", g.iota(size, 1, 3), g.iota(size, 2, 3)), gradient.dtype)
    matrix = g.reshape(g.cast(forward(identity), gradient.dtype), (size, gradient.shape[dim]))
    return _multiply(gradient, dim, g.transpose(matrix, [1, 0]))


def _multiply(x: Value, dim: int, matrix: Value) -> Value:
    return g.move_dim(g.matmul(g.move_dim(x, dim, -1), matrix), -1, dim)


# The nearest element. `shift` is 0, or 0.5 for "nearest-exact".


def _pick(x: Value, axis: _Axis, step: float, shift: float) -> Value:
    return g.resample(x, "nearest", axis.dim, axis.length, step, shift, 0)


def _nearest(shift: float, out: Result, x: Value, _: object, *factors: Any) -> Value:
    is_cuda = not out.is_on_cpu
    # The CPU has a second kernel, for channels-last tensors and for small images.
    is_vectorised = (out.channels_last and x.shape[1] > 3) or (
        x.rank == 4 and sum(out.shape[2:]) <= 128
    )
    if is_cuda:
        ratios = [1] if x.rank == 4 else []
    else:
        ratios = [1, 2] if is_vectorised and not shift else []
    for axis in _axes(x.shape, out.shape, factors):
        step = axis.without_factor(*ratios).step
        x = _pick(x, axis, _in_f32(step) if is_cuda or is_vectorised else step, shift)
    return x


def _sum_runs(gradient: Value, axis: _Axis) -> Value:
    ones = [1] * gradient.rank
    window = g.resized(ones, axis.dim, axis.length // axis.size)
    shape = g.resized(gradient.shape, axis.dim, axis.size)
    return g.pool("sum", gradient, shape, window, window, ones, [0] * gradient.rank)


def _nearest_backward_on_cpu(shift: float, gradient: Value, axis: _Axis) -> Value:
    step = _in_f32((axis if shift else axis.without_factor(1, 2)).step)
    positions = torch.arange(axis.length, device="cpu")
    picked = ((positions.float() + shift) * step).long().clamp(max=axis.size - 1)
    if not axis.length % axis.size and picked.equal(positions * axis.size // axis.length):
        return _sum_runs(gradient, axis)
    forward = partial(_pick, axis=axis._replace(dim=2), step=step, shift=shift)
    return transpose_of(forward, gradient, axis.dim, axis.size)


def _nearest_backward_on_cuda(shift: float, gradient: Value, axis: _Axis) -> Value:
    """Each element sums a run, whose ends are rounded otherwise than in the forward pass."""
    factor = _in_f32(axis.factor or axis.length / axis.size)
    if factor.is_integer() and factor * axis.size == axis.length:
        return _sum_runs(gradient, axis)
    sources = g.cast(g.iota(axis.size, 1, 2), torch.float64)
    targets = g.cast(g.iota(axis.length, 0, 2), torch.float32)
    start, end = (g.cast((sources + i) * factor - shift, torch.float32) for i in (0, 1))
    return _multiply(
        gradient, axis.dim, g.cast((targets >= start) & (targets < end), gradient.dtype)
    )


def _nearest_backward(
    shift: float, out: Result, gradient: Value, _: object, __: object, *factors: Any
) -> Value:
    is_cuda = not out.is_on_cpu
    if is_cuda and out.rank == 4 and out.shape == gradient.shape:
        return gradient
    backward = _nearest_backward_on_cuda if is_cuda else _nearest_backward_on_cpu
    for axis in _axes(out.shape, gradient.shape, factors):
        gradient = backward(shift, gradient, axis)
    return gradient


# Linear and cubic filters


@dataclass(frozen=True)
class _Filter:
    kind: str
    antialias: bool = False

    def forward(self, out: Result, x: Value, _: object, aligned: bool, *factors: Any) -> Value:
        if not x.dtype.is_floating_point:
            raise UnsupportedError("it interpolates integers")
        if not out.is_on_cpu and not self.antialias and out.shape == x.shape:
            return x
        skips = out.is_on_cpu and (self.antialias or self.kind == "linear")
        for axis in _axes(x.shape, out.shape, factors):
            if not self._keeps(axis, aligned, skips):
                x = self._sample(axis, aligned, x)
        return x

    def backward(
        self, out: Result, gradient: Value, _: object, __: object, aligned: bool, *factors: Any
    ) -> Value:
        if out.shape == gradient.shape and not (out.is_on_cpu and self.antialias):
            return gradient
        skips = out.is_on_cpu and not self.antialias and self.kind == "linear"
        for axis in _axes(out.shape, gradient.shape, factors):
            if not self._keeps(axis, aligned, skips):
                forward = partial(self._sample, axis._replace(dim=2), aligned)
                gradient = transpose_of(forward, gradient, axis.dim, axis.size)
        return gradient

    @staticmethod
    def _keeps(axis: _Axis, aligned: bool, skips_equal_sizes: bool) -> bool:
        return axis.size == axis.length and (aligned or skips_equal_sizes or axis.step == 1)

    def _sample(self, axis: _Axis, aligned: bool, x: Value) -> Value:
        step, shift = axis.step, 0.5
        if aligned:
            step = (axis.size - 1) / (axis.length - 1) if axis.length > 1 else 0
            shift = 0.5 if self.antialias else 0
        if self.antialias:
            x = g.widen(x)
        return g.resample(
            x, self.kind, axis.dim, axis.length, step, shift, -shift, antialias=self.antialias
        )


for _n in "123":
    for _name, _shift in ((f"upsample_nearest{_n}d", 0), (f"_upsample_nearest_exact{_n}d", 0.5)):
        lowers(_name)(partial(_nearest, _shift))
        lowers(f"{_name}_backward")(partial(_nearest_backward, _shift))
for _name, _filter in {
    "upsample_linear1d": _Filter("linear"),
    "upsample_bilinear2d": _Filter("linear"),
    "upsample_trilinear3d": _Filter("linear"),
    "upsample_bicubic2d": _Filter("cubic"),
    "_upsample_bilinear2d_aa": _Filter("linear", antialias=True),
    "_upsample_bicubic2d_aa": _Filter("cubic", antialias=True),
}.items():
    lowers(_name)(_filter.forward)
    lowers(f"{_name}_backward")(_filter.backward)
