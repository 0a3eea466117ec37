"""How time, memory and error are measured."""

import contextlib
import itertools
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.profiler import profile
from torch.utils import _pytree as pytree

_REPEATS = 7
#: A slow call is repeated only until this much time is spent, but at least three times.
_PATIENCE_SECONDS = 1.5


class Step(NamedTuple):
    """What a training step gives."""

    results: list[Tensor]
    gradients: list[Tensor]


@contextlib.contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    backends = torch.backends
    before = backends.cudnn.allow_tf32, backends.cuda.matmul.allow_tf32
    backends.cudnn.allow_tf32 = backends.cuda.matmul.allow_tf32 = allowed
    try:
        yield
    finally:
        backends.cudnn.allow_tf32, backends.cuda.matmul.allow_tf32 = before


def tensors_in(value: object) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(value) if isinstance(x, Tensor)]


def relative_error(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest relative L2 distance of any result. It is NaN if any distance is."""
    errors = []
    for result, truth in zip(results, expected, strict=True):
        if result.shape != truth.shape:
            raise ValueError(f"a result has the shape {result.shape}, and not {truth.shape}")
        wide = torch.promote_types(truth.dtype, torch.float64)
        truth = truth.to(result.device, wide)
        errors.append(float((result.to(wide) - truth).norm() / truth.norm().clamp(min=1e-30)))
    return float(torch.tensor(errors).max())


def wait(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def as_step(
    model: Callable[..., object], inputs: Sequence[Tensor], training: bool
) -> Callable[[], object]:
    """One call of `model`. In training, gradients of a fixed loss then replace the last ones."""

    def train() -> object:
        assert isinstance(model, nn.Module)
        results = tensors_in(model(*inputs))
        # A loss whose gradient is neither uniform nor small enough to vanish in f16.
        torch.stack([x.sin().sum() / len(x) for x in results if x.requires_grad]).sum().backward()
        gradients = [x.grad for x in model.parameters()]
        model.zero_grad()
        return Step([x.detach() for x in results], tensors_in(gradients))

    return train if training else lambda: model(*inputs)


def median_ms(call: Callable[[], object], device: str, steps: int | None = None) -> float:
    """Wall time, from an idle device until the result is there."""
    times: list[float] = []
    least, most = (steps, steps) if steps else (3, _REPEATS)
    wait(device)
    while len(times) < least or (len(times) < most and sum(times) < _PATIENCE_SECONDS):
        start = time.perf_counter()
        call()
        wait(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def peak_bytes(call: Callable[[], object], device: str) -> int:
    """The most that PyTorch's allocator holds during `call`, beyond what it held before."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with profile(use_kineto=True, profile_memory=True) as profiler:
        call()
    events = profiler.kineto_results.events()
    changes = sorted((e for e in events if e.name() == "[memory]"), key=lambda e: e.start_ns())
    return int(max(itertools.accumulate((e.nbytes() for e in changes), initial=0)))


def step_bytes(call: Callable[[], object], device: str) -> tuple[int, int]:
    """The peak of `call` less the gradients that it gives, and those gradients."""
    results = []
    peak = peak_bytes(lambda: results.append(call()), device)
    gradients = results[0].gradients if isinstance(results[0], Step) else []
    size = sum(x.nbytes for x in gradients)
    if device == "cuda":  # As the allocator rounds them.
        held = torch.cuda.memory_allocated()
        gradients.clear()
        size = held - torch.cuda.memory_allocated()
    return peak - size, size


def bytes_outside_allocator(device: str) -> int:
    """What the driver has handed out other than to PyTorch's allocator in this process."""
    if device != "cuda":
        return 0
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


def kernel_times(call: Callable[[], object]) -> list[dict[str, Any]]:
    """The GPU kernels of one call, costliest first.

    A kernel may start early and wait, so its time counts from the end of the one before it.
    """
    with profile(use_kineto=True, use_cpu=False, use_device="cuda") as profiler:
        call()
        torch.cuda.synchronize()
    events = [e for e in profiler.kineto_results.events() if e.device_type().name == "CUDA"]
    nanoseconds: Counter[str] = Counter()
    launches: Counter[str] = Counter()
    ends: Counter[int] = Counter()
    for event in sorted(events, key=lambda e: e.end_ns()):
        stream = event.device_resource_id()
        nanoseconds[event.name()] += event.end_ns() - max(event.start_ns(), ends[stream])
        launches[event.name()] += 1
        ends[stream] = event.end_ns()
    return [
        {"kernel": name, "ms": total / 1e6, "launches": launches[name]}
        for name, total in nanoseconds.most_common()
    ]


def machine_rates(device: str, dtype: torch.dtype) -> tuple[float, float]:
    """FLOP/s of a large matrix product, and bytes/s (read plus written) of a large copy."""
    size = 8192 if device == "cuda" else 512
    matrix = torch.randn(size, size, device=device).to(dtype)
    source = torch.zeros(2**29 if device == "cuda" else 2**26, dtype=torch.uint8, device=device)
    flops = 2 * size**3 / median_ms(lambda: matrix @ matrix, device) * 1e3
    return flops, 2 * source.nbytes / median_ms(source.clone, device) * 1e3
