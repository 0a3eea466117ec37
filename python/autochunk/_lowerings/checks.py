"""The conditions on tensors' values without which PyTorch's kernels raise.

PyTorch's decompositions drop them, so they stand apart from how an operator is computed.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch._ops import OpOverload

from autochunk._dialect import graph as g
from autochunk._dialect.graph import Operand, Value


class Check(NamedTuple):
    assertion: Value
    #: A value that cannot be computed in full without failing in the same way.
    implied_by: Value | None = None
    #: Whether the model asks for it in so many words.
    is_explicit: bool = False


#: Takes the operator's first result, and then its arguments by the names in its schema.
Rule: TypeAlias = Callable[..., Iterator[Check]]

_RULES: dict[str, Rule] = {}


def _checks(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def find_checks(
    op: OpOverload, result: Value | None, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Check]:
    if op.namespace != "aten" or op._opname not in _RULES:
        return []
    names = ("x" if argument.name == "self" else argument.name for argument in op._schema.arguments)
    return list(_RULES[op._opname](result, **dict(zip(names, args, strict=False)), **kwargs))


def _require(condition: Value, message: str, *, of_index: bool = False) -> Iterator[Check]:
    if all(condition.shape):
        yield Check(g.assertion(condition, message, of_index=of_index))


def _unrepeated(x: Value) -> Value:
    return x.operands[0] if x.op == "broadcast" and all(x.shape) else x


def _is_within(index: Value, begin: int, end: int) -> Value:
    index = g.cast(index, torch.int64)
    return (index >= begin) & (index < end)


def _in_range(index: Value, size: int, *, wraps: bool = False) -> Iterator[Check]:
    begin = -size if wraps else 0
    if not index.bounds.lie_within(begin, size - 1):
        message = f"an index is out of range for a dimension of size {size}"
        yield from _require(_is_within(_unrepeated(index), begin, size), message, of_index=True)


def _is_class(holds: Value, classes: int) -> Iterator[Check]:
    return _require(holds, f"a target is out of range for {classes} classes", of_index=True)


def _is_probability(x: Value) -> Value:
    return (x >= 0) & g.apply("le", x, 1)


# Indices


@_checks("scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy", "index_reduce")
def _along(
    _: Value, x: Value, dim: int, index: Value, wraps: bool = False, **__: object
) -> Iterator[Check]:
    return _in_range(index, (x.shape or (1,))[dim], wraps=wraps)


_checks("index_fill")(partial(_along, wraps=True))


@_checks("put")
def _flat(_: Value, x: Value, index: Value, **__: object) -> Iterator[Check]:
    return _in_range(index, math.prod(x.shape), wraps=True)


@_checks("index_put")
def _by_dim(_: Value, x: Value, indices: Sequence[Value | None], **__: object) -> Iterator[Check]:
    if all(all(index.shape) for index in indices if index is not None):
        for size, index in zip(x.shape, indices, strict=False):
            if index is not None and index.dtype not in (torch.bool, torch.uint8):
                yield from _in_range(index, size, wraps=True)


def _ids(_: Value, weight: Value, indices: Value, **__: object) -> Iterator[Check]:
    return _in_range(indices, weight.shape[0])


def _gathering(rule: Rule, result: Value, **arguments: object) -> Iterator[Check]:
    """A gather checks the indices of those elements that are needed."""
    return (check._replace(implied_by=result) for check in rule(result, **arguments))


_checks("gather", "index_select")(partial(_gathering, _along))
_checks("take")(partial(_gathering, _flat))
_checks("index")(partial(_gathering, _by_dim))
_checks("embedding")(partial(_gathering, _ids))


@_checks("_embedding_bag", "_embedding_bag_forward_only")
def _bags(
    result: Value, weight: Value, indices: Value, offsets: Value, **_: object
) -> Iterator[Check]:
    yield from _ids(result, weight, indices)
    if offsets.shape[0]:
        is_valid = _is_within(offsets, 0, indices.shape[0] + 1)
        starts_at_zero = g.apply("eq", g.narrow(offsets, 0, 0, 1), 0)
        yield from _require(
            is_valid & starts_at_zero,
            "the offsets of embedding_bag must start at 0 and lie within its input",
        )


@_checks("max_unpool2d", "max_unpool3d")
def _winners(_: Value, indices: Value, output_size: g.Shape, **__: object) -> Iterator[Check]:
    return _in_range(indices, math.prod(output_size))


@_checks("searchsorted")
def _sorter(_: Value, sorter: Value | None = None, **__: object) -> Iterator[Check]:
    if sorter is not None:
        yield from _in_range(sorter, sorter.shape[-1])


def _targets(_: Value, x: Value, target: Value, ignore_index: int, **__: object) -> Iterator[Check]:
    is_ignored = g.apply("eq", g.cast(target, torch.int64), ignore_index)
    classes = x.shape[x.rank > 1]
    return _is_class(g.apply("or", is_ignored, _is_within(target, 0, classes)), classes)


_checks("nll_loss_forward", "nll_loss2d_forward")(partial(_gathering, _targets))


@_checks("multi_margin_loss")
def _margin_targets(
    _: Value, x: Value, target: Value, least: int = 0, **__: object
) -> Iterator[Check]:
    classes = (x.shape or (1,))[-1]
    return _is_class(_is_within(target, least, classes), classes)


_checks("multilabel_margin_loss_forward")(partial(_margin_targets, least=-1))


# Other values


@_checks("div", "floor_divide", "fmod", "remainder")
def _divisor(result: Value, other: Operand, **_: object) -> Iterator[Check]:
    if not g.is_exact(result.dtype) or not all(result.shape):
        return
    divisor = g.cast(_unrepeated(other) if isinstance(other, Value) else other, result.dtype)
    if divisor.bounds.least <= 0 <= divisor.bounds.most:
        yield from _require(g.cast(divisor, torch.bool), "integer division by zero")


@_checks("binary_cross_entropy")
def _probabilities(_: Value, x: Value, target: Value, **__: object) -> Iterator[Check]:
    return _require(
        _is_probability(x) & _is_probability(target),
        "all elements of binary_cross_entropy's input and target must be between 0 and 1",
    )


@_checks("bernoulli")
def _chances(_: Value, x: Value, p: Operand | None = None, **__: object) -> Iterator[Check]:
    if isinstance(chance := x if p is None else p, Value):
        yield from _require(_is_probability(chance), "a probability must be between 0 and 1")


@_checks("repeat_interleave")
def _repeats(
    result: Value, repeats: Operand, x: Value | None = None, **_: object
) -> Iterator[Check]:
    if x is None and isinstance(repeats, Value):
        total = g.reduce("sum", g.cast(repeats, torch.int64), [0])
        holds = (repeats >= 0) & g.apply("eq", total, result.shape[0])
        yield from _require(holds, "repeats must not be negative, and must add up to output_size")


@_checks("histc")
def _range(_: Value, x: Value, min: float = 0, max: float = 0, **__: object) -> Iterator[Check]:
    if min == max and x.dtype.is_floating_point:
        yield from _require(g.apply("abs", x) < math.inf, "the range of histc is not finite")


@_checks("_assert_async")
def _asserted(_: Value | None, x: Value, assert_msg: str = "", **__: object) -> Iterator[Check]:
    message = assert_msg or "the model asserts a value that is zero"
    yield Check(g.assertion(g.cast(x, torch.bool), message), is_explicit=True)
