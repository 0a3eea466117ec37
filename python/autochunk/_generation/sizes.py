"""The few sizes for which programs are planned, whatever the lengths of prompt and answer."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

#: Up to this many tokens, padding costs less than more programs would.
_SHORT = 4096
#: From this many on, attention takes much of a prompt's time.
_LONG = 12288


def _round_up(count: int, granule: int) -> int:
    return -(-count // granule) * granule


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _granule(capacity: int) -> int:
    """A power of two of which the capacity has 6 to 12, unless it is short."""
    return max(_power_of_two(capacity // 12), _SHORT)


def size_class(count: int, least: int = 1) -> int:
    """A power of two, or for a long sequence one of four sizes between two of them."""
    power = _power_of_two(max(count, least))
    return power if power <= _SHORT else _round_up(count, power // 8)


def padded(x: Tensor, length: int) -> Tensor:
    """A contiguous tensor with zeros after the tokens of `x`, which are its dimension 1."""
    return functional.pad(x, (0, 0) * (x.ndim - 2) + (0, length - x.shape[1])).contiguous()


class Sizes(NamedTuple):
    #: The tokens that the cache has room for.
    capacity: int
    #: The tokens of a prompt that one call takes.
    chunk: int
    #: The same for a call that starts at a multiple of this, or 0. Its program knows where it
    #: starts, so its attention is plainly causal, which is twice as fast as under a mask.
    leap: int = 0

    @staticmethod
    def choices(tokens: int, chunk: int | None) -> list[Sizes]:
        """A roomy class, which more calls share, then a tight one, and then without leaps."""
        roomy = size_class(tokens, 256)
        tight = _round_up(tokens, max(_power_of_two(tokens) // 32, 16))
        choices = [
            Sizes(x, chunk or min(max(_power_of_two(x) // 8, 16), 2048)) for x in (roomy, tight)
        ]
        if tokens > _LONG and not chunk:
            choices[:1] = [x._replace(leap=_granule(x.capacity)) for x in choices]
        return list(dict.fromkeys(choices))

    def span(self, end: int) -> int:
        """How much of the cache a chunk attends over, if its last token is before `end`."""
        return min(_round_up(end, _granule(self.capacity)), self.capacity)
