"""The work on one workload, which the harness has a process of its own do."""

import contextlib
import functools
import gc
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed, nn
from torch._functorch import config as aot_config

import autochunk
from autochunk import CompiledModule, MemoryLimitError
from autochunk._api.proxy import Proxy
from autochunk._native.options import MemoryLimit, automatic_limit
from benchmarks import measure
from benchmarks.example import Example
from benchmarks.workloads import CONVOLUTIONAL, Workload, convert


class Method(NamedTuple):
    device: str
    warm_ups: int = 3
    #: How many calls are timed; by default up to 7.
    steps: int | None = None
    #: Under torchrun, a new folder that the ranks share. They then train as one.
    rendezvous: Path | None = None


class Session:
    """Each method stands alone, so that a new process can take over from one that died."""

    def __init__(
        self, workload: Workload, method: Method, scratch: Path, cores: AbstractContextManager[Any]
    ) -> None:
        self._workload = workload
        self._method = method
        self._device = method.device
        self._reference_file = scratch / f"{workload}.pt"
        self._cores = cores
        self._compiled: dict[tuple[MemoryLimit, bool], CompiledModule] = {}
        self._failures: dict[tuple[MemoryLimit, bool], Exception] = {}
        self._compile_seconds: dict[object, float] = {}
        torch.set_grad_enabled(workload.training)
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
        if method.rendezvous:
            if method.device == "cuda":
                torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
            rank, count = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE"))
            backend = "nccl" if method.device == "cuda" else "gloo"
            meeting = f"file://{method.rendezvous / str(workload).replace(' ', '-')}"
            distributed.init_process_group(backend, meeting, rank=rank, world_size=count)

    @functools.cached_property
    def _example(self) -> Example:
        return self._workload.build(self._device)

    @functools.cached_property
    def _reference(self) -> list[list[Tensor]] | None:
        return torch.load(self._reference_file) if self._reference_file.exists() else None

    def release_memory(self) -> None:
        """Leaves the device to the next process."""
        for compiled in self._compiled.values():
            assert isinstance(compiled, Proxy)
            compiled._autochunk.programs.builder.spare.release()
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

    def free_bytes(self) -> int:
        return automatic_limit(self._example[1][0].device) * 100 // 95

    def rates(self) -> tuple[float, float]:
        return measure.machine_rates(self._device, next(self._example[0].parameters()).dtype)

    def compute_reference(self) -> str:
        """Stores PyTorch's result in f32 with TF32 off, or failing that in the workload's type."""

        def store(example: Example) -> None:
            with measure.tf32(False):
                parts = _parts(measure.as_step(*example, self._workload.training)())
            torch.save([[x.cpu() for x in part] for part in parts], self._reference_file)

        if self._workload.dtype in ("f16", "bf16"):
            with contextlib.suppress(RuntimeError):  # Too large for the memory, or for a kernel.
                store(convert(self._workload.build(self._device), torch.float32))
                return "f32"
            gc.collect()
        store(self._example)
        return self._workload.dtype

    def _measure(self, model: Callable[..., object], inputs: Sequence[Tensor]) -> dict[str, Any]:
        if self._method.rendezvous and self._workload.training:
            model = nn.parallel.DistributedDataParallel(model)
        call = measure.as_step(model, inputs, self._workload.training)
        cold = measure.bytes_outside_allocator(self._device)
        figures = self._check(call())
        for _ in range(self._method.warm_ups - 1):
            call()
        warm = measure.bytes_outside_allocator(self._device)
        figures["ms"] = measure.median_ms(call, self._device, self._method.steps)
        self.release_memory()
        figures["peak_bytes"], figures["gradient_bytes"] = measure.step_bytes(call, self._device)
        return figures | {
            "warm_up_driver_bytes": warm - cold,
            "later_driver_bytes": measure.bytes_outside_allocator(self._device) - warm,
        }

    def _check(self, result: object) -> dict[str, Any]:
        errors = map(measure.relative_error, _parts(result), self._reference or ())
        return dict(zip(("error", "gradient_error"), errors, strict=False))

    def start_eager(self) -> None:
        measure.as_step(*self._example, self._workload.training)()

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
        measure.as_step(compiled, inputs, self._workload.training)()
        self._compile_seconds["torch"] = time.perf_counter() - start
        return compiled

    def compile_with_torch(self, activation_memory_budget: float) -> None:
        aot_config.activation_memory_budget = activation_memory_budget
        _ = self._torch_compiled

    def measure_torch_compile(self, activation_memory_budget: float) -> dict[str, Any]:
        self.compile_with_torch(activation_memory_budget)
        figures = self._measure(self._torch_compiled, self._example[1])
        return figures | {"compile_seconds": self._compile_seconds["torch"]}

    def compile_limits(self, requests: Sequence[tuple[MemoryLimit, bool]]) -> None:
        """Compiles for each limit and setting of TF32, those with one setting side by side."""
        model, inputs = self._example
        requests = [r for r in requests if r not in self._compiled and r not in self._failures]

        def build(request: tuple[MemoryLimit, bool]) -> None:
            with self._cores:
                start = time.perf_counter()
                try:
                    self._compiled[request] = autochunk.compile(
                        model, inputs, max_memory=request[0], training=self._workload.training
                    )
                except Exception as error:
                    self._failures[request] = error
                self._compile_seconds[request] = time.perf_counter() - start

        for tf32 in (True, False):
            if group := [request for request in dict.fromkeys(requests) if request[1] == tf32]:
                with measure.tf32(tf32), ThreadPoolExecutor(len(group)) as pool:
                    list(pool.map(build, group))

    def _autochunk(self, limit: MemoryLimit, tf32: bool = True) -> CompiledModule:
        self.compile_limits([(limit, tf32)])
        if failure := self._failures.get((limit, tf32)):
            raise failure
        return self._compiled[limit, tf32]

    def start_autochunk(self, *limits: MemoryLimit) -> None:
        for limit in limits:
            with contextlib.suppress(MemoryLimitError):
                measure.as_step(self._autochunk(limit), self._example[1], self._workload.training)()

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
            call = measure.as_step(
                self._autochunk(limit, False), self._example[1], self._workload.training
            )
            return {"exact_error": self._check(call()).get("error")}

    def profile(self, limit: MemoryLimit) -> dict[str, Any]:
        call = measure.as_step(self._autochunk(limit), self._example[1], self._workload.training)
        return {"profile": measure.kernel_times(call)}


def _parts(result: object) -> list[list[Tensor]]:
    """The results and, of a training step, all gradients as one vector."""
    if not isinstance(result, measure.Step):
        return [measure.tensors_in(result)]
    return [result.results, [torch.cat([x.flatten() for x in result.gradients])]]
