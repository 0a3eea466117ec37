"""The table from ATen operators to the functions that write them as graph ops."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import torch
from torch._ops import OpOverload

from autochunk._dialect.graph import Value


class Result(NamedTuple):
    """The type that PyTorch gives an operator's first result."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    #: The CPU's kernels round half types in other places than a GPU's.
    is_on_cpu: bool = False
    #: Some of the CPU's kernels for this layout give other results.
    channels_last: bool = False

    @classmethod
    def like(cls, example: torch.Tensor) -> "Result":
        formats = {4: torch.channels_last, 5: torch.channels_last_3d}
        order = formats.get(example.dim())
        channels_last = order is not None and example.is_contiguous(memory_format=order)
        return cls(tuple(example.shape), example.dtype, example.is_cpu, channels_last)

    @property
    def rank(self) -> int:
        return len(self.shape)


class UnsupportedError(Exception):
    """These arguments of an operator have no form in the graph dialect."""


TRAINING_ADVICE = "call model.eval() first, or pass training=True"

#: Takes the `Result` and then the operator's own arguments, with a `Value` for each tensor.
#: Its results are then reshaped and cast to the types that PyTorch gives them.
Lowering: TypeAlias = Callable[..., Value | Sequence[Value]]
_L = TypeVar("_L", bound=Lowering)

LOWERINGS: dict[str, Lowering] = {}

#: The primitives of PyTorch's decompositions that take the arguments of their ATen namesakes.
_LIKE_ATEN = (
    *("abs", "neg", "add", "sub", "mul", "div", "fmod", "pow", "exp", "log", "log1p", "sqrt"),
    *("maximum", "minimum", "eq", "ne", "lt", "le", "gt", "ge", "signbit", "cat", "clone"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", "lgamma", "hypot"),
)


def lowers(*names: str) -> Callable[[_L], _L]:
    """Registers a lowering for operators (`sum`) or single overloads (`max.dim`).

    A name is in the `aten` namespace unless it gives another (`prims::iota`).
    """

    def register(lowering: _L) -> _L:
        for name in names:
            LOWERINGS[name if "::" in name else f"aten::{name}"] = lowering
        return lowering

    return register


def find_lowering(op: OpOverload) -> Lowering | None:
    name = op._schema.name
    if op.namespace == "prims" and name not in LOWERINGS and op._opname in _LIKE_ATEN:
        return LOWERINGS[f"aten::{op._opname}"]
    return LOWERINGS.get(f"{name}.{op._overloadname}") or LOWERINGS.get(name)


def per_dim(values: int | Sequence[int], rank: int) -> list[int]:
    """Expands an argument that may give one number for all spatial dimensions."""
    values = [values] if isinstance(values, int) else list(values)
    return values * rank if len(values) == 1 else values
