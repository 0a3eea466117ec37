"""Convolution, products and attention on each backend, against PyTorch in f64."""

import itertools
import math
from random import Random

import pytest
import torch
from harness import (
    FLOATS,
    assert_matches,
    attention,
    attention_gradient,
    bf16,
    case,
    conv,
    each,
    f16,
    f32,
    f64,
    filter_gradient,
    gated_matmul,
    matmul,
    only_on,
    random,
)

each_precision = pytest.mark.parametrize(
    ("device", "dtype", "tf32"),
    [*itertools.product(["cpu", "cuda"], FLOATS, [False]), ("cuda", f32, True)],
    indirect=["device"],
    ids=str,
)


IMAGE = (2, 19, 23, 32)
CONVS = {
    "plain": case(IMAGE, 48, 3, bias=False),
    "bias": case(IMAGE, 48, 3),
    "relu without bias": case(IMAGE, 48, 3, bias=False, activation="relu"),
    "residual": case(IMAGE, 48, 3, residual="apart", activation="relu"),
    "residual in place": case(IMAGE, 48, 3, residual="in place", activation="relu"),
    "only a residual in place": case(IMAGE, 48, 3, bias=False, residual="in place"),
    "first strip": case(IMAGE, 48, 3, pads=[(1, 0), (1, 1)]),
    "inner strip": case(IMAGE, 48, 3, pads=[(0, 0), (1, 1)]),
    "last strip": case(IMAGE, 48, 3, pads=[(0, 1), (1, 1)]),
    "even window": case(IMAGE, 48, 2, pads=[(1, 0), (0, 1)]),
    "strided": case((1, 20, 24, 32), 48, 3, stride=2, pads=[(0, 1), (1, 0)]),
    "dilated": case(IMAGE, 16, 3, dilation=3),
    "pointwise": case(IMAGE, 64, 1, residual="in place", activation="relu"),
    "patches": case((2, 32, 48, 3), 64, 16, stride=16, pads=[(0, 0), (0, 0)]),
    "three inputs": case((1, 40, 41, 3), 64, 7, stride=2, activation="relu"),
    "three outputs": case((1, 40, 41, 64), 3, 3, pads=[(1, 0), (1, 1)]),
    "odd channels": case((1, 9, 11, 5), 7, 3, residual="in place"),
    "grouped": case(IMAGE, 64, 3, groups=4, pads=[(0, 1), (1, 1)]),
    "depthwise": case(IMAGE, 32, 5, groups=32, pads=[(2, 0), (2, 2)], activation="relu"),
    "causal 1-D": case((3, 101, 16), 24, 4, pads=[(3, 0)]),
    "3-D": case((1, 7, 9, 11, 16), 8, 3, pads=[(1, 0), (1, 1), (1, 1)]),
    "silu": case(IMAGE, 24, 3, residual="apart", activation="silu"),
    "one pixel": case((1, 1, 1, 8), 8, 3),
    "misaligned": case(IMAGE, 48, 3, residual="apart", offset=1),
}


@each_precision
@each(CONVS)
def test_conv(dtype, tf32, args, options, check_every_plan):
    check_every_plan(lambda: conv(dtype, *args, tf32=tf32, **options))


@each_precision
@each({name: x for name, x in CONVS.items() if "bias" not in name and "residual" not in name})
@pytest.mark.parametrize("accumulator", [None, "in place"])
def test_filter_gradient(dtype, tf32, args, options, accumulator, check_every_plan):
    options = options | {"tf32": tf32, "accumulator": accumulator}
    check_every_plan(lambda: filter_gradient(dtype, *args, **options))


@each_precision
@pytest.mark.parametrize("build", [conv, filter_gradient])
@pytest.mark.parametrize("seed", range(16))
def test_random_windows(dtype, tf32, build, seed, check_every_plan):
    choose = Random(seed).choice
    window = [choose([1, 2, 3, 5]) for _ in range(choose([1, 2, 2, 3]))]
    dilation, channels = choose([1, 1, 2]), choose([8, 24, 64])
    reach = [dilation * (size - 1) + 1 for size in window]
    shape = (choose([1, 3]), *(size + choose(range(3, 12)) for size in reach), channels)
    options = {
        "pads": [(choose(range(size)), choose(range(size))) for size in reach],
        "stride": choose([1, 1, 2, 3]),
        "groups": choose([1, 1, 1, 4, channels]),
    }
    outputs = channels * choose([1, 2])
    check_every_plan(
        lambda: build(dtype, shape, outputs, window, dilation=dilation, tf32=tf32, **options)
    )


@pytest.mark.parametrize("name", ["plain", "pointwise", "depthwise"])
def test_filter_gradient_of_halves_into_floats(name):
    args, options = CONVS[name]
    call = filter_gradient(f16, *args, output_type=f32, accumulator="apart", **options)
    actual, expected = call.compare()
    assert (actual - expected).norm() / expected.norm() < 1e-3


@only_on("cuda")
@pytest.mark.parametrize("dtype", [f32, f16, bf16], ids=str)
@each(
    {
        "whole": case((1, 96, 96, 448), 448, 3, residual="in place", activation="relu"),
        "without bias": case((1, 48, 48, 224), 448, 3, bias=False),
        "strip": case((1, 49, 96, 1120), 448, 3, pads=[(0, 1), (1, 1)]),
        "thin strip": case((1, 6, 192, 448), 224, 3, pads=[(0, 0), (1, 1)]),
        "strided": case((1, 24, 24, 672), 672, 3, stride=2, residual="apart"),
    }
)
def test_conv_finds_tensor_cores_within_its_grant(dtype, args, options, tmp_path):
    """In TF32, cuDNN's first heuristic has no fast engine for these in a small workspace."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the engines are those of sm_90")
    assert_matches(conv(dtype, *args, tf32=dtype == f32, **options))
    (choices,) = (tmp_path / "engines").iterdir()
    winner = choices.read_text().split()[-1]
    assert not winner.startswith(("any-", "implicit"))


@only_on("cuda")
def test_conv_past_32_bit_indices():
    call = conv(bf16, (1, 8200, 4100, 64), 64, 3, residual="apart")
    x, weight, bias, residual = call.inputs
    assert x.numel() > 2**31
    output = call.run()
    for top in range(0, 8200, 1000):
        # Each strip but the outer ones gets a row that only serves as its neighbour's halo.
        low, high = max(top - 1, 0), min(top + 1001, 8200)
        expected = call.reference(x[:, low:high], weight, bias, residual[:, low:high])
        expected = expected[:, top - low :][:, :1000]
        torch.testing.assert_close(output[:, top : top + 1000], expected, atol=0.1, rtol=0.02)


MATMULS = {
    "plain": case((70, 96), (96, 40)),
    "linear": case((70, 96), (96, 40), transposed="rhs", bias=True, activation="gelu"),
    "both transposed": case((72, 96), (96, 40), transposed="lhs rhs", activation="relu"),
    "residual": case((70, 96), (96, 40), bias=True, residual="apart", activation="relu"),
    "residual in place": case((70, 96), (96, 40), bias=True, residual="in place"),
    "odd sizes": case((37, 13), (13, 11), bias=True, activation="gelu"),
    "misaligned": case((64, 64), (64, 64), bias=True, residual="apart", offset=1),
    "one row": case((1, 96), (96, 40), transposed="lhs", bias=True, activation="relu"),
    "one column": case((70, 96), (96, 1), bias=True),
    "outer product": case((70, 1), (1, 40), transposed="rhs"),
    "short sums": case((5, 300, 8), (5, 8, 300), transposed="rhs"),
    "long sums": case((16, 4096), (4096, 16)),
    "shared weights": case((3, 5, 7, 32), (32, 24), bias=True, residual="apart"),
    "broadcast batches": case((3, 1, 9, 16), (1, 4, 16, 8), bias=True, activation="gelu"),
    "batches that do not merge": case((40, 1, 24, 16), (1, 30, 16, 8), residual="in place"),
    "many batches": case((70001, 2, 3), (70001, 3, 2)),
    "long ragged rows": case((19, 24), (24, 2051), bias=True, activation="gelu", offset=1),
    "erf gelu": case((70, 96), (96, 40), bias=True, activation="erf gelu"),
    "silu": case((3, 70, 96), (3, 96, 40), residual="apart", activation="silu"),
    "many tiles": case((1301, 72), (72, 328), bias=True, residual="in place", activation="relu"),
    "many deep tiles": case((700, 456), (456, 392), transposed="rhs", activation="erf gelu"),
    "tiles abreast": case((1301, 72), (72, 2904), bias=True, activation="relu"),
    "tiles of a batch": case((3, 441, 72), (72, 328), skipped=4, residual="in place"),
    "some columns": case((3, 437, 72), (72, 328), bias=True, activation="silu", gaps=(0, 40)),
    "some rows": case((3, 437, 72), (72, 328), bias=True, activation="silu", gaps=(77, 0)),
    "corners": case((3, 1, 9, 16), (1, 4, 16, 8), bias=True, gaps=(2, 8)),
    "staged": case((2100, 128), (128, 5027), transposed="rhs", bias=True, residual="in place"),
}


@each_precision
@each(MATMULS)
def test_matmul(dtype, tf32, args, options, check_every_plan):
    check_every_plan(lambda: matmul(dtype, *args, tf32=tf32, **options))


GATES = {
    "whole": case((70, 96), (96, 40), gate=(70, 40), bias=True, activation="silu"),
    "odd sizes": case((37, 13), (13, 11), gate=(1, 11), residual="apart", offset=1),
    "batched": case((3, 9, 16), (3, 16, 8), gate=(3, 1, 8), bias=True, residual="apart"),
    "many tiles": case(
        (1301, 72), (72, 328), transposed="rhs", gate=(1301, 328), activation="silu"
    ),
    "tiles abreast": case(
        (1301, 72), (72, 2904), transposed="rhs", gate=(1, 2904), gate_type=f32, residual="apart"
    ),
    "tiles of a batch": case((3, 441, 72), (72, 328), skipped=4, gate=(3, 437, 328)),
    "rows of a batch": case(
        (3, 441, 72), (72, 328), skipped=4, gate=(3, 1, 328), gate_type=f32, residual="apart"
    ),
    "a row for each of the batch": case(
        (3, 437, 200), (200, 328), gate=(3, 1, 328), gate_type=f32, bias=True, residual="apart"
    ),
}


@pytest.mark.parametrize("dtype", [f16, bf16, f32], ids=str)
@each(GATES)
def test_gated_matmul(dtype, args, options, check_every_plan):
    check_every_plan(lambda: gated_matmul(dtype, *args, **options))


@pytest.mark.parametrize("dtype", [f16, bf16], ids=str)
def test_matmul_keeps_f32_sums(dtype):
    assert_matches(matmul(dtype, (70, 96), (96, 40), output_type=f32, residual="in place"))


ATTENTIONS = {
    **{f"heads of {size}": case(2, 3, 203, size) for size in (1, 8, 20, 32, 64, 72, 128, 160)},
    "windows": case(9, 4, 49, 32, biases=[(1, 4, 49, 49), (9, 1, 49, 49)]),
    "more blocks than run at once": case(40, 4, 200, 64, keys=136, biases=[(1, 4, 200, 136)]),
    "one token": case(1, 2, 1, 32),
    "many keys": case(1, 2, 130, 8, keys=9216),
    "causal": case(2, 2, 333, 64, causal=True),
    "causal with more keys": case(1, 2, 70, 32, keys=200, causal=True),
    "causal with fewer keys": case(1, 2, 200, 32, keys=70, causal=True),
    "causal tile": case(2, 2, 70, 32, keys=700, causal=True, seeing=334),
    "causal tile with a bias": case(
        1, 2, 9, 200, keys=2300, causal=True, seeing=2100, biases=[(9, 2300)]
    ),
    "causal tile past the keys": case(1, 2, 70, 32, keys=90, causal=True, seeing=71),
    "grouped queries": case(2, 6, 77, 32, keys=91, key_heads=2, value_size=24),
    "two biases": case(3, 4, 136, 32, biases=[(3, 1, 1, 136), (1, 4, 136, 136)]),
    "two full biases": case(1, 2, 131, 64, biases=[(1, 2, 131, 131)] * 2, causal=True),
    "bias of a query": case(1, 2, 70, 8, biases=[(1, 1, 70, 1)]),
    "negative scale": case(1, 2, 70, 32, scale=-0.2),
    "misaligned": case(2, 2, 70, 32, biases=[(1, 1, 70, 70)], offset=1),
    "wide with biases": case(
        2, 4, 50, 200, keys=2101, key_heads=2, value_size=9, biases=[(2, 1, 1, 2101), (50, 2101)]
    ),
}


@each_precision
@each(ATTENTIONS)
def test_attention(dtype, tf32, args, options, check_every_plan):
    def make():
        call = attention(dtype, *args, tf32=tf32, **options)
        if tf32:
            # TF32 rounds queries and keys to f16's precision, which the softmax magnifies.
            exact = call.reference
            call.reference = lambda q, k, *rest: exact(q.half().double(), k.half().double(), *rest)
        return call

    check_every_plan(make)


@only_on("cuda")
@pytest.mark.parametrize("dtype", [f16, bf16], ids=str)
@each(
    {
        "under one wave": case(1, 3, 300, 64, keys=9000),
        "just over one": case(1, 35, 500, 128, keys=2100),
        "just over two": case(2, 45, 401, 72, keys=2600, key_heads=5),
    }
)
def test_attention_shares_its_last_wave(dtype, args, options, check_every_plan):
    check_every_plan(lambda: attention(dtype, *args, **options))


def make_mask(kind, dtype, batch, tokens):
    """Each hides some tiles whole, leaves others clear, and masks some row entirely."""
    position = torch.arange(tokens)
    behind = position[:, None] - position
    lengths = torch.arange(batch)[:, None, None, None] * (tokens - 50) // max(batch - 1, 1)
    is_hidden = {
        "window": (behind <= 0) | (behind > 500),
        "padding": position >= lengths,
        "left padding": (position < lengths) | (behind < 0),
        "stripes": (position // 256 % 2 == 0) | (position[:, None] == 7),
    }[kind]
    return torch.zeros(is_hidden.shape, dtype=dtype).masked_fill(is_hidden, -math.inf)


@only_on("cuda")
@pytest.mark.parametrize("kind", ["window", "padding", "left padding", "stripes"])
@pytest.mark.parametrize(("dtype", "size"), [(f16, 64), (bf16, 128), (bf16, 256)], ids=str)
@pytest.mark.parametrize("is_finite", [False, True])
def test_attention_skips_what_a_mask_hides(kind, dtype, size, is_finite, check_every_plan):
    mask = make_mask(kind, dtype, 3, 1400)
    if is_finite and dtype == bf16:
        mask = mask.clamp(min=torch.finfo(dtype).min)
    options = {"biases": [mask], "zero_masked": True, "causal": is_finite and dtype == f16}
    check_every_plan(lambda: attention(dtype, 3, 2, 1400, size, **options))


@pytest.mark.parametrize(
    ("device", "dtype"),
    [*itertools.product(["cpu", "cuda"], [f16, bf16]), ("cpu", f32)],
    indirect=["device"],
    ids=str,
)
@each(
    {
        **{f"heads of {size}": case(2, 2, 203, size, keys=150) for size in (5, 40, 64, 128)},
        "causal and grouped": case(2, 4, 333, 64, key_heads=2, causal=True),
        "causal with more keys": case(1, 2, 70, 96, keys=300, causal=True),
        "bias": case(2, 3, 131, 32, biases=[(1, 3, 131, 131)]),
        "misaligned": case(1, 2, 70, 32, offset=1),
        "many tiles": case(1, 4, 700, 64, key_heads=1, causal=True),
        "many wide tiles": case(1, 2, 400, 128, keys=333),
    }
)
def test_attention_gradient(dtype, args, options, check_every_plan):
    check_every_plan(lambda: attention_gradient(dtype, *args, **options))


@pytest.mark.parametrize("kind", ["padding", "left padding"])
def test_attention_gradient_of_masked_rows(kind, check_every_plan):
    mask = make_mask(kind, bf16, 3, 150)
    check_every_plan(lambda: attention_gradient(bf16, 3, 2, 150, 32, biases=[mask]))


@only_on("cuda")
@pytest.mark.parametrize(("dtype", "tf32"), [*((d, False) for d in FLOATS), (f32, True)], ids=str)
@each(
    {
        "wide head": case(2, 1, 300, 512, keys=4500),
        "wide and causal": case(1, 1, 4200, 264, causal=True),
    }
)
def test_attention_in_several_blocks(dtype, tf32, args, options, check_every_plan):
    test_attention(dtype, tf32, args, options, check_every_plan)


@pytest.mark.parametrize(
    ("dtype", "size", "causal"), [(f16, 64, False), (bf16, 64, True), (bf16, 256, False)], ids=str
)
@only_on("cuda")
def test_attention_large_enough_for_cudnn(dtype, size, causal):
    assert_matches(attention(dtype, 2, 4, 3001, size, keys=3077, key_heads=2, causal=causal))


@pytest.mark.parametrize(("dtype", "size"), [(f16, 64), (bf16, 128), (bf16, 256)], ids=str)
@pytest.mark.parametrize("queries", [5, 384, 1001])
@only_on("cuda")
def test_causal_tiles_large_enough_for_cudnn(dtype, size, queries):
    shape = {"keys": 3077, "key_heads": 2, "causal": True}
    for seeing in (1, 130, 3078 - queries):
        assert_matches(attention(dtype, 2, 4, queries, size, seeing=seeing, **shape))


@each_precision
@pytest.mark.parametrize("size", [8, 64, 512])
def test_attention_with_rising_scores(dtype, tf32, size):
    call = attention(dtype, 1, 2, 70, size, keys=900, scale=1.0, tf32=tf32)
    q, k, _ = call.inputs
    # Whole numbers, so that scores are exact. Some rows climb gently, and some jump.
    q.zero_()[..., 0] = torch.arange(70)[:, None] % 14 - 1
    k[..., 0] = torch.arange(900)[:, None] // 200
    assert_matches(call)


@pytest.mark.parametrize("dtype", [bf16, f32, f64], ids=str)
@pytest.mark.parametrize("size", [32, 200])
@pytest.mark.parametrize("zero_masked", [False, True])
def test_attention_masks(dtype, size, zero_masked):
    keys = 2200
    mask = random((2, 1, 6, keys), dtype)
    mask[:, :, 0] = -math.inf
    mask[:, :, 1] = torch.finfo(dtype).min
    mask[:, :, 2, :2100] = -math.inf
    mask[:, :, 3, 100:] = torch.finfo(dtype).min
    mask[0, :, 4, 7] = math.nan
    assert_matches(
        attention(dtype, 2, 2, 6, size, keys=keys, biases=[mask], zero_masked=zero_masked)
    )


def conv_of_nan(dtype, window, **options):
    call = conv(dtype, (4, 56, 56, 64), 64, window, activation="relu", **options)
    call.inputs[0][1, 5, 5, 3] = math.nan
    return call


CONTESTS = {
    "NaN through a ReLU, f16": lambda: conv_of_nan(f16, 3),
    "NaN through a ReLU, tf32": lambda: conv_of_nan(f32, 3, tf32=True),
    "NaN through a pointwise ReLU, bf16": lambda: conv_of_nan(bf16, 1),
    "NaN through a pointwise ReLU, tf32": lambda: conv_of_nan(f32, 1, tf32=True),
    "NaN through a ReLU alone": lambda: conv_of_nan(f32, 1, bias=False),
    "odd channels": lambda: conv(bf16, (2, 9, 31, 33, 30), 70, 3, residual="in place"),
    "odd bytes": lambda: conv(f16, (2, 31, 33, 29), 35, 3),
    "odd groups": lambda: conv(f16, (2, 31, 33, 48), 6, 3, groups=2, stride=2, dilation=2),
    "long sums": lambda: conv(f32, (1, 12, 12, 1792), 96, 3, residual="apart"),
    "f64 groups": lambda: conv(f64, (2, 31, 33, 48), 72, 3, groups=2, pads=[(1, 0), (1, 1)]),
    "depthwise": lambda: conv(f16, (3, 17, 19, 136), 136, 3, groups=136, residual="in place"),
    "depthwise of 7": lambda: conv(f16, (3, 33, 19, 37), 37, 7, groups=37, activation="relu"),
    "depthwise strip": lambda: conv(
        bf16, (1, 40, 16, 24), 24, 5, groups=24, pads=[(0, 2), (4, 1)], residual="apart"
    ),
    "many windows": lambda: conv(f16, (3, 37, 41, 72), 136, 3, residual="apart", activation="silu"),
    "many strided windows": lambda: conv(
        bf16, (5, 50, 64, 32), 264, (3, 2), stride=2, pads=[(0, 1), (1, 0)], activation="erf gelu"
    ),
    "many windows on a line": lambda: conv(
        bf16, (3, 4001, 64), 72, 10, stride=5, pads=[(2, 3)], activation="erf gelu"
    ),
    "many dilated windows": lambda: conv(f16, (1, 70, 67, 128), 64, 3, dilation=2, bias=False),
    "many groups": lambda: conv(bf16, (4, 28, 28, 216), 216, 3, groups=9, activation="relu"),
    "many strided groups": lambda: conv(f16, (9, 56, 55, 64), 64, 3, groups=8, stride=2),
    "long window of groups": lambda: conv(f16, (4, 499, 192), 192, 128, groups=4),
    "depthwise silu": lambda: conv(f16, (3, 17, 19, 40), 40, 3, groups=40, activation="silu"),
    "depthwise pairs": lambda: conv(bf16, (2, 17, 19, 58), 58, 5, groups=58, stride=2),
    "depthwise in steps": lambda: conv(f16, (3, 40, 31, 24), 24, 3, groups=24, stride=2),
    "depthwise in uneven steps": lambda: conv(
        f16, (1, 38, 30, 8), 8, 5, groups=8, stride=2, pads=[(1, 4), (3, 2)], residual="apart"
    ),
    "depthwise 3-D": lambda: conv(f64, (2, 5, 7, 9, 37), 37, 3, groups=37, dilation=2),
    "depthwise 1-D": lambda: conv(f32, (2, 101, 8), 8, 4, groups=8, pads=[(3, 0)], offset=1),
    "depthwise multiplier": lambda: conv(f32, (2, 9, 11, 24), 96, 2, groups=24, activation="relu"),
    "filter gradient": lambda: filter_gradient(f64, (3, 17, 19, 70), 77, 3, stride=2),
    "filter gradient of groups": lambda: filter_gradient(f32, (2, 5, 9, 11, 24), 18, 3, groups=3),
    "fused attention": lambda: attention(bf16, 1, 8, 3001, 64, causal=True),
    "wide head": lambda: attention(bf16, 2, 1, 300, 512, keys=4500),
    "ragged wide heads": lambda: attention(f16, 1, 4, 70, 264, key_heads=2, value_size=136),
    "wide head of one tile": lambda: attention(f16, 1, 1, 1, 512, keys=64),
}


@pytest.mark.parametrize("make", CONTESTS.values(), ids=CONTESTS.keys())
@only_on("cuda")
def test_every_plan_that_could_win(make, check_every_plan):
    check_every_plan(make)
