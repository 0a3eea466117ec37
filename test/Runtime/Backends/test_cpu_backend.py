"""What only the CPU backend does: strided filters, its choice of kernel, and its threads."""

import math
import random

import pytest
import torch
from harness import FLOATS, assert_matches, attention, conv, f32, matmul, only_on

pytestmark = only_on("cpu")
#: With this many pixels, oneDNN's direct kernels take a convolution.
DIRECT = 512


def random_conv(rng):
    rank = rng.choice([1, 2, 2, 3])
    groups = rng.choice([1, 1, 1, 3, 8, 17])
    depth, channels = rng.choice([(1, 1), (1, 3), (3, 16), (8, 8), (19, 2), (24, 33)])
    window = tuple(rng.choice([1, 2, 3, 3, 5]) for _ in range(rank))
    dilation = rng.choice([1, 1, 1, 3])
    spans = [dilation * (w - 1) + 1 for w in window]
    pads = [tuple(rng.choice([0, s // 2, s // 2, s - 1]) for _ in range(2)) for s in spans]
    sizes = [
        max(1, span - sum(pad)) + rng.choice([0, 2, rng.randrange([300, 20, 6][rank - 1])])
        for span, pad in zip(spans, pads, strict=True)
    ]
    stride = rng.choice([1, 1, 2, 3])
    pixels = math.prod(
        (size + sum(pad) - span) // stride + 1
        for size, pad, span in zip(sizes, pads, spans, strict=True)
    )
    orders = [None, [0, rank + 1, *range(1, rank + 1)], rng.sample(range(rank + 2), rank + 2)]
    return conv(
        rng.choice([f32, f32, *FLOATS]),
        (rng.choice([2, 5, DIRECT // max(pixels, 8) + 1]), *sizes, depth * groups),
        channels * groups,
        window,
        stride=stride,
        dilation=dilation,
        pads=pads,
        groups=groups,
        residual=rng.choice([None, "apart", "in place"]),
        offset=rng.choice([0, 1]),
        filter_order=rng.choice(orders),
    )


@pytest.mark.parametrize("seed", range(8))
def test_random_convs(seed):
    rng = random.Random(seed)
    for _ in range(40):
        assert_matches(random_conv(rng))


@pytest.mark.parametrize("groups", [1, 17])
def test_window_mostly_in_the_padding(groups):
    call = conv(
        f32,
        (1, 3 * DIRECT, 13, 17),
        17,
        (1, 5),
        stride=3,
        dilation=3,
        pads=[(0, 0), (3, 8)],
        groups=groups,
    )
    assert_matches(call)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_channels_first_filter_deeper_than_a_tile(dtype):
    assert_matches(conv(dtype, (1, 17, 19, 131), 9, 3, filter_order=[0, 3, 1, 2]))


@pytest.mark.parametrize("rows", [9, DIRECT])
def test_relu_keeps_nan(rows):
    call = conv(f32, (1, rows, 9, 16), 16, 3, activation="relu")
    call.inputs[0][0, 5, 5, 3] = math.nan
    assert_matches(call)


def test_filter_is_read_on_every_call():
    call = conv(f32, (1, DIRECT, 8, 16), 16, 3)
    call.run()
    call.inputs[1].neg_()
    assert_matches(call)


def test_number_of_threads_may_change():
    calls = [
        conv(f32, (1, 64, 64, 16), 16, 3),
        conv(f32, (1, 23, 29, 64), 80, 3),
        matmul(f32, (131, 600), (600, 70)),
        attention(f32, 1, 1, 100, 16, causal=True),
    ]
    original = torch.get_num_threads()
    try:
        for threads in (1, 7, 3):
            torch.set_num_threads(threads)
            for call in calls:
                assert_matches(call)
    finally:
        torch.set_num_threads(original)
