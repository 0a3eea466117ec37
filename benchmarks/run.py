"""Runs one benchmark model by name, in PyTorch eager, torch.compile or AutoChunk.

For AutoChunk it exports the model and hands it to autochunk-run, with any further options.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

import autochunk
from autochunk import _native
from benchmarks import measure
from benchmarks.example import Example
from benchmarks.workloads import CONVOLUTIONAL, DTYPES, USUAL_SIZES, Workload, find_model

_SHARED_OPTIONS = (
    "device",
    "warmup",
    "iterations",
    "streams",
    "trace",
    "profile",
    "compare",
    "json",
)


def run_autochunk(workload: Workload, options: argparse.Namespace, further: list[str]) -> int:
    model, inputs = workload.build("cpu")
    flags = ["--conv-tf32", "--matmul-tf32"] * (options.device == "cuda" and options.tf32)
    for name in _SHARED_OPTIONS:
        if (value := getattr(options, name)) is not None and value is not False:
            flags.append(f"--{name}" if value is True else f"--{name}={value}")
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, f"{workload.name}.mlir")
        autochunk.export(model, inputs, path, training=workload.training)
        for number, x in enumerate(inputs):
            flags.append(f"--input={(file := Path(scratch, f'{number}.npy'))}")
            np.save(file, (x.float() if x.dtype == torch.bfloat16 else x).numpy())
        command = [str(_native.find("bin/autochunk-run")), str(path), *flags, *further]
        return subprocess.run(command, check=False).returncode


def _time(call: Callable[[], object], device: str) -> tuple[float, float, float]:
    """The milliseconds of one call: by the device's clock, in dispatch, and in all."""
    events = [torch.Event(device, enable_timing=True) for _ in range(2 * (device == "cuda"))]
    measure.wait(device)
    start = time.perf_counter()
    for event in events[:1]:
        event.record()
    call()
    dispatched = time.perf_counter()
    for event in events[1:]:
        event.record()
    measure.wait(device)
    wall = (time.perf_counter() - start) * 1e3
    return events[0].elapsed_time(events[1]) if events else wall, (dispatched - start) * 1e3, wall


def _calls_per_second(
    call: Callable[[], object], streams: int, options: argparse.Namespace
) -> float:
    def work(_: int) -> None:
        stream = torch.cuda.Stream() if options.device == "cuda" else None
        with torch.cuda.stream(stream), torch.set_grad_enabled(options.train):
            for _ in range(options.iterations):
                call()

    start = time.perf_counter()
    with ThreadPoolExecutor(streams) as pool:
        list(pool.map(work, range(streams)))
    measure.wait(options.device)
    return float(streams * options.iterations / (time.perf_counter() - start))


def _profile(call: Callable[[], object], options: argparse.Namespace) -> list[dict[str, Any]]:
    with torch.profiler.profile() as profiler:
        call()
        measure.wait(options.device)
    profiler.export_chrome_trace(str(options.trace or "autochunk-trace.json"))
    clock = "self_device_time_total" if options.device == "cuda" else "self_cpu_time_total"
    steps = [
        {"operation": x.key, "calls": x.count, "ms": getattr(x, clock) / 1e3}
        for x in profiler.key_averages()
    ]
    return sorted(steps, key=lambda step: -step["ms"])[:20]


def _measure(example: Example, options: argparse.Namespace) -> tuple[dict[str, Any], object]:
    call = measure.as_step(*example, options.train)
    for _ in range(options.warmup):
        call()
    times = zip(*(_time(call, options.device) for _ in range(options.iterations)), strict=True)
    names = "device_ms", "dispatch_ms", "wall_ms"
    return {
        "time": dict(zip(names, map(statistics.median, times), strict=True)),
        "memory": {"measured_bytes": measure.step_bytes(call, options.device)[0]},
    }, call()


def run_pytorch(workload: Workload, options: argparse.Namespace) -> dict[str, Any]:
    """The keys are those of autochunk-run's JSON."""
    model, inputs = eager = workload.build(options.device)
    with FlopCounterMode(display=False) as counter:
        measure.as_step(*eager, options.train)()
    baseline = _measure(eager, options) if options.compare else None
    if options.runner == "torch.compile":
        if workload.name in CONVOLUTIONAL:
            model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        model.compile()

    figures, result = _measure((model, inputs), options)
    figures["flops"] = counter.get_total_flops()
    figures["tflops_per_second"] = figures["flops"] / figures["time"]["device_ms"] / 1e9
    if baseline:
        figures["baseline"] = baseline[0]
        ours, theirs = (
            x.results if isinstance(x, measure.Step) else x for x in (result, baseline[1])
        )
        figures["error"] = measure.relative_error(
            measure.tensors_in(ours), measure.tensors_in(theirs)
        )
    call = measure.as_step(model, inputs, options.train)
    if options.streams:
        figures["streams"] = [
            {"streams": n, "calls_per_second": _calls_per_second(call, n, options)}
            for n in range(1, options.streams + 1)
        ]
    if options.profile or options.trace:
        figures["profile"] = _profile(call, options)
    return figures


def _print(figures: Any, label: str = "") -> None:
    if isinstance(figures, dict):
        for key, value in figures.items():
            _print(value, f"{label} {key}".strip())
    elif isinstance(figures, list):
        print(f"\n{label}")
        for row in figures:
            print(
                "  "
                + ", ".join(
                    f"{k} {x:.3f}" if isinstance(x, float) else f"{k} {x}" for k, x in row.items()
                )
            )
    else:
        print(
            f"{label:32}{figures:>20,}"
            if isinstance(figures, int)
            else f"{label:32}{figures:20.4g}"
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("model", help="a name, or a part of only one")
    add(
        "--batch",
        "--size",
        dest="size",
        type=int,
        help="a classifier's batch; else the input's size",
    )
    add("--dtype", choices=DTYPES, default="f32")
    add("--no-tf32", dest="tf32", action="store_false")
    add("--train", action="store_true", help="time a forward and a backward pass")
    add("--runner", choices=["autochunk", "eager", "torch.compile"], default="autochunk")
    add("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--warmup", type=int, default=2)
    add("--iterations", type=int, default=10)
    add("--streams", type=int, help="measure throughput on 1 to this many at once")
    add("--compare", action="store_true", help="against no limit, or for PyTorch against eager")
    add("--profile", action="store_true")
    add("--trace", type=Path)
    add("--json", action="store_true")
    options, further = parser.parse_known_args()
    try:
        name = find_model(options.model)
    except ValueError as error:
        parser.error(str(error))
    size = USUAL_SIZES.get(name, 12) if options.size is None else options.size
    if min(size, options.iterations, options.warmup + 1, (options.streams or 0) + 1) < 1:
        parser.error("a size or a count is too small")
    workload = Workload(name, size, options.dtype, options.train)
    if options.runner == "autochunk":
        return run_autochunk(workload, options, further)
    if further:
        parser.error(f"{' '.join(further)} does not apply to {options.runner}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; pass --device cpu")
    if options.streams and options.train:
        parser.error("PyTorch's streams would share one model's gradients")
    with measure.tf32(options.tf32), torch.set_grad_enabled(options.train):
        figures = run_pytorch(workload, options)
    if options.json:
        print(json.dumps(figures, indent=2))
    else:
        _print(figures)
    return 0


if __name__ == "__main__":
    sys.exit(main())
