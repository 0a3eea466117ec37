"""torchvision's classifiers in every precision and mode: eager, unchunked, and under a limit.

Run it again to resume. For several GPUs: torchrun --nproc-per-node=N -m benchmarks.zoo
"""

import argparse
import csv
import fnmatch
import itertools
import json
import os
import platform
import statistics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from benchmarks.harness import Case, Harness, Settings, ShareOfEager
from benchmarks.results import Results, cells_of
from benchmarks.session import Method
from benchmarks.workloads import DTYPES, ZOO, Workload

_MODES = ("inference", "training")


def describe_system(device: str) -> dict[str, Any]:
    def read(path: str, key: str) -> str:
        lines = Path(path).read_text().splitlines()
        return next((x.partition(":")[2].strip() for x in lines if x.startswith(key)), "")

    system = {
        "cpu": read("/proc/cpuinfo", "model name") or platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory": read("/proc/meminfo", "MemTotal"),
        "system": platform.platform(),
        "python": platform.python_version(),
        "torch": torch.__version__,
    }
    if device == "cuda":
        gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        system["gpus"] = [{"name": gpu.name, "bytes": gpu.total_memory} for gpu in gpus]
        system |= {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}
    return system


class Tables:
    """One CSV file for each precision and mode, with a row for each model and run."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _path(self, workload: Workload) -> Path:
        return self._folder / f"{workload.dtype}_{_MODES[workload.training]}.csv"

    def _read(self, path: Path) -> list[dict[str, str]]:
        if not path.exists():
            return []
        with path.open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))

    def has(self, workload: Workload) -> bool:
        return any(row["model"] == workload.name for row in self._read(self._path(workload)))

    def add(self, cases: Sequence[Case], results: Results) -> None:
        """Adds the cases of one workload, all or none."""
        path = self._path(cases[0].workload)
        rows = self._read(path)
        for case in cases:
            cells = cells_of(case, results)
            del cells["workload"]
            note = cells.pop("note")
            # A spreadsheet would take such text for a formula.
            note = "'" * note.lstrip().startswith(("=", "+", "-", "@")) + note
            figures = {name: cell.replace(",", "") for name, cell in cells.items()}
            rows.append({"model": case.workload.name, **figures, "note": note})
        with (draft := path.with_suffix(".draft")).open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(rows[-1]))
            writer.writeheader()
            writer.writerows(rows)
        draft.replace(path)

    def summarise(self) -> str:
        """For each file, our time under the limit as a multiple of eager's."""
        lines = []
        for path in sorted(self._folder.glob("*.csv")):
            rows = self._read(path)
            pairs = list(zip(rows[::3], rows[2::3], strict=True))
            ratios = [float(b["ms"]) / float(a["ms"]) for a, b in pairs if a["ms"] and b["ms"]]
            mean = f"{statistics.geometric_mean(ratios):.2f}x eager" if ratios else "no result"
            noted = sum(bool(row["note"]) for row in rows)
            lines.append(f"{path}: {mean} over {len(ratios)} of {len(pairs)} models; {noted} notes")
        return "\n".join(lines)


def _parse() -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", default=["*"], help="names or patterns, such as 'resnet*'")
    add("--dtypes", nargs="+", choices=DTYPES, default=["f32", "f16", "f64"])
    add("--modes", nargs="+", choices=_MODES, default=_MODES)
    add("--batch", type=int, default=12, help="on each GPU")
    add("--warmup", type=int, default=5)
    add("--steps", type=int, default=50)
    add("--share", type=int, default=50, help="the limit, in percent of eager's activation memory")
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="models to compile at once")
    add("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--timeout", type=float, default=900, help="the seconds allowed for one step")
    add("--output", type=Path, default=Path("build/benchmarks/zoo"))
    options = parser.parse_args()
    for name in ("batch", "warmup", "steps", "share", "jobs"):
        if getattr(options, name) < 1:
            parser.error(f"--{name} must be at least 1")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; pass --device cpu")
    return parser, options


def _begin(
    parser: argparse.ArgumentParser, options: argparse.Namespace, ranks: int
) -> list[Workload]:
    """Records the configuration, and returns what is still to be measured."""
    names = []
    for pattern in options.models:
        names += fnmatch.filter(ZOO, pattern) or parser.error(f"no model is called {pattern}")
    fixed = ("batch", "warmup", "steps", "share", "device")
    configuration = {name: getattr(options, name) for name in fixed} | {"ranks": ranks}
    path = options.output / "configuration.json"
    if path.exists() and (earlier := json.loads(path.read_text())) != configuration:
        parser.error(f"{options.output} has results for {earlier}; choose another --output")
    options.output.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(configuration, indent=1))
    path.with_name("system.json").write_text(json.dumps(describe_system(options.device), indent=1))

    wanted = itertools.product(options.modes, options.dtypes, names)
    workloads = (Workload(n, options.batch, dtype, mode == "training") for mode, dtype, n in wanted)
    return [w for w in dict.fromkeys(workloads) if not Tables(options.output).has(w)]


def _measure(
    workloads: Sequence[Workload], settings: Settings, share: int, tables: Tables | None
) -> None:
    def list_cases(workload: Workload) -> list[Case]:
        limits = None, ShareOfEager(share)
        return [Case(workload, "eager"), *(Case(workload, "autochunk", x) for x in limits)]

    def on_result(case: Case, results: Results) -> None:
        cells, cases = cells_of(case, results), list_cases(case.workload)
        if tables:
            print(
                f"{case.workload}, {case.label}: {cells['ms'] or 'no'} ms {cells['note']}",
                flush=True,
            )
        if tables and case == cases[-1]:
            tables.add(cases, results)

    Harness([case for w in workloads for case in list_cases(w)], settings, on_result).run()


def main() -> int:
    parser, options = _parse()
    ranks, is_first = int(os.environ.get("WORLD_SIZE", 1)), os.environ.get("RANK", "0") == "0"
    workloads = _begin(parser, options, ranks) if is_first else []
    tables = Tables(options.output) if is_first else None
    with tempfile.TemporaryDirectory() as scratch:
        shared: list[Any] = [workloads, Path(scratch) if ranks > 1 else None]
        if ranks > 1:
            distributed.init_process_group("gloo")
            distributed.broadcast_object_list(shared)
        workloads, rendezvous = shared
        method = Method(options.device, options.warmup, options.steps, rendezvous)
        settings = Settings(method, options.output, "none", False, options.timeout, True)
        for done in range(0, len(workloads), options.jobs):
            print(f"{done} of {len(workloads)} workloads are done", file=sys.stderr, flush=True)
            _measure(workloads[done : done + options.jobs], settings, options.share, tables)
        if ranks > 1:
            distributed.barrier()
            distributed.destroy_process_group()
    if tables:
        print(tables.summarise())
    return 0


if __name__ == "__main__":
    sys.exit(main())
