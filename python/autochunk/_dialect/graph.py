"""The ops of the graph dialect, as functions from values to a value.

Each function infers its result's type and spells the op as
the dialect in dialects/Graph does. Ops that would change nothing are left out.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch

from autochunk._dialect.bounds import Bounds, of_map
from autochunk._native import host

Shape: TypeAlias = Sequence[int]
Scalar: TypeAlias = bool | int | float

ELEMENT_TYPES = host.element_types()
PREDICATES = ("eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf")


@dataclass(frozen=True)
class Location:
    """Where in the model an op comes from."""

    module: str
    file: str = ""
    line: int = 0


@dataclass(eq=False, repr=False)
class Value:
    """A tensor, and the op that computes it.

    `assembly` is the op's text between its name and its types, with a `%` for each operand.
    """

    #: Its name in the dialect, such as "conv", or "" for an argument.
    op: str
    assembly: str
    operands: Sequence[Value]
    shape: tuple[int, ...]
    dtype: torch.dtype
    #: Whether the text ends in the result's type alone, or in a function type.
    prints_operand_types: bool = True
    #: The value of a constant whose elements are all one.
    number: Scalar | None = None
    _bounds: Bounds | None = None

    @property
    def bounds(self) -> Bounds:
        """What is known of the elements, which are integers."""
        return self._bounds or Bounds.of_type(self.dtype)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __add__(self, other: Operand) -> Value:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return apply("sub", self, other)

    def __mul__(self, other: Operand) -> Value:
        return apply("mul", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return apply("div", self, other)

    def __floordiv__(self, other: Operand) -> Value:
        return apply("floordiv", self, other)

    def __mod__(self, other: Operand) -> Value:
        return apply("mod", self, other)

    def __and__(self, other: Operand) -> Value:
        return apply("and", self, other)

    def __xor__(self, other: Operand) -> Value:
        return apply("xor", self, other)

    def __rshift__(self, other: Operand) -> Value:
        return apply("shr", self, other)

    def __lt__(self, other: Operand) -> Value:
        return apply("lt", self, other)

    def __ge__(self, other: Operand) -> Value:
        return apply("ge", self, other)


Operand: TypeAlias = Value | Scalar


def compute_type(dtype: torch.dtype) -> torch.dtype:
    """The type in which arithmetic on `dtype` is done."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def is_exact(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def resized(shape: Shape, dim: int, size: int) -> tuple[int, ...]:
    return (*shape[:dim], size, *shape[dim + 1 :])


def quote(text: str) -> str:
    """An MLIR string literal that holds no `%`."""
    plain = (
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\%' else f"\\{byte:02X}"
        for byte in text.encode(errors="replace")
    )
    return f'"{"".join(plain)}"'


def _literal(number: Scalar, dtype: torch.dtype = torch.float64) -> str:
    if dtype == torch.bool:
        return "true" if number else "false"
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        return str((int(number) - limits.min) % 2**limits.bits + limits.min)
    element = torch.tensor([float(number)], dtype=dtype, device="cpu")
    if not math.isfinite(element.item()):
        return "0x" + bytes(element.view(torch.uint8).tolist())[::-1].hex().upper()
    mantissa, e, exponent = repr(float(number)).partition("e")
    return f"{mantissa if '.' in mantissa else mantissa + '.0'}{e}{exponent}"


def _arrays(**arrays: Iterable[int]) -> str:
    return " ".join(f"{name} {[int(i) for i in array]}" for name, array in arrays.items())


def _slots(values: Sequence[Value]) -> str:
    return ", ".join("%" for _ in values)


def _op(
    op: str,
    assembly: str,
    operands: Sequence[Value],
    shape: Shape,
    dtype: torch.dtype | None = None,
) -> Value:
    return Value(op, assembly, operands, tuple(shape), dtype or operands[0].dtype)


def _source(op: str, assembly: str, shape: Shape, dtype: torch.dtype) -> Value:
    return Value(op, assembly, (), tuple(shape), dtype, prints_operand_types=False)


def _same_type(op: str, assembly: str, x: Value) -> Value:
    return Value(op, assembly, (x,), x.shape, x.dtype, prints_operand_types=False)


def _bounded(x: Value, bounds: Bounds | None) -> Value:
    if bounds and is_exact(x.dtype) and bounds.lie_within(*x.bounds):
        x._bounds = bounds
    return x


def _move(op: str, assembly: str, operands: Sequence[Value], shape: Shape) -> Value:
    """An op whose elements are among those of its first operand."""
    return _bounded(_op(op, assembly, operands, shape), operands[0]._bounds)


# Sources


def argument(shape: Shape, dtype: torch.dtype) -> Value:
    return Value("", "", (), tuple(shape), dtype)


def weight(key: str, shape: Shape, dtype: torch.dtype, home: str | None = None) -> Value:
    return _source("weight", quote(key) + (f" on {home}" if home else ""), shape, dtype)


def splat(number: Scalar, dtype: torch.dtype, shape: Shape = ()) -> Value:
    if dtype.is_complex:
        return _source("constant", str(number + 0j), shape, dtype)
    element = _literal(number, dtype) if math.prod(shape) else ""
    constant = _source("constant", f"dense<{element}>", shape, dtype)
    constant.number = number
    return _bounded(constant, Bounds.around([number]) if isinstance(number, int) else None)


def table(tensor: torch.Tensor) -> Value:
    def nested(items: Scalar | list[Scalar]) -> str:
        if isinstance(items, list):
            return f"[{', '.join(map(nested, items))}]"
        return _literal(items, tensor.dtype)

    elements = nested(tensor.tolist()) if tensor.numel() else ""
    bounds = None if tensor.is_floating_point() else Bounds.around(tensor.flatten().tolist())
    return _bounded(_source("constant", f"dense<{elements}>", tensor.shape, tensor.dtype), bounds)


def iota(size: int, dim: int = 0, rank: int = 1) -> Value:
    """0 to `size` along `dim` of a tensor whose other sizes are 1."""
    steps = _source("iota", f"dim {dim}", resized((1,) * rank, dim, size), torch.int64)
    return _bounded(steps, Bounds(0, max(size - 1, 0)))


def addresses(shape: Shape, strides: Sequence[int], offset: int) -> Value:
    """Where each element lies, in memory with these strides."""
    positions = splat(offset, torch.int64)
    for dim, stride in enumerate(strides):
        positions += iota(shape[dim], dim, len(shape)) * stride
    return positions


# Arithmetic


def apply(function: str, *operands: Operand, dtype: torch.dtype | None = None) -> Value:
    """`graph.map`, with NumPy's broadcasting and with Python numbers as operands.

    The type is by default that of the first tensor, `select`'s condition aside.
    """
    data = operands[1:] if function == "select" else operands
    dtype = dtype or next(x.dtype for x in data if isinstance(x, Value))
    values = [x if isinstance(x, Value) else splat(x, compute_type(dtype)) for x in operands]
    shape = broadcast_shape(*(x.shape for x in values))
    values = [with_rank(x, len(shape)) if x.rank else x for x in values]
    result_type = torch.bool if function in PREDICATES else dtype
    result = _op("map", f"{function} {_slots(values)}", values, shape, result_type)
    if not is_exact(dtype):
        return result
    return _bounded(result, of_map(function, [x.bounds for x in values]))


def cast(x: Operand, dtype: torch.dtype) -> Value:
    if not isinstance(x, Value):
        return splat(x, dtype)
    if x.dtype == dtype:
        return x
    bounds = x.bounds if is_exact(x.dtype) else None
    return _bounded(_op("cast", "%", [x], x.shape, dtype), bounds)


def assertion(condition: Value, message: str, *, of_index: bool = False) -> Value:
    """Fails the call unless all of `condition` holds."""
    holds = reshape(reduce("min", condition, range(condition.rank)), ())
    return _same_type("assert", f"% else {'index ' * of_index}{quote(message)}", holds)


def widen(x: Value) -> Value:
    return cast(x, compute_type(x.dtype))


# Data movement


def broadcast_shape(*shapes: Shape) -> tuple[int, ...]:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(s)) + tuple(s) for s in shapes), strict=True)
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in columns)


def reshape(x: Value, shape: Shape) -> Value:
    return x if x.shape == tuple(shape) else _move("reshape", "%", [x], shape)


def with_rank(x: Value, rank: int) -> Value:
    """Adds leading dimensions of size 1."""
    return reshape(x, (1,) * (rank - x.rank) + x.shape)


def transpose(x: Value, permutation: Sequence[int]) -> Value:
    if list(permutation) == list(range(x.rank)):
        return x
    return _move("transpose", f"% {list(permutation)}", [x], [x.shape[d] for d in permutation])


def move_dim(x: Value, source: int, target: int) -> Value:
    order = list(range(x.rank))
    order.insert(target % x.rank, order.pop(source))
    return transpose(x, order)


def broadcast(x: Value, shape: Shape) -> Value:
    x = with_rank(x, len(shape)) if x.rank else x
    return x if x.shape == tuple(shape) else _move("broadcast", "%", [x], shape)


def strided_slice(x: Value, starts: Sequence[int], steps: Sequence[int], shape: Shape) -> Value:
    if x.shape == tuple(shape) and not any(starts):
        return x
    return _move("slice", f"% {_arrays(starts=starts, steps=steps)}", [x], shape)


def narrow(x: Value, dim: int, start: int, size: int, step: int = 1) -> Value:
    starts, steps = resized((0,) * x.rank, dim, start), resized((1,) * x.rank, dim, step)
    shape = resized(x.shape, dim, size)
    return strided_slice(x, starts, steps, shape) if size else splat(0, x.dtype, shape)


def concat(pieces: Sequence[Value], dim: int) -> Value:
    if len(pieces) == 1:
        return pieces[0]
    shape = resized(pieces[0].shape, dim, sum(x.shape[dim] for x in pieces))
    whole = _op("concat", f"dim {dim} {_slots(pieces)}", pieces, shape)
    if not is_exact(whole.dtype):
        return whole
    return _bounded(whole, Bounds.around(end for x in pieces for end in x.bounds))


def pad(x: Value, mode: str, low: Sequence[int], high: Sequence[int], fill: Operand = 0) -> Value:
    if not any(low) and not any(high):
        return x
    operands = [x, cast(fill, x.dtype)] if mode == "constant" else [x]
    shape = [sum(sizes) for sizes in zip(low, x.shape, high, strict=True)]
    return _op("pad", f"{mode} {_slots(operands)} {_arrays(low=low, high=high)}", operands, shape)


def gather(x: Value, indices: Sequence[Value], dims: Sequence[int], shape: Shape) -> Value:
    indices = [cast(index, torch.int64) for index in indices]
    sizes = (size for size, dim in zip(x.shape, dims, strict=True) if dim < 0)
    is_safe = all(i.bounds.lie_within(0, n - 1) for i, n in zip(indices, sizes, strict=True))
    assembly = f"%[{_slots(indices)}] dims {list(dims)}{' clamped' * is_safe}"
    return _move("gather", assembly, [x, *indices], shape)


def resample(
    x: Value,
    interpolation: str,
    dim: int,
    size: int,
    scale: float,
    before: float,
    after: float,
    *,
    antialias: bool = False,
) -> Value:
    """With `antialias`, the filters are Pillow's."""
    grid = f"scale {_literal(scale)} before {_literal(before)} after {_literal(after)}"
    if antialias:
        grid += f" coefficient -0.5 stretch {_literal(max(scale, 1))} exclude_outside"
    return _op("resample", f"{interpolation} % dim {dim} {grid}", [x], resized(x.shape, dim, size))


@dataclass(frozen=True)
class Sampling:
    """How the points of a grid read an image."""

    interpolation: str
    padding: str
    align_corners: bool

    def __str__(self) -> str:
        flag = " align_corners" * self.align_corners
        return f"{self.interpolation} % at % padding {self.padding}{flag}"


def grid_sample(x: Value, grid: Value, sampling: Sampling, slope: int | None = None) -> Value:
    derivative = "" if slope is None else f" slope {slope}"
    return _op("grid_sample", f"{sampling}{derivative}", [x, grid], x.shape[:2] + grid.shape[1:-1])


def grid_spread(x: Value, grid: Value, shape: Shape, sampling: Sampling) -> Value:
    return _op("grid_spread", str(sampling), [x, grid], shape)


# Reductions and windows


def reduce(reducer: str, x: Value, dims: Iterable[int]) -> Value:
    dims = sorted(dims)
    if not dims:
        return x
    shape = [1 if d in dims else size for d, size in enumerate(x.shape)]
    assembly = f"{reducer} % dims {dims}"
    if not reducer.startswith("arg"):
        return _op("reduce", assembly, [x], shape)
    count = math.prod(x.shape[d] for d in dims)
    return _bounded(_op("reduce", assembly, [x], shape, torch.int64), Bounds(0, count - 1))


def _population(dims: Sequence[int], groups: int | None, rms: bool) -> str:
    """With `groups`, the first of `dims` is the one that falls into groups."""
    grouping = f" groups {groups} along {dims[0]}" if groups else ""
    return f"{'rms ' * rms}% dims {list(dims)}{grouping}"


def moments(
    x: Value, dims: Sequence[int], groups: int | None = None, *, rms: bool = False
) -> tuple[Value, Value]:
    """The mean and the biased variance."""
    shape = [1 if d in dims else size for d, size in enumerate(x.shape)]
    if groups:
        shape[dims[0]] = groups
    stack = _op("moments", _population(dims, groups, rms), [x], [2, *shape], compute_type(x.dtype))
    return reshape(narrow(stack, 0, 0, 1), shape), reshape(narrow(stack, 0, 1, 1), shape)


def pool(
    reducer: str,
    x: Value,
    shape: Shape,
    window: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    low: Sequence[int],
) -> Value:
    """Pools the last dimensions, as many as `window` has entries."""
    ones = [1] * (x.rank - len(window))
    geometry = _arrays(
        window=[*ones, *window],
        strides=[*ones, *strides],
        dilations=[*ones, *dilations],
        low=[0] * len(ones) + list(low),
    )
    dtype = torch.int64 if reducer == "argmax" else x.dtype
    return _op("pool", f"{reducer} % {geometry}", [x], shape, dtype)


def norm(
    x: Value, dims: Sequence[int], epsilon: float, groups: int | None = None, *, rms: bool = False
) -> Value:
    return _same_type("norm", f"{_population(dims, groups, rms)} epsilon {_literal(epsilon)}", x)


def batch_norm(
    x: Value,
    statistics: Sequence[Value],
    weight: Value | None,
    bias: Value | None,
    epsilon: float,
    *,
    centred: bool = False,
) -> Value:
    operands = [x, *statistics, weight or splat(1, x.dtype), bias or splat(0, x.dtype)]
    assembly = f"{'centred ' * centred}{_slots(operands)} epsilon {_literal(epsilon)}"
    return _op("batch_norm", assembly, operands, x.shape)


def softmax(x: Value, dim: int, *, log: bool = False) -> Value:
    return _same_type("softmax", f"{'log ' if log else ''}% dim {dim}", x)


# Library calls


def conv(x: Value, kernel: Value, shape: Shape, **geometry: Sequence[int]) -> Value:
    return _op("conv", f"%, % {_arrays(**geometry)}", [x, kernel], shape)


def conv_transpose(x: Value, kernel: Value, shape: Shape, **geometry: Sequence[int]) -> Value:
    return _op("conv_transpose", f"%, % {_arrays(**geometry)}", [x, kernel], shape)


def filter_gradient(x: Value, gradient: Value, shape: Shape, **geometry: Sequence[int]) -> Value:
    return _op("filter_gradient", f"%, % {_arrays(**geometry)}", [x, gradient], shape)


def matmul(lhs: Value, rhs: Value, dtype: torch.dtype | None = None) -> Value:
    """The product of operands of rank 2 or more, with NumPy's broadcasting."""
    batch = broadcast_shape(lhs.shape[:-2], rhs.shape[:-2])
    shape = (*batch, lhs.shape[-2], rhs.shape[-1])
    if not lhs.shape[-1]:
        return splat(0, dtype or lhs.dtype, shape)
    return _op("matmul", "%, %", [with_rank(x, len(shape)) for x in (lhs, rhs)], shape, dtype)


def routed_matmul(lhs: Value, rhs: Value, routes: Value) -> Value:
    return _op("routed_matmul", "%, %[%]", [lhs, rhs, routes], (*routes.shape[:-1], rhs.shape[2]))


def attention(
    query: Value, key: Value, value: Value, bias: Value | None, scale: float, *, causal: bool
) -> Value:
    """A row that `bias` masks entirely gives zeros."""
    operands, assembly = [query, key, value], "%, %, %"
    if bias is not None:
        operands.append(bias)
        assembly += " biases %"
    flags = " causal" * causal + " zero_masked" * (bias is not None)
    shape = (*query.shape[:-1], value.shape[-1])
    return _op("attention", f"{assembly} scale {_literal(scale)}{flags}", operands, shape)


def attention_gradient(
    operands: Sequence[Value], bias: Value | None, shape: Shape, scale: float, *, causal: bool
) -> Value:
    """`operands` are the query, the key, the value, the result and its gradient."""
    assembly = f"%, %, % gave %, %{' bias %' * (bias is not None)} scale {_literal(scale)}"
    operands = [*operands, bias] if bias is not None else operands
    return _op("attention_gradient", assembly + " causal" * causal, operands, shape)


def scan(combiner: str, x: Value, dim: int) -> Value:
    return _same_type("scan", f"{combiner} % dim {dim}", x)


def argsort(x: Value, dim: int, *, descending: bool) -> Value:
    order = _op("argsort", f"% dim {dim}{' descending' * descending}", [x], x.shape, torch.int64)
    return _bounded(order, Bounds(0, x.shape[dim] - 1))


def fft(x: Value, *, inverse: bool, real_size: int | None = None) -> Value:
    """`real_size` is that of the signal which an inverse transform is to give, if that is real."""
    size, parts = x.shape[-2:]
    line = (real_size, 1) if real_size else (size // 2 + 1 if parts == 1 else size, 2)
    return _op("fft", f"{'inverse ' * inverse}%", [x], (*x.shape[:-2], *line))


def scatter(
    combiner: str, x: Value, indices: Value, updates: Value, dim: int, *, in_order: bool = False
) -> Value:
    """`in_order` is for the operators whose sums are reproducible in PyTorch."""
    operands = [x, cast(indices, torch.int64), updates]
    order = " in_order" * (in_order and combiner == "sum" and x.dtype.is_floating_point)
    return _op("scatter", f"{combiner} %[%], % dim {dim}{order}", operands, x.shape)
