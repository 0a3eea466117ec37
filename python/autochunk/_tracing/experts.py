"""Mixtures of experts, as products in which each row names its own matrix.

The rows stay in the order of their tokens and every size is static, so a layer of experts is
chunked like any other.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def _by_expert(routes: Tensor, experts: int, rows: Tensor) -> Tensor:
    """For each expert, the [row, feature] of `rows` with zeros for those that go elsewhere."""
    is_chosen = routes.flatten() == torch.arange(experts, device=routes.device)[:, None]
    return rows.flatten(0, -2).where(is_chosen[..., None], 0)


@torch.library.custom_op("autochunk::routed_matmul", mutates_args=())
def routed_matmul(lhs: Tensor, rhs: Tensor, routes: Tensor) -> Tensor:
    """`graph.routed_matmul`, for routes of [token, slot]."""
    rows = _by_expert(routes, len(rhs), lhs.expand(*routes.shape, -1))
    return (rows @ rhs).sum(0).view(*routes.shape, -1)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    lhs, rhs, routes = ctx.saved_tensors
    of_lhs = of_rhs = None
    if ctx.needs_input_grad[0]:
        of_lhs = routed_matmul(gradient, rhs.mT, routes).sum_to_size(lhs.shape)
    if ctx.needs_input_grad[1]:
        rows = _by_expert(routes, len(rhs), lhs.expand(*routes.shape, -1))
        of_rhs = rows.mT @ gradient.flatten(0, 1)
    return of_lhs, of_rhs, None


routed_matmul.register_fake(lambda lhs, rhs, routes: lhs.new_empty(*routes.shape, rhs.shape[2]))
routed_matmul.register_autograd(_differentiate, setup_context=_save)


def grouped_mm(
    lhs: Tensor, rhs: Tensor, offs: Tensor | None = None, bias: None = None, out_dtype: Any = None
) -> Tensor:
    """`torch._grouped_mm`. Where that leaves the result unset, past the last group, it is zero."""
    if bias is not None or out_dtype not in (None, lhs.dtype):
        raise RuntimeError("grouped_mm takes no bias, and gives the type of its operands")
    if (offs is None) != (lhs.ndim == rhs.ndim == 3):
        raise RuntimeError("grouped_mm takes offsets if, and only if, an operand is a matrix")
    if offs is None:
        return lhs @ rhs
    if lhs.ndim == 3:
        return grouped_mm(rhs.mT, lhs.mT, offs).mT
    ragged = len(lhs) if rhs.ndim == 3 else len(rhs)
    routes = (torch.arange(ragged, device=lhs.device)[:, None] >= offs).sum(1, keepdim=True)
    if rhs.ndim == 2:
        return _by_expert(routes, len(offs), lhs.mT).mT @ rhs
    if len(offs) != len(rhs) or lhs.shape[1] != rhs.shape[1] or lhs.dtype != rhs.dtype:
        raise RuntimeError("the sizes or types of grouped_mm's operands do not match")
    product: Tensor = routed_matmul(lhs[:, None], rhs, routes)
    return product[:, 0]


def hidream_forward(layer: Any, x: Tensor) -> Tensor:
    """The layer of diffusers' HiDream, which counts each expert's tokens in NumPy."""
    routes, weights, _ = layer.gate(x)
    rows = x.flatten(0, -2)
    result = torch.zeros_like(rows)
    for number, expert in enumerate(layer.experts):
        (chosen,) = torch.where((routes == number).any(1))
        weight = weights.where(routes == number, 0).sum(1, keepdim=True)[chosen]
        result = result.index_add(0, chosen, (expert(rows[chosen]) * weight).to(x.dtype))
    return result.view_as(x).add(layer.shared_experts(x))


def forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """What each `experts_implementation` of transformers computes."""

    def project(x: Tensor, name: str) -> Tensor:
        weight = getattr(experts, name)
        matrices = weight if experts.is_transposed else weight.mT
        product: Tensor = routed_matmul(x.to(weight.dtype), matrices, top_k_index)
        if not experts.has_bias:
            return product
        # A route past the last expert stands for one that another rank has, and has no weight.
        bias: Tensor = getattr(experts, f"{name}_bias")[top_k_index.clamp(0, len(weight) - 1)]
        return product + bias

    if experts.has_gate:
        hidden = experts._apply_gate(project(hidden_states[:, None], "gate_up_proj"))
    else:
        hidden = experts.act_fn(project(hidden_states[:, None], "up_proj"))
    results = project(hidden, "down_proj")
    if getattr(experts, "has_post_expert_norm", False):
        routes = top_k_index.flatten().clamp(0, len(experts.down_proj) - 1)
        results = experts._apply_post_expert_norm(results.flatten(0, 1), routes).view_as(results)
    weighted = results * top_k_weights[..., None]
    return weighted.sum(1).to(hidden_states.dtype)
