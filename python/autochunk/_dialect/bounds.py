"""Interval arithmetic on integer tensors, which spares the checks that cannot fail."""

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch


class Bounds(NamedTuple):
    least: int
    most: int

    @staticmethod
    def around(numbers: Iterable[int]) -> "Bounds":
        numbers = list(numbers)
        return Bounds(int(min(numbers, default=0)), int(max(numbers, default=0)))

    @staticmethod
    def of_type(dtype: torch.dtype) -> "Bounds":
        if dtype == torch.bool:
            return Bounds(0, 1)
        return Bounds(torch.iinfo(dtype).min, torch.iinfo(dtype).max)

    def lie_within(self, least: int, most: int) -> bool:
        return least <= self.least and self.most <= most


#: These take their extremes where their operands do.
_MONOTONIC: dict[str, Callable[..., int]] = {
    "neg": operator.neg,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "min": min,
    "max": max,
    "floordiv": operator.floordiv,
}


def of_map(function: str, operands: Sequence[Bounds]) -> Bounds | None:
    """Those of `graph.map`'s result, if it does not overflow."""
    if function in ("floordiv", "mod") and operands[1].least <= 0:
        return None
    if function == "mod":
        return Bounds(0, operands[1].most - 1)
    if function == "and" and operands[1].least >= 0:
        return Bounds(0, operands[1].most)
    if function == "select":
        return Bounds.around([*operands[1], *operands[2]])
    if function not in _MONOTONIC:
        return None
    return Bounds.around(itertools.starmap(_MONOTONIC[function], itertools.product(*operands)))
