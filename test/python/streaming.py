"""Streaming on a GPU, or on the CPU target with its simulated host."""

import contextlib
import copy
import gc
import weakref

import pytest
import torch

import autochunk
from autochunk._native import sides
from autochunk._state.structure import flatten
from benchmarks.measure import relative_error
from support import tensors_of


class Link:
    """A device, and the host beside it."""

    def __init__(self, device):
        self.device = device
        self._sizes = weakref.WeakKeyDictionary()
        self._peak = 0

    @classmethod
    @contextlib.contextmanager
    def to(cls, device):
        link, put = cls(device), sides.put_on_device

        def counted(x):
            link._sizes[x.untyped_storage()] = x.nbytes
            link._peak = max(link._peak, link.held_bytes())
            return put(x)

        with contextlib.ExitStack() as stack:
            if device == "cpu":
                stack.enter_context(sides.simulation())
                patch = stack.enter_context(pytest.MonkeyPatch.context())
                patch.setattr(sides, "put_on_device", counted)
            else:
                gc.collect()
            yield link

    def compile(self, model, *args, **options):
        return autochunk.compile(model, *args, device=self.device, **options)

    def put(self, x):
        """A copy on the device, with the same strides."""
        return sides.put_on_device(x.detach().to(self.device, copy=True))

    def move(self, *weights):
        for x in weights:
            x.data = self.put(x)

    def held_bytes(self):
        return torch.cuda.memory_allocated() if self.device == "cuda" else sum(self._sizes.values())

    @contextlib.contextmanager
    def within(self, limit):
        """Nothing in the block takes the device above `limit` more than it held before."""
        before = self._peak = self.held_bytes()
        if self.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        yield
        peak = torch.cuda.max_memory_allocated() if self.device == "cuda" else self._peak
        assert 0 < peak - before <= limit


def on_host(value):
    """A copy of a model, or of nested tensors, that PyTorch can run on the CPU."""
    if isinstance(value, torch.nn.Module):
        return copy.deepcopy(value).cpu()
    tensors = []
    structure = flatten(value, tensors)
    return structure.fill(
        x.detach().to("cpu", copy=True).requires_grad_(x.requires_grad) for x in tensors
    )


def assert_as_eager(fast, model, *args, tolerance=1e-4):
    """The same results, which arrive where the inputs are."""
    expected = tensors_of(on_host(model)(*on_host(args)))
    results = tensors_of(fast(*args))
    assert relative_error(results, expected) < tolerance
    assert {sides.is_on_host(x) for x in results} == {all(map(sides.is_on_host, tensors_of(args)))}
