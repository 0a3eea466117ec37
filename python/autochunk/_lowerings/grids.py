"""`grid_sample` and `affine_grid`, and their gradients."""

from collections.abc import Callable, Sequence

import torch

from autochunk._dialect import graph as g
from autochunk._dialect.graph import Value
from autochunk._lowerings.registry import Result, lowers


def _sampling(mode: int, padding: int, align_corners: bool) -> g.Sampling:
    return g.Sampling(
        ("linear", "nearest", "cubic")[mode],
        ("constant", "replicate", "reflect")[padding],
        align_corners,
    )


@lowers("grid_sampler", "grid_sampler_2d", "grid_sampler_3d", "cudnn_grid_sampler")
def grid_sample(
    out: Result, x: Value, grid: Value, mode: int = 0, padding: int = 0, align_corners: bool = True
) -> Value:
    return g.grid_sample(g.cast(x, out.dtype), grid, _sampling(mode, padding, align_corners))


@lowers("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def grid_sample_backward(
    _: Result,
    gradient: Value,
    x: Value,
    grid: Value,
    mode: int,
    padding: int,
    align_corners: bool,
    *__: object,
) -> tuple[Value, Value]:
    sampling = _sampling(mode, padding, align_corners)
    slopes = (g.grid_sample(g.widen(x), grid, sampling, slope=i) for i in range(x.rank - 2))
    of_grid = g.concat(
        [
            g.reshape(g.reduce("sum", slope * g.widen(gradient), [1]), (*grid.shape[:-1], 1))
            for slope in slopes
        ],
        grid.rank - 1,
    )
    return g.grid_spread(gradient, grid, x.shape, sampling), of_grid


def _coordinates(sizes: Sequence[int], align_corners: bool, like: Value) -> list[Value]:
    """The identity's x, y and perhaps z, each as `[1, points..., 1]`."""
    coordinates = []
    for dim, size in enumerate(sizes, 1):
        steps = g.cast(g.iota(size, dim, len(sizes) + 2), like.dtype) * 2 - (size - 1)
        coordinates.append(steps / (max(size - 1, 1) if align_corners else size))
    return coordinates[::-1]


@lowers("affine_grid_generator")
def affine_grid(out: Result, theta: Value, size: Sequence[int], align_corners: bool) -> Value:
    theta, rank = g.widen(theta), len(size) - 2
    *columns, grid = (
        g.reshape(g.narrow(theta, 2, i, 1), (size[0], *[1] * rank, rank)) for i in range(rank + 1)
    )
    for column, along in zip(columns, _coordinates(size[2:], align_corners, theta), strict=True):
        grid = grid + column * along
    return g.broadcast(grid, out.shape)


@torch.ops.aten.affine_grid_generator_backward.default.py_impl(
    torch._C.DispatchKey.CompositeImplicitAutograd
)
def _(gradient: torch.Tensor, size: Sequence[int], align_corners: bool) -> torch.Tensor:
    """For tracing only. PyTorch's own form cannot be traced where a size is 1."""
    rank = len(size) - 2
    identity = torch.eye(rank, rank + 1, dtype=gradient.dtype, device=gradient.device)
    points = torch.affine_grid_generator(identity[None], [1, *size[1:]], align_corners)
    points = torch.nn.functional.pad(points, (0, 1), value=1)
    return (gradient[..., None] * points[..., None, :]).sum(list(range(1, rank + 1)))


# cuDNN's forms are bilinear, padded with zeros and aligned. PyTorch has no shapes for them.


@lowers("cudnn_grid_sampler_backward")
def _(out: Result, x: Value, grid: Value, gradient: Value) -> tuple[Value, Value]:
    return grid_sample_backward(out, gradient, x, grid, 0, 0, True)


@lowers("cudnn_affine_grid_generator")
def _(out: Result, theta: Value, *size: int) -> Value:
    return affine_grid(out, theta, size, True)


@lowers("cudnn_affine_grid_generator_backward")
def _(out: Result, gradient: Value, *size: int) -> Value:
    gradient = g.widen(gradient)
    terms = [gradient * along for along in _coordinates(size[2:], True, gradient)]
    sums = (g.reduce("sum", term, [1, 2]) for term in (*terms, gradient))
    return g.concat([g.reshape(column, (size[0], 2, 1)) for column in sums], 2)


_SHAPES: dict[str, Callable[..., object]] = {
    "grid_sampler": lambda x, grid: x.new_empty(x.shape[:2] + grid.shape[1:3]),
    "grid_sampler_backward": lambda x, grid, _: (x.new_empty(x.shape), x.new_empty(grid.shape)),
    "affine_grid_generator": lambda theta, n, _, h, w: theta.new_empty(n, h, w, 2),
    "affine_grid_generator_backward": lambda gradient, n, *_: gradient.new_empty(n, 2, 3),
}
for _name, _shape in _SHAPES.items():
    torch.library.register_fake(f"aten::cudnn_{_name}", _shape)
