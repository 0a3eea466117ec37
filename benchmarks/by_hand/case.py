"""What a model of this benchmark provides."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


class Case(nn.Module):
    """`forward` is the model as it is usually written, and `by_hand` the same in chunks.

    `scale` multiplies the long dimensions of the inputs, and the chunks with them.
    """

    #: Every case, by the name of its class.
    all: ClassVar[dict[str, type["Case"]]] = {}
    field: ClassVar[str]
    #: Whether the result is a loss, whose gradients are wanted.
    trains: ClassVar[bool]
    #: Whether it was written after the rules that it needs, as a check on them.
    is_check: ClassVar[bool]

    def __init_subclass__(cls, field: str, *, trains: bool = False, check: bool = False) -> None:
        cls.field, cls.trains, cls.is_check = field, trains, check
        Case.all[cls.__name__] = cls

    def __init__(self, scale: int) -> None:
        super().__init__()
        self.scale = scale
        self.build()

    def build(self) -> None:
        """Makes the layers."""

    def inputs(self) -> tuple[Tensor, ...]:
        raise NotImplementedError

    by_hand: Callable[..., Any]

    def chunks(self, count: int, size: int) -> list[slice]:
        size *= self.scale
        return [slice(i, min(i + size, count)) for i in range(0, count, size)]


def mlp(*widths: int) -> nn.Sequential:
    layers = [m for i, w in enumerate(widths[1:]) for m in (nn.Linear(widths[i], w), nn.GELU())]
    return nn.Sequential(*layers[:-1])


def fill(out: Tensor, dim: int, chunks: Iterable[slice], part: Callable[[slice], Tensor]) -> Tensor:
    """Writes each chunk's part straight into `out`."""
    for chunk in chunks:
        out.narrow(dim, chunk.start, chunk.stop - chunk.start).copy_(part(chunk))
    return out


def with_halo(f: Callable[[Tensor], Tensor], x: Tensor, dim: int, rows: slice, halo: int) -> Tensor:
    """These rows of `f(x)`, for an `f` that keeps the size and looks `halo` rows either way."""
    begin, end = max(rows.start - halo, 0), min(rows.stop + halo, x.shape[dim])
    return f(x.narrow(dim, begin, end - begin)).narrow(
        dim, rows.start - begin, rows.stop - rows.start
    )


def recomputed(part: Callable[..., Tensor], *args: Any) -> Tensor:
    """`part(*args)`, of which the backward pass keeps nothing."""
    result: Tensor = checkpoint(part, *args, use_reentrant=False, preserve_rng_state=False)
    return result


def positions(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device)
