"""Random operators, as functions of a seed and of each element's position.

So a step that runs again, or in chunks, draws the same numbers. The generator
is SplitMix64, and each operator takes the next stretch of its sequence.
"""

import math
from collections.abc import Sequence
from typing import cast

import torch
from torch._ops import OpOverload

from autochunk._dialect import complex_numbers as c
from autochunk._dialect import graph as g
from autochunk._dialect.graph import Operand, Value
from autochunk._lowerings.registry import Lowering, Result


class Randomness:
    """The lowerings for one graph, each named after its operator."""

    def __init__(self) -> None:
        self.seed = g.argument((), torch.int64)
        self._drawn = 0

    def find_lowering(self, op: OpOverload) -> Lowering | None:
        name = op._opname.removesuffix("_like").removesuffix("_functional")
        is_ours = op.namespace == "aten" and torch.Tag.nondeterministic_seeded in op.tags
        return getattr(self, f"_{name}", None) if is_ours else None

    def _draw(self, shape: g.Shape, dtype: torch.dtype = torch.float32) -> Value:
        """Uniform in [0, 1), on the grid that `dtype` has just below 1."""
        strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
        position = g.cast(g.addresses(shape, strides, self._drawn), torch.uint64)
        self._drawn += math.prod(shape)
        state = position * 0x9E3779B97F4A7C15 + g.cast(self.seed, torch.uint64)
        state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
        state = (state ^ (state >> 27)) * 0x94D049BB133111EB
        digits: int = 1 - round(math.log2(torch.finfo(dtype).eps))
        return g.cast((state ^ (state >> 31)) >> (64 - digits), g.compute_type(dtype)) / (
            1 << digits
        )

    def _rand(self, out: Result, *_: object, **__: object) -> Value:
        if out.dtype.is_complex:
            return c.unpack(self._draw((*out.shape, 2), out.dtype.to_real()))
        return self._draw(out.shape, out.dtype)

    def _uniform(self, out: Result, _: Value, low: float = 0, high: float = 1) -> Value:
        corner = cast(float, complex(low, low)) if out.dtype.is_complex else low
        return self._rand(out) * (high - low) + corner

    def _randn(self, out: Result, *_: object, **__: object) -> Value:
        """By the method of Box and Muller."""
        if out.dtype.is_complex:
            return c.unpack(self._randn(Result((*out.shape, 2), out.dtype.to_real())) / 2**0.5)
        radius, turn = (self._draw(out.shape, g.compute_type(out.dtype)) for _ in range(2))
        return g.apply("sqrt", g.apply("log1p", -radius) * -2) * g.apply("cos", turn * math.tau)

    def _bernoulli(self, out: Result, x: Value, p: Operand | None = None) -> Value:
        chance = x if p is None else p
        return self._draw(out.shape) < g.cast(chance, torch.float32)

    def _native_dropout(
        self, out: Result, x: Value, probability: float, training: bool | None
    ) -> Sequence[Value]:
        probability = 0 if training is False else probability
        is_kept = self._draw(out.shape) >= probability
        scale = 1 / (1 - probability) if probability < 1 else 0
        return x * g.cast(is_kept, x.dtype) * scale, is_kept
