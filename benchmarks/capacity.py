"""The largest input that fits in a given activation memory: AutoChunk against eager.

Eager's peak is measured on the GPU. AutoChunk's side is planned and not run, and
needs no GPU: a size counts if its plan fits within the allowed estimated slowdown.
"""

import argparse
import functools
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

import autochunk
from autochunk import _native
from benchmarks import measure
from benchmarks.results import markdown
from benchmarks.workloads import Workload

_NO_PLAN_FITS = 3
_PRECISION = 0.03


class Subject(NamedTuple):
    #: A size that is known to be small, and of which every size tried is a multiple.
    step: int
    unit: str
    #: The power of the size that counts units.
    power: int = 1


SUBJECTS = {
    "vae": Subject(64, "pixels", power=2),
    "gpt2": Subject(1024, "tokens"),
    "esmfold": Subject(16, "residues"),
}


def largest(fits: Callable[[int], bool], step: int) -> int:
    """Doubles and then bisects, in multiples of `step`."""
    low, high = 0, 16
    while fits(high * step):
        low, high = high, 2 * high
    while high - low > max(1, _PRECISION * low):
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle * step) else (low, middle)
    return low * step


@torch.no_grad()
def eager_fits(name: str, limit: int, size: int) -> bool:
    try:
        model, inputs = Workload(name, size, "bf16").build("cuda")
        return measure.peak_bytes(lambda: model(*inputs), "cuda") <= limit
    except torch.OutOfMemoryError:
        return False


def plan_fits(name: str, limit: int, slowdown: float, size: int) -> bool:
    # Some models ask about their device's autocast, which the meta device has none of.
    model, inputs = Workload(name, size, "bf16").build("meta")
    blanks = [torch.empty((), dtype=x.dtype).expand(x.shape) for x in inputs]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.mlir")
        autochunk.export(model.to_empty(device="cpu"), blanks, path, weights=False)
        flags = ["--target=cuda", f"--max-memory={limit}", "--no-weights", "--plan-only", "--json"]
        command = [str(_native.find("bin/autochunk-compile")), str(path), *flags]
        planner = subprocess.run(command, capture_output=True, text=True, check=False)
    if planner.returncode == _NO_PLAN_FITS:
        return False
    if planner.returncode:
        sys.exit(f"planning {name} at size {size} failed:\n{planner.stdout}{planner.stderr}")
    report = json.loads(planner.stdout)
    return bool(report["seconds"] <= slowdown * report["unchunked_seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    parser.add_argument("--gibibytes", type=float, default=8)
    parser.add_argument("--max-slowdown", type=float, default=4, help="against no chunking")
    sides = ["eager", "autochunk"]
    default = sides if torch.cuda.is_available() else sides[1:]
    parser.add_argument("--sides", nargs="+", choices=sides, default=default)
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"))
    options = parser.parse_args()
    limit = int(options.gibibytes * 2**30)

    rows = []
    for name in options.models:
        step, unit, power = SUBJECTS[name]
        tests = {
            "eager": functools.partial(eager_fits, name, limit),
            "autochunk": functools.partial(plan_fits, name, limit, options.max_slowdown),
        }
        sizes = {side: largest(tests[side], step) for side in options.sides}
        row = {"workload": f"{name} bf16"} | {
            f"size, {side}": f"{n:,}" for side, n in sizes.items()
        }
        row["ratio"] = ""
        if sizes.get("eager") and "autochunk" in sizes:
            row["ratio"] = f"{(sizes['autochunk'] / sizes['eager']) ** power:.1f}x the {unit}"
        print(json.dumps(row), flush=True)
        rows.append(row)
    options.output.mkdir(parents=True, exist_ok=True)
    (options.output / "capacity.md").write_text(markdown(rows))
    print("\n" + markdown(rows))


if __name__ == "__main__":
    main()
