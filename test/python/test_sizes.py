"""Sizes at the edges: uneven chunks, and prime, tiny and empty dimensions."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812

import autochunk
from support import Function, assert_matches, assert_within_limit, compile_tightly


def test_five_heads_in_chunks_of_two(device):
    """Two scans need each head's scores whole, which leaves only the heads to split."""

    def forward(q, k):
        scores = (q @ k.mT).cumsum(1).cumsum(2)
        return scores.tanh() @ k

    model, (q, k) = Function(forward), torch.randn(2, 5, 2003, 4, device=device) / 30
    unchunked = autochunk.compile(model, (q, k), max_memory=None).report.peak_bytes
    fast = autochunk.compile(model, (q, k), max_memory=unchunked * 46 // 100)
    assert "5 in chunks of 2" in str(fast.report)
    assert_matches(fast(q, k), model(q, k))
    assert_within_limit(fast, (q, k), device)


def _every_kind_of_step():
    def forward(self, images):
        y = F.interpolate(self.conv(images).relu(), scale_factor=2)
        tokens = self.norm(self.up(y.flatten(2).mT))
        heads = tokens.unflatten(2, (5, 8)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads)
        return mixed.softmax(2).cumsum(2).sum(1), tokens.sum((0, 1))

    layers = {"conv": nn.Conv2d(3, 8, 3, padding=1), "up": nn.Linear(8, 40)}
    return Function(forward, **layers, norm=nn.LayerNorm(40))


@pytest.mark.parametrize("sizes", [(3, 13, 17), (1, 1, 251), (1, 1, 1), (0, 5, 7)], ids=str)
def test_prime_single_and_empty_dimensions(sizes, device):
    model, x = _every_kind_of_step().to(device), torch.randn(sizes[0], 3, *sizes[1:], device=device)
    fast = compile_tightly(model, (x,), limit="20%")
    torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)


def test_empty_tensors_among_full_ones(device):
    def forward(self, x, none):
        return (
            torch.cat([none, x, none], 1),
            none @ none.T + 1,
            (none.sum(1), none.prod(1), none.mean(1), none.bool().all(1), none.bool().any()),
            (none.softmax(1), none.cumsum(1), none.argsort(1), none.T.amax(1), none.T @ x),
            x.index_select(1, none[0].long()),
            x.scatter_add(1, none.long(), none),
            self.linear(x[:0]),
            F.layer_norm(x[:0], (5,)),
            F.pad(none, (1, 2), value=3.0),
            F.scaled_dot_product_attention(x[None, :0], x[None], x[None]),
            F.scaled_dot_product_attention(x[None], x[None, :0], x[None, :0]),
        )

    model = Function(forward, linear=nn.Linear(5, 2)).to(device)
    args = torch.randn(3, 5, device=device), torch.empty(3, 0, device=device)
    torch.testing.assert_close(autochunk.compile(model, args)(*args), model(*args), equal_nan=True)
