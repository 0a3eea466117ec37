"""Special functions that the C library lacks. They are computed in f64."""

import math
from collections.abc import Sequence
from functools import partial

import torch

from autochunk._dialect import graph as g
from autochunk._dialect.graph import Value
from autochunk._lowerings.registry import Result, lowers


def _wide(x: Value) -> Value:
    return g.cast(x, torch.float64)


def _inverse(x: Value) -> Value:
    return g.apply("div", 1, x)


def _series(x: Value, ratios: Sequence[float]) -> Value:
    """The power series that starts at 1, given each coefficient's ratio to the one before."""
    total = g.splat(1, x.dtype)
    for ratio in reversed(ratios):
        total = total * x * ratio + 1
    return total


def _erfc_inverse(logarithm: Value) -> Value:
    """Takes a value's logarithm. That of erfc is concave, so Newton's method is safe from above."""
    x = start = g.apply("sqrt", -logarithm)
    for _ in range(5):
        near_zero = g.apply("log1p", -g.apply("erf", x))
        reached = g.apply("select", x < 0.5, near_zero, g.apply("log", g.apply("erfc", x)))
        x += (reached - logarithm) * g.apply("exp", reached + x * x) * (math.sqrt(math.pi) / 2)
    return g.apply("select", g.apply("isinf", start), start, x)


@lowers("erfinv", "prims::erf_inv")
def erfinv(_: Result, x: Value) -> Value:
    x = _wide(x)
    return g.apply("copysign", _erfc_inverse(g.apply("log1p", -g.apply("abs", x))), x)


@lowers("special_ndtri", "prims::ndtri")
def ndtri(_: Result, x: Value) -> Value:
    x = _wide(x)
    tails = g.apply("min", x, -x + 1) * 2
    return g.apply("copysign", _erfc_inverse(g.apply("log", tails)) * math.sqrt(2), x - 0.5)


@lowers("special_erfcx", "prims::erfcx")
def erfcx(_: Result, x: Value) -> Value:
    x = _wide(x)
    asymptotic = _series(_inverse(x * x), [0.5 - k for k in range(1, 16)]) / x / math.sqrt(math.pi)
    return g.apply("select", x < 8, g.apply("exp", x * x) * g.apply("erfc", x), asymptotic)


@lowers("digamma", "prims::digamma")
def digamma(_: Result, x: Value) -> Value:
    """Reflects to the positive side, steps up to 10, and there takes Stirling's series."""
    x = _wide(x)
    z = g.apply("select", x < 0, -x + 1, x)
    total = g.apply("log", z + 10) - _inverse(z + 10) / 2
    for step in range(10):
        total -= _inverse(z + step if step else z)
    square, tail = _inverse((z + 10) * (z + 10)), g.splat(0, x.dtype)
    for coefficient in (1 / 12, -691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12):
        tail = (tail + coefficient) * square
    total -= tail
    fraction = x - g.apply("round", x)
    reflected = total - _inverse(g.apply("tan", fraction * math.pi)) * math.pi
    reflected = g.apply("select", g.apply("eq", fraction, 0), math.nan, reflected)
    return g.apply("select", x < 0, reflected, total)


def _bessel(order: int, is_scaled: bool, _: Result, x: Value) -> Value:
    """The modified function of the first kind, which may be scaled by exp(-|x|)."""
    x = _wide(x)
    size = g.apply("abs", x)
    near = _series(x * x, [1 / (4 * k * (k + order)) for k in range(1, 36)])
    near = near * size / 2 if order else near
    ratios = [((2 * k - 1) ** 2 - 4 * order**2) / (8 * k) for k in range(1, 21)]
    far = _series(_inverse(size), ratios) * g.apply("rsqrt", size * math.tau)
    if is_scaled:
        near *= g.apply("exp", -size)
    else:
        far *= g.apply("exp", size)
    result = g.apply("select", size < 20, near, far)
    return g.apply("copysign", result, x) if order else result


lowers("i0", "special_modified_bessel_i0", "prims::bessel_i0")(partial(_bessel, 0, False))
lowers("special_i1", "special_modified_bessel_i1", "prims::bessel_i1")(partial(_bessel, 1, False))
lowers("special_i0e", "prims::bessel_i0e")(partial(_bessel, 0, True))
lowers("special_i1e", "prims::bessel_i1e")(partial(_bessel, 1, True))
