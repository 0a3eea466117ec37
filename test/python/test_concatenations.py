"""Parts are written straight into their concatenations, whole and in chunks."""

import copy
import re
from random import Random

import pytest
import torch
from torch import nn
from torch.nn import functional as f

import autochunk
from benchmarks.measure import relative_error, tensors_in
from support import Function, compile_tightly

WIDTH = 16


def conv(inputs, outputs=WIDTH, window=3):
    return nn.Conv2d(inputs, outputs, window, padding=window // 2)


def dense(self, x):
    parts = [self.first(x)]
    for layer in self.layers:
        parts.append(layer(torch.cat(parts, 1)).relu())
    return self.last(torch.cat(parts, 1)) * 0.2 + parts[0]


def nested(self, x):
    x = self.first(x)
    for layer in self.layers:
        x = torch.cat([layer(x).relu(), x], 1)
    return self.last(x)


def split(self, x):
    parts = list(self.first(x).chunk(2, 1))
    for layer in self.layers:
        parts.append(parts[-1] + layer(parts[-1]).sin())
    return self.last(torch.cat(parts, 1))


def branches(self, x):
    parts = [self.a(x), self.b(x).relu(), f.max_pool2d(x, 3, 1, 1), self.c(x)]
    return self.last(torch.cat(parts, 1))


def growing():
    layers = nn.ModuleList(conv(WIDTH * n) for n in (1, 2, 3))
    return {"first": conv(WIDTH), "layers": layers, "last": conv(4 * WIDTH)}


MODELS = {
    "dense": lambda: Function(dense, **growing()),
    "nested": lambda: Function(nested, **growing()),
    "split": lambda: Function(
        split,
        first=conv(WIDTH, 2 * WIDTH, 1),
        layers=nn.ModuleList(conv(WIDTH) for _ in range(2)),
        last=conv(4 * WIDTH, WIDTH, 1),
    ),
    "branches": lambda: Function(
        branches, a=conv(WIDTH), b=conv(WIDTH, window=1), c=conv(WIDTH), last=conv(4 * WIDTH)
    ),
}


def count_writers(fast, folder):
    """The convolutions that write some of the channels of a wider tensor."""
    fast.save(folder)
    (source,) = folder.rglob("program.c*")
    pattern = r"\.outChannels = (\d+)[^;]*?\.pitches = [^;]*?\.output = (\d+)"
    return sum(own != pitch for own, pitch in re.findall(pattern, source.read_text()))


def check(fast, model, x):
    def run(model, x):
        return tensors_in(model(x))

    exact = run(copy.deepcopy(model).float(), x.float())
    bound = 1e-5 if x.dtype == torch.float32 else 1.25 * relative_error(run(model, x), exact)
    assert relative_error(run(fast, x), exact) <= bound


@pytest.mark.parametrize("limit", [None, "60%"])
@pytest.mark.parametrize("name", MODELS)
def test_parts_are_written_in_place(name, limit, device, tmp_path):
    model = MODELS[name]().to(device, torch.bfloat16)
    x = torch.randn(1, WIDTH, 300, 200).to(device, torch.bfloat16)
    fast = autochunk.compile(model, (x,), max_memory=limit)
    check(fast, model, x)
    if limit is None:  # Otherwise a plan that copies may be faster.
        assert count_writers(fast, tmp_path / "model") > 0


def joint_attention(self, x):
    def join(first, second):
        parts = first(x[:, :77]), second(x[:, 77:])
        return torch.cat([y.unflatten(-1, (2, -1)).transpose(1, 2) for y in parts], 2)

    keys = join(self.a, self.b)
    return f.scaled_dot_product_attention(join(self.c, self.d), keys, keys)


PRODUCTS = {
    "tokens": joint_attention,
    "features": lambda m, x: torch.cat([m.a(x).relu(), m.b(x)], -1) @ m.c.weight.repeat(2, 1),
}


@pytest.mark.parametrize("limit", [None, "70%"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_products_are_written_in_place(name, limit, device, tmp_path):
    layers = {key: nn.Linear(64, 64) for key in "abcd"}
    model = Function(PRODUCTS[name], **layers).to(device, torch.bfloat16)
    x = torch.randn(64, 300, 64).to(device, torch.bfloat16)
    fast = autochunk.compile(model, (x,), max_memory=limit)
    check(fast, model, x)
    if limit is None:
        fast.save(tmp_path / "model")
        (source,) = (tmp_path / "model").rglob("program.c*")
        assert ".spacing" in source.read_text()


class Tangle(nn.Module):
    """Concatenations that share, repeat and reorder their parts."""

    def __init__(self, pick):
        super().__init__()
        self.steps, self.layers, widths = [], nn.ModuleList(), [8]
        for _ in range(7):
            start = pick(range(len(widths)))
            parts = pick([range(start, len(widths)), [pick(range(len(widths))), -1], [-1, start]])
            width = sum(widths[part] for part in parts)
            kind = pick(["conv", "conv", "residual", "keep", "half"] if width < 64 else ["conv"])
            widths.append(width if kind in ("keep", "residual") else pick([8, 8, 10, 16]))
            self.layers.append(conv(width // (1 + (kind == "half")), widths[-1], pick([1, 3])))
            self.steps.append((list(parts), kind))
        self.results = [-1, pick(range(len(widths)))][: pick([1, 1, 2])]

    def forward(self, x):
        values = [x.sin()]
        for (parts, kind), layer in zip(self.steps, self.layers, strict=True):
            x = torch.cat([values[part] for part in parts], 1)
            if kind != "keep":
                x = layer(x.chunk(2, 1)[1] if kind == "half" else x) + (
                    x if kind == "residual" else 0
                )
            values.append(x)
        return [values[result] for result in self.results]


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 60))]
)
def test_random_concatenations(seed, device):
    pick = Random(seed).choice
    dtype = [torch.bfloat16, torch.float32][seed % 2]
    model = Tangle(pick).to(device, dtype)
    x = torch.randn(pick([(1, 8, 400, 300), (6, 8, 150, 130)])).to(device, dtype)
    check(compile_tightly(model, (x,), limit=pick([None, "80%", "50%"])), model, x)
