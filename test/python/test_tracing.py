"""One trace serves many sizes, and records what PyTorch would run."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import autochunk
from autochunk._calls import programs
from support import Function, assert_matches, assert_same_step, needs_gpu


@pytest.fixture
def traces(monkeypatch):
    """The request of each run of a model's own code."""
    requests, trace = [], programs.trace

    def recording(subject, request, *rest):
        requests.append(request)
        return trace(subject, request, *rest)

    monkeypatch.setattr(programs, "trace", recording)
    return requests


def test_one_trace_serves_every_size(device, traces):
    def forward(self, x):
        batch, length, width = x.shape
        x = x + self.positions[:length] + torch.arange(length, device=x.device)[:, None] / length
        x = functional.pad(x, (0, 0, 0, -length % 4))[:, :6]
        heads = x.view(batch, -1, 2, width // 2).transpose(1, 2)
        x = functional.scaled_dot_product_attention(heads, heads, heads) / math.sqrt(width)
        return x.transpose(1, 2).contiguous().flatten(2), {"count": x.numel()}

    model = Function(forward, positions=nn.Parameter(torch.randn(9, 4))).to(device)
    fast = autochunk.compile(model)
    for batch, length in [(2, 3), (1, 9), (3, 1)]:
        x = torch.randn(batch, length, 4, device=device)
        assert_matches(fast(x), model(x))
    assert len(traces) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sin() if x.shape[0] % 2 else x.cos(),
        lambda x: x.sin() if x[:, None].chunk(2)[1].shape[0] * 2 != x.shape[0] else x.cos(),
    ],
)
def test_traces_again_only_where_the_model_branches(function, traces):
    fast = autochunk.compile(function)
    for x in map(torch.randn, (3, 4, 5, 6)):
        assert_matches(fast(x), function(x))
    assert len(traces) == 2


def _checks_the_type(x):
    size = x.shape[0]
    return x * 2 if type(size) is int else x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * len(x) + sum(part.sum() for part in x.split(2)),
        lambda x: x * torch.from_numpy(np.linspace(0, 1, x.shape[0])).float(),
        lambda x: x + torch.Tensor(x.shape[0]).zero_() + x[1:].squeeze().dim(),
        lambda x: torch.vmap(lambda y: y * x.shape[0])(x),
        _checks_the_type,
    ],
)
def test_a_size_that_leaves_the_trace_is_never_stale(function):
    fast = autochunk.compile(function)
    for x in map(torch.randn, (2, 5)):
        assert_matches(fast(x), function(x))


def test_one_trace_serves_every_size_of_a_step(device, traces):
    model = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, device=device, dtype=torch.float64)
    with torch.enable_grad():
        fast = autochunk.compile(model, training=True)
        for length in (3, 6):
            x = torch.randn(length, 2, 8, device=device, dtype=torch.float64)
            assert_same_step(fast, model, [x])
    assert len(traces) == 1


def test_only_the_latest_programs_stay_loaded(monkeypatch, compilations, tmp_path):
    monkeypatch.setattr(programs, "_LOADED", 2)
    fast = autochunk.compile(lambda x: x.exp() - 7)
    inputs = [torch.randn(size) for size in (1, 2, 3)]
    for x in inputs * 2:
        assert_matches(fast(x), x.exp() - 7)
    assert (len(fast._programs.builder.loaded), len(compilations)) == (2, 3)
    fast.save(tmp_path / "model")
    assert_matches(list(map(autochunk.load(tmp_path / "model"), inputs)), list(map(fast, inputs)))


def test_a_save_fails_if_a_program_cannot_be_built_again(monkeypatch, tmp_path):
    monkeypatch.setattr(programs, "_LOADED", 1)
    fast = autochunk.compile(lambda x: x.exp() - 8)
    for size in (1, 2):
        fast(torch.randn(size))
    monkeypatch.setenv("CXX", str(tmp_path / "no-such-compiler"))
    with pytest.raises(autochunk.AutoChunkError, match="no-such-compiler"):
        fast.save(tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_recurrent_layers_and_cells(device):
    def forward(self, x):
        return self.lstm(x), self.gru(x), self.rnn(x), [cell(x[0]) for cell in self.cells]

    model = Function(
        forward,
        lstm=nn.LSTM(4, 3, 2, bidirectional=True, proj_size=2),
        gru=nn.GRU(4, 3, bias=False, batch_first=True),
        rnn=nn.RNN(4, 3, nonlinearity="relu"),
        cells=nn.ModuleList(cell(4, 3) for cell in (nn.LSTMCell, nn.GRUCell, nn.RNNCell)),
    ).to(device, torch.float64)
    x = torch.randn(2, 2, 4, device=device, dtype=torch.float64)
    with torch.enable_grad():
        assert_same_step(autochunk.compile(model, training=True), model, [x])


def test_dropout_between_recurrent_layers(device):
    """With all of the first layer's result dropped, the second sees zeros."""
    model, x = nn.GRU(2, 2, 2, dropout=1).to(device), torch.randn(2, 1, 2, device=device)
    assert_matches(autochunk.compile(model, training=True)(x), model(x))
    with pytest.raises(autochunk.UnsupportedOpError, match="dropout is random"):
        autochunk.compile(model, (x,))


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.size = x.shape[0]
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.size


def test_gradients_reach_everything_that_the_model_uses_or_keeps():
    outside = torch.randn(3, dtype=torch.float64, requires_grad=True)

    def forward(self, x):
        self.penalty = Doubled.apply(self.layer.weight).square().sum()
        x = checkpoint(self.layer, x * outside, use_reentrant=True)
        return checkpoint(lambda y: self.layer(y).tanh(), x, use_reentrant=False)

    model, x = Function(forward, layer=nn.Linear(3, 3)).double(), torch.randn(2, 3).double()
    gradients = []
    with torch.enable_grad():
        for each in (autochunk.compile(model, training=True), model):
            (each(x).sum() + model.penalty).backward()
            gradients.append([x.grad for x in (outside, *model.parameters())])
            outside.grad = None
            model.zero_grad()
    assert_matches(*gradients, tolerance=1e-10)


def test_an_apply_that_was_bound_earlier_keeps_its_gradient():
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, gradient: -gradient)

    reverse = Reversed.apply
    with torch.enable_grad():
        fast = autochunk.compile(lambda x: reverse(x * 2), training=True)
        for size in (3, 5):
            fast(x := torch.ones(size, requires_grad=True)).sum().backward()
            assert x.grad.tolist() == [-2] * size

        model = Function(lambda self, x: x * reverse(self.w), w=nn.Parameter(torch.ones(3)))
        try:
            autochunk.compile(model, training=True)(torch.ones(3)).sum().backward()
        except autochunk.AutoChunkError as error:  # Later PyTorch hides such a call.
            assert "Reversed.apply(" in str(error)
            assert model.w.grad is None
        else:
            assert model.w.grad.tolist() == [-1] * 3


def test_a_backward_hook_that_keeps_a_gradient_is_refused():
    kept = []

    def function(x):
        (y := x * 2).register_hook(lambda gradient: kept.append(gradient))
        return y.sin()

    with torch.enable_grad(), pytest.raises(autochunk.AutoChunkError, match="changes kept"):
        autochunk.compile(function, (torch.ones(2, requires_grad=True),), training=True)
    assert kept == []


def _under_autocast(x, y):
    images = x.view(2, 4, 8, 8)
    return (
        *(x.abs().sum(-1), x.cumsum(-1), x.exp(), x**2, x.norm(dim=-1), functional.softplus(x)),
        *(functional.layer_norm(x, (64,)), functional.group_norm(images, 2), x.softmax(-1)),
        *(functional.mse_loss(x, y), functional.cross_entropy(x, y.argmax(-1)), y @ y.T),
        *(torch.einsum("ab,cb->ac", y, y), functional.normalize(x), torch.cat([x, y])),
        functional.interpolate(images, scale_factor=1.5, mode="bilinear"),
        functional.prelu(y, y[0, :1]),
        functional.conv_transpose2d(y.view(2, 4, 8, 8), y[:4, :36].reshape(4, 4, 3, 3)),
    )


def test_autocast_follows_atens_lists(device):
    x, y = torch.randn(2, 8, 64, device=device)
    with torch.autocast(device, torch.bfloat16):
        args = x.bfloat16(), y
        assert_matches(autochunk.compile(_under_autocast)(*args), _under_autocast(*args), 2e-2)


def test_the_models_own_checks_of_values_stay(device):
    def function(x):
        torch._check(x.max().item() < 5)
        torch._check_tensor_all(x >= 0)
        return x * 2

    fast, (good, large, negative) = (
        autochunk.compile(function),
        torch.tensor([[1], [7], [-1]], device=device),
    )
    assert_matches(fast(good), good * 2)
    for bad in (large, negative):
        with pytest.raises(RuntimeError, match=r"torch\._check .*test_tracing\.py"):
            fast(bad)


def test_a_part_that_torch_compile_wraps_is_traced_like_any_other():
    model, x = nn.Sequential(torch.compile(nn.Linear(2, 2), backend="eager")), torch.randn(2)
    assert_matches(autochunk.compile(model)(x), model(x))


@needs_gpu
def test_results_are_where_pytorch_puts_them():
    def function(x):
        return x.sin().cpu(), x.cos()

    x = torch.randn(3, device="cuda")
    assert_matches(autochunk.compile(function)(x), function(x))


def test_the_newer_flags_for_precision():
    """PyTorch's older flags cannot be read while these differ."""
    model, x = nn.Conv1d(2, 2, 1), torch.randn(2, 3)
    before, torch.backends.cudnn.rnn.fp32_precision = (
        torch.backends.cudnn.rnn.fp32_precision,
        "tf32",
    )
    try:
        assert_matches(autochunk.compile(model, (x,))(x), model(x))
    finally:
        torch.backends.cudnn.rnn.fp32_precision = before


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: torch.from_numpy(x.numpy()), r"cannot trace .*test_tracing\.py"),
        (lambda x: x.to_sparse() * 2, "sparse"),
        (lambda x: x.sum().tolist() and x, "depends on a tensor's values"),
    ],
)
def test_what_cannot_be_traced_gets_an_error_of_ours(function, message):
    with pytest.raises(autochunk.AutoChunkError, match=message):
        autochunk.compile(function, (torch.ones(2),))
