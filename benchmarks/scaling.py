"""The time and host memory of planning the UNet, and ten different ones in a row."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

import autochunk
from autochunk import _native
from benchmarks.example import Adapter
from benchmarks.results import markdown


def export_chain(count: int, size: int, path: Path) -> None:
    """Each UNet has its own widths, or the planner would solve one and reuse that."""
    from diffusers import UNet2DModel

    def call(unets: Any, x: torch.Tensor, step: torch.Tensor) -> torch.Tensor:
        for unet in unets:
            x = unet(x, step).sample
        return x

    with torch.device("meta"):
        widths = ([224 * n + 32 * (i >> n - 1 & 1) for n in (1, 2, 3, 4)] for i in range(count))
        unets = torch.nn.ModuleList(UNet2DModel(block_out_channels=w) for w in widths)
        inputs = torch.randn(1, 3, size, size), torch.tensor([50])
    autochunk.export(Adapter(unets, call).eval(), inputs, path, weights=False)


def plan(path: Path, limit: str) -> tuple[float, int]:
    """Processor seconds, and the most resident bytes."""
    command = [str(_native.find("bin/autochunk-compile")), str(path), f"--max-memory={limit}"]
    flags = ["--arch=sm_90", "--max-host-memory=0", "--conv-tf32", "--matmul-tf32"]
    flags += ["--plan-only", "--quiet"]
    # A child's peak starts at its parent's size, so a small process goes between.
    between = [sys.executable, "-S", "-c", _REPORT_USAGE]
    seconds, kibibytes = json.loads(subprocess.check_output([*between, *command, *flags]))
    return seconds, kibibytes * 1024


_REPORT_USAGE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print([usage.ru_utime + usage.ru_stime, usage.ru_maxrss])
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=10)
    parser.add_argument("--size", type=int, default=192)
    parser.add_argument("--limits", nargs="+", default=["70%", "35%", "min"])
    parser.add_argument("--repeats", type=int, default=5, help="of which the median is taken")
    options = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        paths = {count: Path(scratch, f"{count}.mlir") for count in (1, options.count)}
        for count, path in paths.items():
            export_chain(count, options.size, path)
        for limit in options.limits:
            runs = [
                [plan(paths[count], limit) for count in (1, options.count)]
                for _ in range(options.repeats)
            ]
            one, many = map(statistics.median_low, zip(*runs, strict=True))
            rows.append(
                {
                    "limit": limit,
                    "one, s / MB": f"{one[0]:.2f} / {one[1] / 1e6:,.0f}",
                    "all, s / MB": f"{many[0]:.2f} / {many[1] / 1e6:,.0f}",
                    "ratio": f"{many[0] / one[0]:.1f} / {many[1] / one[1]:.1f}",
                }
            )
    print(markdown(rows))
    return 0


if __name__ == "__main__":
    sys.exit(main())
