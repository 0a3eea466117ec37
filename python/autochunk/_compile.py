"""`autochunk.compile`."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch._guards import active_fake_mode

from autochunk._compiler import Job, build
from autochunk._frontend.capture import capture, example_call, parameter_names
from autochunk._frontend.joint import capture_step
from autochunk._module import CompiledModule, Variant, device_of
from autochunk._options import Budget, MemoryLimit, Target
from autochunk._progress import Progress
from autochunk._saving import Signature
from autochunk._structure import Call
from autochunk._training import SpareArena, TrainingVariant
from autochunk._weights import (
    TRACING_LOCK,
    BorrowedWeights,
    ModelWatch,
    StaleProgramError,
    check_device,
    find_slot,
)
from autochunk.errors import AutoChunkError


def compile(
    model: nn.Module,
    args: Sequence[Any] | Tensor | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    max_memory: MemoryLimit = "auto",
    max_slowdown: float = 2,
    training: bool = False,
) -> CompiledModule:
    """Compiles `model(*args, **kwargs)` for the device of its arguments.

    The result shares the model's weights. It compiles again, once, when it is
    called with other shapes, types or non-tensor arguments. Without `args` or
    `kwargs`, the first compilation too waits for a call.

    Args:
        max_memory: The most memory that one call may use beyond its weights and
            inputs: a size such as "512MiB", an int of bytes, a share of the
            unchunked peak such as "40%", "min", "auto" for 95% of what is free,
            or None for no limit.
        max_slowdown: How much slower than the unchunked model a "min" plan may be.
        training: Whether `backward` can pass through the result. The limit then
            covers both passes, but not the gradients of the weights.

    Raises:
        MemoryLimitError: with the smallest limit that works.
        UnsupportedOpError: with every operator that AutoChunk lacks.
    """
    model = model._original if isinstance(model, TracedModule) else model
    call = example_call(model, () if args is None else args, kwargs)
    compiled = TracedModule(model, Budget.of(max_memory, max_slowdown), for_training=training)
    if args is not None or kwargs is not None:
        with torch.set_grad_enabled(training):
            compiled.prepare(call)
    return compiled


class TracedModule(CompiledModule):
    """Stands in for a model, whose submodules, weights and attributes it shows as its own."""

    def __init__(
        self,
        model: nn.Module,
        budget: Budget,
        *,
        may_restride: bool = True,
        for_training: bool = False,
    ) -> None:
        super().__init__(parameter_names(model))
        shared = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set", "training")
        vars(self).update({name: vars(model)[name] for name in shared}, _original=model)
        self._original: nn.Module
        self._budget = budget
        self._may_restride = may_restride
        self._for_training = for_training
        self._spare = SpareArena()
        with TRACING_LOCK:
            self._watch = ModelWatch(model)

    def prepare(self, call: Call, trace: Trace | None = None) -> None:
        """Does all that `call` needs short of running it."""
        variant = self._variant_for(call, trace)
        with TRACING_LOCK:
            variant.weights.arrange()
        self._report = variant.report

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if (
            not torch.compiler.is_dynamo_compiling() and active_fake_mode()
        ):  # As part of a larger model that is being traced.
            return self._original(*args, **kwargs)
        return super().forward(*args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        self._original.train(mode)
        self.training = mode
        return self

    def __getattr__(self, name: str) -> Any:
        if name == "report":  # Python comes here when the property has failed.
            raise AttributeError("there is no report until the model has been called")
        if name.startswith("__") or "_original" not in vars(self):
            raise AttributeError(name)
        return getattr(self._original, name)

    def __getstate__(self) -> dict[str, Any]:
        """A copy finds its programs in the disk cache."""
        return vars(self) | {"_variants": {}, "_watch": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._watch = ModelWatch(self._original)

    def _get_title(self) -> str:
        return type(self._original).__name__

    def _weights_device(self) -> torch.device:
        return next((x.device for x in self._original.parameters()), torch.device("cpu"))

    def _forget_programs(self) -> None:
        self._variants = {}

    def _follow_model(self) -> None:
        if self._watch.sees_change():
            with TRACING_LOCK:
                watch = ModelWatch(self._original)
                if watch.architecture != self._watch.architecture:
                    self._forget_programs()
                self._watch = watch

    def _current_variants(self) -> list[Variant]:
        self._follow_model()
        variants = super()._current_variants()
        if variants and all(isinstance(v, TrainingVariant) for v in variants):
            raise AutoChunkError(
                "a program for training cannot be saved; save the model's state_dict(), "
                "or first call it after eval() and under torch.no_grad()"
            )
        variants = [v for v in variants if not isinstance(v, TrainingVariant)]
        try:
            for variant in variants:
                variant.weights.check_types()
        except StaleProgramError:
            variants = []
        if not variants:
            raise AutoChunkError("no program exists yet for the model as it now is; call it first")
        return variants

    def _variant_for(self, call: Call, trace: Trace | None = None) -> Variant:
        self._follow_model()
        device = device_of(call.tensors) or self._weights_device()
        target = trace.target if trace else Target.current(device)
        autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
        wanted = self._wanted_gradients(call)
        key: Hashable = (call.key(), target, autocast, wanted)
        variant = self._variants.get(key)
        if variant is None or not wanted:
            self._spare.release()
        if variant is None:
            # Threads that meet one new shape at once each trace it, but the cache builds it once.
            with Progress(self._get_title()) as progress:
                progress.stage("tracing")
                trace = trace or self._trace(call, target, bool(wanted))
                variant = trace.build(self._budget, progress, self._spare)
                variant = self._variants.setdefault(key, variant)
        return variant

    def _wanted_gradients(self, call: Call) -> tuple[bool, ...]:
        """Whether each input and parameter needs a gradient; empty if none does."""
        if not self._for_training or not torch.is_grad_enabled():
            return ()
        wanted = tuple([x.requires_grad for x in (*call.tensors, *self._watch.parameters)])
        return wanted if any(wanted) else ()

    def _trace(self, call: Call, target: Target, differentiates: bool) -> Trace:
        # Dropout and running statistics need the same tracing as gradients.
        is_step = differentiates or (self._for_training and self._watch.is_training())
        with TRACING_LOCK:
            trace = Trace(self._original, call, target, self._may_restride, is_step)
            self._watch = ModelWatch(self._original)  # A first call may install hooks.
        return trace


class Trace:
    """A model's graph for one form of call, from which a program for any limit can be built."""

    def __init__(
        self,
        model: nn.Module,
        call: Call,
        target: Target,
        may_restride: bool = True,
        is_step: bool = False,
    ) -> None:
        self.target = target
        self._model = model
        with TRACING_LOCK:
            parameters = dict(model.named_parameters())
            if all(x.device != target.device for x in parameters.values()):
                for name, parameter in parameters.items():  # Says more than a failed trace would.
                    check_device(name, parameter, target.device)
            graph = (capture_step if is_step else capture)(model, call)
            for name, weight in graph.weights.items():
                check_device(name, weight, target.device)
            if may_restride and target.device.type == "cuda" and graph.filters:
                may_restride = graph.survives_channels_last(graph.filters)
            constants = {key: x.detach().to(target.device) for key, x in graph.constants.items()}
            self._slots = {key: find_slot(model, key) for key in graph.weights}
            self._slots |= {key: (constants, key) for key in constants}
        self._text = graph.text()
        self._keep_layout = not may_restride
        self._signature = Signature(call.structure, graph.result, graph.updates)
        self._differentiation = graph.differentiation
        sources = graph.differentiation.sources if graph.differentiation else ()
        self._gradient_bytes = sum(
            graph.weights[key].nbytes for key in sources if isinstance(key, str)
        )

    def retargeted(self, target: Target) -> Trace:
        """The same graph for other TF32 flags."""
        trace = copy.copy(self)
        trace.target = target
        return trace

    def build(self, budget: Budget, progress: Progress, spare: SpareArena) -> Variant:
        # Room for new gradients, for those accumulated so far, and for the two moments of Adam.
        budget = budget._replace(reserve=4 * self._gradient_bytes)
        job = Job(self._text, self.target, budget, self._keep_layout)
        program, report = build(job, progress)
        weights = BorrowedWeights(program, self._slots, self._model)
        parts = program, report, self._signature, weights
        if self._differentiation:
            return TrainingVariant(*parts, self._differentiation, spare, job=job)
        return Variant(*parts, job=job)
