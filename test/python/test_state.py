"""A call gives what the original would give now, and leaves behind what it would."""

import collections
import contextlib
import copy
import functools
import importlib
import math
import os
import random
import threading
import types
import warnings
import weakref
from contextvars import ContextVar

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import autochunk
from support import Function, assert_matches

SCALE = 2.0
SETTING = ContextVar("setting", default=1.0)


class Scaler(nn.Module):
    power = 1

    def forward(self, x):
        return x**self.power * SCALE


def test_follows_every_kind_of_state(device, monkeypatch):
    """Each change is made on top of the last, so most share one program."""
    cell, shifts, array = 1.0, [torch.ones(4, device=device)], np.ones(2)

    def forward(self, x, other):
        x = self.inner.activation(x * self.inner.gain if self.inner.is_on else x)
        x = x if self.mask is None else x * self.mask
        x = x + self.table["shift"] + self.pair[1] + shifts[0] + sum(self.terms)
        x = x * self.config.ratio * len(self.steps) * len(self.mode) * array.sum() * SETTING.get()
        return other(self.scaler(x)) * cell * getattr(self, "late", 1) * self.flag.item()

    inner = Function(None, activation=functional.relu, gain=2.0, is_on=True)
    model = Function(
        forward,
        inner=inner,
        mask=None,
        table={"shift": 1.0},
        pair=(0, 1.0),
        terms=[1.0],
        config=types.SimpleNamespace(ratio=1.0),
        mode="a",
        scaler=Scaler(),
        steps=nn.Buffer(torch.zeros(2)),
        flag=nn.Buffer(torch.ones(())),
    ).to(device)
    other, x = nn.Softplus(0.01), torch.randn(3, 4, device=device)
    fast = autochunk.compile(model, (x, other))

    def set_cell():
        nonlocal cell
        cell = -1.0

    with contextlib.ExitStack() as stack:
        changes = [
            lambda: setattr(inner, "gain", 3.0),
            lambda: model.table.update(shift=2.5),
            lambda: setattr(model, "pair", (0, 2.0)),
            lambda: shifts.__setitem__(0, shifts[0] * 3),
            lambda: model.terms.append(0.5),
            lambda: setattr(model.config, "ratio", 0.5),
            lambda: setattr(model, "steps", torch.zeros(3, device=device)),
            lambda: setattr(fast, "mode", "ab"),
            lambda: array.fill(0.25),
            lambda: stack.callback(SETTING.reset, SETTING.set(3.0)),
            lambda: monkeypatch.setitem(globals(), "SCALE", 0.25),
            lambda: setattr(model, "late", 2),
            lambda: model.flag.fill_(2),
            set_cell,
            lambda: setattr(other, "beta", 0.02),
            lambda: setattr(inner, "is_on", False),
            lambda: setattr(inner, "activation", torch.tanh),
            lambda: setattr(model, "mask", torch.rand(4, device=device)),
            lambda: monkeypatch.setattr(Scaler, "power", 2),
            lambda: stack.enter_context(
                nn.modules.module.register_module_forward_hook(lambda _, __, y: y + 1)
            ),
        ]
        previous = fast(x, other)
        for change in changes:
            change()
            expected = model(x, other)
            assert not torch.allclose(expected, previous)
            assert_matches(fast(x, other), previous := expected)


def test_follows_state_in_unusual_places(monkeypatch):
    class Options:
        shift = 0

    def helper():
        pass

    ordered, hidden, settings = collections.OrderedDict(a=1, b=2), {"a": 1}, types.ModuleType("s")
    helper.shift = 0
    referent, weight = Options(), nn.Parameter(torch.ones(1))
    weight.shift = 0

    def forward(self, x):
        shift = next(iter(ordered.values())) + self.view["a"] + getattr(settings, "shift", 0)
        shift += self.options.shift + self.weak().shift + helper.shift + self.weight.shift
        return self.scripted(x) + float(shift + int(os.environ.get("SHIFT_OF_A_TEST", "0")))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # TorchScript is deprecated, and later made private.
        scripted = torch.jit._trace.trace(nn.Linear(1, 1), torch.ones(1))
    model = Function(
        forward,
        view=types.MappingProxyType(hidden),
        weak=weakref.ref(referent),
        options=Options,
        weight=weight,
        scripted=scripted,
    )
    fast, x = autochunk.compile(model), torch.ones(1)
    for change in (
        lambda: None,
        lambda: ordered.move_to_end("a"),
        lambda: hidden.update(a=3),
        *(
            functools.partial(setattr, x, "shift", 5)
            for x in (settings, referent, Options, helper, weight)
        ),
        lambda: monkeypatch.setenv("SHIFT_OF_A_TEST", "1"),
        lambda: setattr(scripted, "bias", nn.Parameter(torch.ones(1))),
    ):
        change()
        assert_matches(fast(x), model(x))


def test_an_import_inside_the_model_is_real_and_stays(tmp_path, monkeypatch):
    (tmp_path / "a_registry.py").write_text("ENTRIES = {}")
    (tmp_path / "a_plugin.py").write_text(
        "import torch, a_registry\nTABLE = torch.ones(2) * 3\na_registry.ENTRIES['a'] = 2"
    )
    monkeypatch.syspath_prepend(tmp_path)
    registry = importlib.import_module("a_registry")

    def function(x):
        import a_plugin

        return x * a_plugin.TABLE * registry.ENTRIES["a"]

    fast = autochunk.compile(function, (torch.ones(2),))
    assert_matches((fast(torch.ones(2)), function(torch.ones(2))), (torch.full((2,), 6.0),) * 2)


def test_follows_the_default_type_and_a_module_that_is_passed():
    fast = autochunk.compile(lambda x, layer: layer(x) + torch.ones(2))
    x, (first, second) = torch.randn(2), (nn.Linear(2, 2) for _ in range(2))
    for layer in (first, second, first):
        assert_matches(fast(x, layer), layer(x) + 1)
    torch.set_default_dtype(torch.float64)
    try:
        assert_matches(fast(x, first), first(x) + torch.ones(2))
    finally:
        torch.set_default_dtype(torch.float32)


def test_going_back_to_an_earlier_state_neither_traces_nor_compiles(compilations):
    traces = []

    def forward(self, x):
        traces.append(None)
        return x.sin() if self.mode == "sine" else x.cos()

    model, x = Function(forward, mode=""), torch.randn(3)
    fast = autochunk.compile(model)
    for model.mode in ["sine", "cosine"] * 3:
        assert_matches(fast(x), x.sin() if model.mode == "sine" else x.cos())
    assert (len(traces), len(compilations)) == (2, 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_numbers_that_keep_changing_stop_causing_traces(dtype, device, compilations):
    traces = []

    def forward(self, x, time):
        traces.append(None)
        y = x * (self.scales["a"] / 2) if self.scales["a"] > 0 else x + 1
        y += torch.tensor([time], device=x.device)
        return -1 - y / abs(self.scales["a"]), x > time / 10

    model, x = Function(forward, scales={}), torch.rand(64, device=device, dtype=dtype)
    fast = autochunk.compile(model)
    for step in range(8):
        model.scales["a"] = 0.37 + step
        count = len(traces)
        expected = model(x, step)
        del traces[count:]
        torch.testing.assert_close(fast(x, step), expected)
    assert len(traces) == len(compilations) == 3
    model.scales["a"] = -1.5
    torch.testing.assert_close(fast(x, 9), model(x, 9))


def test_a_number_that_leaves_the_trace_stops_causing_compilations(device, compilations):
    def function(x, t):
        return torch.lerp(x * math.sqrt(t), x.cos(), t)

    fast, x = autochunk.compile(function), torch.randn(5, device=device)
    for t in (0.1, 0.2, 0.3, 0.7, 0.1):
        assert_matches(fast(x, t), function(x, t))
    assert len(compilations) == 2


def test_numbers_that_compare_strangely(compilations):
    fast, x = autochunk.compile(lambda x, divisor: x / divisor), torch.ones(2)
    for divisor in (math.nan, math.nan, 0.0, -0.0):
        torch.testing.assert_close(fast(x, divisor), x / divisor, equal_nan=True)
    assert len(compilations) == 2


def _accumulates(self, x):
    self.total = x if self.total is None else self.total + x
    self.buffer = x * 2 if self.buffer is None else self.buffer * x
    self.history.append(x.sum())
    self.window.append(x.cos())
    self.pair = self.pair[1], self.pair[0] + x
    self.plain.add_(1)
    self.calls += 1
    self.shape = x.shape
    return self.total * self.buffer + sum(self.window) + self.pair[0] * self.plain * self.calls


def _swaps_data(self, x):
    kept = self.layer.weight.data
    self.layer.weight.data = kept.round()
    result = self.layer(x)
    self.layer.weight.data = kept
    self.layer.bias.data *= 0.5
    return result + self.layer(x)


def _shares_a_list(self, x):
    if self.first is None:
        self.first = self.second = [x]
        self.latest = collections.defaultdict(lambda: collections.deque(maxlen=2))
    self.first[0] = self.first[0] + 1
    self.latest["x"].append(x)
    return self.second[0] * sum(self.latest["x"])


def _stateful_models():
    yield Function(
        _accumulates,
        total=None,
        history=[],
        window=collections.deque(maxlen=2),
        calls=0,
        pair=(torch.zeros(4), torch.ones(4)),
        plain=torch.zeros(4),
    )
    yield Function(_swaps_data, layer=nn.Linear(4, 4))
    yield Function(_shares_a_list, first=None, second=None)


@pytest.mark.parametrize("number", range(3))
def test_state_between_calls(number):
    model = list(_stateful_models())[number]
    model.register_buffer("buffer", None)
    twin = copy.deepcopy(model)
    fast = autochunk.compile(model, (torch.randn(4),))
    for x in torch.randn(5, 4):
        assert_matches(fast(x), twin(x))
    for name in ("history", "calls", "shape"):
        torch.testing.assert_close(getattr(model, name, 0), getattr(twin, name, 0))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_a_view_that_is_kept_follows_its_weight():
    def forward(self, x):
        if self.flipped is None:
            self.flipped = self.weight.T
        return x @ self.flipped

    model = Function(forward, flipped=None, weight=nn.Parameter(torch.randn(2, 3)))
    fast, x = autochunk.compile(model), torch.randn(3)
    fast(x)
    model.weight.mul_(2)
    assert_matches(fast(x), x @ model.weight.T)


def test_hooks_get_real_tensors_from_each_call(device, compilations):
    model, features, seen = nn.Sequential(nn.Tanh(), nn.ReLU()), [], []
    model[0].register_forward_hook(lambda _, __, y: features.append(y.cpu()))
    fast = autochunk.compile(model)
    fast.register_forward_hook(lambda module, _, y: seen.append((module, y.sum().item())))
    inputs = torch.randn(3, 4, device=device)
    for x in inputs:
        fast(x)
    assert_matches(torch.stack(features), inputs.tanh().cpu())
    assert seen == [(fast, pytest.approx(x.tanh().relu().sum().item())) for x in inputs]
    assert len(compilations) == 1


def test_changes_to_arguments_reach_the_caller(device):
    def step(x, cache, slots):
        cache.keys = x if cache.keys is None else torch.cat([cache.keys, x])
        slots[0] += 1
        return cache.keys.sum(0) * slots[0], cache

    fast = autochunk.compile(step)
    ours, theirs = ((types.SimpleNamespace(keys=None), [0]) for _ in range(2))
    for x in torch.randn(3, 1, 4, device=device):
        result, cache = fast(x, *ours)
        assert cache is ours[0]
        assert_matches((result, ours), (step(x, *theirs)[0], theirs))


def test_python_random_numbers_are_drawn_for_each_call():
    def function(x):
        return x * random.random() + np.random.rand()

    fast, x, results = autochunk.compile(function), torch.ones(2), []
    for each in (fast, function):
        random.seed(0)
        np.random.seed(0)
        results.append([each(x) for _ in range(3)])
    assert_matches(*results)


def test_shared_memory_works_or_is_refused_by_name(device):
    def function(a, b):
        return a.add_(1) + b

    fast, x = autochunk.compile(function), torch.randn(4, 2, device=device)
    y = x.clone()
    assert_matches((fast(x, x), x), (function(y, y), y))
    assert_matches((fast(*x.T), x), (function(*y.T), y))
    with pytest.raises(autochunk.AutoChunkError, match=r"input a .* shares memory with input b"):
        fast(x[:3, 0], x[1:, 0])
    assert_matches(x, y)

    model = Function(lambda self, x: self.a.add_(x) + self.b, a=nn.Buffer(x), b=nn.Buffer(x[0]))
    with pytest.raises(autochunk.AutoChunkError, match="changes a in place"):
        autochunk.compile(model)(y)


def test_a_model_may_ask_whether_two_inputs_are_one():
    fast, (x, y) = autochunk.compile(lambda a, b: a * 2 if a is b else a - b), torch.randn(2, 3)
    assert_matches((fast(x, x), fast(x, y)), (x * 2, x - y))


def test_an_input_is_changed_only_where_pytorch_would():
    fast = autochunk.compile(lambda x: x.contiguous().add_(1) * 2)
    for x in (torch.zeros(2, 3), torch.zeros(3, 2).T):
        assert_matches(fast(x), torch.full((2, 3), 2.0))
        assert x.sum() == 6 * x.is_contiguous()


CACHE = {}


@functools.cache
def _ramp(size):
    return torch.arange(float(size))


def test_a_refusal_leaves_nothing_behind():
    def forward(self, x):
        self.table = CACHE["table"] = x.cos() * _ramp(len(x))
        self.log.append(x)
        self.count += 1
        self.steps.add_(1)
        return x if x.sum() > 0 else -x

    model = Function(forward, table=None, log=[], count=0, steps=torch.zeros(1))
    with pytest.raises(autochunk.UnsupportedOpError):
        autochunk.compile(model, (torch.ones(3),))
    assert (model.table, model.log, model.count, model.steps.item(), CACHE) == (None, [], 0, 0, {})
    assert type(_ramp(3)) is torch.Tensor
    assert "__getattribute__" not in vars(nn.Module)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x: object.__setattr__(self, "hidden", x + 1), "keeps a tensor in hidden"),
        (lambda self, x: setattr(self, "late", nn.Parameter(x + 1)), "new parameter, late"),
        (lambda self, x: setattr(self, "late", lambda: x), "keeps in late a function"),
        (lambda self, x: x.unsqueeze_(0), "changes the shape"),
    ],
)
def test_state_that_cannot_be_followed_is_refused_by_name(forward, message):
    model = Function(forward, unused=None)
    before = dict(vars(model))
    with pytest.raises(autochunk.AutoChunkError, match=message):
        autochunk.compile(model, (torch.ones(3),))
    assert vars(model) == before


def test_another_thread_uses_the_original_while_it_is_traced():
    results = []

    def serve():
        results.append((model(x, None), torch.compiler.is_compiling() or False))

    def forward(self, x, meanwhile):
        self.latest = x + 1
        if meanwhile:
            thread = threading.Thread(target=meanwhile.__call__)
            thread.start()
            thread.join()
        return self.layer(self.latest)

    model, x = Function(forward, layer=nn.Linear(2, 2)), torch.randn(2)
    fast = autochunk.compile(model, (x, serve))
    ((result, is_compiling),) = results
    assert not is_compiling
    assert_matches((result.detach(), fast(x, None)), (model(x, None),) * 2)
