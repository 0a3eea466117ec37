"""Scan, argsort and scatter on each backend, against PyTorch."""

import math

import pytest
import torch
from harness import COMBINERS, DTYPES, Argsort, Call, Scan, Scatter, bf16, f32, f64

each_shape = pytest.mark.parametrize("shape", [(1, 1, 1), (3, 37, 5), (1, 5003, 1)], ids=str)
each_type = pytest.mark.parametrize("dtype", [f32, f64, torch.int8, torch.int64], ids=str)


def small_integers(shape, dtype, combiner=None):
    """Values whose sums and products are exact in any order."""
    if combiner == "prod":
        return (torch.randint(2, shape) * 2 - 1).to(dtype)
    return torch.randint(-9, 10, shape).to(dtype)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected.to(actual), rtol=0, atol=0, equal_nan=True)


@each_shape
@each_type
@pytest.mark.parametrize("combiner", COMBINERS[1:])
def test_scan(shape, dtype, combiner):
    x = small_integers(shape, dtype, combiner)
    if dtype.is_floating_point:
        x[-1, -shape[1] // 4, -1] = math.nan
    expected = {
        "sum": x.cumsum(1),
        "prod": x.cumprod(1),
        "amax": x.cummax(1).values,
        "amin": x.cummin(1).values,
    }[combiner]
    problem = Scan(DTYPES.index(dtype), *shape, COMBINERS.index(combiner))
    assert_equal(Call(problem, [x], torch.empty_like(x)).run(), expected)


def test_half_scan_sums_in_f32():
    x = torch.ones(1, 4096, 1, dtype=bf16)
    problem = Scan(DTYPES.index(bf16), *x.shape, COMBINERS.index("sum"))
    assert_equal(Call(problem, [x], torch.empty_like(x)).run(), x.float().cumsum(1))


@each_shape
@each_type
@pytest.mark.parametrize("descending", [False, True])
def test_argsort(shape, dtype, descending):
    x = small_integers(shape, dtype)
    if dtype.is_floating_point:
        x[x == 3] = math.nan
    output = torch.full(shape, -1)
    Call(Argsort(DTYPES.index(dtype), *shape, descending), [x], output).run()
    assert_equal(output, x.cpu().argsort(dim=1, descending=descending, stable=True))


@pytest.mark.parametrize(
    ("shape", "count"), [((3, 37, 5), 1), ((2, 300, 1), 9), ((1, 70_001, 1), 1024)], ids=str
)
@pytest.mark.parametrize("dtype", [bf16, f32, f64, torch.uint8, torch.int64], ids=str)
@pytest.mark.parametrize("descending", [False, True])
def test_first_positions_of_an_argsort(shape, count, dtype, descending):
    x = (torch.randn(shape) * 30).long().to(dtype)
    if dtype.is_floating_point:
        x[:, ::2] /= -7
        x[0, 1::11], x[:, 5], x[:, 6] = math.nan, -math.inf, math.inf
    output = torch.full((shape[0], count, shape[2]), -1)
    Call(Argsort(DTYPES.index(dtype), *shape, descending, count, True), [x], output).run()
    assert_equal(output, x.cpu().argsort(dim=1, descending=descending, stable=True)[:, :count])


@pytest.mark.parametrize("shape", [(3, 37, 5), (2, 9, 130), (1, 5003, 64)], ids=str)
@pytest.mark.parametrize("combiner", ["sum", "amax"])
def test_scatter_of_rows_in_place(shape, combiner):
    outer, count, inner = shape
    x, updates = small_integers((outer, 8, inner), f32), small_integers(shape, f32)
    indices = torch.randint(8, (outer, count, 1))
    expected = x.scatter_reduce(1, indices.expand(shape), updates, combiner)
    combiner = COMBINERS.index(combiner)
    problem = Scatter(DTYPES.index(f32), outer, 8, count, inner, combiner, True, True)
    assert_equal(Call(problem, [x, indices, updates], x).run(), expected)


@each_shape
@each_type
@pytest.mark.parametrize("combiner", COMBINERS)
def test_scatter(shape, dtype, combiner):
    outer, count, inner = shape
    length = 2 * count if combiner == "replace" else 8
    x = small_integers((outer, length, inner), dtype, combiner)
    updates = small_integers(shape, dtype, combiner)
    if combiner == "replace":
        indices = torch.rand(x.shape).argsort(1)[:, :count].contiguous()
        expected = x.scatter(1, indices, updates)
    else:
        indices = torch.randint(length, shape)
        expected = x.cpu().scatter_reduce(1, indices.cpu(), updates.cpu(), combiner)
    indices[:, ::2] -= length
    problem = Scatter(DTYPES.index(dtype), outer, length, count, inner, COMBINERS.index(combiner))
    assert_equal(Call(problem, [x, indices, updates], torch.empty_like(x)).run(), expected)


@pytest.mark.parametrize("shape", [(2, 1500, 3), (1, 2000, 1)], ids=str)
def test_scatter_adds_in_order(shape):
    outer, count, inner = shape
    x, updates, indices = torch.randn(outer, 5, inner), torch.randn(shape), torch.randint(5, shape)
    problem = Scatter(DTYPES.index(f32), outer, 5, count, inner, COMBINERS.index("sum"))
    expected = x.cpu().scatter_add(1, indices.cpu(), updates.cpu())
    assert_equal(Call(problem, [x, indices, updates], torch.empty_like(x)).run(), expected)


@pytest.mark.parametrize("moves_rows", [False, True])
@pytest.mark.parametrize("length", [5, 9000])
def test_scatter_keeps_the_order_of_long_lines_if_asked(length, moves_rows):
    x, updates = torch.randn(2, length, 3), torch.randn(2, 5003, 3)
    indices = torch.randint(-length, length, (2, 5003, 1 if moves_rows else 3))
    expected = x.cpu().scatter_add(1, indices.cpu().expand(-1, -1, 3) % length, updates.cpu())
    sizes = DTYPES.index(f32), 2, length, 5003, 3
    problem = Scatter(*sizes, COMBINERS.index("sum"), moves_rows, True, True, True)
    assert_equal(Call(problem, [x, indices, updates], torch.empty_like(x)).run(), expected)


def test_scatter_shares_a_very_long_line():
    x, indices = torch.zeros(8), torch.randint(8, (100_000,))
    problem = Scatter(DTYPES.index(f32), 1, 8, len(indices), 1, COMBINERS.index("sum"))
    call = Call(problem, [x, indices, torch.ones(len(indices))], torch.empty_like(x))
    assert_equal(call.run(), indices.bincount())


def test_scatter_skips_indices_out_of_range():
    x = torch.zeros(4)
    indices = torch.tensor([4, -5, 1, 2**62])
    problem = Scatter(DTYPES.index(f32), 1, 4, 4, 1, COMBINERS.index("sum"))
    assert Call(problem, [x, indices, x + 1], x + 9).run().tolist() == [0, 1, 0, 0]
