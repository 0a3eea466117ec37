"""Compiles a recording, and makes an instance of it."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from autochunk._calls.instance import Built, Instance
from autochunk._calls.training import SpareArena, TrainingVariant
from autochunk._calls.variant import Variant, device_of
from autochunk._calls.weights import BorrowedWeights, check_device
from autochunk._dialect import graph as g
from autochunk._dialect.graph import Value
from autochunk._dialect.printer import Storage
from autochunk._native.compiler import Job, build
from autochunk._native.options import Budget, Target
from autochunk._native.progress import Progress
from autochunk._state.sandbox import TRACING_LOCK
from autochunk._state.snapshot import Binding
from autochunk._streaming import experts
from autochunk._streaming.placement import Layout, Placement
from autochunk._streaming.residence import LOCK, Residence
from autochunk._streaming.watcher import Watcher
from autochunk._streaming.weights import StreamedWeights
from autochunk._tracing.script import Recording
from autochunk._tracing.trace import Request, Trace
from autochunk._tracing.tracer import Subject
from autochunk._translation.capture import Capture
from autochunk.errors import MemoryLimitError


class Recorded(NamedTuple):
    """A call, and the operators that it runs."""

    request: Request
    trace: Trace
    recording: Recording
    binding: Binding
    #: The present values of the numbers that vary.
    numbers: Sequence[float]


class _Drift:
    """Finds the constants that differ between graphs that are otherwise the same.

    They come from numbers that vary where a trace cannot follow, as through `math.sqrt`.
    """

    _GRAPHS = 64

    def __init__(self) -> None:
        #: For each graph, the text of each constant so far, or None if it has had several.
        self._texts: dict[Hashable, list[str | None]] = {}

    def find(self, capture: Capture) -> list[Value]:
        constants = [x for x in capture.ops if x.number is not None and not x.shape]
        constants = [x for x in constants if x.dtype.is_floating_point]
        blank = set(constants)
        key = hash(tuple([(x.op, x in blank or x.assembly, x.shape, x.dtype) for x in capture.ops]))
        texts = [x.assembly for x in constants]
        before = self._texts.pop(key, texts)
        self._texts[key] = [a if a == b else None for a, b in zip(before, texts, strict=True)]
        if len(self._texts) > self._GRAPHS:
            del self._texts[next(iter(self._texts))]
        return list(itertools.compress(constants, (x is None for x in self._texts[key])))


class Builder:
    def __init__(
        self, subject: Subject, budget: Budget, residence: Residence, *, may_restride: bool
    ) -> None:
        self.subject = subject
        self.budget = budget
        self.residence = residence
        self.may_restride = may_restride and subject.device is None
        self.spare = SpareArena()
        self.loaded: weakref.WeakValueDictionary[Job, Built] = weakref.WeakValueDictionary()
        self._drift = _Drift()
        #: Tells this model's weights from those of others in the residence.
        self._identity = object()

    def instantiate(
        self,
        recorded: Recorded,
        target: Target,
        placement: Placement | None,
        taken: int,
        progress: Progress,
    ) -> Instance:
        """`target` has the flags to compile under, but not always the device.

        The program is to leave `taken` bytes of the limit to its caller.
        """
        request, trace, recording, binding, _ = recorded
        with TRACING_LOCK:
            capture = Capture(self.subject, request, trace, recording)
            varying = {*capture.scalars, *self._drift.find(capture)}
        held = dict(zip(trace.keys, binding.tensors(), strict=True))
        weights = {key: held[key] for key in capture.weights}
        device, layout = self.subject.device or _device_of(recorded, weights), None
        if placement:
            with LOCK:
                layout = Layout(placement, device, capture, weights, Watcher())
                if placement.follows_strides:
                    on_host = {
                        key: x for key, x in weights.items() if layout.places[key].is_on_host
                    }
                    budget = self.budget.less(taken)
                    layout.in_place = experts.choose(
                        capture, on_host, budget, self.residence, device
                    )
            layout.place_results(trace, recording)
        if not capture.outputs:
            return Instance(trace, recording, capture, {}, device, layout)

        trained = capture.differentiation.sources if capture.differentiation else ()
        trained = [x for x in trained if not (layout and layout.places[x].is_on_host)]
        # Room for new gradients, for those accumulated so far, and for the two moments of Adam.
        reserve = 4 * sum(held[x].nbytes for x in trained if isinstance(x, str))
        host_reserve = layout.host_output_bytes if layout else 0
        job = Job(
            text="",
            target=Target(device) if device.type == "cpu" else target._replace(device=device),
            budget=self.budget.less(taken)._replace(reserve=reserve, host_reserve=host_reserve),
            keep_weight_layout=not self._may_restride(recorded, capture.filters, device),
            has_host=bool(layout) or device.type == "cuda",
        )
        hoisted = {f"number {i}": x for i, x in enumerate(x for x in capture.ops if x in varying)}
        try:
            built = self._build(job, capture, layout, hoisted, progress)
        except MemoryLimitError:
            if not hoisted:
                raise
            hoisted = {}  # A constant can let the compiler recognise a pattern, such as attention.
            built = self._build(job, capture, layout, hoisted, progress)

        instance = Instance(trace, recording, capture, hoisted, device, layout)
        program = built.program
        lender: BorrowedWeights | StreamedWeights
        if layout:
            specs = [x.transposed(layout.order_of(x.name)) for x in program.weights]
            lender = StreamedWeights(
                program,
                specs,
                instance.keys,
                self.residence,
                self._identity,
                hoisted,
                layout.in_place,
            )
        else:
            lender = BorrowedWeights(program, instance.keys, self.subject.owner, recording.aliased)
        parts = program, lender, capture.updates
        variant = Variant(*parts)
        if capture.differentiation:
            variant = TrainingVariant(*parts, capture.differentiation, self.spare)
        if layout:
            variant.inputs = [
                x.transposed(layout.order_of(i)) for i, x in enumerate(program.inputs)
            ]
        variant.merges_twins = trace.merges_twins
        instance.built, instance.variant = built, variant
        return instance

    def _may_restride(self, recorded: Recorded, filters: list[str], device: torch.device) -> bool:
        request, trace, recording, binding, numbers = recorded
        if not (self.may_restride and device.type == "cuda" and filters):
            return self.may_restride
        is_unseen = recording.aliased.isdisjoint(filters)
        return is_unseen and trace.survives_channels_last(filters, request, binding, numbers)

    def _build(
        self,
        job: Job,
        capture: Capture,
        layout: Layout | None,
        hoisted: Mapping[str, Value],
        progress: Progress,
    ) -> Built:
        weights = {x: g.weight(key, (), x.dtype) for key, x in hoisted.items()}
        storage = layout.storage(hoisted) if layout else Storage(weights)
        job = job._replace(text=capture.text(storage=storage))
        if (built := self.loaded.get(job)) is None:
            self.residence.vacate(job.budget)
            built = self.loaded.setdefault(job, Built(job, build(job, progress)))
        return built


def _device_of(recorded: Recorded, weights: Mapping[str, Tensor]) -> torch.device:
    """That of the inputs, or without any that of the weights and results."""
    others = (*weights.values(), *(node.meta["val"] for node in recorded.recording.outputs))
    gpus = (x.device for x in others if x.is_cuda)
    device = device_of(recorded.request.inputs) or next(gpus, torch.device("cpu"))
    for name, weight in weights.items():
        check_device(name, weight, device)
    return device
