"""What is fused for speed is as accurate as PyTorch, whole and in chunks, and is really fused."""

import copy
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as f

import autochunk
from benchmarks.measure import relative_error
from support import Function, compile_tightly

WIDTH = 256


def linear(inputs=WIDTH, outputs=WIDTH):
    return nn.Linear(inputs, outputs)


def rotate_pairs(x, cos, sin):
    """A norm, and then a rotary embedding that is written into every other feature."""
    x = f.rms_norm(x, (WIDTH,)).unflatten(-1, (4, -1))
    even, odd = x[..., 0::2], x[..., 1::2]
    result = torch.empty_like(x)
    result[..., 0::2] = even * cos - odd * sin
    result[..., 1::2] = even * sin + odd * cos
    return result


def gate_halves(self, x):
    x, gate = self.a(x).chunk(2, -1)
    return self.b(x * f.gelu(gate))


def windows(self, x):
    x = f.layer_norm(x, (WIDTH,)).view(-1, 3, 8, 3, 8, WIDTH).transpose(2, 3).reshape(-1, 64, WIDTH)
    q, k, v = self.qkv(x).view(-1, 64, 3, 8, 32).permute(2, 0, 3, 1, 4)
    return ((q * 0.2) @ k.mT).softmax(-1) @ v


def cosine(self, x):
    q, k, v = self.qkv(x).unflatten(-1, (3, 8, -1)).permute(2, 0, 3, 1, 4)
    scores = f.normalize(q, dim=-1) @ f.normalize(k, dim=-1).mT
    return (self.temperature.exp() * scores + x[0, :, :64]).softmax(-1) @ v


def join_heads(self, x):
    parts = self.a(x[:, :77]), self.b(x[:, 77:])
    heads = torch.cat([y.unflatten(-1, (4, -1)).transpose(1, 2) for y in parts], 2)
    return f.scaled_dot_product_attention(heads, heads, heads)


def spelled(function):
    return nn.Sequential(linear(), Function(function))


def normed(inputs, outputs):
    return nn.GroupNorm(8, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, 1, 1)


TOKENS, ROW = (2, 576, WIDTH), (2, 1, WIDTH)
SPELLINGS = [
    ("Silu", lambda x: x * x.sigmoid()),
    ("QuickGelu", lambda x: x * torch.sigmoid(1.702 * x)),
    ("GeluTanh", lambda x: 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3)))),
    ("Gelu", lambda x: (x.float() * 0.5 * (1 + torch.erf(x.float() / 2**0.5))).type_as(x)),
    ("LeakyRelu", lambda x: torch.maximum(x, 0.2 * x)),
    ("Relu6", lambda x: x.relu().clamp(max=6)),
    ("SquaredRelu", lambda x: x.relu().square()),
    ("HardSwish", f.hardswish),
    ("Mish", f.mish),
    ("Elu", f.elu),
    # Each of these is nearly an activation, or only begins with one.
    ("Relu", lambda x: x.clamp(0, 6.1)),
    ("None", lambda x: x * torch.sigmoid(1.7 * x)),
    ("LeakyRelu", lambda x: f.leaky_relu(x).clamp(max=1)),
    ("None", lambda x: torch.where(x > 0.001, x, 0)),
]
#: A model, the shapes of its inputs, and a pattern that its program holds.
CASES = {
    "gelu": (nn.Sequential(linear(), nn.GELU(), linear()), [TOKENS], "Activation::Gelu"),
    **{
        f"{kind} {number}": (spelled(function), [TOKENS], f"Activation::{kind}\\b")
        for number, (kind, function) in enumerate(SPELLINGS)
    },
    "gated unit": (
        Function(lambda m, x: m.c(f.silu(m.a(x)) * m.b(x)), a=linear(), b=linear(), c=linear()),
        [TOKENS],
        r"Activation::Silu.*\.repeats = 1\b",
    ),
    "gated unit of one projection": (
        Function(gate_halves, a=linear(WIDTH, 4 * WIDTH), b=linear(2 * WIDTH)),
        [TOKENS],
        r"Activation::Gelu.*\.repeats = 1\b",
    ),
    "scaled residual": (
        Function(lambda m, x, scale: x + scale * m.a(x), a=linear()),
        [TOKENS, ROW],
        "GatedMatmulProblem",
    ),
    "residual scaled by a number": (
        Function(lambda m, x: x + 0.3 * m.a(x), a=linear()),
        [TOKENS],
        "GatedMatmulProblem",
    ),
    "scaled residual in f32": (
        Function(lambda m, x, s: (x.float() + m.a(x) * s.float()).type_as(x), a=linear()),
        [TOKENS, (WIDTH,)],
        "GatedMatmulProblem",
    ),
    "concatenation": (
        Function(lambda m, x, y, s: x + s * m.a(torch.cat([y, y.sin()], -1)), a=linear(1024)),
        [TOKENS, (2, 576, 512), ROW],
        r"\.k = 512",
    ),
    "norm with weights": (nn.Sequential(linear(), nn.LayerNorm(WIDTH)), [TOKENS], "MapRows"),
    "modulated norm": (
        Function(lambda x, scale: f.layer_norm(x, (WIDTH,)) * (1 + scale)),
        [TOKENS, ROW],
        "MapRows<Moments",
    ),
    "softmax": (Function(lambda x: x.softmax(-1)), [(300, 100)], "MapRows<ExpSum"),
    "rotary embedding": (
        Function(rotate_pairs),
        [TOKENS, (576, 1, 32), (576, 1, 32)],
        "MapRows<Sum",
    ),
    "many windows": (
        Function(windows, qkv=linear(WIDTH, 3 * WIDTH)),
        [(8, *TOKENS[1:])],
        r"\.n = 768",
    ),
    "windows": (Function(windows, qkv=linear(WIDTH, 3 * WIDTH)), [TOKENS], r"\.scale = 0\.2"),
    "convolutions": (
        nn.Sequential(
            *(nn.Conv2d(32, 64, 3, 1, 1), nn.SiLU(), nn.Conv2d(64, 64, 5, 1, 2, groups=64)),
            nn.GELU(),
        ),
        [(2, 32, 48, 48)],
        "Activation::Silu.*Activation::Gelu",
    ),
    "sound": (
        nn.Sequential(nn.Conv1d(64, 128, 3, 2), nn.GELU()),
        [(2, 64, 4001)],
        "Activation::Gelu",
    ),
    "upsampling": (
        nn.Sequential(
            nn.Conv2d(32, 32, 1), nn.Upsample(scale_factor=2), nn.Conv2d(32, 64, 3, 1, 1), nn.SiLU()
        ),
        [(2, 32, 32, 40)],
        r"\.outChannels = 256.*Activation::Silu",
    ),
    "norms around convolutions": (
        nn.Sequential(nn.Conv2d(8, 32, 1), *normed(32, 32), *normed(32, 40), nn.GroupNorm(8, 40)),
        [(2, 8, 384, 352)],
        r"Activation::Silu,\s+\.isPerImage = true,\s+\.hasMoments = true",
    ),
    "batch norm before a convolution": (
        nn.Sequential(
            *(nn.Conv2d(8, 64, 1), nn.Tanh(), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 32, 1))
        ).eval(),
        [(8, 8, 128, 128)],
        r"\.prologue = Activation::Relu",
    ),
    "batch norm before a narrow convolution": (
        nn.Sequential(
            *(nn.Conv2d(8, 64, 1), nn.Tanh(), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 16, 1))
        ).eval(),
        [(8, 8, 128, 128)],
        r"\.prologue = Activation::Relu",
    ),
    "joined heads": (
        Function(join_heads, a=linear(), b=linear()),
        [TOKENS],
        "AttentionProblem",
    ),
    "cosine attention": (
        Function(
            cosine,
            qkv=linear(outputs=3 * WIDTH),
            temperature=nn.Parameter(torch.rand(8, 1, 1) + 1.5),
        ),
        [(5, 64, WIDTH)],
        "AttentionProblem",
    ),
    "odd channels": (
        nn.Sequential(nn.Conv2d(20, 36, 3, 1, 1), nn.ReLU(), nn.Conv2d(36, 3, 3)),
        [(2, 20, 90, 90)],
        "ConvProblem",
    ),
    "odd width": (
        Function(
            lambda m, x, s: x + s * m.b(f.gelu(m.a(x))), a=linear(180, 362), b=linear(362, 180)
        ),
        [(2, 2400, 180), (2, 1, 180)],
        "GatedMatmulProblem",
    ),
    "odd bias": (
        Function(lambda x, b: f.scaled_dot_product_attention(x, x, x, b * 2)),
        [(2, 3, 333, 64), (2, 1, 333, 333)],
        "AttentionProblem",
    ),
    "repeated rows": (
        Function(lambda m, x: m.a(x.expand(50, -1, -1, -1)), a=linear()),
        [(1, 3, 7, WIDTH)],
        r"\.m = 21\b",
    ),
    "patches": (nn.Conv2d(3, 64, 4, 4), [(2, 3, 96, 128)], r"\.inChannels = 48"),
    "stem with steps of 1": (nn.Conv2d(3, 32, 3, 1, 1), [(2, 3, 65, 75)], "ConvProblem"),
    "narrow stem": (nn.Conv2d(3, 16, 3, 2, 1), [(4, 3, 65, 75)], "ConvProblem"),
    "stem": (nn.Conv2d(3, 64, 7, 2, 3), [(2, 3, 65, 75)], "ConvProblem"),
}


@pytest.mark.parametrize("limit", [None, pytest.param("40%", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CASES)
def test_fused_result(name, limit, device, tmp_path):
    model, shapes, pattern = CASES[name]
    model = copy.deepcopy(model).to(device, torch.bfloat16)
    inputs = [torch.randn(shape).to(device, torch.bfloat16) for shape in shapes]
    fast = compile_tightly(model, inputs, limit=limit)
    exact = copy.deepcopy(model).double()(*(x.double() for x in inputs))
    eager = relative_error([model(*inputs)], [exact])
    assert relative_error([fast(*inputs)], [exact]) <= 1.25 * eager
    if limit is None:
        fast.save(tmp_path / "model")
        (source,) = (tmp_path / "model").rglob("program.c*")
        assert re.search(pattern, source.read_text(), re.DOTALL)


@pytest.mark.parametrize("is_keys_first", [False, True])
@pytest.mark.parametrize(
    "distance",
    [lambda i, j: j - i, lambda i, j: (i + 7) - j, lambda i, j: 2 * j - i, lambda i, j: j - i + i],
)
def test_lookup_by_distance(distance, is_keys_first, device):
    def forward(self, x):
        i, j = torch.arange(70, device=x.device), torch.arange(101, device=x.device)
        d = distance(i, j[:, None]) if is_keys_first else distance(i[:, None], j)
        return x * self.table((d > 0) * 8 + d.abs().float().sqrt().long().clamp(max=7))

    model, x = Function(forward, table=nn.Embedding(16, 3)).to(device), torch.randn(3).to(device)
    assert torch.equal(autochunk.compile(model, (x,))(x), model(x))


@pytest.mark.parametrize("shape", [(), (3, 1, 1), (2, 1, 9, 1), (9,)], ids=str)
@pytest.mark.parametrize("scale", [lambda s, t: t * s, torch.div, lambda s, t: t / s.exp()])
def test_scores_scaled_by_a_tensor(scale, shape, device):
    model = Function(lambda q, k, t: (scale(q @ k.mT, t) * 0.5 + k[0, 0, :, 0]).softmax(-1) @ k)
    inputs = [torch.randn(x, device=device).double() for x in [(1, 1, 9, 4), (2, 3, 9, 4), shape]]
    torch.testing.assert_close(autochunk.compile(model, inputs)(*inputs), model(*inputs))


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
def test_norms_in_loops_are_one_kernel(norm, device, tmp_path):
    def block():
        layers = nn.Sequential(norm(64), nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 64))
        return Function(lambda m, x: x + m.layers(x), layers=layers)

    model = nn.Sequential(block(), block()).to(device)
    x = torch.randn(4, 1500, 64, device=device)
    fast = autochunk.compile(model, (x,), max_memory="50%")
    torch.testing.assert_close(fast(x), model(x), atol=1e-4, rtol=1e-4)
    fast.save(tmp_path / "model")
    (source,) = (tmp_path / "model").rglob("program.c*")
    assert fast.report.regions
    assert re.findall(r"\b(?:Map|Reduce)Rows<", source.read_text()) == ["MapRows<"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.amax(-1, keepdim=True).mT,
        lambda x: x.mT / x.abs().sum(-1, keepdim=True),
        lambda x: x.flip(1) * x.mean(-1, keepdim=True),
        lambda x: f.pad(f.layer_norm(x, (64,)), (0, 0, 1, 1)),
        lambda x: f.layer_norm(x, (64,)).flip(-1).roll(3, 1),
    ],
)
def test_statistics_of_other_rows(function, device):
    """Each looks like a norm, but its rows do not line up, and it may overwrite its input."""
    model = Function(lambda x: function(x @ x))
    x = torch.randn(3, 64, 64, device=device)
    torch.testing.assert_close(autochunk.compile(model, (x,))(x), model(x), atol=1e-4, rtol=1e-4)
