"""Where PyTorch raises because of a tensor's values, so does the compiled model."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812

import autochunk
from support import Function, assert_matches, compile_tightly


def _unused(x, _):
    return x * 2


def _assigned(x, i):
    x = x.clone()
    x[:, i] = 1
    return x


def _asserting(statement):
    """It is compiled here, as pytest rewrites the `assert` statements of this file."""
    scope = {}
    exec(f"def case(x, i):\n  {statement}\n  return x * 2", scope)
    return scope["case"]


# Each takes `x` of 4 x 4 and two indices, which are valid from 0 to 3, or here from -4.
FROM_THE_END = {
    "index": lambda x, i: x[:, i],
    "index, partly used": lambda x, i: x[i][0],
    "index, unused": lambda x, i: _unused(x, x[i]),
    "index, resampled": lambda x, i: F.interpolate(x[i].T[None], 1),
    "index_put": lambda x, i: x.index_put((i[:1], i[1:]), x[0, 0]),
    "index_put, accumulating": lambda x, i: x.index_put((i,), x[:2], accumulate=True),
    "assignment": _assigned,
    "index_fill": lambda x, i: x.index_fill(1, i, 2),
    "take": lambda x, i: x[0].take(i),
    "put": lambda x, i: x[0].put(i, x[1, :2]),
}
FROM_THE_START = {
    "gather": lambda x, i: x.gather(1, i.expand(4, 2)),
    "index_select": lambda x, i: x.index_select(0, i),
    "embedding": lambda x, i: F.embedding(i, x),
    "embedding, partly used": lambda x, i: F.embedding(i, x)[:1],
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x),
    "scatter": lambda x, i: x.scatter(1, i[None], 1.0),
    "scatter_": lambda x, i: x.clone().scatter_(1, i[None], 1.0),
    "scatter_add": lambda x, i: x.scatter_add(1, i[None], x),
    "scatter_reduce": lambda x, i: x.scatter_reduce(1, i[None], x, "amax"),
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:2]),
    "index_reduce": lambda x, i: x.index_reduce(0, i, x[:2], "prod"),
    "one_hot": lambda x, i: F.one_hot(i, 4),
    "cross_entropy": lambda x, i: F.cross_entropy(x[:2], i),
    "nll_loss2d": lambda x, i: F.nll_loss(x[None, :, None, :2], i[None, None]),
    "multi_margin_loss": lambda x, i: F.multi_margin_loss(x[:2], i),
    "max_unpool": lambda x, i: F.max_unpool1d(x[:2, :2], i.expand(2, 2), 2),
}
# These accept 3 and not 4. The first of each pair is what the error says.
OTHERS = {
    "floor_divide": ("division by zero", lambda x, i: 7 // (4 - i)),
    "remainder": ("division by zero", lambda x, i: i % (4 - i)),
    "remainder_": ("division by zero", lambda x, i: (i + 1).remainder_(4 - i)),
    "fmod": ("division by zero", lambda x, i: i.int().fmod(4 - i[1])),
    "div": ("division by zero", lambda x, i: i.div(4 - i, rounding_mode="trunc")),
    "bce input": ("0 and 1", lambda x, i: F.binary_cross_entropy(i / 3, x[0, :2].sigmoid())),
    "bce target": ("0 and 1", lambda x, i: F.binary_cross_entropy(x[0, :2].sigmoid(), i / 3)),
    "offsets": ("offsets", lambda x, i: F.embedding_bag(i[:1].expand(3) * 0, x, i)),
    "repeats": ("output_size", lambda x, i: x[:2].repeat_interleave(i, 0, output_size=3)),
    "histc": ("not finite", lambda x, i: torch.histc(1 / (4 - i), 3)),
    "assertion": ("zero", lambda x, i: _unused(x, torch._assert_async(i[1] - 4))),
    "_assert": ("large", lambda x, i: _unused(x, torch._assert(i[1] < 4, "too large"))),
    "assert": ("large", _asserting("assert (i < 4).all(), 'too large'")),
    "assert not": ("assertion", _asserting("assert not i[1] > 3, f'{x.shape}'")),
    "assert and": ("assertion", _asserting("assert i[1] < 4 and i[0] < 4")),
    "message": (
        '"4" is 100% é',
        lambda x, i: _unused(x, torch._assert_async(i[1] < 4, '"4" is 100% é')),
    ),
}
CASES = FROM_THE_END | FROM_THE_START | {name: case for name, (_, case) in OTHERS.items()}
MODEL = Function(lambda x, indices: [case(x, indices[name]) for name, case in CASES.items()])

pytestmark = pytest.mark.filterwarnings("ignore:index_reduce")


def arguments(device, **changed):
    indices = {name: torch.tensor([0, changed.get(name, 3)], device=device) for name in CASES}
    return torch.arange(16.0, device=device).view(4, 4).sin(), indices


@functools.cache
def compiled(device):
    return autochunk.compile(MODEL, max_memory=None)


@pytest.mark.parametrize("name", CASES)
def test_a_bad_value_raises_and_a_good_one_does_not(name, device):
    fast = compiled(device)
    words = OTHERS[name][0] if name in OTHERS else "out of range"
    bad = [4] if name in OTHERS else [4, 2**32, -5 if name in FROM_THE_END else -1]
    for value in bad:
        x, indices = arguments("cpu", **{name: value})
        with pytest.raises((IndexError, RuntimeError, AssertionError)) as theirs:
            CASES[name](x, indices[name])
        with pytest.raises(theirs.type, match=words):
            fast(*arguments(device, **{name: value}))
    good = {name: -3} if name in FROM_THE_END else {}
    results = [y.cpu() for y in fast(*arguments(device, **good))]
    torch.testing.assert_close(results, MODEL(*arguments("cpu", **good)))


def test_the_error_names_the_module_and_its_line(device):
    class Lookup(nn.Module):
        def forward(self, x, i, j):
            x = x[i]
            return x.index_add(0, j, x)

    model = Function(lambda self, *args: self.lookup(*args), lookup=Lookup())
    fast = autochunk.compile(model, max_memory=None)
    x, good = torch.ones(2, device=device), torch.tensor([0, 1], device=device)
    for line, indices in enumerate([(good + 1, good), (good, good + 1)], 1):
        line += Lookup.forward.__code__.co_firstlineno
        with pytest.raises(IndexError, match=rf"size 2, in lookup \(.*test_faults.py:{line}\)"):
            fast(x, *indices)


def test_what_cannot_fail_is_not_checked(tmp_path):
    def forward(x, i):
        steps = torch.arange(4)
        safe = [steps.flip(0), i.clamp(0, 3), i % 4, x.argmax(0), x[0].topk(2).indices, steps // 2]
        return [(F.embedding(j, x), x.index_fill(0, j, 1), i[0] // (j + 1)) for j in safe]

    autochunk.export(Function(forward), (torch.randn(4, 4), torch.arange(4)), tmp_path / "m.mlir")
    text = (tmp_path / "m.mlir").read_text()
    assert "graph.assert" not in text
    assert text.count("graph.gather") == text.count("clamped") >= 6


@pytest.mark.parametrize("training", [False, True])
def test_checks_run_in_every_chunk(training, device):
    def forward(self, x, labels):
        hidden = self.up(x).relu()
        torch._assert_async((hidden < 1e6).all(), "it has diverged")
        return F.cross_entropy(self.down(hidden), labels) + F.one_hot(labels % 10, 9)[0].sum()

    model = Function(forward, up=nn.Linear(8, 512), down=nn.Linear(512, 20)).to(device)
    x, labels = torch.randn(1000, 8, device=device), torch.randint(9, (1000,), device=device)
    with torch.set_grad_enabled(training):
        fast = compile_tightly(model, (x, labels), limit="30%", training=training)
        assert fast.report.regions
        assert_matches(fast(x, labels), model(x, labels))
        for row in (0, 500, 999):
            index = (torch.tensor([row], device=device),)
            with pytest.raises(RuntimeError, match="it has diverged"):
                fast(x.index_put(index, x[0] * 1e9), labels)
            for label in (20, -2, 9):
                with pytest.raises(IndexError):
                    fast(x, labels.index_put(index, labels.new_tensor(label)))


def test_an_assertion_on_a_gradient_fails_the_backward_pass(device):
    class Guarded(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            return x * 2

        @staticmethod
        def backward(_, gradient):
            torch._assert_async(gradient.isfinite().all(), "the gradient is not finite")
            return gradient * 2

    x = torch.randn(5, device=device, requires_grad=True)
    with torch.enable_grad():
        fast = autochunk.compile(Function(Guarded.apply), training=True)

        def gradient(x, slope):
            return torch.autograd.grad(fast(x), x, slope)[0]

        assert_matches(gradient(x, x), 2 * x)
        with pytest.raises(RuntimeError, match="not finite"):
            gradient(x, x / 0)
