"""Seeded random graphs, with each tensor on a random side of the link, at random limits."""

import os
import random

import pytest
import torch
from torch import nn

import autochunk
import random_graphs
from streaming import assert_as_eager
from support import assert_same_step, compile_tightly

#: Longer runs choose other seeds, such as AUTOCHUNK_TEST_SEEDS=100:5100.
SEEDS = range(*map(int, os.environ.get("AUTOCHUNK_TEST_SEEDS", "0:3").split(":")))


def scattered(seed, link):
    """A model, its input, and the options to compile it with."""
    model, x, limit = random_graphs.build(1000 + seed)
    rng, model, x = random.Random(seed), model.double(), x.double()
    share = rng.choice((0, 0, 0.3, 1))
    link.move(*(w for w in model.parameters() if rng.random() < share))
    x = x.mT.contiguous().mT if rng.random() < 0.3 else x
    x = link.put(x) if rng.random() < 0.3 else x
    host_limit = rng.choice(("auto", "auto", 0))
    return model, x, {"limit": limit, "device": link.device, "max_host_memory": host_limit}


@pytest.mark.parametrize("seed", SEEDS)
def test_a_call(seed, link):
    model, x, options = scattered(seed, link)
    fast = compile_tightly(model, (x,), **options)
    autochunk.release(fast)
    with link.within(fast.report.peak_bytes):
        fast(x)
    assert_as_eager(fast, model, x, tolerance=1e-6)
    assert fast.report.peak_bytes <= fast.report.limit_bytes


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_a_training_step(seed, link):
    model, x, options = scattered(seed, link)
    rng = random.Random(seed)
    for weight in model.train().parameters():
        weight.requires_grad_(rng.random() < 0.6)

    def pack_gradient(_, __, result):
        if result.requires_grad:
            result.register_hook(lambda x: x.clone(memory_format=torch.contiguous_format))

    # PyTorch's own is wrong for a channels-last gradient with dimensions of size 1.
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._NormBase):
            module.register_forward_hook(pack_gradient)
    model.head.weight.requires_grad_()
    with torch.enable_grad():
        args = [x.requires_grad_(seed % 2 == 0)]
        fast = compile_tightly(model, args, training=True, **options)
        assert_same_step(fast, model, args, tolerance=1e-6)
