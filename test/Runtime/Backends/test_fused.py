"""What convolutions and products take in before and after them, against PyTorch in f64."""

import math
from random import Random

import pytest
from harness import ACTIVATIONS, bf16, case, conv, each, f16, f32, f64, matmul, normed_conv


@pytest.mark.parametrize("dtype", [f16, f32, f64], ids=str)
@pytest.mark.parametrize("activation", list(ACTIVATIONS)[1:])
def test_activation(activation, dtype, device, check_every_plan):
    def make():
        rows = 2100 if device == "cuda" else 40
        call = matmul(dtype, (rows, 64), (64, 136), bias=True, activation=activation)
        call.inputs[0][::2] *= 6
        call.inputs[0][1, 3] = math.nan
        return call

    check_every_plan(make)


WIDE = (2, 61, 70, 96)
PITCHED = {
    "dense block": case(WIDE, 32, 3, gaps=(96, 0, 160), activation="leaky relu"),
    "relu": case(WIDE, 64, 3, gaps=(32, 0, 64), activation="relu"),
    "residual as the output": case(WIDE, 64, 3, gaps=(0, 128, 128), residual="apart"),
    "residual in place": case(WIDE, 64, 3, gaps=(8, 8, 8), residual="in place", activation="relu"),
    "residual apart": case(WIDE, 64, 3, gaps=(0, 128, 0), residual="apart"),
    "strided": case(WIDE, 128, 3, gaps=(24, 8, 40), stride=2, residual="apart", activation="silu"),
    "pointwise": case(WIDE, 48, 1, gaps=(32, 0, 16), activation="relu"),
    "pointwise residual": case(WIDE, 48, 1, gaps=(0, 8, 16), residual="apart"),
    "patches": case((2, 32, 48, 8), 64, 4, stride=4, pads=[(0, 0)] * 2, gaps=(8, 0, 8)),
    "3-D": case((1, 7, 9, 11, 16), 8, 3, gaps=(8, 0, 24)),
}


@pytest.mark.parametrize(("dtype", "tf32"), [(bf16, False), (f32, False), (f32, True)], ids=str)
@each(PITCHED)
def test_channels_of_wider_tensors(dtype, tf32, args, options, check_every_plan):
    check_every_plan(lambda: conv(dtype, *args, tf32=tf32, **options))


NORMED = {
    "between norms": case((2, 45, 50, 128), 128, 3, residual="apart", moments="alone"),
    "several strips": case((1, 300, 130, 72), 32, 3, pads=[(0, 1), (1, 1)], moments="merged"),
    "several images": case((9, 70, 64, 64), 64, 3, residual="in place", moments="merged"),
    "small images": case((70, 7, 7, 96), 200, 3, per_image=False, prologue="relu"),
    "dense block": case(
        (3, 40, 41, 160), 128, 1, per_image=False, prologue="relu", gaps=(96, 0, 0)
    ),
    "scaled channels": case((11, 20, 20, 200), 64, 1, prologue=None, activation="hardswish"),
    "1-D": case((3, 5000, 40), 48, 5, pads=[(4, 0)], moments="alone", gaps=(8, 0, 16)),
    "dilated": case((1, 90, 80, 32), 40, 3, dilation=2, bias=False),
    "odd": case((2, 9, 11, 13, 5), 7, 3, stride=2, offset=1, moments="merged"),
}


@pytest.mark.parametrize("dtype", [f16, bf16], ids=str)
@each(NORMED)
def test_norms_around_a_convolution(dtype, args, options, check_every_plan):
    check_every_plan(lambda: normed_conv(dtype, *args, **options))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_random_patches(seed, check_every_plan):
    """Each is large enough for all the kernels that read patches."""
    pick = Random(seed).choice
    window = (pick([1, 2, 3, 3, 5]), pick([1, 3, 3, 4]))
    height, width = pick([5, 14, 37, 150]), pick([7, 28, 64, 301])
    channels = pick([16, 32, 56, 64, 136, 320])
    pads = [(pick(range(size)), pick(range(size))) for size in window]
    pixels = math.prod(
        size + sum(pad) - taps + 1
        for size, pad, taps in zip((height, width), pads, window, strict=True)
    )
    depth, groups = pick([16, 64, 72, 200]), pick([3, 8]) if seed % 4 == 2 else 1
    shape = (2**19 // (pixels * channels) + 1, height, width, depth)
    options = {"pads": pads, "residual": pick([None, "apart", "in place"])}
    if groups > 1:
        shape, channels = (*shape[:-1], groups * pick([8, 24, 72])), groups * channels
        options |= {"groups": groups, "stride": pick([1, 2]), "activation": "relu"}
    if seed % 2:
        options |= {"per_image": pick([False, True]), "prologue": pick([None, "relu", "silu"])}
        options["moments"] = pick([None, "alone", "merged"]) if shape[0] < 50 else None
    make, dtype = normed_conv if seed % 2 else conv, pick([f16, bf16])
    check_every_plan(lambda: make(dtype, shape, channels, window, **options))
