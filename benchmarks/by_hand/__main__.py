"""Sets AutoChunk beside a loop written by hand, on each of many small models.

A model passes if our smallest limit is at most 1.2 times the loop's peak, and if at that peak we
are no slower than the loop. Models compile side by side, and are then timed one at a time.
"""

import argparse
import contextlib
import fnmatch
import functools
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks.by_hand.case import Case
from benchmarks.by_hand.trial import TOLERANCE, Trial
from benchmarks.results import markdown
from benchmarks.worker import Worker, WorkerError

_SLACK = 1.2


def _judge(figures: dict[str, Any]) -> str:
    alignment = 4096  # On the CPU, each allocation is rounded up a little.
    if "failed" in figures:
        return f"FAILED: {figures['failed']}"
    if not figures["error"] <= TOLERANCE or figures["bytes_over_limit"] > alignment:
        return "FAILED: wrong, or over its limit"
    misses = ["memory"] * (figures["least_bytes"] > _SLACK * figures["loop_bytes"])
    misses += ["time"] * (figures["our_ms"] > figures["loop_ms"])
    return f"misses {' and '.join(misses)}" if misses else "passes"


def _row(name: str, figures: dict[str, Any]) -> dict[str, str]:
    def ratio(ours: str, theirs: str | int, digits: int = 2) -> str:
        if "failed" in figures:
            return ""
        return (
            f"{figures[ours] / (theirs if isinstance(theirs, int) else figures[theirs]):.{digits}f}"
        )

    kind = Case.all[name]
    return {
        "model": name + "*" * kind.is_check,
        "field": kind.field + ", training" * kind.trains,
        "eager MiB": ratio("eager_bytes", 2**20, 0),
        "loop MiB": ratio("loop_bytes", 2**20),
        "smallest limit / loop": ratio("least_bytes", "loop_bytes"),
        "loop ms": ratio("loop_ms", 1, 1),
        "time / loop": ratio("our_ms", "loop_ms"),
        "result": _judge(figures),
    }


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.by_hand", description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", default=["*"], help="patterns for a model's name or its field")
    add("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--scale", type=int, help="how much longer the inputs are: by default 1, and on CUDA 8")
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="models to compile at once")
    add("--timeout", type=float, default=900, help="the seconds allowed for one step")
    add("--output", type=Path, default=Path("build/benchmarks"), help="a folder for results")
    options = parser.parse_args()
    scale = options.scale or (8 if options.device == "cuda" else 1)
    if min(scale, options.jobs) < 1:
        parser.error("--scale and --jobs are at least 1")
    results: dict[str, dict[str, Any]] = {}
    for pattern in options.models:
        found = [n for n, kind in Case.all.items() if fnmatch.filter([n, kind.field], pattern)]
        results |= {name: {} for name in found or parser.error(f"no model is {pattern}")}
    options.output.mkdir(parents=True, exist_ok=True)

    def ask(method: str, name: str, worker: Worker) -> None:
        try:
            if "failed" not in results[name]:
                results[name] |= worker.call(method)
        except WorkerError as error:
            results[name]["failed"] = " ".join(str(error).split())[:200]

    names = list(results)
    for first in range(0, len(names), options.jobs):
        group = names[first : first + options.jobs]
        with contextlib.ExitStack() as stack, ThreadPoolExecutor(options.jobs) as pool:
            workers = [Worker(options.timeout, Trial, n, options.device, scale) for n in group]
            for worker in workers:
                stack.callback(worker.close)
            # Side by side, their eager runs would not fit a GPU.
            for name, worker in zip(group, workers, strict=True):
                ask("run_pytorch", name, worker)
            list(pool.map(functools.partial(ask, "compile"), group, workers))
            for name, worker in zip(group, workers, strict=True):
                ask("time", name, worker)
                print(" | ".join(_row(name, results[name]).values()), file=sys.stderr, flush=True)

    rows = [_row(name, figures) for name, figures in results.items()]
    passed = sum(row["result"] == "passes" for row in rows)
    table = f"{markdown(rows)}\n{passed} of {len(rows)} pass on {options.device}.\n"
    (options.output / "by_hand.md").write_text(table)
    (options.output / "by_hand.json").write_text(json.dumps(results, indent=1))
    print(table)
    return int(any(row["result"].startswith("FAILED") for row in rows))


if __name__ == "__main__":
    sys.exit(main())
