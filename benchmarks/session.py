"""The work on one workload, which the harness has a process of its own do."""

import contextlib
import functools
import gc
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from autochunk import MemoryLimitError
from autochunk._compile import Trace, TracedModule
from autochunk._frontend.capture import example_call
from autochunk._options import Budget, MemoryLimit, Target
from benchmarks import measure
from benchmarks.workloads import CONVOLUTIONAL, Example, Workload, convert


class Session:
    """Each method stands alone, so that a new process can take over from one that died."""

    def __init__(
        self, workload: Workload, device: str, scratch: Path, cores: AbstractContextManager[Any]
    ) -> None:
        self._workload = workload
        self._device = device
        self._reference_file = scratch / f"{workload}.pt"
        self._cores = cores
        self._traces: dict[bool, Trace] = {}
        self._compiled: dict[tuple[MemoryLimit, bool], TracedModule] = {}
        self._failures: dict[tuple[MemoryLimit, bool], Exception] = {}
        self._compile_seconds: dict[object, float] = {}
        torch.set_grad_enabled(False)
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True

    @functools.cached_property
    def _example(self) -> Example:
        return self._workload.build(self._device)

    @functools.cached_property
    def _reference(self) -> list[Tensor] | None:
        return torch.load(self._reference_file) if self._reference_file.exists() else None

    def release_memory(self) -> None:
        """Leaves the device to the next process."""
        if self._device == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    def describe(self) -> dict[str, Any]:
        """Builds the model, and returns its sizes and the device's name."""
        model, inputs = self._example
        weights = [*model.parameters(), *model.buffers()]
        return {
            "parameter_bytes": sum(x.nbytes for x in weights),
            "input_bytes": sum(x.nbytes for x in inputs),
            "device": torch.cuda.get_device_name() if self._device == "cuda" else "cpu",
        }

    def rates(self) -> tuple[float, float]:
        return measure.machine_rates(self._device, next(self._example[0].parameters()).dtype)

    def compute_reference(self) -> str:
        """Stores PyTorch's result in f32 with TF32 off, or failing that in the workload's type."""

        def store(example: Example) -> None:
            with measure.tf32(False):
                results = measure.tensors_in(example[0](*example[1]))
            torch.save([x.cpu() for x in results], self._reference_file)

        if self._workload.dtype in ("f16", "bf16"):
            with contextlib.suppress(RuntimeError):  # Too large for the memory, or for a kernel.
                store(convert(self._workload.build(self._device), torch.float32))
                return "f32"
            gc.collect()
        store(self._example)
        return self._workload.dtype

    def _measure(self, model: Callable[..., object], inputs: Sequence[Tensor]) -> dict[str, Any]:
        def call() -> object:
            return model(*inputs)

        cold = measure.bytes_outside_allocator(self._device)
        error = self._error(call())
        for _ in range(2):
            call()
        warm = measure.bytes_outside_allocator(self._device)
        return {
            "error": error,
            "ms": measure.median_ms(call, self._device),
            "peak_bytes": measure.peak_bytes(call, self._device),
            "warm_up_driver_bytes": warm - cold,
            "later_driver_bytes": measure.bytes_outside_allocator(self._device) - warm,
        }

    def _error(self, result: object) -> float | None:
        if self._reference is None:
            return None
        return measure.relative_error(measure.tensors_in(result), self._reference)

    def measure_eager(self) -> dict[str, Any]:
        """Comes before `compile_limits`, which makes the model's filters channels-last."""
        return self._measure(*self._example)

    def measure_switch(self) -> dict[str, Any]:
        return self._measure(*self._workload.build(self._device, switch=True))

    @functools.cached_property
    def _torch_compiled(self) -> Callable[..., object]:
        model, inputs = self._example
        if self._workload.name in CONVOLUTIONAL:
            model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        start = time.perf_counter()
        compiled = torch.compile(model)
        compiled(*inputs)
        self._compile_seconds["torch"] = time.perf_counter() - start
        return compiled

    def compile_with_torch(self) -> None:
        _ = self._torch_compiled

    def measure_torch_compile(self) -> dict[str, Any]:
        figures = self._measure(self._torch_compiled, self._example[1])
        return figures | {"compile_seconds": self._compile_seconds["torch"]}

    def compile_limits(self, requests: Sequence[tuple[MemoryLimit, bool]]) -> None:
        """Traces once, and builds side by side for each limit and setting of TF32."""
        model, inputs = self._example
        call = example_call(model, inputs, None)
        requests = [r for r in requests if r not in self._compiled and r not in self._failures]
        if not requests:
            return
        start = time.perf_counter()
        if not self._traces:
            first = Trace(model, call, Target.current(inputs[0].device))
            self._traces = {True: first, False: first.retargeted(Target(inputs[0].device))}
        tracing_seconds = time.perf_counter() - start

        def build(request: tuple[MemoryLimit, bool]) -> None:
            with self._cores:
                start = time.perf_counter()
                try:
                    compiled = TracedModule(model, Budget.of(request[0]))
                    compiled.prepare(call, self._traces[request[1]])
                    self._compiled[request] = compiled
                except Exception as error:
                    self._failures[request] = error
                self._compile_seconds[request] = tracing_seconds + time.perf_counter() - start

        with ThreadPoolExecutor(len(requests)) as pool:
            list(pool.map(build, dict.fromkeys(requests)))

    def _autochunk(self, limit: MemoryLimit, tf32: bool = True) -> TracedModule:
        self.compile_limits([(limit, tf32)])
        if failure := self._failures.get((limit, tf32)):
            raise failure
        return self._compiled[limit, tf32]

    def measure_autochunk(self, limit: MemoryLimit) -> dict[str, Any]:
        try:
            compiled = self._autochunk(limit)
        except MemoryLimitError as error:
            return {"minimum_bytes": error.minimum_bytes}
        report = compiled.report
        return self._measure(compiled, self._example[1]) | {
            "limit_bytes": report.limit_bytes,
            "planned_bytes": report.peak_bytes,
            "estimated_ms": report.seconds * 1e3,
            "flops": report.flops,
            "output_bytes": report.output_bytes,
            "regions": len(report.regions),
            "compile_seconds": self._compile_seconds[limit, True],
        }

    def error_without_tf32(self, limit: MemoryLimit) -> dict[str, Any]:
        with measure.tf32(False):
            return {"exact_error": self._error(self._autochunk(limit, False)(*self._example[1]))}

    def profile(self, limit: MemoryLimit) -> dict[str, Any]:
        compiled: nn.Module = self._autochunk(limit)
        return {"profile": measure.kernel_times(lambda: compiled(*self._example[1]))}
