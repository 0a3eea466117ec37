"""What a program is compiled for, other than its graph."""

import numbers
import re
from typing import NamedTuple, TypeAlias

import torch

from autochunk._native import host
from autochunk._native.sharing import allocator_rounding

#: A size such as "2GiB", a number of bytes, a percentage, "min", "auto", or None for no limit.
MemoryLimit: TypeAlias = str | int | None


class Target(NamedTuple):
    device: torch.device
    conv_tf32: bool = False
    matmul_tf32: bool = False
    allocator: tuple[int, ...] = ()

    @staticmethod
    def current(device: torch.device) -> "Target":
        """`device` under PyTorch's present TF32 flags and allocator settings."""
        if device.type == "cpu":
            return Target(device)
        conv = torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
        matmul = torch.backends.cuda.matmul.fp32_precision
        return Target(device, conv == "tf32", matmul == "tf32", allocator_rounding())

    def flags(self) -> list[str]:
        flags = [f"--target={self.device.type}"]
        if self.device.type == "cuda":
            major, minor = torch.cuda.get_device_capability(self.device)
            flags.append(f"--arch=sm_{major}{minor}")
        if self.allocator:
            flags.append(f"--allocator={','.join(map(str, self.allocator))}")
        return flags + ["--conv-tf32"] * self.conv_tf32 + ["--matmul-tf32"] * self.matmul_tf32


class Budget(NamedTuple):
    #: As `--max-memory` takes it; the compiler parses it.
    limit: str | None
    max_slowdown: float
    host_limit: str | None = "auto"
    #: The bytes that "auto" leaves free, on the device and on the host.
    reserve: int = 0
    host_reserve: int = 0

    @staticmethod
    def of(
        max_memory: MemoryLimit, max_slowdown: float = 2, max_host_memory: MemoryLimit = "auto"
    ) -> "Budget":
        if not max_slowdown >= 1:
            raise ValueError(f"max_slowdown must be at least 1, not {max_slowdown}")
        return Budget(
            _spell("max_memory", max_memory, '"512MiB", "40%", "min" or "auto"'),
            max_slowdown,
            _spell("max_host_memory", max_host_memory, '"32GiB" or "auto"'),
        )

    @property
    def limit_bytes(self) -> int | None:
        """The limit, if it is a size."""
        return host.size_bytes(self.limit) if self.limit else None

    @property
    def share(self) -> float | None:
        """The limit, if it is a percentage. The compiler says what is wrong with any other."""
        found = re.fullmatch(r"(\d+\.?\d*|\.\d+) *%", self.limit or "")
        return float(found[1]) / 100 if found else None

    def less(self, held: int) -> "Budget":
        """What is left for a program while its caller holds `held` bytes on the device."""
        size = held and self.limit_bytes
        return self._replace(limit=str(max(size - held, 1))) if size else self


def _spell(option: str, limit: MemoryLimit, examples: str) -> str | None:
    if limit is None:
        return None
    if isinstance(limit, bool) or not isinstance(limit, str | numbers.Integral):
        raise TypeError(
            f"{option} must be an int of bytes or a string such as {examples}, not {limit!r}"
        )
    text = str(limit).strip()
    if not text:
        raise ValueError(f"{option} is empty; pass None for no limit")
    return "auto" if text.lower() == "auto" else text


def automatic_limit(device: torch.device) -> int:
    """The limit for "auto". What PyTorch's allocator has cached and can give back is free too."""
    if device.type == "cuda":
        stats = torch.cuda.memory_stats(device)
        reserved, active, trapped = (
            stats.get(f"{kind}_bytes.all.current", 0)
            for kind in ("reserved", "active", "inactive_split")
        )
        allowed = torch.cuda.get_per_process_memory_fraction(device)
        free, total = torch.cuda.mem_get_info(device)
        free = min(free, int(allowed * total) - reserved) + reserved - active - trapped
    else:
        free = host.free_bytes()
    return max(host.automatic_limit(int(free)), 1)
