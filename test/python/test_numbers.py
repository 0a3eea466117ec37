"""Half types round where PyTorch's do."""

import functools
import inspect

import pytest
import torch
from torch.nn import functional as F  # noqa: N812

import autochunk
from support import Function

pytestmark = pytest.mark.filterwarnings("ignore:index_reduce")

#: More than float16 can count to.
MANY = 70_000


def make_inputs(dtype, device):
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(2, 1000, generator=generator) * 3
    # The first rounds up in one type, and the second in the other.
    x[:4] = torch.tensor([0.1, 0.3, -0.1, -0.3])
    many = torch.rand(MANY, generator=generator) + 1
    floats = {name: x.to(device, dtype) for name, x in {"x": x, "y": y, "many": many}.items()}
    others = {"tenth": torch.tensor(0.1), "zeros": torch.zeros(MANY, dtype=torch.int64)}
    return floats | {name: x.to(device) for name, x in others.items()}


def both(function):
    return lambda x: [function(x, 0.1), function(x, 0.3)]


#: These give PyTorch's bits.
EXACT = {
    "add": lambda x: [x + 0.1, x - 0.3, 0.1 - x, x + 1001],
    "mul": lambda x: [x * 0.1, x * 1e5 * 1e-5 > 0.5],
    "add a tensor": lambda x, tenth: [x + tenth, tenth - x],
    "remainder": lambda x: [x % 0.3, x.fmod(0.1), 0.3 % x.abs()],
    "compare": both(lambda x, s: [x == s, x != s, x < s, x <= s, x > s, x >= s]),
    "compare with a tensor": lambda x, tenth: [x == tenth, tenth < x],
    "compare with a count": lambda x: [x.round() + 2048 == 2049, x.round() + 256 >= 257],
    "clamp": both(lambda x, s: [x.clamp(max=s) == s, x.clamp_min(s) - s, F.hardtanh(x, -s, s) < s]),
    "fill": both(lambda x, s: [torch.full_like(x, s) == x, x.masked_fill(x > 0, s) - x]),
    "where": both(lambda x, s: torch.where(x > 0, s, x) == s),
    "pad": both(lambda x, s: F.pad(x, (1, 1), value=s) == s),
    "threshold": both(lambda x, s: [F.threshold(x, s, 7), F.hardshrink(x, s)]),
    "isin": both(lambda x, s: torch.isin(x, s)),
    "bucketize": lambda x: torch.bucketize(x * 0.1, x.new_full((1,), 0.3)),
    "compare a sum": lambda x, y: [x + y * 0.001 == x, (x + 1000) - 1000 > y],
    "floor": lambda x, y: [(x * y).floor(), (x * 30).round(), (y * 100 + x).long()],
    "overflow": lambda x: [(x * 20_000).isinf(), (x * 1e-7 * 0.1).bool()],
    "argmax": lambda x: (x.view(-1, 10) * 0.001 + 1).argmax(1),
    "arange": lambda x: [torch.arange(3000).to(x) == 2049, torch.arange(1000).to(x) - 999],
    "integer ranges": lambda zeros: [
        torch.arange(2.1, -2.9, -1.0, dtype=torch.int32, device=zeros.device),
        torch.linspace(4.3, 50, 50, dtype=torch.int32, device=zeros.device),
        torch.logspace(0, 3, 4, 3, dtype=torch.int32, device=zeros.device),
    ],
    "eye": lambda x: torch.eye(300, dtype=x.dtype, device=x.device).sum(0),
    "count": lambda many: [(many[:5001] > 0).sum(dtype=many.dtype), (many > 0).sum().to(many)],
}
#: These are within a rounding or two of the result in f64.
ACCURATE = {
    "mean": lambda many: [many.mean(), many.var(), many.std(), many.norm(), many.logsumexp(0)],
    "masked mean": lambda many: (many / 4).sum() / (many > 0).sum(),
    "cumsum": lambda many: many[:5000].cumsum(0),
    "linspace": lambda x: torch.linspace(1, 1000, 3000, dtype=x.dtype, device=x.device),
    "pool": lambda many: [
        F.avg_pool1d(many[None], MANY),
        F.adaptive_avg_pool1d(many[None], 3),
        F.avg_pool2d(many.view(1, 280, 250), 250, padding=1, count_include_pad=False),
    ],
    "losses": lambda many: [
        F.mse_loss(many, -many),
        F.smooth_l1_loss(many, -many),
        F.huber_loss(many, -many),
        F.soft_margin_loss(many, -many),
        F.binary_cross_entropy(many / 4, many / 2),
        F.binary_cross_entropy_with_logits(many, -many),
    ],
    "nll_loss": lambda many, zeros: [
        F.nll_loss(many[:, None], zeros),
        F.nll_loss(many[:, None], zeros, many[:1]),
        F.nll_loss(many.view(1, 1, 280, 250), zeros.view(1, 280, 250)),
    ],
    "scattered mean": lambda many, zeros: [
        many[:1].scatter_reduce(0, zeros, many, "mean"),
        many[:1].index_reduce(0, zeros, many, "mean"),
        F.embedding_bag(torch.arange(MANY).to(zeros)[None], many[:, None]),
    ],
    # A GPU adds in the half type, which counts only so far.
    "scattered sum": lambda many, zeros: many[:1].scatter_add(
        0, zeros[: 1 if many.is_cuda else 5000], many
    ),
}
CASES = EXACT | ACCURATE


def call(case, inputs):
    return case(*(inputs[name] for name in inspect.signature(case).parameters))


@functools.cache
def results(dtype, device):
    model = Function(lambda inputs: {name: call(case, inputs) for name, case in CASES.items()})
    return autochunk.compile(model, max_memory=None)(make_inputs(dtype, device))


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=["bf16", "f16"])
def dtype(request):
    return request.param


@pytest.mark.parametrize("name", EXACT)
def test_the_bits_are_pytorchs(name, dtype, device):
    expected = call(EXACT[name], make_inputs(dtype, device))
    ours = results(dtype, device)[name]
    torch.testing.assert_close(ours, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ACCURATE)
def test_long_sums_and_counts_lose_nothing(name, dtype, device):
    inputs = {
        key: x.double() if x.dtype == dtype else x for key, x in make_inputs(dtype, device).items()
    }
    ours, exact = results(dtype, device)[name], call(ACCURATE[name], inputs)
    torch.testing.assert_close(ours, exact, rtol=torch.finfo(dtype).eps, atol=0, check_dtype=False)
