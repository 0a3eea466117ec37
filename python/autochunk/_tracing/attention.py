"""Attention for training, which saves no scores.

The backward pass is one op where the runtime has a kernel for it. Otherwise it is written out, and
chunked like any other ops.

Half types round where they do in flash attention: only as operands of a product. A score near 90
in bf16 would be off by up to 0.25, and its weight by a quarter.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from autochunk._dialect.graph import compute_type


@torch.library.custom_op("autochunk::wide_matmul", mutates_args=())
def _wide_matmul(lhs: Tensor, rhs: Tensor) -> Tensor:
    """The product of half types, not rounded to one."""
    return lhs.float() @ rhs.float()


_wide_matmul.register_fake(lambda lhs, rhs: lhs.float() @ rhs.float())


def _multiply(lhs: Tensor, rhs: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    if lhs.itemsize == 2 and (dtype != lhs.dtype or scale != 1):
        product: Tensor = _wide_matmul(lhs, rhs)
        return (product * scale).to(dtype)
    return lhs @ rhs * scale


class _Product(torch.autograd.Function):
    """`lhs @ rhs * scale` in `dtype`. In both passes, operands round to the type of `rhs`."""

    @staticmethod
    def forward(ctx: Any, lhs: Tensor, rhs: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
        ctx.scale, ctx.lhs_dtype = scale, lhs.dtype
        lhs = lhs.to(rhs.dtype)
        ctx.save_for_backward(lhs, rhs)
        return _multiply(lhs, rhs, scale, dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        lhs, rhs = ctx.saved_tensors
        gradient = gradient.to(rhs.dtype)
        of_lhs = _multiply(gradient, rhs.mT, ctx.scale, ctx.lhs_dtype)
        return of_lhs, _multiply(lhs.mT, gradient, ctx.scale, rhs.dtype), None, None


def _written_out(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
) -> Tensor:
    if min(query.dim(), key.dim(), value.dim()) > 2:  # Each key head may serve several query heads.
        heads = query.shape[-3]
        key, value = (
            x.repeat_interleave(heads // x.shape[-3], -3) if 1 < x.shape[-3] < heads else x
            for x in (key, value)
        )
    multiply: Callable[..., Tensor] = _Product.apply
    # A tracer may leave the size open, and does not see the backward pass that uses this.
    scale = float(query.shape[-1] ** -0.5 if scale is None else scale)
    scores = multiply(query, key.mT, scale, compute_type(query.dtype))
    if causal:
        queries, keys = (torch.arange(n, device=query.device) for n in scores.shape[-2:])
        scores = scores.masked_fill(keys > queries[:, None], -math.inf)
    if mask is None:
        weights = scores.softmax(-1)
    else:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
        weights = torch.ops.aten._safe_softmax(scores, -1)
    return multiply(functional.dropout(weights, dropout), value, 1, value.dtype)


_fused = torch.library.custom_op("autochunk::attention", _written_out, mutates_args=())


@torch.library.custom_op("autochunk::attention_gradient", mutates_args=())
def _gradient(tensors: list[Tensor], mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    """`graph.attention_gradient`, which only a compiled program runs."""
    raise NotImplementedError


@_gradient.register_fake
def _gradient_type(tensors: list[Tensor], *_: object) -> Tensor:
    batch, heads, queries, features = tensors[0].shape
    key_heads, keys = tensors[1].shape[1:3]
    return tensors[0].new_empty(batch, heads // key_heads * queries + 2 * keys, key_heads, features)


def _has_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    return (
        query.dim() == key.dim() == 4
        and (query.itemsize == 2 or (query.itemsize == 4 and query.is_cpu))
        and key.shape == value.shape
        and query.shape[0] == key.shape[0]
        and query.shape[-1] <= 128
        and min(query.numel(), key.numel()) > 0
        and query.shape[1] % key.shape[1] == 0
        and (mask is None or (mask.dtype in (torch.bool, query.dtype) and not mask.requires_grad))
    )


def _differentiate_fused(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    query, key, value, mask, result = ctx.saved_tensors
    _, causal, scale = ctx.options
    scale = float(query.shape[-1] ** -0.5 if scale is None else scale)
    rows = _gradient([query, key, value, result, gradient], mask, causal, scale)
    keys = key.shape[2]
    of_query, of_key, of_value = rows.split([rows.shape[1] - 2 * keys, keys, keys], 1)
    of_query = of_query.unflatten(1, (-1, query.shape[2])).movedim(1, 3).flatten(2, 3)
    return *(x.transpose(1, 2) for x in (of_query, of_key, of_value)), None, None, None, None


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.is_fused = _has_kernel(*inputs[:4]) and (inputs[6] is None or inputs[6] > 0)
    ctx.save_for_backward(*inputs[:4], *[output] * ctx.is_fused)
    ctx.options = inputs[4:]


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    if ctx.is_fused:
        return _differentiate_fused(ctx, gradient)
    tensors = [
        x.detach().requires_grad_() if needed else x
        for x, needed in zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False)
    ]
    with torch.enable_grad():
        result = _written_out(*tensors, *ctx.options)
    wanted = [x for x, needed in zip(tensors, ctx.needs_input_grad, strict=False) if needed]
    gradients = iter(torch.autograd.grad(result, wanted, gradient))
    return tuple(next(gradients) if needed else None for needed in ctx.needs_input_grad)


_fused.register_fake(_written_out)
_fused.register_autograd(_differentiate, setup_context=_save)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Stands in for PyTorch's function. With dropout, both passes are written out."""
    device = query.device.type
    if torch.is_autocast_enabled(device) and query.dtype != torch.float64:
        query, key, value = (x.to(torch.get_autocast_dtype(device)) for x in (query, key, value))
        if attn_mask is not None and attn_mask.is_floating_point():
            attn_mask = attn_mask.to(query.dtype)
    with torch.autocast(device, enabled=False):
        attend = _written_out if dropout_p else _fused
        result: Tensor = attend(query, key, value, attn_mask, dropout_p, is_causal, scale)
    return result
