"""Compiles each of many architectures at half its unchunked peak, and checks it against PyTorch.

A model for which that limit cannot be met is compiled at the minimum that the refusal names.
"""

import argparse
import contextlib
import fnmatch
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch.utils import _pytree as pytree

import autochunk
from benchmarks import measure
from benchmarks.architectures import ARCHITECTURES, enliven
from benchmarks.popular import POPULAR
from benchmarks.results import markdown, mebibytes
from benchmarks.worker import Worker, WorkerError

MODELS = ARCHITECTURES | POPULAR
_TOLERANCE = 1e-4
_COLUMNS = ("model", "result", "limit", "unchunked MiB", "peak MiB", "error", "seconds", "note")


class Trial:
    def __init__(self, device: str, threads: int) -> None:
        self._device = device
        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)

    def release_memory(self) -> None:
        pass  # The process ends with its model.

    def run(self, name: str) -> dict[str, str]:
        torch.manual_seed(0)
        model, kwargs = MODELS[name]()
        model = model.to(self._device)
        kwargs = pytree.tree_map_only(torch.Tensor, lambda x: x.to(self._device), kwargs)
        enliven(model, lambda: model(**kwargs))
        with measure.tf32(False):
            expected = measure.tensors_in(model(**kwargs))
            try:
                limit, fast = "50%", autochunk.compile(model, (), kwargs, max_memory="50%")
            except autochunk.MemoryLimitError as refusal:
                limit = "minimum"
                fast = autochunk.compile(model, (), kwargs, max_memory=refusal.minimum_bytes)
            except autochunk.UnsupportedOpError as refusal:
                names = dict.fromkeys(op.name for op in refusal.ops)
                return {"result": "refused", "note": ", ".join(names)}
            error = measure.relative_error(measure.tensors_in(fast(**kwargs)), expected)
        return {
            "result": "matches" if error < _TOLERANCE else "WRONG",
            "limit": limit,
            "unchunked MiB": mebibytes(fast.report.unchunked_bytes),
            "peak MiB": mebibytes(fast.report.peak_bytes),
            "error": f"{error:.1e}",
        }


def main() -> int:
    cores = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["*"], help="patterns, such as 'timm/*'")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--jobs", type=int, default=cores, help="models to try at once")
    parser.add_argument("--timeout", type=float, default=900, help="seconds for one model")
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"))
    options = parser.parse_args()
    names = []
    for pattern in options.models:
        names += fnmatch.filter(MODELS, pattern) or parser.error(f"no model is {pattern}")
    options.output.mkdir(parents=True, exist_ok=True)

    def attempt(name: str) -> dict[str, str]:
        start = time.monotonic()
        worker = Worker(options.timeout, Trial, options.device, max(cores // options.jobs, 1))
        with contextlib.closing(worker):
            try:
                row: dict[str, str] = worker.call("run", name)
            except WorkerError as error:
                row = {"result": "failed", "note": " ".join(str(error).split())[:200]}
        row |= {"model": name, "seconds": f"{time.monotonic() - start:.0f}"}
        row = dict.fromkeys(_COLUMNS, "") | row
        print(json.dumps(row), flush=True)
        return row

    with ThreadPoolExecutor(options.jobs) as pool:
        rows = list(pool.map(attempt, dict.fromkeys(names)))
    results = [row["result"] for row in rows]
    matched, wrong = results.count("matches"), results.count("WRONG")
    halved = sum((row["result"], row["limit"]) == ("matches", "50%") for row in rows)
    text = (
        f"{markdown(rows)}\n{matched} of {len(rows)} match on {options.device}, "
        f"{halved} of them at half their peak; {wrong} wrong.\n"
    )
    (options.output / "sweep.md").write_text(text)
    print("\n" + text)
    return int(wrong > 0 or matched < 0.9 * len(rows))


if __name__ == "__main__":
    sys.exit(main())
