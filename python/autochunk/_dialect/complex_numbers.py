"""Restates ops on complex values as ops on their real and imaginary parts.

The dialect has no complex type. A lowering builds complex values as it would real ones, and
`split` then leaves each as a "pair", which is never printed: its users read its operands.
Between programs and FFTs, the parts lie side by side in a last dimension of 2.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from autochunk._dialect import graph as g
from autochunk._dialect.graph import Operand, Value


class NoComplexFormError(Exception):
    """An op cannot be restated on the parts."""


def pair(real: Value, imag: Value | None = None) -> Value:
    """Without `imag`, it is known to be real."""
    given = [real] if imag is None else [real, imag]
    shape = g.broadcast_shape(*(x.shape for x in given))
    return Value("pair", "", [g.broadcast(x, shape) for x in given], shape, real.dtype.to_complex())


def _known_parts(x: Value) -> Sequence[Value]:
    if x.op == "pair":
        return x.operands
    # Any other complex value stands in for what could not be translated.
    assert not (x.op and x.dtype.is_complex), "it has to be split first"
    return [g.cast(x, x.dtype.to_real())]


def parts(x: Value) -> tuple[Value, Value]:
    real, *imag = _known_parts(x)
    return real, imag[0] if imag else g.broadcast(g.splat(0, real.dtype), real.shape)


def unpack(x: Value) -> Value:
    return pair(*(g.reshape(g.narrow(x, x.rank - 1, i, 1), x.shape[:-1]) for i in range(2)))


def pack(x: Value) -> Value:
    """Leaves a real value as it is."""
    if not x.dtype.is_complex:
        return x
    return g.concat([g.reshape(part, (*x.shape, 1)) for part in parts(x)], x.rank)


def table(tensor: torch.Tensor) -> Value:
    if tensor.is_complex():
        return unpack(g.table(torch.view_as_real(tensor.resolve_conj())))
    return g.table(tensor)


class _Number(NamedTuple):
    """The parts, in the type that they are computed in."""

    x: Value
    y: Value
    is_real: bool = False


def _widen(value: Value) -> _Number:
    x, y = map(g.widen, parts(value))
    return _Number(x, y, len(_known_parts(value)) == 1)


def _select(condition: Value, then: Operand, otherwise: Operand) -> Value:
    return g.apply("select", condition, then, otherwise)


def _is_zero(x: Value) -> Value:
    return g.apply("eq", x, 0)


def _multiply(a: _Number, b: _Number, times: Callable[[Value, Value], Value]) -> _Number:
    if a.is_real:
        return _Number(times(a.x, b.x), times(a.x, b.y), b.is_real)
    if b.is_real:
        return _Number(times(a.x, b.x), times(a.y, b.x))
    return _Number(times(a.x, b.x) - times(a.y, b.y), times(a.x, b.y) + times(a.y, b.x))


_mul = partial(_multiply, times=Value.__mul__)


def _div(a: _Number, b: _Number) -> _Number:
    if b.is_real:
        return _Number(a.x / b.x, a.y / b.x, a.is_real)
    # The squares of the divisor's own parts could overflow.
    larger = g.apply("max", g.apply("abs", b.x), g.apply("abs", b.y))
    x, y = b.x / larger, b.y / larger
    product, divisor = _mul(a, _Number(x, -y)), b.x * x + b.y * y
    return _Number(product.x / divisor, product.y / divisor)


def _reciprocal(z: _Number) -> _Number:
    return _div(_Number(g.splat(1, z.x.dtype), g.splat(0, z.x.dtype), True), z)


def _magnitude(z: _Number) -> Value:
    return g.apply("hypot", z.x, z.y)


def _sign(z: _Number) -> _Number:
    magnitude = _magnitude(z)
    divisor = _select(_is_zero(magnitude), 1, magnitude)
    return _Number(z.x / divisor, z.y / divisor)


def _exp(z: _Number) -> _Number:
    radius = g.apply("exp", z.x)
    return _Number(radius * g.apply("cos", z.y), radius * g.apply("sin", z.y))


def _expm1(z: _Number) -> _Number:
    sine = g.apply("sin", z.y / 2)
    return _Number(g.apply("expm1", z.x) * g.apply("cos", z.y) - sine * sine * 2, _exp(z).y)


def _log(z: _Number) -> _Number:
    return _Number(g.apply("log", _magnitude(z)), g.apply("atan2", z.y, z.x))


def _log1p(z: _Number) -> _Number:
    far, near = _log(_Number(z.x + 1, z.y)), g.apply("log1p", z.x * (z.x + 2) + z.y * z.y) / 2
    return _Number(_select(_magnitude(z) < 0.5, near, far.x), far.y)


def _sqrt(z: _Number) -> _Number:
    larger = g.apply("sqrt", _magnitude(z) / 2 + g.apply("abs", z.x) / 2)
    smaller = _select(_is_zero(larger), 0, g.apply("abs", z.y) / (larger * 2))
    is_left = z.x < 0
    y = g.apply("copysign", _select(is_left, larger, smaller), z.y)
    return _Number(_select(is_left, smaller, larger), y)


def _pow(base: _Number, exponent: _Number) -> _Number:
    power = _exp(_mul(exponent, _log(base)))
    at_zero = _is_zero(_magnitude(base)) & _is_zero(exponent.y)
    x = _select(at_zero, g.apply("pow", 0, exponent.x), power.x)
    return _Number(x, _select(at_zero, 0, power.y))


def _hyperbolic(name: str, derivative: str, z: _Number) -> _Number:
    x = g.apply(name, z.x) * g.apply("cos", z.y)
    return _Number(x, g.apply(derivative, z.x) * g.apply("sin", z.y))


def _tanh(z: _Number) -> _Number:
    """In terms of `exp(-2|x|)`, which cannot overflow."""
    exponent, cosine = g.apply("abs", z.x) * -2, g.apply("cos", z.y)
    decay, gap = g.apply("exp", exponent), g.apply("expm1", exponent)
    divisor = gap * gap + decay * cosine * cosine * 4
    x = g.apply("copysign", g.apply("expm1", exponent * 2), z.x)
    return _Number(x / divisor, decay * g.apply("sin", z.y * 2) * 2 / divisor)


def _sigmoid(z: _Number) -> _Number:
    power, overflows = _exp(_Number(-z.x, -z.y)), g.apply("isinf", g.apply("exp", -z.x))
    x, y, _ = _reciprocal(_Number(power.x + 1, power.y))
    return _Number(_select(overflows, 0, x), _select(overflows, 0, y))


def _roots_of_gaps(z: _Number) -> tuple[_Number, _Number]:
    """Those of `1 - z` and `1 + z`, from which Kahan's formulas keep to the branch cuts."""
    return _sqrt(_Number(-z.x + 1, -z.y)), _sqrt(_Number(z.x + 1, z.y))


def _asin(z: _Number) -> _Number:
    a, b = _roots_of_gaps(z)
    return _Number(g.apply("atan2", z.x, _mul(a, b).x), g.apply("asinh", a.x * b.y - a.y * b.x))


def _acos(z: _Number) -> _Number:
    a, b = _roots_of_gaps(z)
    return _Number(g.apply("atan2", a.x, b.x) * 2, g.apply("asinh", a.y * b.x - a.x * b.y))


def _acosh(z: _Number) -> _Number:
    angle = _acos(z)
    return _Number(g.apply("abs", angle.y), g.apply("copysign", angle.x, z.y))


def _atanh(z: _Number) -> _Number:
    a, b = _log1p(z), _log1p(_Number(-z.x, -z.y))
    return _Number((a.x - b.x) / 2, (a.y - b.y) / 2)


def _circular(odd: Callable[[_Number], _Number], z: _Number) -> _Number:
    """`-i odd(i z)`."""
    turned = odd(_Number(-z.y, z.x))
    return _Number(turned.y, -turned.x)


_sinh, _cosh = partial(_hyperbolic, "sinh", "cosh"), partial(_hyperbolic, "cosh", "sinh")

_FUNCTIONS: dict[str, Callable[..., _Number]] = {
    "neg": lambda z: _Number(-z.x, -z.y, z.is_real),
    "add": lambda a, b: _Number(a.x + b.x, a.y + b.y, a.is_real and b.is_real),
    "sub": lambda a, b: _Number(a.x - b.x, a.y - b.y, a.is_real and b.is_real),
    "mul": _mul,
    "div": _div,
    "sign": _sign,
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "sqrt": _sqrt,
    "rsqrt": lambda z: _reciprocal(_sqrt(z)),
    "pow": _pow,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": partial(_circular, _sinh),
    "cos": lambda z: _cosh(_Number(-z.y, z.x)),
    "tan": partial(_circular, _tanh),
    "sigmoid": _sigmoid,
    "asin": _asin,
    "acos": _acos,
    "atan": partial(_circular, _atanh),
    "asinh": partial(_circular, _asin),
    "acosh": _acosh,
    "atanh": _atanh,
}
#: How each test of a number follows from that of its parts.
_TESTS = {"eq": "and", "ne": "or", "isnan": "or", "isinf": "or"}
#: The ops, and the kinds of them, that treat both parts alike.
_LINEAR = {
    *("reshape", "transpose", "broadcast", "slice", "concat", "gather", "pad", "map select"),
    *("reduce sum", "reduce mean", "scan sum", "scatter sum", "scatter replace"),
}


def _narrow(z: _Number, dtype: torch.dtype) -> Value:
    return pair(*(g.cast(x, dtype.to_real()) for x in ([z.x] if z.is_real else [z.x, z.y])))


def _partwise(x: Value, index: int, operands: Sequence[Value]) -> Value:
    chosen = [parts(z)[index] if z.dtype.is_complex else z for z in operands]
    return dataclasses.replace(x, operands=chosen, dtype=x.dtype.to_real())


def _cast(x: Value, dtype: torch.dtype) -> Value:
    if dtype == torch.bool:
        return g.apply("or", *(g.cast(part, dtype) for part in parts(x)))
    converted = [g.cast(part, dtype.to_real()) for part in _known_parts(x)]
    return pair(*converted) if dtype.is_complex else converted[0]


def _restate(x: Value, operands: Sequence[Value]) -> Value:
    kind = x.assembly.partition(" ")[0]
    if x.op == "constant":
        number = complex(x.assembly)
        given = [number.real, number.imag] if number.imag else [number.real]
        return pair(*(g.splat(part, x.dtype.to_real(), x.shape) for part in given))
    if x.op == "cast":
        return _cast(operands[0], x.dtype)
    if x.op in ("matmul", "conv", "conv_transpose"):

        def times(a: Value, b: Value) -> Value:
            return dataclasses.replace(x, operands=(a, b), dtype=a.dtype)

        return _narrow(_multiply(_widen(operands[0]), _widen(operands[1]), times), x.dtype)
    if x.op == "map" and kind in _FUNCTIONS:
        return _narrow(_FUNCTIONS[kind](*map(_widen, operands)), x.dtype)
    if x.op == "map" and kind in _TESTS:
        return g.apply(_TESTS[kind], *(_partwise(x, i, operands) for i in range(2)))
    if x.op in _LINEAR or f"{x.op} {kind}" in _LINEAR:
        count = max(len(_known_parts(z)) for z in operands)
        return pair(*(_partwise(x, i, operands) for i in range(count)))
    raise NoComplexFormError


def split(results: Iterable[Value], known: Iterable[Value]) -> list[Value]:
    """Restates the ops between `known`, which have been split already, and `results`."""
    done = {x: x for x in known}

    def visit(x: Value) -> Value:
        if x not in done:
            operands = list(map(visit, x.operands)) if x.op else x.operands
            if x.op not in ("", "pair") and any(z.dtype.is_complex for z in (x, *operands)):
                done[x] = _restate(x, operands)
            else:
                is_same = operands == list(x.operands)
                done[x] = x if is_same or not x.op else dataclasses.replace(x, operands=operands)
        return done[x]

    return list(map(visit, results))
