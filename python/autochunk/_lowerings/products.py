"""Matrix products and attention."""

import math
from collections.abc import Sequence

import torch

from autochunk._dialect import graph as g
from autochunk._dialect.graph import Scalar, Value
from autochunk._lowerings.pointwise import refuse_dropout
from autochunk._lowerings.registry import Result, UnsupportedError, lowers


@lowers("matmul", "mm.default", "bmm.default", "mv", "dot")
def matmul(out: Result, lhs: Value, rhs: Value) -> Value:
    lhs, rhs = g.cast(lhs, out.dtype), g.cast(rhs, out.dtype)
    rhs = g.reshape(rhs, (*rhs.shape, 1)) if rhs.rank == 1 else rhs
    return g.matmul(g.with_rank(lhs, 2), rhs)


@lowers("autochunk::wide_matmul")
def wide_matmul(out: Result, lhs: Value, rhs: Value) -> Value:
    return g.matmul(lhs, rhs, out.dtype)


@lowers("autochunk::routed_matmul")
def routed_matmul(out: Result, lhs: Value, rhs: Value, routes: Value) -> Value:
    if not all(rhs.shape):
        return g.splat(0, out.dtype, out.shape)
    return g.routed_matmul(lhs, rhs, g.reshape(g.cast(routes, torch.int64), (*routes.shape, 1)))


@lowers("linear")
def linear(out: Result, x: Value, weight: Value, bias: Value | None = None) -> Value:
    product = g.reshape(matmul(out, x, g.move_dim(weight, 0, -1)), out.shape)
    return product + g.cast(bias, out.dtype) if bias else product


@lowers("addmm.default", "baddbmm.default", "addmv")
def addmm(
    out: Result, addend: Value, lhs: Value, rhs: Value, beta: Scalar = 1, alpha: Scalar = 1
) -> Value:
    product = g.reshape(matmul(out, lhs, rhs), out.shape)
    product = product if alpha == 1 else product * alpha
    if beta == 0:  # The addend is then ignored, even where it is NaN.
        return product
    addend = g.cast(addend, out.dtype)
    return product + (addend if beta == 1 else addend * beta)


@lowers("addbmm")
def addbmm(out: Result, addend: Value, lhs: Value, rhs: Value, **factors: Scalar) -> Value:
    """The batch joins the dimension that is summed over."""
    inner = lhs.shape[0] * lhs.shape[2]
    lhs = g.reshape(g.move_dim(lhs, 0, 1), (out.shape[0], inner))
    return addmm(out, addend, lhs, g.reshape(rhs, (inner, out.shape[1])), **factors)


def _labels(term: str, rank: int) -> list[str]:
    """One label a dimension. Those under an ellipsis are numbered from the right."""
    before, _, after = term.partition("...")
    return [*before, *map(str, range(rank - len(before) - len(after), 0, -1)), *after]


def _arrange(x: Value, labels: Sequence[str], groups: Sequence[Sequence[str]]) -> Value:
    """Gives `x` one dimension for each group of labels."""
    sizes = dict(zip(labels, x.shape, strict=True))
    x = g.transpose(x, [labels.index(a) for group in groups for a in group if a in sizes])
    return g.reshape(x, [math.prod(sizes.get(a, 1) for a in group) for group in groups])


@lowers("einsum")
def einsum(out: Result, equation: str, operands: Sequence[Value], **_: object) -> Value:
    """Two operands become one product whose free dimensions stay apart, to be chunked alone."""
    terms, arrow, result_term = equation.replace(" ", "").partition("->")
    if len(operands) != 2 or not arrow or operands[0].dtype != operands[1].dtype:
        raise UnsupportedError
    lhs, rhs = operands
    left, right = map(_labels, terms.split(","), (lhs.rank, rhs.rank))
    result = _labels(result_term, out.rank)
    inner = [a for a in dict.fromkeys(left + right) if a not in result]
    left_sizes = dict(zip(left, lhs.shape, strict=True))
    right_sizes = dict(zip(right, rhs.shape, strict=True))
    repeats_a_label = len(left_sizes) < lhs.rank or len(right_sizes) < rhs.rank
    if repeats_a_label or not inner or any(left_sizes.get(a) != right_sizes.get(a) for a in inner):
        raise UnsupportedError

    rows = [a for a in result if a not in right][-1:]
    columns = [a for a in result if a not in left]
    batch = [a for a in result if a not in rows + columns]
    apart = [[a] for a in batch]
    product = matmul(
        out,
        _arrange(lhs, left, [*apart, rows, inner]),
        _arrange(rhs, right, [*apart, inner, columns]),
    )
    order = batch + rows + columns
    product = g.reshape(product, [out.shape[result.index(a)] for a in order])
    return _arrange(product, order, [[a] for a in result])


def _as_bias(mask: Value, dtype: torch.dtype) -> Value:
    if mask.dtype != torch.bool:
        return mask
    return g.apply("select", mask, g.splat(0, dtype), g.splat(-math.inf, dtype))


@lowers("autochunk::attention_gradient")
def attention_gradient(
    out: Result, tensors: Sequence[Value], mask: Value | None, causal: bool, scale: float
) -> Value:
    bias = None if mask is None else g.with_rank(_as_bias(mask, out.dtype), 4)
    operands = [g.move_dim(x, 1, 2) for x in tensors]
    return g.attention_gradient(operands, bias, out.shape, scale, causal=causal)


@lowers("scaled_dot_product_attention", "autochunk::attention")
def scaled_dot_product_attention(
    out: Result,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    dropout: float = 0,
    causal: bool = False,
    scale: float | None = None,
    **_: object,
) -> Value:
    refuse_dropout(dropout)
    if not all(key.shape):
        raise UnsupportedError
    batch = out.shape[:-3]
    query, key, value = (g.cast(x, out.dtype) for x in (query, key, value))

    def fold_batch(x: Value, heads: int = 1) -> Value:
        """To [batch, head, token, feature], with at least `heads` heads."""
        x = g.with_rank(x, len(batch) + 3)
        inner = (max(x.shape[-3], heads), *x.shape[-2:])
        return g.reshape(g.broadcast(x, batch + inner), (math.prod(batch), *inner))

    heads = out.shape[-3] if out.rank > 2 else 1
    key_heads = max(g.with_rank(x, 3).shape[-3] for x in (key, value))
    operands = fold_batch(query, heads), fold_batch(key, key_heads), fold_batch(value, key_heads)
    if operands[1].shape[1] != operands[2].shape[1]:
        raise UnsupportedError
    query, key, value = (g.move_dim(x, 1, 2) for x in operands)

    if mask is not None:
        mask = _as_bias(mask, out.dtype)
        if mask.dtype != g.compute_type(out.dtype):
            mask = g.cast(mask, out.dtype)
        if len(batch) > 1:
            shared = math.prod(mask.shape[:-3]) == 1
            mask = g.reshape(mask, mask.shape[-3:]) if shared else fold_batch(mask)
        mask = g.with_rank(mask, 4)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    return g.move_dim(g.attention(query, key, value, mask, scale, causal=causal), 2, 1)
