"""Chunking through convolutions and norms leaves no seams."""

import copy
import os

import pytest
import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812

import autochunk
import random_graphs
from benchmarks.measure import peak_bytes, relative_error
from support import Function, assert_matches, assert_same_step, assert_within_limit, compile_tightly

#: Longer runs choose other seeds, such as AUTOCHUNK_TEST_SEEDS=100:5100.
SEEDS = range(*map(int, os.environ.get("AUTOCHUNK_TEST_SEEDS", "0:12").split(":")))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph_at_a_random_limit(seed, device):
    model, x, limit = random_graphs.build(seed)
    model, x = model.to(device), x.to(device)
    expected, tolerance = model(x), 1e-4
    # A few graphs so magnify rounding that in f32 not even PyTorch's result means much.
    wide = copy.deepcopy(model).double()
    if relative_error(expected, exact := wide(x.double())) > 1e-5:
        model, x, expected, tolerance = wide, x.double(), exact, 1e-8
    fast = compile_tightly(model, (x,), limit=limit)
    assert_matches(fast(x), expected, tolerance)
    assert_within_limit(fast, (x,), device)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_training_step_at_a_random_limit(seed, device):
    model, x, limit = random_graphs.build(seed)
    model, x = model.to(device, torch.float64).train(), x.to(device, torch.float64)

    def pack_gradient(_, __, result):
        result.register_hook(lambda gradient: gradient.clone(memory_format=torch.contiguous_format))

    # PyTorch's own is wrong for a channels-last gradient with dimensions of size 1.
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._NormBase):
            module.register_forward_hook(pack_gradient)
    with torch.enable_grad():
        args = [x.requires_grad_(seed % 2 == 0)]
        assert_same_step(compile_tightly(model, args, limit=limit, training=True), model, args)


def _block(inputs, outputs):
    convolution = nn.Conv3d(inputs, outputs, 3, padding=1)
    return nn.Sequential(convolution, nn.InstanceNorm3d(outputs, affine=True), nn.LeakyReLU())


def unet_3d():
    def forward(self, x):
        skip = self.down(x)
        coarse = F.interpolate(self.middle(skip), skip.shape[2:], mode="trilinear")
        return self.up(torch.cat([skip, coarse], 1))

    model = Function(
        forward,
        down=nn.Sequential(_block(1, 16), _block(16, 16)),
        middle=nn.Sequential(nn.MaxPool3d(2), _block(16, 32), _block(32, 16)),
        up=nn.Sequential(_block(32, 16), nn.Conv3d(16, 2, 1)),
    )
    return model, torch.randn(1, 1, 61, 47, 53)


def super_resolution():
    def conv(inputs=32, outputs=32):
        return nn.Conv2d(inputs, outputs, 3, padding=1)

    def residual(*layers):
        return Function(lambda self, x: x + self.body(x), body=nn.Sequential(*layers))

    trunk = residual(*(residual(conv(), nn.ReLU(), conv()) for _ in range(8)), conv())
    model = nn.Sequential(conv(3), trunk, conv(32, 128), nn.PixelShuffle(2), conv(32, 3))
    return model, torch.randn(1, 3, 211, 127)


def assert_no_seams(result, expected):
    """No plane across any spatial axis, a chunk's border included, stands out in error."""
    assert_matches(result, expected)
    squares = (result - expected).double().square()
    for dim in range(2, result.dim()):
        planes = squares.movedim(dim, 0).flatten(1).mean(1).sqrt()
        assert planes.max() <= 10 * planes.mean()


@pytest.mark.parametrize("build", [unet_3d, super_resolution])
def test_a_quarter_of_pytorchs_memory(build, device):
    model, x = build()
    model, x = model.to(device).eval(), x.to(device)
    bright_and_dark = x * 0.1 + torch.linspace(-1, 1, x.shape[2], device=device).sign().view(
        -1, *[1] * (x.dim() - 3)
    )
    expected = [model(y) for y in (x, bright_and_dark)]
    fast = autochunk.compile(model, (x,), max_memory=peak_bytes(lambda: model(x), device) // 4)
    assert_within_limit(fast, (x,), device)
    for y, theirs in zip((x, bright_and_dark), expected, strict=True):
        assert_no_seams(fast(y), theirs)


def test_statistics_of_an_input_whose_mean_dwarfs_its_spread(device):
    model = nn.Sequential(nn.Upsample(scale_factor=4), nn.GroupNorm(2, 16), nn.Conv2d(16, 1, 3))
    model, x = model.to(device), torch.randn(1, 16, 53, 47, device=device) + 1000
    fast = autochunk.compile(model, (x,), max_memory="40%")
    result = fast(x)
    assert fast.report.regions
    assert_no_seams(result, model.double()(x.double()).float())


@pytest.mark.parametrize("channels", [16, 20])
def test_a_result_slides_over_its_input(channels, device):
    """The scan and argmax need their tensors whole, and the limit has room for only one."""

    def forward(self, x):
        y = self.conv(x.cumsum(1).sin().mT).mT
        return y.argmax(1), y[:, ::97]

    model = Function(forward, conv=nn.Conv1d(16, channels, 5, padding=2)).to(device)
    x = torch.randn(1, 2**18, 16, device=device).round()
    fast = autochunk.compile(model, (x,), max_memory=2**18 * channels * 5)
    assert_within_limit(fast, (x,), device)
    assert_matches(fast(x)[1], model(x)[1])
