"""The bits of integers, read as another type. Quantised weights keep their scales that way."""

import math

import torch

from autochunk._dialect import graph as g
from autochunk._dialect.graph import Value

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def view_integers_as(x: Value, dtype: torch.dtype) -> Value:
    """As in memory: the low bits come first. The last dimension may come back as two."""
    size, wanted = x.dtype.itemsize, dtype.itemsize
    if wanted < size:
        x = g.reshape(x, (*x.shape, 1)) >> g.cast(g.iota(size // wanted) * (8 * wanted), x.dtype)
    elif wanted > size:
        count, wide = wanted // size, _INTEGERS[wanted]
        parts = (g.narrow(x, x.rank - 1, i, x.shape[-1] // count, count) for i in range(count))
        x, *others = (g.cast(part, wide) & 2 ** (8 * size) - 1 for part in parts)
        for i, part in enumerate(others, 1):
            x = g.apply("or", x, g.apply("shl", part, 8 * size * i))
    if dtype.is_floating_point:
        return _as_float(g.cast(x, _INTEGERS[wanted]), dtype)
    return g.cast(x, dtype)


def _as_float(bits: Value, dtype: torch.dtype) -> Value:
    """The significand, times the power of two that a table has for the exponent."""
    real, fraction_bits = g.compute_type(dtype), -round(math.log2(torch.finfo(dtype).eps))
    exponents = 2 ** (8 * dtype.itemsize - 1 - fraction_bits)
    exponent, fraction = (bits >> fraction_bits) & exponents - 1, bits & 2**fraction_bits - 1
    bias = exponents // 2 - 1 + fraction_bits
    powers = [*(2.0 ** (max(i, 1) - bias) for i in range(exponents - 1)), math.inf]
    table = g.table(torch.tensor(powers, dtype=real, device="cpu"))
    significand = g.apply("select", exponent < 1, fraction, fraction + 2**fraction_bits)
    magnitude = g.cast(significand, real) * g.gather(table, [exponent], [-1], bits.shape)
    is_nan = (exponent >= exponents - 1) & (fraction >= 1)
    value = g.apply("select", bits < 0, -magnitude, magnitude)
    return g.cast(g.apply("select", is_nan, math.nan, value), dtype)
