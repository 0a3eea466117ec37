"""`autochunk.compile`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from types import MethodType
from typing import Any, Protocol, TypeVar, overload

import torch
from torch import Tensor, nn

from autochunk._api.function import CompiledFunction, parameter_names
from autochunk._api.module import CompiledModule
from autochunk._api.pipeline import compile_pipeline, is_pipeline, models_of
from autochunk._api.proxy import Proxy, compile_function, is_generate
from autochunk._calls.programs import Entry, Programs
from autochunk._native.options import Budget, MemoryLimit
from autochunk._state.snapshot import Wrapper
from autochunk._state.structure import Call
from autochunk._streaming.placement import Device, find_device
from autochunk._tracing.substitutes import GeneratesError
from autochunk._tracing.tracer import Subject


class _Pipeline(Protocol):
    @property
    def components(self) -> dict[str, Any]: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


_AnyPipeline = TypeVar("_AnyPipeline", bound=_Pipeline)


@overload
def compile(  # type: ignore[overload-overlap]
    model: nn.Module,
    args: Sequence[Any] | Tensor | None = ...,
    kwargs: Mapping[str, Any] | None = ...,
    *,
    max_memory: MemoryLimit = ...,
    max_slowdown: float = ...,
    training: bool = ...,
    device: Device = ...,
    max_host_memory: MemoryLimit = ...,
    outputs: Sequence[str | int] | None = ...,
) -> CompiledModule: ...
@overload
def compile(  # type: ignore[overload-overlap]
    model: _AnyPipeline,
    *,
    max_memory: MemoryLimit = ...,
    max_slowdown: float = ...,
    device: Device = ...,
    max_host_memory: MemoryLimit = ...,
) -> _AnyPipeline: ...
@overload
def compile(
    model: Callable[..., Any],
    args: Sequence[Any] | Tensor | None = ...,
    kwargs: Mapping[str, Any] | None = ...,
    *,
    max_memory: MemoryLimit = ...,
    max_slowdown: float = ...,
    training: bool = ...,
    device: Device = ...,
    max_host_memory: MemoryLimit = ...,
    outputs: Sequence[str | int] | None = ...,
) -> CompiledFunction: ...
def compile(
    model: Callable[..., Any],
    args: Sequence[Any] | Tensor | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    max_memory: MemoryLimit = "auto",
    max_slowdown: float = 2,
    training: bool = False,
    device: Device = None,
    max_host_memory: MemoryLimit = "auto",
    outputs: Sequence[str | int] | None = None,
) -> Any:
    """Compiles `model(*args, **kwargs)` for `device`, or for that of its arguments.

    `model` is a module, a function, a bound method or a diffusers pipeline. The
    result shares its weights, and each call gives what the original would give
    then. Without `args` or `kwargs`, compilation waits for the first call.

    Args:
        max_memory: The most memory that one call may use on the device, beyond the
            weights and inputs that are there: a size such as "512MiB", an int of
            bytes, a share of the unchunked peak such as "40%", "min", "auto" for
            95% of what is free, or None for no limit.
        max_slowdown: How much slower than the unchunked model a "min" plan may be.
        training: Whether `backward` can pass through the result. The limit then
            covers both passes, but not the gradients of the weights.
        device: The GPU to run on. Weights and inputs may then stay on the CPU, and
            stream within the limit. Results arrive where the inputs were.
        max_host_memory: The most memory on the host for activations that a GPU
            spills, and for staging: a size, "auto", or None.
        outputs: The fields of the result that are wanted, such as ["loss"]. The
            others come back as None, and take no memory.

    Raises:
        MemoryLimitError: with the smallest limit that works.
        UnsupportedOpError: with every operator that AutoChunk lacks.
    """
    budget = Budget.of(max_memory, max_slowdown, max_host_memory)
    if is_pipeline(model):
        if training or any(x is not None for x in (args, kwargs, outputs)):
            raise TypeError("a pipeline takes no args, kwargs, training or outputs")
        return compile_pipeline(model, budget, find_device(device))
    subject, entry = describe(model, training=training, device=device)
    subject = subject._replace(outputs=_check_outputs(outputs))
    call = example_call(entry, () if args is None else args, kwargs)
    programs = Programs(subject, budget)
    if (args is not None or kwargs is not None) and not is_generate(entry.function):
        # What `generate` needs is known only once it runs.
        with torch.set_grad_enabled(training), contextlib.suppress(GeneratesError):
            programs.prepare(entry, call)
    if isinstance(entry.function, nn.Module):
        return Proxy.of(entry.function, programs)
    return compile_function(programs, entry)


def _check_outputs(outputs: Sequence[str | int] | None) -> tuple[str | int, ...] | None:
    if outputs is None:
        return None
    if not isinstance(outputs, list | tuple) or not all(type(x) in (str, int) for x in outputs):
        raise TypeError(f'outputs must be a list of names, such as ["loss"], not {outputs!r}')
    if not outputs:
        raise ValueError("outputs is empty; pass None for all of them")
    return tuple(outputs)


def release(compiled: object) -> None:
    """Gives back what a compiled model holds between calls: kept weights and pinned memory.

    Deleting it does so too. Its next call takes them again.
    """
    if isinstance(compiled, MethodType):
        compiled = compiled.__self__
    candidates = models_of(compiled).values() if is_pipeline(compiled) else [compiled]
    parts = [x for x in candidates if isinstance(x, CompiledModule | CompiledFunction)]
    if not parts:
        raise TypeError(f"release takes a compiled model, not {type(compiled).__name__}")
    for part in parts:
        type(part)._release(part)  # type: ignore[arg-type]


def describe(model: Any, *, training: bool, device: Device = None) -> tuple[Subject, Entry]:
    """Checks the first argument of `export` and `compile`."""
    device = find_device(device)
    while isinstance(model, Wrapper):
        model = model.__wrapped__
    if not callable(model) or isinstance(model, type):
        given = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
        raise TypeError(f"the model must be a torch.nn.Module, a function or a method, not {given}")
    if isinstance(model, nn.Module):
        subject = Subject(model, type(model).__name__, training, device)
        return subject, Entry("", model, parameter_names(model.forward))
    inner = model.func if isinstance(model, functools.partial) else model
    owner = getattr(inner, "__self__", None)
    owner = owner if isinstance(owner, nn.Module) else None
    title = (
        getattr(inner, "__name__", type(inner).__name__) if owner is None else type(owner).__name__
    )
    return Subject(owner, title, training, device), Entry("", model, parameter_names(model))


def example_call(entry: Entry, args: Any, kwargs: Mapping[str, Any] | None) -> Call:
    """Checks the other arguments of `export` and `compile`."""
    if isinstance(args, Tensor):
        args = (args,)
    if not isinstance(args, tuple | list):
        raise TypeError(
            f"args must be a tuple of the model's arguments, not {type(args).__name__}; "
            "pass keyword arguments as kwargs={...}"
        )
    return Call(entry.parameters, args, kwargs or {})
