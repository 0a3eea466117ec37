"""Attention in half types is as accurate as PyTorch's, judged by f64."""

import pytest
import torch
from torch.nn import functional as f

import autochunk
from support import Function, compile_tightly

VARIANTS = {
    "plain": lambda q, k, v: f.scaled_dot_product_attention(q, k, v),
    "causal": lambda q, k, v: f.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.13),
    "grouped": lambda q, k, v: f.scaled_dot_product_attention(
        q, k[:, :2], v[:, :2], enable_gqa=True
    ),
    "masked": lambda q, k, v: f.scaled_dot_product_attention(
        q, k, v, torch.arange(128, device=q.device).expand(128, 128) % 5 > 0
    ),
}


def error(x, exact):
    return ((x - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize(
    ("variant", "dtype", "limit"),
    [
        pytest.param(name, dtype, limit, marks=[] if is_quick else [pytest.mark.slow])
        for name in VARIANTS
        for dtype in (torch.bfloat16, torch.float16)
        for limit in (None, 1)
        for is_quick in [(name, dtype, limit) == ("plain", torch.bfloat16, 1)]
    ],
    ids=str,
)
def test_gradients_with_large_scores(variant, dtype, limit, device):
    """Offsets, as biases give, make the scores about 90 and their gradients cancel."""
    model = Function(VARIANTS[variant])
    *inputs, slope = ((torch.randn(1, 4, 128, 64) + n).to(device, dtype) for n in (3, 3, 1, 0))

    def gradients(function, to):
        leaves = [x.to(to).requires_grad_() for x in inputs]
        return torch.autograd.grad(function(*leaves), leaves, slope.to(to))

    with torch.enable_grad():
        exact, eager = gradients(model, torch.float64), gradients(model, dtype)
        ours = gradients(compile_tightly(model, inputs, limit=limit, training=True), dtype)
    for a, b, truth in zip(ours, eager, exact, strict=True):
        assert error(a, truth) <= 1.25 * error(b, truth)


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)]
)
def test_a_bias_in_f32_keeps_its_precision(dtype, device):
    """Among the biases are one along the keys, a matrix, and one past the range of f16."""

    def attend(*inputs):
        q, k, wide_q, wide_k, *biases = inputs
        results = [f.scaled_dot_product_attention(q, k, k, bias) for bias in biases]
        return [*results, f.scaled_dot_product_attention(wide_q, wide_k, wide_k, biases[1])]

    inputs = [torch.randn(1, 2, n, d).to(device, dtype) for d in (8, 160) for n in (37, 301)]
    biases = [torch.arange(301.0)[None] / 3 + 9000, torch.randn(2, 37, 301) + 5000]
    inputs += [x.to(device) for x in (*biases, torch.randn(37, 301) - 70_000)]
    results = autochunk.compile(Function(attend), inputs)(*inputs)
    for ours, exact in zip(results, attend(*(x.double() for x in inputs)), strict=True):
        assert ours.dtype == dtype
        assert error(ours, exact) < 5e-3


@pytest.mark.parametrize("limit", [None, 1])
def test_gradients_under_a_large_mask(limit, device):
    """The fused op takes its mask whole, so the smallest limit has it written out."""

    def attend(q, k, v):
        behind = torch.arange(1024, device=q.device)[:, None] - torch.arange(1024, device=q.device)
        return f.scaled_dot_product_attention(q, k, v, behind.abs() % 200 < 50, enable_gqa=True)

    model = Function(attend)
    *inputs, slope = (torch.randn(1, n, 1024, 8).to(device, torch.bfloat16) for n in (2, 1, 1, 2))
    inputs = [x.requires_grad_() for x in inputs]
    with torch.enable_grad():
        fast = compile_tightly(model, inputs, limit=limit, training=True)
        ours = torch.autograd.grad(fast(*inputs), inputs, slope)
        wide = [x.double() for x in inputs]
        exact = torch.autograd.grad(model(*wide), wide, slope.double())
    assert max(map(error, ours, exact)) < 5e-3
    mask_bytes = 2 * 1024**2
    assert (fast.report.peak_bytes < mask_bytes) == (limit is not None)
