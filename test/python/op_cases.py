"""Calls of operators, in groups that each compile as one model.

A case names the inputs that it wants as its parameters.
"""

import math

import torch
from torch.nn import functional as F  # noqa: N812

aten = torch.ops.aten


def make_inputs(device):
    torch.manual_seed(0)
    randn = torch.randn
    inputs = {
        "x": randn(3, 5),
        "y": randn(3, 5),
        "row": randn(5),
        "scalar": torch.tensor(1.5),
        "unit": torch.rand(3, 5) * 0.9 + 0.05,
        "odd": torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, 2.5, -0.5]),
        "half": randn(3, 5).half(),
        "i": torch.randint(-9, 9, (3, 5)),
        "j": torch.randint(1, 5, (3, 5), dtype=torch.int32),
        "byte": torch.randint(256, (3, 5), dtype=torch.uint8),
        "mask": randn(3, 5) > 0,
        "other_mask": randn(5) > 0,
        "columns": torch.stack([torch.randperm(5)[:4] for _ in range(3)]),
        "rows": torch.tensor([2, 0, 2, 1]),
        "cube": randn(2, 5, 4),
        "line": randn(2, 4, 11),
        "image": randn(2, 4, 7, 9),
        "volume": randn(1, 4, 5, 6, 7),
        "channels": torch.rand(4) + 0.5,
        "shifts": randn(4),
        "kernel": randn(4, 2, 3, 3),
        "grid": torch.rand(2, 3, 4, 2) * 2.4 - 1.2,
    }
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def _unary(op):
    return lambda unit: op(unit)


def _binary(op):
    return lambda x, row: (op(x, row), op(x, 0.75))


def _bitwise(op):
    return lambda i, j, mask, other_mask: (op(i, j), op(i, 6), op(mask, other_mask))


def _each(make, names):
    return {name: make(getattr(aten, name)) for name in names.split()}


def _put(x, index, value):
    x = x.clone()
    x[index] = value
    return x


POINTWISE = {
    **_each(
        _unary,
        "acos asin asinh atan atanh cos cosh erf erfc exp exp2 expm1 log log10 log1p log2 "
        "reciprocal rsqrt sigmoid sin sinh sqrt tan tanh",
    ),
    **_each(
        lambda op: lambda odd: op(odd),
        "abs ceil floor isinf isnan neg relu round signbit trunc nan_to_num isfinite",
    ),
    **_each(
        lambda op: lambda x: op(x * 3),
        "sign elu gelu hardtanh hardswish hardsigmoid leaky_relu silu mish softplus",
    ),
    **_each(_binary, "add sub rsub mul div fmod remainder eq ne lt le gt ge"),
    **_each(
        lambda op: lambda x, y: op(x, y), "atan2 maximum minimum hypot copysign logaddexp fmax fmin"
    ),
    **_each(_bitwise, "bitwise_and bitwise_or bitwise_xor"),
    **_each(lambda op: lambda i, mask: op(i, mask), "logical_and logical_or logical_xor"),
    "acosh": lambda unit: torch.acosh(unit + 1),
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "not": lambda i, mask: (~i, ~mask, torch.logical_not(i)),
    "shift": lambda i, j: (j << 3, i >> j),
    "alpha": lambda x, i: (torch.add(x, i, alpha=2), torch.sub(i, 3, alpha=2)),
    "pow": lambda unit, x, j: (unit**x, 2**x, x**2, x**3, unit**-0.5, unit**1.7, j**2),
    "rounded_div": lambda x, i, j: [
        torch.div(a, b, rounding_mode=mode)
        for a, b in ((x, 0.3), (i, j))
        for mode in ("floor", "trunc", None)
    ],
    "integer_remainders": lambda i, j: (i % j, i.fmod(j), i % -4),
    "clamp": lambda x, y, i: (x.clamp(-0.5, 0.5), x.clamp(min=y), i.clamp(max=2.5)),
    "where": lambda mask, x, i: (torch.where(mask, x, i), x.masked_fill(mask, -math.inf)),
    "promotion": lambda half, scalar, x, i, byte: (half * scalar, half + x, i * 0.5, byte + 200),
    "booleans": lambda mask, other_mask: (mask + other_mask, mask * other_mask, mask > other_mask),
    "casts": lambda x, i: (x.long(), x.bool(), i.bfloat16(), x.double(), x.half().float()),
    "eval_dropout": lambda x: (F.dropout(x, training=False), aten.native_dropout(x, 0.5, False)),
}

MOVEMENT = {
    "alias": lambda x: (aten.alias(x), x.clone(), aten._to_copy(x, dtype=torch.int32)),
    "view": lambda cube: cube.view(4, -1).unsqueeze(0).squeeze((0,)).squeeze(1),
    "permute": lambda image: (image.permute(2, 0, -1, 1), image.mT, image.movedim(0, 2)),
    "expand": lambda row: (row.expand(2, 3, -1), row.repeat(2, 3), row.repeat_interleave(2)),
    "slice": lambda image: (image[1, -3:, ::2, 1:99:3], image[:, 3:1], image[..., -1]),
    "split": lambda x: (x.split_with_sizes([1, 0, 4], 1), x.chunk(2, -1), x.unbind()),
    "cat": lambda x, i: (torch.cat([x, x[:0], i]), torch.stack([x, i], -1)),
    "flip": lambda cube: (cube.flip(0, 2), cube.roll((1, -2), (1, 2))),
    "diagonal": lambda cube: (cube.diagonal(1, 2, 1), cube.tril(-1), cube.triu()),
    "as_strided": lambda x: (x.as_strided((2, 4), (6, 2), 1), x.unfold(1, 3, 2)),
    "slice_scatter": lambda x, y: (
        x.slice_scatter(y[:, :2], 1, 1, 3),
        x.slice_scatter(y[:, :2], 1, 1, None, 2),
        x.select_scatter(y[0], 0, -1),
    ),
    "diagonal_scatter": lambda x, row: x.diagonal_scatter(row[:3], 1),
    "constant_pad": lambda image: aten.constant_pad_nd(image, (2, -1, 0, 3), 1.5),
    "reflection_pad": lambda line, image, volume: (
        aten.reflection_pad1d(line, (3, 1)),
        aten.reflection_pad2d(image, (1, 2, 3, 0)),
        aten.reflection_pad3d(volume, (1, 0, 2, 1, 0, 1)),
    ),
    "replication_pad": lambda image, volume: (
        aten.replication_pad2d(image, (1, 2, -1, 9)),
        aten.replication_pad3d(volume, (1, 0, 2, 1, 0, 1)),
    ),
    "circular_pad": lambda image: F.pad(image, (2, 1, 0, 3), mode="circular"),
    "pixel_shuffle": lambda image: (F.pixel_shuffle(image, 2), F.channel_shuffle(image, 2)),
    "filled": lambda x: (
        torch.full((2, 2), 7, device=x.device),
        torch.full_like(x, -math.inf),
        aten.fill(x, 3),
        aten.copy(x, x[0].long()),
        torch.scalar_tensor(2.5, device=x.device),
        torch.empty(2, 3, device=x.device).zero_(),
        torch.empty_strided((2, 3), (1, 2), device=x.device).fill_(4),
        torch.tensor([[1.5, -2], [math.nan, 1e-30]], device=x.device),
    ),
    "ranges": lambda x: (
        torch.arange(9, -4, -3, device=x.device),
        torch.arange(0.5, 2, 0.25, device=x.device),
        torch.linspace(-1, 1, 7, device=x.device),
        torch.eye(3, 4, device=x.device),
    ),
    "embedding": lambda x, rows: (F.embedding(rows.view(2, 2), x), x.index_select(1, rows.int())),
    "embedding_bag": lambda x, rows: [
        aten._embedding_bag(x, rows, torch.tensor([0, 1, 1], device=x.device), False, mode)[0]
        for mode in range(3)
    ],
    "gather": lambda x, columns: (x.gather(1, columns), x.gather(-1, columns[:2])),
    "index": lambda image, rows: (
        image[:, rows - 3],
        image[:, rows[:, None], :, rows],
        image[..., rows, rows + 1],
    ),
    "index_put": lambda x, y, rows, mask: (
        _put(x, (slice(None), rows[1:]), y[:, :3]),
        _put(x, mask, 0.5),
        x.index_put((rows, rows - 2), y[0, :4], accumulate=True),
        x.index_add(0, rows[:3], y),
    ),
    "scatter": lambda x, y, columns: (
        x.scatter(1, columns, y),
        x.scatter(1, columns[:2], 9),
        x.scatter_add(1, columns // 2, y),
        F.one_hot(columns, 6),
    ),
    "scatter_reduce": lambda x, y, columns: [
        x.scatter_reduce(1, columns // 2, y, reduce, include_self=keep)
        for reduce, keep in (("prod", True), ("mean", False), ("amax", False), ("amin", True))
    ],
    "masked_scatter": lambda x, y, mask: x.masked_scatter(mask, y),
}

REDUCTIONS = {
    "sum": lambda image, mask: (image.sum((0, -1)), image.sum(), mask.sum(1, keepdim=True)),
    "mean": lambda image: (image.mean(), image.mean((1, 2), keepdim=True)),
    "prod": lambda x, j: (x.prod(), j.prod(0)),
    "extremes": lambda x, odd: (x.amax(1), x.amin((0, 1)), x.max(0), x.min(1, True), odd.max()),
    "positions": lambda i: (i.argmax(), i.argmin(1, keepdim=True)),
    "any": lambda mask, i: (mask.any(), mask.any(0), i.any((0, 1)), mask.all(1)),
    "of_nothing": lambda x: (x[:0].sum(0), x[:, :0].prod(1), x[:0].any()),
    "var": lambda x: (x.var(0, correction=0), aten.var(x, [1], True), x.std(), torch.var_mean(x)),
    "norm": lambda x: (x.norm(dim=1), F.normalize(x, p=1), x.logsumexp(0)),
    "scan": lambda x, mask: (x.cumsum(1), mask.cumsum(0), x.cumprod(0), x.cummax(1)),
    "sort": lambda x, i: (x.sort(0), i.sort(stable=True, descending=True), x.topk(2)),
    "searchsorted": lambda x, row: torch.bucketize(x, row.abs().cumsum(0) - 2),
    "softmax": lambda cube: (
        cube.softmax(1),
        aten._softmax(cube, -1, False),
        aten._log_softmax(cube, 0, False),
    ),
    "layer_norm": lambda cube, channels, shifts: (
        F.layer_norm(cube, (5, 4)),
        aten.native_layer_norm(cube, (4,), channels, shifts, 1e-3),
        F.rms_norm(cube, (4,), channels),
    ),
    "group_norm": lambda image, channels, shifts: (
        aten.native_group_norm(image, channels, shifts, 2, 4, 63, 2, 1e-5),
        F.group_norm(image, 1),
        F.instance_norm(image, weight=channels),
    ),
    "batch_norm": lambda image, channels, shifts: (
        F.batch_norm(image, shifts, channels, channels, shifts),
        aten._native_batch_norm_legit(image, None, None, shifts, channels, False, 0.1, 1e-5)[0],
        aten._native_batch_norm_legit(image, channels, None, True, 0.1, 1e-5)[0],
        aten._native_batch_norm_legit_no_training(image, None, None, shifts, channels, 0, 0.1)[0],
    ),
    "distances": lambda x, y: (aten._cdist_forward(x, y, 1.5, None), aten._pdist_forward(x, 2)),
    "order_statistics": lambda x, odd: (x.kthvalue(2), x.median(0), odd.median()),
    "gradients": lambda x, y, row, rows, image, channels: (
        aten.native_layer_norm_backward(
            y, x, (5,), x[:, :1] * 1, y[:, :1] * 1, row, row, [True] * 3
        ),
        aten.native_group_norm_backward(
            image.cos(),
            image,
            x[:2, :2].clone(),
            y[:2, :2].clone(),
            channels,
            2,
            4,
            63,
            2,
            [True] * 3,
        ),
        aten.embedding_dense_backward(x, rows[:3], 4, -1, False),
    ),
    "loss": lambda x, rows: F.cross_entropy(x, rows[:3]),
    "mm": lambda x, y, row: (torch.mm(x, y.T), x @ row, row @ row, F.linear(x, y, row[:3])),
    "addmm": lambda x, y, row: torch.addmm(row, x.T, y, beta=0.5, alpha=2),
    "bmm": lambda cube, line, image: (torch.bmm(cube, line), cube[:, None] @ image.movedim(1, 2)),
    "einsum": lambda cube, image, x: (
        torch.einsum("btc,bchw->bhwt", cube, image),
        torch.einsum("...ic,...jc->...ij", cube, cube),
        torch.einsum("ij,ik,il->jl", x, x, x),
    ),
    "attention": lambda image: (
        F.scaled_dot_product_attention(image, image, image, is_causal=True),
        F.scaled_dot_product_attention(image, image[:, :2], image[:, 2:], enable_gqa=True),
        F.scaled_dot_product_attention(image[0], image[1], image[1, ..., :4], scale=0.2),
    ),
    "masked_attention": lambda cube, mask, x: [
        F.scaled_dot_product_attention(cube[:, :3], cube, cube, attn_mask=m)
        for m in (x, _put(mask, 1, False))
    ],
}

WINDOWS = {
    "conv1d": lambda line, kernel, shifts: F.conv1d(line, kernel[:, :, 0], shifts, 2, 3, 2, 2),
    "conv2d": lambda image, kernel, shifts: (
        aten.convolution(image, kernel, shifts, [2, 1], [1, 0], [1, 2], False, [0, 0], 2),
        F.conv2d(image[0], kernel[..., :2], padding="same", groups=2),
    ),
    "conv3d": lambda volume, kernel: F.conv3d(volume, kernel.view(2, 4, 3, 1, 3), padding=1),
    "conv_transpose": lambda image, kernel, shifts: (
        F.conv_transpose2d(image, kernel, shifts, 2, 1, output_padding=1, groups=2),
        F.conv_transpose1d(image[:, :, 0], kernel[:, :, 0], stride=3, dilation=2),
    ),
    "max_pool": lambda line, image, volume: (
        F.max_pool1d(line, 3, 2, 1),
        aten.max_pool2d_with_indices(image, (3, 2), (2, 2), (1, 0), (1, 2), True),
        aten.max_pool3d_with_indices(volume, 2),
    ),
    "avg_pool": lambda line, image, volume: (
        aten.avg_pool1d(line, 4, 3, 2),
        F.avg_pool2d(image, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        F.avg_pool2d(image, 2, ceil_mode=True),
        F.avg_pool3d(volume, 3, 1, 1, divisor_override=5),
    ),
    "adaptive_pool": lambda line, image, volume: (
        aten.adaptive_avg_pool1d(line, 4),
        F.adaptive_avg_pool2d(image, 1),
        aten._adaptive_avg_pool2d(image, (3, 11)),
        aten._adaptive_avg_pool3d(volume, (5, 3, 1)),
        F.adaptive_max_pool2d(image, (3, 4), return_indices=True),
    ),
    "nearest": lambda image, volume: (
        F.interpolate(image, scale_factor=1.7),
        F.interpolate(volume, (3, 12, 8), mode="nearest-exact"),
    ),
    "linear": lambda line, image, volume: (
        F.interpolate(line, 4, mode="linear"),
        F.interpolate(image, scale_factor=(2, 1.3), mode="bilinear"),
        F.interpolate(volume, (7, 1, 9), mode="trilinear", align_corners=True),
    ),
    "bicubic": lambda image: F.interpolate(image, (10, 5), mode="bicubic"),
    "antialiased": lambda image: [
        F.interpolate(image, (3, 13), mode=mode, antialias=True) for mode in ("bilinear", "bicubic")
    ],
    "fft": lambda line: torch.fft.irfft(torch.fft.rfft(line), 9),
    "fft_windows": lambda x: [
        torch.hamming_window(1, device=x.device),
        torch.hann_window(6, device=x.device) + torch.blackman_window(6, False, device=x.device),
        torch.bartlett_window(5, device=x.device)
        + torch.kaiser_window(5, True, 7, device=x.device),
        torch.fft.fftfreq(5, 0.3, device=x.device) + torch.fft.rfftfreq(9, device=x.device),
    ],
    "grid_sample": lambda image, grid: aten.grid_sampler_2d(image, grid, 0, 0, False),
    "fold": lambda image: aten.col2im(
        F.unfold(image, 3, stride=2), (7, 9), (3, 3), (1, 1), (0, 0), (2, 2)
    ),
}

GROUPS = {
    "pointwise": POINTWISE,
    "movement": MOVEMENT,
    "reductions": REDUCTIONS,
    "windows": WINDOWS,
}
