"""Compiles a small UNet with and without a memory limit, runs both and compares them."""

import statistics
import sys
import time

import torch
from torch import Tensor, nn

import autochunk
import unet

LIMIT = "50%"
TOLERANCE = 1e-4


@torch.no_grad()
def run(model: nn.Module, inputs: list[Tensor]) -> tuple[Tensor, float]:
    """The result, and the median time of a call in milliseconds."""
    times = []
    for _ in range(9):
        start = time.perf_counter()
        result = model(*inputs).cpu()  # The copy waits for the GPU.
        times.append(time.perf_counter() - start)
    return result, statistics.median(times) * 1e3


def distance(result: Tensor, expected: Tensor) -> float:
    return float((result - expected).norm() / expected.norm())


def main() -> int:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.allow_tf32 = False
    model, example = unet.build(size=128)
    model, inputs = model.to(device), [x.to(device) for x in example]

    print(f"Compiling examples/unet.py for a 128 x 128 image on {device}...", flush=True)
    expected, eager_time = run(model, inputs)
    whole = autochunk.compile(model, inputs, max_memory=None)
    chunked = autochunk.compile(model, inputs, max_memory=LIMIT)
    print(f"\nThe plan for {LIMIT}: {chunked.report}\n")

    print(f"{'':16}{'memory':>12}{'time':>12}{'error against PyTorch':>24}")
    print(f"{'PyTorch':16}{'':>12}{eager_time:9.2f} ms")
    results = []
    for name, compiled in (("no limit", whole), (f"limit {LIMIT}", chunked)):
        result, elapsed = run(compiled, inputs)
        memory = compiled.report.peak_bytes / 2**20
        print(f"{name:16}{memory:8.2f} MiB{elapsed:9.2f} ms{distance(result, expected):24.1e}")
        results.append(result)
    print(f"\nRelative difference between the two: {distance(results[1], results[0]):.1e}")
    return 0 if all(distance(result, expected) < TOLERANCE for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
