"""Weights that are mapped from a checkpoint, as `from_pretrained` leaves them."""

import bisect
import functools
from pathlib import Path

from torch import Tensor

from autochunk._native import host
from autochunk._native.sides import address_of


class Mappings:
    """What it learns of the process holds only for the moment."""

    def has(self, x: Tensor) -> bool:
        """Whether `x` lies in a private mapping of a file."""
        is_foreign = x.is_cpu and not x.untyped_storage().resizable()
        return is_foreign and bisect.bisect(self._bounds, address_of(x)) % 2 == 1

    def take_room(self, size: int) -> bool:
        """Whether so many more of their bytes may stay in memory. The system can drop the rest."""
        if size > self._room:
            return False
        self._room -= size
        return True

    @functools.cached_property
    def _room(self) -> int:
        return host.free_bytes() // 2

    @functools.cached_property
    def _bounds(self) -> list[int]:
        rows = map(bytes.split, Path("/proc/self/maps").read_bytes().splitlines())
        spans = (row[0] for row in rows if row[1].endswith(b"p") and row[4] != b"0")
        return [int(address, 16) for span in spans for address in span.split(b"-")]
