"""Normalisations and softmax."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from autochunk._dialect import graph as g
from autochunk._dialect.graph import Value
from autochunk._lowerings.registry import TRAINING_ADVICE, Result, UnsupportedError, lowers


def _softmax(out: Result, x: Value, dim: int, *_: object, log: bool, **__: object) -> Value:
    x = g.with_rank(g.cast(x, out.dtype), 1)
    return g.softmax(x, dim % x.rank, log=log)


lowers("softmax", "_softmax")(partial(_softmax, log=False))
lowers("log_softmax", "_log_softmax")(partial(_softmax, log=True))


def per_channel(vector: Value | None, rank: int) -> Value | None:
    """Shapes a vector so that it broadcasts along dimension 1."""
    return vector and g.reshape(vector, g.resized((1,) * rank, 1, vector.shape[0]))


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    def operand(y: Value) -> Value:
        return y if y.dtype == g.compute_type(x.dtype) else g.cast(y, x.dtype)

    x = x * operand(weight) if weight else x
    return x + operand(bias) if bias else x


def _statistics(
    x: Value, dims: Sequence[int], epsilon: float, groups: int | None = None, *, rms: bool = False
) -> tuple[Value, Value]:
    """The mean and the reciprocal standard deviation."""
    mean, variance = g.moments(x, dims, groups, rms=rms)
    return mean, g.apply("rsqrt", variance + epsilon)


@lowers("rms_norm", "_fused_rms_norm")
def rms_norm(
    out: Result,
    x: Value,
    shape: Sequence[int],
    weight: Value | None = None,
    epsilon: float | None = None,
) -> tuple[Value, Value]:
    x, dims = g.cast(x, out.dtype), range(x.rank - len(shape), x.rank)
    epsilon = torch.finfo(g.compute_type(x.dtype)).eps if epsilon is None else epsilon
    result = _affine(g.norm(x, dims, epsilon, rms=True), weight, None)
    return result, _statistics(x, dims, epsilon, rms=True)[1]


@lowers("layer_norm")
def layer_norm(
    out: Result,
    x: Value,
    shape: Sequence[int],
    weight: Value | None = None,
    bias: Value | None = None,
    epsilon: float = 1e-5,
    *_: object,
) -> Value:
    dims = range(x.rank - len(shape), x.rank)
    return _affine(g.norm(g.cast(x, out.dtype), dims, epsilon), weight, bias)


@lowers("native_layer_norm")
def native_layer_norm(
    out: Result,
    x: Value,
    shape: Sequence[int],
    weight: Value | None,
    bias: Value | None,
    epsilon: float,
) -> tuple[Value, Value, Value]:
    statistics = _statistics(x, range(x.rank - len(shape), x.rank), epsilon)
    return layer_norm(out, x, shape, weight, bias, epsilon), *statistics


@lowers("group_norm")
def group_norm(
    out: Result,
    x: Value,
    groups: int,
    weight: Value | None = None,
    bias: Value | None = None,
    epsilon: float = 1e-5,
    *_: object,
) -> Value:
    normalised = g.norm(g.cast(x, out.dtype), range(1, x.rank), epsilon, groups)
    return _affine(normalised, per_channel(weight, x.rank), per_channel(bias, x.rank))


@lowers("native_group_norm")
def native_group_norm(
    out: Result, x: Value, weight: Value | None, bias: Value | None, *sizes_and_epsilon: float
) -> tuple[Value, Value, Value]:
    groups, epsilon = int(sizes_and_epsilon[-2]), sizes_and_epsilon[-1]
    statistics = _statistics(x, range(1, x.rank), epsilon, groups)
    return group_norm(out, x, groups, weight, bias, epsilon), *statistics


def _channel_norm(
    first_dims: Sequence[int],
    _: Result,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value | None,
    variance: Value | None,
    own_statistics: bool,
    __: float,
    epsilon: float,
    *___: object,
) -> Value:
    """Batch or instance norm, whose own statistics span `first_dims` and space."""
    weight, bias, mean, variance = (per_channel(v, x.rank) for v in (weight, bias, mean, variance))
    if mean is None or variance is None:
        return _affine(g.norm(x, [*first_dims, *range(2, x.rank)], epsilon), weight, bias)
    if own_statistics:
        raise UnsupportedError(f"it updates its running statistics; {TRAINING_ADVICE}")
    return g.batch_norm(x, (mean, variance), weight, bias, epsilon)


@lowers("_native_batch_norm_legit_no_training")
def stored_batch_norm(out: Result, *arguments: Any) -> Sequence[Value]:
    *tensors, momentum, epsilon = arguments
    mean, variance = tensors[-2:]
    result = _batch_norm(out, *tensors, False, momentum, epsilon)
    return result, mean, g.apply("rsqrt", g.widen(variance) + epsilon)


@lowers("_native_batch_norm_legit_functional")
def running_batch_norm(
    _: Result,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_variance: Value | None,
    training: bool,
    momentum: float,
    epsilon: float,
) -> Sequence[Value]:
    """Returns the result, its statistics, and any new running statistics."""
    if not training:
        raise UnsupportedError
    mean, variance = g.moments(x, [0, *range(2, x.rank)])
    scale = g.apply("rsqrt", variance + epsilon)
    weight, bias = (per_channel(v, x.rank) for v in (weight, bias))
    result = g.batch_norm(x, (mean, variance), weight, bias, epsilon, centred=True)

    count = math.prod(x.shape) // x.shape[1]
    unbiased = variance * count / (count - 1)
    updates = (
        g.widen(old) * (1 - momentum) + g.reshape(new, old.shape) * momentum
        for old, new in ((running_mean, mean), (running_variance, unbiased))
        if old
    )
    return result, mean, scale, *updates


@lowers("_native_batch_norm_legit.no_stats")
def own_batch_norm(out: Result, *arguments: Any) -> Sequence[Value]:
    x, weight, bias, *rest = arguments
    return running_batch_norm(out, x, weight, bias, None, None, *rest)


_batch_norm = partial(_channel_norm, [0])
lowers("batch_norm", "cudnn_batch_norm")(_batch_norm)
lowers("instance_norm")(partial(_channel_norm, []))
