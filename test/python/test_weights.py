"""A compiled model borrows its weights: they exist once, and are never stale."""

import copy

import pytest
import torch
from torch import nn

import autochunk
from support import Function, assert_matches, convnet


def _in_place(model):
    model[1].running_mean.add_(1)
    model[0].weight.data.mul_(2)


def _reassign(model):
    model[0].weight = nn.Parameter(torch.randn_like(model[0].weight).contiguous())


def _swap_data(model):
    model[3].weight.data = model[3].weight.data.transpose(2, 3)


def _transpose_in_place(model):
    model[3].weight.transpose_(2, 3)


def _load(assign):
    def change(model):
        state = {key: value * 2 + 1 for key, value in model.state_dict().items()}
        model.load_state_dict(state, assign=assign)

    return change


def _replace_module(model):
    model[2] = nn.Tanh()


def _add_hook(model):
    model[0].register_forward_hook(lambda module, args, result: -result)


def _drop_bias(model):
    model[3].bias = None


@pytest.mark.parametrize(
    ("change", "recompiles"),
    [
        (_in_place, False),
        (_reassign, False),
        (_swap_data, False),
        (_transpose_in_place, False),
        (_load(assign=False), False),
        (_load(assign=True), False),
        (_replace_module, True),
        (_add_hook, True),
        (_drop_bias, True),
    ],
)
def test_a_change_shows_in_the_next_call(change, recompiles, device, compilations):
    model, x = convnet(device)
    fast = autochunk.compile(model, (x,))
    before = fast(x)
    compilations.clear()
    change(model)
    assert_matches(fast(x), model(x))
    assert not torch.allclose(fast(x), before)
    assert len(compilations) == recompiles


def test_follows_the_model_to_another_type_and_mode(device):
    model, x = convnet(device)
    fast = autochunk.compile(model, (x,))
    assert_matches(fast.double()(x.double()), model(x.double()), tolerance=1e-12)
    twin = copy.deepcopy(model).train()
    assert_matches(fast.train()(x.double()), twin(x.double()), tolerance=1e-12)
    assert_matches(model.state_dict(), twin.state_dict(), tolerance=1e-12)
    assert_matches(fast.eval().float()(x), model(x))


def test_shows_the_model_as_its_own(device):
    model, x = convnet(device)
    model.config = {"answer": 42}
    fast = autochunk.compile(model, (x,))
    assert isinstance(fast, nn.Module)
    assert fast.config is model.config
    assert list(map(id, fast.parameters())) == list(map(id, model.parameters()))
    assert fast.state_dict().keys() == model.state_dict().keys()

    twin, expected = copy.deepcopy(fast), model(x)
    _in_place(model)
    assert_matches(twin(x), expected)


def test_tied_weights_and_plain_attributes(device):
    def function(self, x):
        return self.b(self.a(x)) @ self.flipped * self.scale + self.extras[0]

    a, b = nn.Linear(4, 4, device=device), nn.Linear(4, 4, device=device)
    b.weight = a.weight
    scale, extra = torch.randn(2, 4, device=device)
    flipped = nn.Parameter(a.weight.data.T)
    model = Function(function, a=a, b=b, flipped=flipped, scale=scale, extras=[extra])
    x = torch.randn(3, 4, device=device)
    fast = autochunk.compile(model, (x,))
    a.weight.mul_(2)
    extra.add_(1)
    model.scale = -scale
    assert torch.equal(flipped, a.weight.T)
    assert_matches(fast(x), model(x))

    b.weight = nn.Parameter(torch.randn_like(a.weight))
    assert_matches(fast(x), model(x))


def test_the_original_still_runs_if_it_views_a_convolution(device):
    model, x = convnet(device)
    model.append(Function(lambda y: y.view(2, -1)))
    expected = model(x)
    assert_matches(autochunk.compile(model, (x,))(x), expected)
    assert_matches(model(x), expected)


def test_weights_are_on_the_gpu_once(device):
    if device != "cuda":
        pytest.skip("measures the GPU's allocator")
    model, x = convnet(device)
    before = torch.cuda.memory_allocated()
    fast = autochunk.compile(model, (x,))
    fast(x)
    assert torch.cuda.memory_allocated() <= before
