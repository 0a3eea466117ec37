"""Small models and comparisons that several test files use."""

import copy
import sys

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import autochunk
from autochunk._state.structure import flatten
from benchmarks.measure import peak_bytes, relative_error

needs_gpu = pytest.mark.gpu

#: torchrun, for two ranks on the loopback interface.
TWO_RANKS = [
    *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
]


class Function(nn.Module):
    """A module around a function, which takes `self` first if there are members."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        self.takes_self = bool(members)
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(*[self] * self.takes_self, *args, **kwargs)


def mlp(device="cpu"):
    """A model whose hidden activation is far larger than its input and output."""
    model = nn.Sequential(nn.Linear(8, 512), nn.GELU(), nn.Linear(512, 8))
    return model.to(device).eval(), torch.randn(256, 8, device=device)


def convnet(device="cpu"):
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Conv2d(8, 2, 3)
    )
    return model.to(device).eval(), torch.randn(2, 3, 12, 10, device=device)


def tensors_of(value):
    tensors = []
    flatten(value, tensors)
    return tensors


def assert_matches(result, expected, tolerance=1e-4):
    """The same structure and types, and a relative L2 error within `tolerance`."""
    ours, theirs = [], []
    assert flatten(result, ours) == flatten(expected, theirs)
    assert [(x.dtype, x.device) for x in ours] == [(x.dtype, x.device) for x in theirs]
    assert relative_error(ours, theirs) < tolerance


def compile_tightly(model, args, kwargs=None, limit="50%", **options):
    """Compiles at `limit`, or if that cannot be met at the minimum that the refusal names."""
    try:
        return autochunk.compile(model, args, kwargs, max_memory=limit, **options)
    except autochunk.MemoryLimitError as error:
        return autochunk.compile(model, args, kwargs, max_memory=error.minimum_bytes, **options)


def assert_within_limit(fast, args, device):
    """What the allocator sees stays within the plan, and the plan within the limit."""
    allocations = 1 + len(tensors_of(fast(*args)))
    alignment = 256 * allocations if device == "cpu" else 0
    measured = peak_bytes(lambda: fast(*args), device) - alignment
    assert 0 < measured <= fast.report.peak_bytes <= fast.report.limit_bytes


def as_real(x):
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def take_step(model, args, kwargs=None):
    """The results, the gradients of a fixed random loss, and the buffers after it."""
    results = tensors_of(model(*args, **(kwargs or {})))
    generator = torch.Generator().manual_seed(1)
    loss = sum(
        (x * torch.randn(x.shape, generator=generator).to(x)).sum()
        for x in map(as_real, results)
        if x.requires_grad
    )
    sources = [x for x in (*tensors_of((args, kwargs)), *model.parameters()) if x.requires_grad]
    gradients = torch.autograd.grad(loss, sources, allow_unused=True)
    return [x.detach() for x in results], gradients, list(model.buffers())


def assert_same_step(fast, model, args, kwargs=None, tolerance=1e-8):
    """A gradient that cancels out, as a bias's before a norm, is held against the largest."""
    # On a GPU, some of PyTorch's f64 kernels have constants of f32.
    on_cpu = pytree.tree_map_only(torch.Tensor, lambda x: x.cpu(), (args, kwargs))
    expected = take_step(copy.deepcopy(model).cpu(), *on_cpu)
    for ours, theirs in zip(take_step(fast, args, kwargs), expected, strict=True):
        assert [x is None for x in ours] == [x is None for x in theirs]
        given = zip(ours, theirs, strict=True)
        pairs = [(as_real(a), as_real(b)) for a, b in given if b is not None]
        floor = 1e-4 * max((b.double().norm() for _, b in pairs), default=0)
        for a, b in pairs:
            assert (a.shape, a.dtype) == (b.shape, b.dtype)
            assert (a.cpu().double() - b.double()).norm() <= tolerance * max(
                b.double().norm(), floor
            )
