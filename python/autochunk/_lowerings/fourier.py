"""Fourier transforms, their windows, and the operators that only complex numbers have."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import torch

from autochunk._dialect import complex_numbers as c
from autochunk._dialect import graph as g
from autochunk._dialect.graph import Value
from autochunk._lowerings.registry import LOWERINGS, Result, lowers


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


# Frequencies and windows


@lowers("fft_fftfreq")
def frequencies(out: Result, size: int, spacing: float = 1, **_: object) -> Value:
    signed = (g.iota(size) + size // 2) % size - size // 2
    return g.cast(signed, g.compute_type(out.dtype)) * (1 / (size * spacing))


@lowers("fft_rfftfreq")
def real_frequencies(out: Result, size: int, spacing: float = 1, **_: object) -> Value:
    return g.cast(g.iota(out.shape[0]), g.compute_type(out.dtype)) * (1 / (size * spacing))


def _window(
    form: Callable[..., Value],
    out: Result,
    size: int,
    is_periodic: bool = True,
    *parameters: float,
    **_: object,
) -> Value:
    """`form` takes positions from -1 to 1."""
    if size == 1:
        return g.splat(1, out.dtype)
    half = (size - (not is_periodic)) / 2
    return form(g.cast(g.iota(size), torch.float64) / half - 1, *parameters)


def _hamming(x: Value, alpha: float = 0.54, beta: float = 0.46) -> Value:
    return g.apply("cos", x * math.pi) * beta + alpha


def _kaiser(x: Value, beta: float = 12) -> Value:
    def bessel(x: Value) -> Value:
        return cast(Value, LOWERINGS["aten::i0"](Result(x.shape, x.dtype), x))

    return bessel(g.apply("sqrt", -x * x + 1) * beta) / bessel(g.splat(beta, x.dtype))


_FORMS: dict[str, Callable[..., Value]] = {
    "hamming": _hamming,
    "hann": partial(_hamming, alpha=0.5, beta=0.5),
    "blackman": lambda x: _hamming(x, 0.42, 0.5) + _hamming(x * 2, 0, 0.08),
    "bartlett": lambda x: -g.apply("abs", x) + 1,
    "kaiser": _kaiser,
}
for _name, _form in _FORMS.items():
    lowers(f"{_name}_window")(partial(_window, _form))
