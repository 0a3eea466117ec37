"""Each backward operator against PyTorch's, in f64, whole and in as little memory as possible."""

import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.nn import functional as f

from support import Function, assert_same_step, compile_tightly

IMAGE = (3, 4, 13, 11)


def layers(*modules):
    return Function(lambda self, x: [m(x) for m in self.parts], parts=nn.ModuleList(modules))


def attention(q, k, v):
    keep = torch.arange(9, device=q.device) % 4 != 1
    attend = f.scaled_dot_product_attention
    return [
        attend(q, k, v),
        attend(q, k, v, is_causal=True, scale=0.7),
        attend(q, k, v, keep[:, None] & keep),  # Some rows are wholly masked.
        attend(q, k, v, q[:1, :, :1, :1] * k[:, :1, :, 0].unsqueeze(-2)),
        attend(q, k[:, :2], v[:, :2], enable_gqa=True),
    ]


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -3 * gradient


def autograd_controls(x):
    with torch.no_grad():
        fixed = x.cos()
    hooked = x.sin()
    if hooked.requires_grad:
        hooked.register_hook(lambda gradient: gradient * 5)
    return [ReverseGradient.apply(x), x.detach() * x, fixed * x, hooked * 2, x, x[1], x.argmax(0)]


def indexing(self, x):
    ids = torch.arange(15, device=x.device).reshape(3, 5) * 7 % 6
    logits = self.table(ids) @ self.table.weight.T
    return [
        f.cross_entropy(logits.flatten(0, 1), ids.flatten(), ignore_index=2),
        x[:, ids[0] % 4],
        x.gather(2, ids[:, None, :, None]),
        x[1:, :, 2:9:3].flip(1),
        torch.cat([x, x.roll(2, 3)], 1).chunk(3, 1)[1],
        x.cumsum(2),
        f.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), 1),  # It restrides a channels-last result.
        (x * 2).as_strided((4, 5), (1, 7), 3),
        x.max(1).values,
    ]


CASES = {
    "conv2d": lambda: (
        layers(
            nn.Conv2d(4, 6, 3, padding=1),
            nn.Conv2d(4, 6, 1, stride=2, bias=False),
            nn.Conv2d(4, 6, (3, 2), stride=(2, 3), dilation=(2, 1), groups=2),
            nn.Conv2d(4, 4, 5, stride=2, padding=2, groups=4),
            nn.Conv2d(4, 2, 2, padding=3),
            nn.Conv2d(4, 2, 3, padding=1, padding_mode="reflect"),
        ),
        [IMAGE],
    ),
    "conv_transpose": lambda: (
        layers(
            nn.ConvTranspose2d(4, 6, 4, stride=2, padding=1),
            nn.ConvTranspose2d(4, 2, 3, stride=2, padding=1, output_padding=1, groups=2),
            nn.ConvTranspose2d(4, 2, 2, dilation=3, output_padding=2, padding=4),
        ),
        [IMAGE],
    ),
    "padding": lambda: (
        layers(
            nn.ReflectionPad2d((3, 1, 0, 12)),
            nn.ReplicationPad2d((2, 0, -1, 5)),
            nn.CircularPad2d(2),
            nn.ZeroPad2d((1, -2, 3, 0)),
        ),
        [IMAGE],
    ),
    "conv1d": lambda: (layers(nn.Conv1d(3, 5, 4, 3, 2), nn.MaxPool1d(3, 2)), [(2, 3, 29)]),
    "conv3d": lambda: (
        layers(nn.Conv3d(2, 3, 3, (1, 2, 1), 1), nn.MaxPool3d(2), nn.AvgPool3d(3, 2, 1)),
        [(1, 2, 5, 7, 6)],
    ),
    "pooling": lambda: (
        layers(
            nn.MaxPool2d(3, 2, 1),
            nn.MaxPool2d((2, 3), (3, 1), dilation=2, ceil_mode=True),
            nn.AvgPool2d(2),
            nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
            nn.AvgPool2d(2, 3, divisor_override=3),
            nn.AdaptiveAvgPool2d(1),
            nn.AdaptiveAvgPool2d((5, 17)),
            nn.AdaptiveMaxPool2d(4),
        ),
        [IMAGE],
    ),
    "resampling": lambda: (
        layers(
            nn.Upsample(scale_factor=2),
            nn.Upsample((7, 19)),
            nn.Upsample(scale_factor=1.7, mode="bilinear"),
            nn.Upsample((20, 5), mode="bicubic", align_corners=True),
            nn.PixelShuffle(2),
        ),
        [IMAGE],
    ),
    "norms": lambda: (
        layers(
            nn.BatchNorm2d(4, momentum=0.3),
            nn.BatchNorm2d(4, affine=False, track_running_stats=False),
            nn.BatchNorm2d(4).eval(),
            nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
            nn.GroupNorm(2, 4),
            nn.LayerNorm(IMAGE[2:]),
            nn.RMSNorm(IMAGE[3]),
            nn.Softmax(1),
            nn.LogSoftmax(-1),
        ),
        [IMAGE],
    ),
    "activations": lambda: (
        layers(
            *(nn.ReLU(), nn.ReLU6(), nn.LeakyReLU(), nn.PReLU(4), nn.ELU(), nn.SiLU(), nn.Mish()),
            *(nn.GELU(), nn.GELU("tanh"), nn.Tanh(), nn.Sigmoid(), nn.Softplus(), nn.GLU(1)),
            nn.Hardswish(),
        ),
        [IMAGE],
    ),
    "hardsigmoid": lambda: (nn.Hardsigmoid(), [IMAGE]),
    "attention": lambda: (Function(attention), [(2, 4, 9, 8)] * 3),
    "transformer_layer": lambda: (nn.TransformerEncoderLayer(8, 2, 32, dropout=0), [(7, 3, 8)]),
    "indexing": lambda: (Function(indexing, table=nn.Embedding(6, 8, padding_idx=1)), [IMAGE]),
    "autograd_controls": lambda: (Function(autograd_controls), [(3, 5)]),
    "weight_norm": lambda: (
        layers(*(nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 4, 2), dim=d) for d in (0, 2))),
        [(2, 3, 5)],
    ),
    "checkpoint": lambda: (
        Function(
            lambda x: torch.utils.checkpoint.checkpoint(torch.sin, x.exp(), use_reentrant=False)
        ),
        [(3, 5)],
    ),
    "lstm": lambda: (nn.LSTM(3, 4), [(5, 2, 3)]),
    "spectral_norm": lambda: (nn.utils.parametrizations.spectral_norm(nn.Linear(5, 7)), [(3, 5)]),
}


@pytest.fixture(autouse=True)
def _with_gradients(_seeded):
    with torch.enable_grad():
        yield


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("limit", [None, pytest.param(1, marks=pytest.mark.slow)])
def test_operators(name, limit, device):
    model, shapes = CASES[name]()
    model = model.to(device, torch.float64)
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    args = [torch.randn(s, dtype=torch.float64, device=device).requires_grad_() for s in shapes]
    assert_same_step(compile_tightly(model, args, limit=limit, training=True), model, args)
