"""Random calls of `interpolate` and `grid_sample`, and their gradients, against PyTorch's own."""

import itertools
import math
import random
from functools import partial

import pytest
import torch
from torch.nn import functional as f

import autochunk
from support import Function, assert_same_step, compile_tightly, tensors_of

MODES = [
    *itertools.product(["nearest", "nearest-exact", "area"], [1, 2, 3], [False]),
    *[("linear", 1, False), ("trilinear", 3, False)],
    *itertools.product(["bilinear", "bicubic"], [2], [False, True]),
]
# Among them, factors that keep a size or double it, and those whose positions tie.
FACTORS = [0.1, 0.25, 0.3, 1 / 3, 0.5, 0.6, 2 / 3, 0.7, 0.9, 1, 1.02, 1.1, 1.2, 1.5, 1.7, 2, 2.1, 3]


def random_interpolation(rng, mode, rank, antialias):
    sizes = [rng.choice([1, 2, 3, 5, 6, 7, 9, 10, 14, 21]) for _ in range(rank)]
    if rng.random() < 0.4:
        sizes[rng.randrange(rank)] = rng.choice([40, 82, 130])
    options = {"mode": mode, "antialias": antialias}
    if "linear" in mode or "cubic" in mode:
        options["align_corners"] = rng.random() < 0.35
    if rng.random() < 0.3:
        options["size"] = [rng.choice([1, n, 2 * n, rng.randint(1, 3 * n)]) for n in sizes]
    else:
        factors = rng.choice([FACTORS, FACTORS, [1, 1.02, 1.1], [1.1, 2, 2.02, 2.1]])
        options["scale_factor"] = [
            float(rng.choice([s for s in factors if n * s >= 1])) for n in sizes
        ]
        options["recompute_scale_factor"] = rng.random() < 0.15
    if antialias and (
        # PyTorch's CPU kernel gives each row of one column the first's value.
        (options.get("size") or [sizes[1] * options["scale_factor"][1]])[-1] < 2
        # Its CUDA kernel has room for only so many taps.
        or sizes[0] > 20 * options.get("size", sizes)[0]
        or sizes[1] > 20 * options.get("size", sizes)[1]
    ):
        return random_interpolation(rng, mode, rank, antialias)
    x = torch.randn(1, rng.choice([1, 4]), *sizes, dtype=rng.choice([torch.float, torch.double]))
    if rank > 1 and rng.random() < 0.3:
        return partial(channels_last_interpolate, **options), [x.movedim(1, -1).contiguous()]
    return partial(f.interpolate, **options), [x]


def channels_last_interpolate(x, **options):
    return f.interpolate(x.movedim(-1, 1), **options)


def results_and_gradients(model, inputs):
    with torch.enable_grad():
        results = model(inputs)
        generator = torch.Generator().manual_seed(1)
        slopes = [torch.randn(y.shape, generator=generator).to(y) for y in results]
        gradients = iter(torch.autograd.grad(results, tensors_of(inputs), slopes))
    return [[y, *(next(gradients) for _ in xs)] for y, xs in zip(results, inputs, strict=True)]


def assert_calls_agree(cases, device, limit=None, tolerance=1e-4):
    """All cases, each a function and its inputs, share one compilation."""
    functions = [function for function, _ in cases]
    inputs = [[x.to(device).requires_grad_() for x in xs] for _, xs in cases]
    model = Function(lambda inputs: [it(*xs) for it, xs in zip(functions, inputs, strict=True)])
    with torch.enable_grad():
        fast = compile_tightly(model, (inputs,), limit=limit, training=True)
    ours, theirs = (results_and_gradients(it, inputs) for it in (fast, model))
    wrong = [
        f"{function} of {xs[0].dtype}{list(xs[0].shape)}: result {i} is {error:.1e} off"
        for function, xs, *both in zip(functions, inputs, ours, theirs, strict=True)
        for i, (a, b) in enumerate(zip(*both, strict=True))
        if not (error := (a - b).abs().max() / b.abs().max().clamp(min=1)) < tolerance
    ]
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(i, marks=pytest.mark.slow) for i in range(1, 12))]
)
def test_interpolate(seed, device):
    rng = random.Random(seed)
    cases = [random_interpolation(rng, *mode) for mode in MODES * (3 if seed else 1)]
    assert_calls_agree(cases, device)


def test_factors_that_keep_or_double_a_size(device):
    cases = [
        ((8, 200), {"scale_factor": 1.1, "mode": "bilinear"}),
        ((8, 8), {"scale_factor": 1.1, "mode": "bicubic"}),
        ((8, 20), {"scale_factor": 1.1, "mode": "bilinear", "antialias": True}),
        ((40, 40), {"scale_factor": 1.02}),
        ((9, 9), {"scale_factor": 2.1}),
        ((40,), {"scale_factor": 1.02}),
        ((3,), {"size": 123}),  # 41 * (1 / 41) is less than 1 in f32.
    ]
    assert_calls_agree(
        [(partial(f.interpolate, **it), [torch.randn(1, 1, *shape)]) for shape, it in cases], device
    )


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "rank", "antialias"), MODES)
def test_interpolate_in_chunks(mode, rank, antialias, device):
    def through(x):
        y = f.interpolate(x.sin(), scale_factor=2.3, mode=mode, antialias=antialias)
        return f.interpolate(y.cos(), scale_factor=0.3, mode=mode, antialias=antialias)

    size = round(20_000 ** (1 / rank)) if rank > 1 else 1000
    assert_calls_agree([(through, [torch.randn(1, 2, *[size] * rank)])], device, limit=1)


def grid_case(mode, rank, padding, aligned):
    """Points fall far outside the image, and for the first image exactly on elements and edges."""
    sizes = (1, 5, 3) if rank == 3 else (5, 9) if aligned else (4, 8)
    grid = torch.randn(2, *[4] * rank, rank, dtype=torch.double) * 1.5
    if rank == 2:
        grid[0] = (grid[0] * 8).round() / 8
    sample = partial(f.grid_sample, mode=mode, padding_mode=padding, align_corners=aligned)
    return sample, [torch.randn(2, 3, *sizes, dtype=torch.double), grid]


PADDINGS = ["zeros", "border", "reflection"]
GRID_MODES = [*itertools.product(["bilinear", "nearest"], [2, 3]), ("bicubic", 2)]


@pytest.mark.slow
@pytest.mark.parametrize("limit", [None, 1])
@pytest.mark.parametrize(("mode", "rank"), GRID_MODES)
def test_grid_sample(mode, rank, limit, device):
    cases = [grid_case(mode, rank, *it) for it in itertools.product(PADDINGS, [False, True])]
    assert_calls_agree(cases, device, limit, tolerance=1e-12)


def test_grids(device):
    cases = [
        grid_case("bilinear", 2, "border", True),
        grid_case("nearest", 3, "zeros", False),
        grid_case("bilinear", 2, "reflection", False),
    ]
    for size, aligned in [((2, 1, 4, 5), True), ((2, 1, 3, 1, 4), False)]:
        theta = torch.randn(2, len(size) - 2, len(size) - 1, dtype=torch.double)
        cases.append((partial(f.affine_grid, size=size, align_corners=aligned), [theta]))
    assert_calls_agree(cases, device, tolerance=1e-12)


def test_zero_padding_ignores_the_edge(device):
    x, grid = torch.full((1, 1, 2, 2), math.inf, device=device), torch.full((1, 1, 1, 2), 3.0)
    fast = autochunk.compile(Function(partial(f.grid_sample, align_corners=True)))
    assert fast(x, grid.to(device)).item() == 0


def test_operators_of_cuda_alone(device):
    """The compiler takes them on any device. The reference is what the CPU does in their place."""
    aten, size = torch.ops.aten, (2, 3, 4, 5)

    def warp(image, theta, scale):
        grid = aten.cudnn_affine_grid_generator(theta, *size)
        return aten._fused_rms_norm(aten.cudnn_grid_sampler(image, grid), [5], scale, None)[0]

    def reference(image, theta, scale):
        grid = f.affine_grid(theta, size, align_corners=True)
        return f.rms_norm(f.grid_sample(image, grid, align_corners=True), [5], scale)

    options = {"dtype": torch.double, "device": device, "requires_grad": True}
    inputs = [torch.randn(shape, **options) for shape in (size, (2, 2, 3), (5,))]
    with torch.enable_grad():
        fast = autochunk.compile(Function(warp), inputs, training=True)
        assert_same_step(fast, Function(reference), inputs)
