"""Element-wise operators, with PyTorch's type promotion."""

import itertools
import math
from functools import partial
from typing import Any

import torch

from autochunk._dialect import complex_numbers as c
from autochunk._dialect import graph as g
from autochunk._dialect.graph import Operand, Scalar, Value
from autochunk._lowerings.registry import TRAINING_ADVICE, Result, UnsupportedError, lowers

_SAME_NAME = (
    "neg sign relu exp expm1 log log1p sqrt rsqrt sin cos tan asin acos atan sinh cosh tanh "
    "asinh acosh atanh erf erfc sigmoid silu lgamma atan2 hypot copysign mul"
)
_FUNCTIONS = {name: name for name in _SAME_NAME.split()} | {
    "sgn": "sign",
    "maximum": "max",
    "minimum": "min",
    "max.other": "max",
    "min.other": "min",
    "clamp_min": "max",
    "clamp_max": "min",
    "true_divide": "div",
    "floor_divide": "floordiv",
    "fmod": "rem",
    "remainder": "mod",
    "bitwise_not": "not",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "bitwise_left_shift": "shl",
    "bitwise_right_shift": "shr",
    "__and__": "and",
    "__or__": "or",
    "__xor__": "xor",
    "__lshift__": "shl",
    "__rshift__": "shr",
}
_ON_BOOLEANS = {"add": "or", "max": "or", "mul": "and", "min": "and"}


def _stays_wide(function: str, out: Result, position: int, x: Operand) -> bool:
    """Whether PyTorch computes with a scalar as it is, and not rounded to a half type."""
    if isinstance(x, Value) and math.prod(x.shape) > 1:
        return False
    if function in ("mul", "div", "floordiv"):
        return position == 1 or not out.is_on_cpu
    return function in ("add", "sub") and not out.is_on_cpu and not isinstance(x, Value)


def _promoted(function: str, out: Result, *operands: Operand) -> Value:
    if out.dtype == torch.bool:
        function = _ON_BOOLEANS.get(function, function)

    def promote(position: int, x: Operand) -> Value:
        is_promoted = isinstance(x, Value) and x.dtype == out.dtype
        is_wide = not is_promoted and _stays_wide(function, out, position, x)
        return g.cast(x, g.compute_type(out.dtype) if is_wide else out.dtype)

    return g.apply(function, *itertools.starmap(promote, enumerate(operands)), dtype=out.dtype)


def _common_type(*operands: Operand) -> torch.dtype:
    def stand_in(x: Operand) -> Any:
        return torch.empty(x.shape, dtype=x.dtype, device="meta") if isinstance(x, Value) else x

    return torch.result_type(*map(stand_in, operands))


def _compare(function: str, _: Result, lhs: Operand, rhs: Operand) -> Value:
    dtype = _common_type(lhs, rhs)
    if dtype == torch.bool and function not in ("eq", "ne"):
        dtype = torch.uint8
    return g.apply(function, g.cast(lhs, dtype), g.cast(rhs, dtype))


def _classify(function: str, out: Result, x: Value) -> Value:
    return g.splat(0, out.dtype, out.shape) if g.is_exact(x.dtype) else g.apply(function, x)


def _round(function: str, _: Result, x: Value) -> Value:
    return g.apply(function, x) if x.dtype.is_floating_point else x


def _logical(function: str, _: Result, *operands: Value) -> Value:
    return g.apply(function, *(g.cast(x, torch.bool) for x in operands))


def _scaled(function: str, out: Result, lhs: Operand, rhs: Operand, alpha: Scalar = 1) -> Value:
    if alpha != 1:
        factor = g.cast(alpha, out.dtype) if out.is_on_cpu else alpha
        rhs = _promoted("mul", out, rhs, factor)
    return _promoted(function, out, lhs, rhs)


for _name, _function in _FUNCTIONS.items():
    lowers(_name)(partial(_promoted, _function))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    lowers(_name)(partial(_compare, _name))
for _name in ("isnan", "isinf"):
    lowers(_name)(partial(_classify, _name))
for _name in ("floor", "ceil", "trunc", "round"):
    lowers(f"{_name}.default", f"prims::{_name}")(partial(_round, _name))
for _name in ("not", "and", "or", "xor"):
    lowers(f"logical_{_name}")(partial(_logical, _name))
for _name in ("add", "sub"):
    lowers(_name)(partial(_scaled, _name))


@lowers("rsub")
def rsub(out: Result, lhs: Value, rhs: Operand, alpha: Scalar = 1) -> Value:
    return _scaled("sub", out, rhs, lhs, alpha)


@lowers("div")
def div(out: Result, lhs: Operand, rhs: Operand, rounding_mode: str | None = None) -> Value:
    quotient = _promoted("floordiv" if rounding_mode == "floor" else "div", out, lhs, rhs)
    return _round("trunc", out, quotient) if rounding_mode == "trunc" else quotient


@lowers("reciprocal")
def reciprocal(out: Result, x: Value) -> Value:
    return _promoted("div", out, 1, x)


@lowers("pow")
def power(out: Result, base: Operand, exponent: Operand) -> Value:
    if isinstance(base, Value) and not isinstance(exponent, Value):
        # PyTorch defines these exponents without pow, whose edge cases differ.
        x = g.cast(base, out.dtype)
        if exponent in (2, 3):
            return x * x if exponent == 2 else x * x * x
        if exponent in (0.5, -0.5):
            return g.apply("sqrt" if exponent > 0 else "rsqrt", x)
    return _promoted("pow", out, base, exponent)


@lowers("log2")
def log2(out: Result, x: Value) -> Value:
    return g.apply("log", g.widen(g.cast(x, out.dtype))) / math.log(2)


@lowers("log10")
def log10(out: Result, x: Value) -> Value:
    return g.apply("log", g.widen(g.cast(x, out.dtype))) / math.log(10)


@lowers("exp2")
def exp2(out: Result, x: Value) -> Value:
    return _promoted("pow", out, 2, x)


@lowers("signbit")
def signbit(_: Result, x: Value) -> Value:
    return (g.apply("copysign", 1, x) if x.dtype.is_floating_point else x) < 0


@lowers("isfinite")
def isfinite(_: Result, x: Value) -> Value:
    if not x.dtype.is_complex:
        raise UnsupportedError
    real, imag = (g.apply("abs", part) < math.inf for part in c.parts(x))
    return real & imag


@lowers("abs")
def absolute(_: Result, x: Value) -> Value:
    return g.apply("hypot", *c.parts(x)) if x.dtype.is_complex else g.apply("abs", x)


@lowers("angle")
def angle(out: Result, x: Value) -> Value:
    if x.dtype.is_complex:
        return g.apply("atan2", *reversed(c.parts(x)))
    x = g.cast(x, out.dtype)
    return g.apply("select", g.apply("isnan", x), x, where(out, x < 0, math.pi, 0))


@lowers("nextafter", "prims::nextafter")
def nextafter(out: Result, x: Value, toward: Value) -> Value:
    if out.dtype != g.compute_type(out.dtype):
        raise UnsupportedError(f"it steps through {out.dtype}")
    return _promoted("nextafter", out, x, toward)


@lowers("fmax")
def fmax(out: Result, lhs: Value, rhs: Value, function: str = "max") -> Value:
    lhs, rhs = g.cast(lhs, out.dtype), g.cast(rhs, out.dtype)
    result = g.apply("select", g.apply("ne", rhs, rhs), lhs, _promoted(function, out, lhs, rhs))
    return g.apply("select", g.apply("ne", lhs, lhs), rhs, result)


lowers("fmin")(partial(fmax, function="min"))


@lowers("gelu")
def gelu(_: Result, x: Value, approximate: str = "none") -> Value:
    return g.apply("gelu_tanh" if approximate == "tanh" else "gelu", x)


@lowers("clamp", "clip")
def clamp(out: Result, x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    x = x if low is None else _promoted("max", out, x, low)
    return x if high is None else _promoted("min", out, x, high)


@lowers("hardtanh")
def hardtanh(out: Result, x: Value, low: Scalar = -1, high: Scalar = 1) -> Value:
    return clamp(out, x, low, high)


@lowers("hardsigmoid")
def hardsigmoid(out: Result, x: Value) -> Value:
    return clamp(out, x + 3, 0, 6) / 6


@lowers("hardswish")
def hardswish(out: Result, x: Value) -> Value:
    return x * hardsigmoid(out, x)


@lowers("threshold")
def threshold(out: Result, x: Value, limit: Scalar, fill: Scalar) -> Value:
    bound = g.cast(limit, g.compute_type(x.dtype) if out.is_on_cpu else x.dtype)
    return where(out, g.apply("le", x, bound), fill, x)


@lowers("leaky_relu")
def leaky_relu(_: Result, x: Value, slope: Scalar = 0.01) -> Value:
    return g.apply("select", g.apply("gt", x, 0), x, x * slope)


@lowers("where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar", "prims::where")
def where(out: Result, condition: Value, then: Operand, otherwise: Operand) -> Value:
    choices = (g.cast(x, out.dtype) for x in (then, otherwise))
    return g.apply("select", g.cast(condition, torch.bool), *choices)


@lowers("masked_fill")
def masked_fill(out: Result, x: Value, mask: Value, fill: Operand) -> Value:
    return where(out, mask, fill, x)


def refuse_dropout(probability: float) -> None:
    if probability:
        raise UnsupportedError(f"dropout is random; {TRAINING_ADVICE}")


@lowers("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
def dropout(_: Result, x: Value, probability: float, training: bool) -> Value:
    refuse_dropout(probability if training else 0)
    return x


@lowers("native_dropout")
def native_dropout(
    out: Result, x: Value, probability: float, training: bool | None
) -> tuple[Value, Value]:
    kept = dropout(out, x, probability, training is not False)
    return kept, g.splat(True, torch.bool, x.shape)
