"""Fourier transforms, and the operators that only complex numbers have."""

import math
from collections.abc import Sequence

from autochunk._dialect import complex_numbers as c
from autochunk._dialect import graph as g
from autochunk._dialect.graph import Value
from autochunk._lowerings.registry import Result, lowers


@lowers("complex")
def from_parts(_: Result, real: Value, imag: Value) -> Value:
    return c.pair(real, imag)


@lowers("polar")
def polar(_: Result, radius: Value, angle: Value) -> Value:
    return c.pair(radius * g.apply("cos", angle), radius * g.apply("sin", angle))


@lowers("view_as_complex")
def view_as_complex(_: Result, x: Value) -> Value:
    return c.unpack(x)


@lowers("view_as_real")
def view_as_real(_: Result, x: Value) -> Value:
    return c.pack(x)


@lowers("real", "prims::real")
def real(_: Result, x: Value) -> Value:
    return c.parts(x)[0]


@lowers("imag", "prims::imag")
def imag(_: Result, x: Value) -> Value:
    return c.parts(x)[1]


@lowers("_conj", "_conj_physical", "conj_physical", "prims::conj", "prims::conj_physical")
def conjugate(_: Result, x: Value) -> Value:
    if not x.dtype.is_complex:
        return x
    real, imag = c.parts(x)
    return c.pair(real, -imag)


@lowers("_neg_view")
def negate(_: Result, x: Value) -> Value:
    return -x


def _along(x: Value, dim: int, *, inverse: bool = False, real_size: int | None = None) -> Value:
    """One dimension at a time, so that each step can be chunked along all the others."""
    lines = g.move_dim(g.widen(x), dim, -2)
    return g.move_dim(g.fft(lines, inverse=inverse, real_size=real_size), -2, dim)


def _scaled(x: Value, shape: g.Shape, dims: Sequence[int], normalization: int) -> Value:
    """By 1, by the root of the signal's size, or by that size."""
    return x * math.prod(shape[d] for d in dims) ** (-normalization / 2) if normalization else x


@lowers("_fft_c2c")
def complex_fft(
    out: Result, x: Value, dims: Sequence[int], normalization: int, is_forward: bool
) -> Value:
    x = c.pack(x)
    for dim in sorted(dims, reverse=True):
        x = _along(x, dim, inverse=not is_forward)
    return c.unpack(_scaled(x, out.shape, dims, normalization))


@lowers("_fft_r2c")
def real_fft(
    out: Result, x: Value, dims: Sequence[int], normalization: int, is_onesided: bool
) -> Value:
    if not is_onesided:
        return complex_fft(out, c.pair(x), dims, normalization, True)
    spectrum = g.reshape(x, (*x.shape, 1))
    for dim in reversed(dims):
        spectrum = _along(spectrum, dim)
    return c.unpack(_scaled(spectrum, x.shape, dims, normalization))


@lowers("_fft_c2r")
def inverse_real_fft(
    out: Result, x: Value, dims: Sequence[int], normalization: int, size: int
) -> Value:
    x = g.narrow(c.pack(x), dims[-1], 0, size // 2 + 1)
    for dim in dims[:-1]:
        x = _along(x, dim, inverse=True)
    x = g.reshape(_along(x, dims[-1], inverse=True, real_size=size), out.shape)
    return _scaled(x, out.shape, dims, normalization)
