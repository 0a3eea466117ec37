"""The seconds from a model on its device to its first result, less those of a warm call.

Each case takes its sizes in turn, in a fresh process with an empty cache. A
second process then starts from that cache. Only one process works at a time.
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import autochunk
from benchmarks import measure
from benchmarks.results import markdown
from benchmarks.worker import Worker
from benchmarks.workloads import CONVOLUTIONAL, Workload

Shape = tuple[int, ...]


class Case(NamedTuple):
    workload: Workload
    limit: str
    #: Those of the first input.
    shapes: Sequence[Shape]


def _images(channels: int, *sizes: Shape) -> list[Shape]:
    return [(1, channels, *size) for size in sizes]


CASES = {
    "cuda": {
        "bert": Case(
            Workload("bert", 512, "bf16"), "200MiB", [(64, n) for n in (512, 300, 417, 129)]
        ),
        "vae": Case(
            Workload("vae", 1024, "bf16"),
            "700MiB",
            _images(4, (128, 128), (104, 152), (144, 112), (96, 168)),
        ),
        "unet": Case(
            Workload("unet", 192, "bf16"),
            "120MiB",
            _images(3, (192, 192), (160, 224), (208, 176), (128, 256)),
        ),
        "wan14b": Case(Workload("wan14b", 81, "bf16"), "2GiB", _images(16, (21, 60, 104))),
    },
    "cpu": {
        "bert": Case(Workload("bert", 128, "f32"), "60%", [(2, n) for n in (128, 75, 104, 33, 90)]),
        "vae": Case(
            Workload("vae", 96, "f32"),
            "60%",
            _images(4, (12, 12), (10, 14), (13, 11), (9, 15), (11, 12)),
        ),
    },
}


def resized(x: Tensor, shape: Shape) -> Tensor:
    """Another input like `x`: token numbers, or noise."""
    if x.is_floating_point():
        return torch.randn(shape, dtype=x.dtype, device=x.device)
    return torch.randint(int(x.max()) + 1, shape, device=x.device)


class Start:
    def __init__(self, case: Case, device: str) -> None:
        torch.set_grad_enabled(False)
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
        self._case = case
        self._model, self._inputs = case.workload.build(device)

    def release_memory(self) -> None:
        pass  # The process ends after one run.

    def run(self, compiler: str, count: int) -> list[float]:
        """The seconds for each of the first `count` shapes."""
        compiled: Callable[..., object]
        if compiler == "autochunk":
            compiled = autochunk.compile(self._model, max_memory=self._case.limit)
        elif self._case.workload.name in CONVOLUTIONAL:
            compiled = torch.compile(self._model.to(memory_format=torch.channels_last))  # type: ignore[call-overload]
        else:
            compiled = torch.compile(self._model)

        def seconds(x: Tensor) -> float:
            x.flatten()[0].item()
            start = time.perf_counter()
            measure.tensors_in(compiled(x, *self._inputs[1:]))[0].flatten()[0].item()
            return time.perf_counter() - start

        inputs = (resized(self._inputs[0], shape) for shape in self._case.shapes[:count])
        return [seconds(x) - seconds(x) for x in inputs]


def time_case(case: Case, device: str, runs: Sequence[str]) -> dict[str, list[float]]:
    seconds = {}
    with tempfile.TemporaryDirectory() as caches:
        names = "AUTOCHUNK_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"
        environment = {name: str(Path(caches, name)) for name in names}
        for run in runs:
            worker = Worker(3600, _start, environment, case, device)
            try:
                compiler = "torch.compile" if run == "torch.compile" else "autochunk"
                seconds[run] = worker.call(
                    "run", compiler, 1 if run == "cached" else len(case.shapes)
                )
            finally:
                worker.close()
    return seconds


def _start(environment: dict[str, str], case: Case, device: str) -> Start:
    os.environ.update(environment)
    return Start(case, device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="by default all for the device")
    parser.add_argument("--without-torch-compile", action="store_true")
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=CASES, default=default)
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"))
    options = parser.parse_args()
    cases = CASES[options.device]
    if unknown := set(options.cases) - cases.keys():
        parser.error(f"no case {unknown.pop()!r}; on {options.device} there are {', '.join(cases)}")
    runs = ["cold", "cached", *["torch.compile"] * (not options.without_torch_compile)]

    rows = []
    for name in options.cases or cases:
        case = cases[name]
        for run, (first, *later) in time_case(case, options.device, runs).items():
            row = {"case": f"{name} {case.workload.dtype} in {case.limit}", "run": run}
            new = ", ".join(f"{x:.2f}" for x in later)
            rows.append(row | {"first size, s": f"{first:.1f}", "each new size, s": new})
            print(json.dumps(rows[-1]), flush=True)
    options.output.mkdir(parents=True, exist_ok=True)
    (options.output / "startup.md").write_text(markdown(rows))
    print("\n" + markdown(rows))


if __name__ == "__main__":
    main()
