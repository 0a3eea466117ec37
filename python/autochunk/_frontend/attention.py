"""Attention for training: fused in the forward pass, and written out again in the backward one.

So no scores are saved, and the backward pass can be chunked like any other ops.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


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
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if causal:
        queries, keys = (torch.arange(n, device=query.device) for n in scores.shape[-2:])
        scores = scores.masked_fill(keys > queries[:, None], -math.inf)
    if mask is None:
        weights = scores.softmax(-1)
    else:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
        weights = torch.ops.aten._safe_softmax(scores, -1)
    return functional.dropout(weights.to(value.dtype), dropout) @ value


_fused = torch.library.custom_op("autochunk::attention", _written_out, mutates_args=())


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4:]


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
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
    with torch.autocast(device, enabled=False):
        attend = _written_out if dropout_p else _fused
        result: Tensor = attend(query, key, value, attn_mask, dropout_p, is_causal, scale)
    return result
