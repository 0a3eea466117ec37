"""Masked rows, infinities, NaN and long sums come out as they do in PyTorch, chunked or not."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812

import autochunk
from support import Function, compile_tightly

SPECIAL = [math.inf, -math.inf, math.nan, 0.0, -0.0]


def assert_same_values(fast, model, args, tolerance=1e-4):
    options = {"rtol": tolerance, "atol": tolerance, "equal_nan": True}
    torch.testing.assert_close(fast(*args), model(*args), **options)


def _scores(q):
    return q @ q.mT / 4


ATTENTIONS = {
    "boolean mask": lambda q, keep: F.scaled_dot_product_attention(q, q, q, keep),
    "additive mask": lambda q, keep: F.scaled_dot_product_attention(q, q, q, keep.float().log()),
    "filled with -inf": lambda q, keep: _scores(q).masked_fill(~keep, -math.inf).softmax(-1) @ q,
    "filled with the least": lambda q, keep: _scores(q).where(keep, -3.4e38).softmax(-1) @ q,
    "-inf added": lambda q, keep: (_scores(q) + keep.float().log()).softmax(-1) @ q,
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_fully_masked_attention_rows(name, device):
    q, keep = torch.randn(1, 5, 307, 16, device=device), torch.rand(307, 307, device=device) < 0.5
    keep[[0, 100, 306]] = False
    keep[7, :300] = False
    model = Function(ATTENTIONS[name])
    assert_same_values(compile_tightly(model, (q, keep)), model, (q, keep))


def test_special_values_through_pointwise_ops(device):
    def forward(x, y):
        unary = (F.relu, F.relu6, F.leaky_relu, F.silu, F.softplus, F.elu, F.hardswish, F.mish)
        unary += (torch.sigmoid, torch.tanh, torch.exp, torch.log, torch.rsqrt, torch.erf)
        unary += (torch.sign, torch.round, torch.reciprocal, torch.nan_to_num, torch.isfinite)
        binary = (torch.maximum, torch.minimum, torch.fmax, torch.div, torch.pow, torch.atan2)
        binary += (torch.remainder, torch.eq, torch.ne, torch.ge, torch.logaddexp)
        identities = {"x * 0": x * 0, "x - x": x - x, "x / x": x / x, "clamp": x.clamp(-1, 1)}
        results = {f.__name__: f(x) for f in unary} | {f.__name__: f(x, y) for f in binary}
        return results | identities | {"not less": ~(x < y), "1 / -x": 1 / -x}

    values = torch.tensor([*SPECIAL, 1, -1, 0.5, -2.5, 100, -100, 1e30], device=device)
    model, args = Function(forward), torch.cartesian_prod(values, values).T.contiguous().unbind()
    assert_same_values(autochunk.compile(model, args), model, args)


@pytest.mark.parametrize("limit", [None, "10%"])
def test_special_values_through_reductions(limit, device):
    """Each column is reduced across all chunks, and has its special values in different ones."""

    def forward(x):
        y = (x[:, :, None] @ x.new_ones(1, 8)).flatten(1)
        return {
            **{f.__name__: f(y, 0) for f in (torch.sum, torch.mean, torch.amax, torch.amin)},
            **{f.__name__: f(y, 0) for f in (torch.logsumexp, torch.var)},
            "softmax": y.softmax(0)[[0, 5, -1]],
            "log_softmax": y.log_softmax(0)[[0, 5, -1]],
            "positions": (x.argmax(0), x.argmin(0)),
        }

    x = torch.randn(20011, 8, device=device)
    x[5, 0], x[5, 1], x[-1, 2] = math.inf, -math.inf, math.nan
    x[0, 3], x[-1, 3] = math.inf, -math.inf
    x[:15000, 4] = x[:, 5] = x[5000:, 6] = -math.inf
    model = Function(forward)
    fast = compile_tightly(model, (x,), limit=limit)
    assert bool(fast.report.regions) == bool(limit)
    assert_same_values(fast, model, (x,), tolerance=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_value_that_two_kernels_compute_is_the_same_in_both(dtype, device):
    def forward(x):
        cold, mixed = x * min(1e10, torch.finfo(dtype).max / 7), x * 0.7 + x.sin()
        shifted = cold - cold.amax(1, keepdim=True)
        is_largest = mixed == mixed.amax(1, keepdim=True)
        return cold.softmax(1), shifted.exp().amax(1), is_largest.any(1)

    model, x = Function(forward), torch.randn(64, 33, device=device).to(dtype)
    assert_same_values(autochunk.compile(model, (x,)), model, (x,))


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("groups", [1, 16])
def test_a_special_pixel_reaches_only_its_windows(value, groups, device):
    layers = nn.Conv2d(16, 16, 3, padding=1, groups=groups), nn.BatchNorm2d(16), nn.ReLU()
    model = nn.Sequential(*layers, nn.MaxPool2d(2), nn.Upsample(scale_factor=2)).eval().to(device)
    x = torch.randn(2, 16, 46, 38, device=device)
    x[1, 3, 21, 0] = value
    result = compile_tightly(model, (x,))(x).cpu()
    torch.testing.assert_close(result, model.cpu()(x.cpu()), rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_sums_neither_overflow_nor_stall(dtype, device):
    """The sums, or their parts in each chunk, pass f16's 65,504; the results do not."""

    def forward(self, x, signs):
        y = self.up(x)
        return (
            *(y.mean(0), y.var(0), (y * signs).sum(0), y.norm(dim=0) / 16, y.logsumexp(0)),
            F.group_norm(y.T[None], 4)[0, :, :5],
            F.avg_pool1d(y.T, 1024)[:, :5],
            signs.T @ y,
        )

    up = nn.Linear(2, 64, bias=False)
    up.weight.copy_(torch.randint(1, 3, (64, 2)))
    model = Function(forward, up=up).to(device, dtype)
    half = torch.randint(20, 40, (2**15, 2), device=device).to(dtype)
    x = torch.cat([half, half])
    x[0] += 8
    signs = torch.ones_like(x[:, :1])
    signs[2**15 :] = -1
    fast = autochunk.compile(model, (x, signs), max_memory="25%")
    results = [y.double() for y in fast(x, signs)]
    expected = model.double()(x.double(), signs.double())
    tolerance = 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(results, list(expected), rtol=tolerance, atol=tolerance)
