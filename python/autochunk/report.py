"""The compiler's plan. Memory figures count all that the limit covers; times are estimates."""

from __future__ import annotations

import dataclasses
import inspect
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from autochunk.errors import DamagedModelError

_T = TypeVar("_T")


@dataclass(frozen=True)
class Axis:
    """One loop of a region."""

    #: The position in the region's `shape`, or -1 for a product's inner dimension.
    dimension: int
    extent: int
    chunk: int
    trips: int
    #: The most elements that a chunk computes or reads beyond its own share.
    halo: int
    #: Whether partial results are merged across the chunks.
    reduces: bool


@dataclass(frozen=True)
class Region:
    """A part of the model that runs in chunks."""

    shape: list[int]
    axes: list[Axis]
    modules: list[str]
    #: Lines of the model's source, such as "unet.py:12".
    sources: list[str]
    #: The modules whose work an earlier step has done before.
    recomputed: list[str]
    bytes_saved: int
    seconds: float
    #: The part of `seconds` due to halos, small launches and recomputation.
    overhead_seconds: float
    #: What crosses the link to the device, and back to the host.
    upload_bytes: int = 0
    download_bytes: int = 0
    #: Whether that takes longer than the computation.
    link_bound: bool = False

    def __str__(self) -> str:
        loops = ", ".join(f"{axis.extent} in chunks of {axis.chunk}" for axis in self.axes)
        link = "; bound by the link" * self.link_bound
        ends = dict.fromkeys(self.modules[:1] + self.modules[-1:])
        return f"{' to '.join(ends)}: {loops}; saves {_mebibytes(self.bytes_saved)}{link}"


@dataclass(frozen=True)
class Report:
    """The plan for one shape of input."""

    peak_bytes: int
    unchunked_bytes: int
    limit_bytes: int | None
    arena_bytes: int
    output_bytes: int
    #: The most bytes alive at once, which no packing can beat.
    live_bytes: int
    weight_bytes: int
    #: The gradients of the weights, which like them lie outside the limit.
    gradient_bytes: int
    flops: float
    seconds: float
    unchunked_seconds: float
    regions: list[Region] = dataclasses.field(repr=False)
    #: Modules that run a second time outside any region, so as not to be stored.
    recomputed: list[str] = dataclasses.field(repr=False)
    #: The part of `peak_bytes` that is copies of the host's weights, which stay between calls.
    kept_bytes: int = 0
    #: The host's memory for spills and staging, and its limit.
    host_bytes: int = 0
    host_limit_bytes: int | None = None
    #: What crosses the link in one call, and the time that the link is busy.
    upload_bytes: int = 0
    download_bytes: int = 0
    link_seconds: float = 0
    #: The part of `seconds` in which the device waits for the link.
    stall_seconds: float = 0

    def __str__(self) -> str:
        limit = "none" if self.limit_bytes is None else _mebibytes(self.limit_bytes)
        gradients = f", and {_mebibytes(self.gradient_bytes)} of weight gradients"
        link = (
            f"keeps {_mebibytes(self.kept_bytes)} of weights, uploads "
            f"{_mebibytes(self.upload_bytes)} and downloads {_mebibytes(self.download_bytes)} in "
            f"{self.link_seconds * 1e3:.3g} ms, with {_mebibytes(self.host_bytes)} on the host"
        )
        return "\n".join(
            [
                f"peak {_mebibytes(self.peak_bytes)} "
                f"(unchunked {_mebibytes(self.unchunked_bytes)}, limit {limit})"
                + gradients
                * bool(self.gradient_bytes),
                f"estimated {self.seconds * 1e3:.3g} ms "
                f"(unchunked {self.unchunked_seconds * 1e3:.3g} ms)",
                *[link] * bool(self.kept_bytes or self.upload_bytes or self.download_bytes),
                *(f"  {region}" for region in self.regions),
            ]
        )


def read_report(folder: Path) -> Report:
    """The report of the compiled model in `folder`."""
    try:
        text = (folder / "report.json").read_bytes()
    except OSError:
        text = None
    return parse_report(text, folder)


def parse_report(text: bytes | None, folder: Path) -> Report:
    """`text` is that of the report in `folder`, or None if that could not be read."""

    def make(cls: type[_T], stored: Mapping[str, Any], **parsed: object) -> _T:
        names = inspect.get_annotations(cls).keys() & stored.keys()
        return cls(**{name: stored[name] for name in names} | parsed)

    def region(stored: Mapping[str, Any]) -> Region:
        return make(Region, stored, axes=[make(Axis, axis) for axis in stored["axes"]])

    path = folder / "report.json"
    if text is None:
        raise DamagedModelError(f"cannot read {path}")
    try:
        stored = {"limit_bytes": None} | json.loads(text)
        return make(Report, stored, regions=list(map(region, stored["regions"])))
    except (AttributeError, ValueError, KeyError, TypeError) as error:
        raise DamagedModelError(f"cannot read {path}: {error!r}") from error


def _mebibytes(size: int) -> str:
    return f"{size / 2**20:,.2f} MiB"
