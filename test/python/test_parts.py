"""Under a tight limit, samples and halves of the heads are computed one after the other."""

import json
import subprocess

import pytest
import torch
from torch import nn
from torch.nn import functional as f

import autochunk
from autochunk import _native
from support import Function, assert_matches

TOKENS, WIDTH, HEAD = 3001, 128, 16


def rotate(x, angles):
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = angles.cos()[:, None], angles.sin()[:, None]
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)


class Block(nn.Module):
    def __init__(self, heads=8, key_heads=8, is_causal=False, has_bias=False):
        super().__init__()
        self.counts, self.is_causal = (heads, key_heads, key_heads), is_causal
        self.qkv = nn.Linear(WIDTH, sum(self.counts) * HEAD)
        self.out = nn.Linear(heads * HEAD, WIDTH)
        self.bias = nn.Parameter(torch.randn(heads, 1, TOKENS)) if has_bias else None

    def attend(self, x, angles):
        parts = self.qkv(x).split([count * HEAD for count in self.counts], -1)
        q, k, v = (part.unflatten(-1, (-1, HEAD)) for part in parts)
        q, k = (rotate(f.rms_norm(y, (HEAD,)), angles) for y in (q, k))
        q, k, v = (y.transpose(1, 2) for y in (q, k, v))
        mixed = f.scaled_dot_product_attention(
            q, k, v, self.bias, is_causal=self.is_causal, enable_gqa=True
        )
        return self.out(mixed.transpose(1, 2).flatten(2))

    def forward(self, streams, angles):
        mixed = self.attend(torch.cat([f.layer_norm(x, (WIDTH,)) for x in streams], 1), angles)
        parts = mixed.split([x.shape[1] for x in streams], 1)
        return [x + part for x, part in zip(streams, parts, strict=True)]


class Model(nn.Module):
    def __init__(self, text=0, **options):
        super().__init__()
        self.lengths = [text, TOKENS - text] if text else [TOKENS]
        self.up = nn.Linear(2, WIDTH)
        self.blocks = nn.ModuleList(Block(**options) for _ in range(3))

    def forward(self, x, angles):
        streams = [self.up(part) for part in x.split(self.lengths, 1)]
        for block in self.blocks:
            streams = block(streams, angles)
        return [x.sum(2) for x in streams]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"heads": 9, "key_heads": 9},
        {"heads": 12, "key_heads": 6, "is_causal": True},
        {"has_bias": True},
        {"text": 77},
        {"text": 77, "is_causal": True},
    ],
    ids=str,
)
def test_attention_by_halves(options, device):
    """One long sequence fits in less than its tokens, keys and values."""
    torch.manual_seed(0)
    model = Model(**options).to(device)
    inputs = torch.randn(1, TOKENS, 2, device=device), torch.randn(TOKENS, HEAD // 2, device=device)
    heads = options.get("heads", 8)
    fast = autochunk.compile(model, inputs, max_memory="min", max_slowdown=4, max_host_memory=0)
    assert_matches(fast(*inputs), model(*inputs))
    # A GPU's allocator takes more than such tensors. Causal queries stay in one stream.
    if device == "cpu" and not {"text", "is_causal"} <= options.keys():
        assert fast.report.peak_bytes < TOKENS * (2 * WIDTH + heads * HEAD) * 4


@pytest.mark.parametrize("batch", [1, 2])
def test_more_memory_is_never_slower(batch, tmp_path):
    inputs = torch.randn(batch, TOKENS, 2), torch.randn(TOKENS, HEAD // 2)
    autochunk.export(Model(text=77), inputs, path := tmp_path / "model.mlir", weights=False)
    command = [_native.find("bin/autochunk-compile"), path, "--target=cpu", "--plan-only", "--json"]
    estimates = [
        json.loads(subprocess.check_output([*command, f"--max-memory={share}%"]))["seconds"]
        for share in range(100, 51, -6)
    ]
    assert estimates == sorted(estimates)
    assert estimates[0] < estimates[-1]


def denoise(self, x, label):
    x = self.first(x) + self.labels(label)[:, :, None, None]
    for norm, conv in self.blocks:
        coarse = f.avg_pool2d(f.pad(norm(x), (1, 1, 1, 1), "reflect"), 2)
        x = x + conv(f.interpolate(coarse, scale_factor=2))
    return x.sum(1), x.flatten(2).amax(2).cumsum(1) @ self.labels.weight.T


@pytest.mark.parametrize("batch", [2, 3])
def test_small_batch_needs_the_memory_of_one_sample(batch, device):
    torch.manual_seed(0)
    blocks = (nn.ModuleList([nn.GroupNorm(4, 64), nn.Conv2d(64, 64, 3)]) for _ in range(6))
    members = {"first": nn.Conv2d(1, 64, 1), "labels": nn.Embedding(5, 64)}
    model = Function(denoise, blocks=nn.ModuleList(blocks), **members).to(device)
    inputs = torch.randn(batch, 1, 192, 192).to(device), torch.randint(5, (batch,)).to(device)
    options = {"max_memory": "min", "max_slowdown": 1.5, "max_host_memory": 0}
    one = autochunk.compile(model, tuple(x[:1] for x in inputs), **options)
    fast = autochunk.compile(model, inputs, **options)
    assert_matches(fast(*inputs), model(*inputs))
    if device == "cpu":  # On a GPU, launches use up the slowdown of so small a model.
        assert fast.report.peak_bytes < 1.2 * one.report.peak_bytes
