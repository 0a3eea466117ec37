"""The time from a model on its device to its first result, each in a fresh process.

AutoChunk runs with an empty cache and then from that cache; torch.compile with
empty caches. The processes start together, but only one works at a time.
"""

import argparse
import contextlib
import json
import os
import tempfile
import time
from pathlib import Path

import torch

import autochunk
from benchmarks import measure
from benchmarks.results import markdown
from benchmarks.worker import Worker
from benchmarks.workloads import BUILDERS, CONVOLUTIONAL, DTYPES, Workload

RUNS = ("cold", "cached", "torch.compile")


class Start:
    def __init__(self, workload: Workload, device: str) -> None:
        torch.set_grad_enabled(False)
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
        self._workload = workload
        self._model, self._inputs = workload.build(device)

    def release_memory(self) -> None:
        pass  # The process ends after one run.

    def wait(self) -> None:
        self._inputs[0].cpu()

    def run(self, name: str, limit: str) -> tuple[float, float]:
        """The seconds to compile, and those to the first result."""
        start = time.perf_counter()
        if name != "torch.compile":
            compiled = autochunk.compile(self._model, self._inputs, max_memory=limit).__call__
        elif self._workload.name in CONVOLUTIONAL:
            compiled = torch.compile(self._model.to(memory_format=torch.channels_last))  # type: ignore[call-overload]
        else:
            compiled = torch.compile(self._model)
        compiling = time.perf_counter() - start
        measure.tensors_in(compiled(*self._inputs))[0].cpu()
        return compiling, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=BUILDERS, default="unet")
    parser.add_argument("--size", type=int, default=192)
    parser.add_argument("--dtype", choices=DTYPES, default="f32")
    parser.add_argument("--max-memory", default="200MiB")
    parser.add_argument("--without-torch-compile", action="store_true")
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cuda", "cpu"], default=default)
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"))
    options = parser.parse_args()
    workload = Workload(options.model, options.size, options.dtype)
    names = RUNS[:2] if options.without_torch_compile else RUNS

    rows = []
    with tempfile.TemporaryDirectory() as caches, contextlib.ExitStack() as stack:
        for name in ("AUTOCHUNK_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ[name] = str(Path(caches, name))
        workers = [Worker(3600, Start, workload, options.device) for _ in names]
        for worker in workers:
            stack.callback(worker.close)
        for worker in workers:
            worker.call("wait")
        for name, worker in zip(names, workers, strict=True):
            compiling, total = worker.call("run", name, options.max_memory)
            worker.close()
            row = {"workload": str(workload), "run": name, "s to first result": f"{total:.1f}"}
            rows.append(row | {"of which the first call": f"{total - compiling:.1f}"})
            print(json.dumps(rows[-1]), flush=True)
    options.output.mkdir(parents=True, exist_ok=True)
    (options.output / "startup.md").write_text(markdown(rows))
    print("\n" + markdown(rows))


if __name__ == "__main__":
    main()
