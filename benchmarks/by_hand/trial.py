"""Measures one model: in eager, in its loop, and compiled."""

import functools
import time
import timeit
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import autochunk
from benchmarks import measure
from benchmarks.by_hand import images, sound, structures, text  # noqa: F401
from benchmarks.by_hand.case import Case

TOLERANCE = 1e-3


def _error(results: object, expected: object) -> float:
    """The relative L2 error, or of positions and labels the share that differ."""
    errors = [
        measure.relative_error([ours], [theirs])
        if theirs.is_floating_point()
        else float((ours != theirs).double().mean())
        for ours, theirs in zip(*map(measure.tensors_in, (results, expected)), strict=True)
    ]
    return float(torch.tensor(errors).max())


class Trial:
    """One model, in a process of its own. Gradients of weights lie outside each peak."""

    def __init__(self, name: str, device: str, scale: int) -> None:
        torch.manual_seed(0)
        kind = Case.all[name]
        torch.set_grad_enabled(kind.trains)
        torch.backends.cudnn.allow_tf32 = False
        self._model = kind(scale).train(kind.trains).to(device)
        self._inputs = [x.to(device) for x in self._model.inputs()]
        self._device = device

    def release_memory(self) -> None:
        if self._device == "cuda":
            torch.cuda.empty_cache()

    def _call(self, function: Callable[..., Any]) -> object:
        result = function(*self._inputs)
        if not self._model.trains:
            return result
        weights: list[Tensor] = [x for x in self._model.parameters() if x.requires_grad]
        return measure.Step([result.detach()], list(torch.autograd.grad(result, weights)))

    def _peak(self, call: Callable[[], object]) -> int:
        return measure.step_bytes(call, self._device)[0]

    def _compile(self, limit: int) -> Callable[[], object]:
        model = self._model
        fast = autochunk.compile(model, self._inputs, max_memory=limit, training=model.trains)
        return functools.partial(self._call, fast)

    def run_pytorch(self) -> dict[str, float]:
        self._loop = functools.partial(self._call, self._model.by_hand)
        eager = functools.partial(self._call, self._model)
        self._expected = eager()
        if (error := _error(self._loop(), self._expected)) > TOLERANCE:
            raise ValueError(f"the loop is wrong by {error:.1e}")
        self._loop_bytes = self._peak(self._loop)
        return {"eager_bytes": self._peak(eager), "loop_bytes": self._loop_bytes}

    def compile(self) -> dict[str, float]:
        """Compiles at the loop's peak, or at our smallest limit if that is larger."""
        least = 1
        try:
            self._compile(least)
        except autochunk.MemoryLimitError as refusal:
            least = refusal.minimum_bytes
        limit = max(least, self._loop_bytes)
        self._ours = self._compile(limit)
        return {
            "least_bytes": least,
            "error": _error(self._ours(), self._expected),
            "bytes_over_limit": self._peak(self._ours) - limit,
        }

    def time(self) -> dict[str, float]:
        calls: dict[str, Callable[[], object]] = {"loop_ms": self._loop, "our_ms": self._ours}
        if self._device == "cpu" and torch.get_num_threads() == 1:
            # Unlike the wall clock, this does not count the turns of other processes.
            return {
                name: 1e3 * min(timeit.repeat(call, timer=time.process_time, number=1, repeat=3))
                for name, call in calls.items()
            }
        return {name: measure.median_ms(call, self._device, 3) for name, call in calls.items()}
