"""Finds the program for a call: among those loaded, from an earlier trace, or from a new one."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._guards import active_fake_mode

from autochunk._calls.builder import Builder, Recorded
from autochunk._calls.instance import Built, Instance, Numbers
from autochunk._calls.saving import SavedProgram, Signature, save_programs
from autochunk._calls.variant import Variant, device_of
from autochunk._calls.weights import check_device
from autochunk._native import sides
from autochunk._native.compiler import write_page
from autochunk._native.options import Budget, Target
from autochunk._native.progress import Progress
from autochunk._state.numbers import Changes
from autochunk._state.sandbox import TRACING_LOCK
from autochunk._state.snapshot import Binding
from autochunk._state.structure import Call
from autochunk._streaming.placement import Placement
from autochunk._streaming.residence import Residence
from autochunk._tracing.trace import OffloadingError, Request, Trace, trace
from autochunk._tracing.tracer import Subject, check_inputs
from autochunk.errors import AutoChunkError, MemoryLimitError, UnsupportedOpError, internal_errors
from autochunk.report import Report

#: How many programs stay loaded. The disk cache has the others.
_LOADED = 32
#: How many traces are tried for new sizes. Each may run most of its script before it gives up.
_REPLAYED = 4
#: How many forms of call `save` remembers.
_REMEMBERED = 1024

_ANY_GPU = torch.device("cuda")


class Entry(NamedTuple):
    """A way into a model."""

    #: The name of a method, or "" for a call of the model itself.
    method: str
    function: Any
    #: Those that can be passed by position.
    parameters: tuple[str, ...]
    #: Set for a step of a loop in Python: the bytes of the limit that the loop holds meanwhile.
    held: int | None = None
    #: Whether that loop runs it again and again, so that it may not be tied to tensors' values.
    repeats: bool = False


class _Key(NamedTuple):
    method: str
    request: Request
    target: Target
    #: Set if the model is compiled for a device that has a host.
    placement: Placement | None
    held: int | None
    repeats: bool


class _Example(NamedTuple):
    """A form of call that `save` is to write."""

    key: _Key
    values: Sequence[object]
    trace: weakref.ref[Trace]

    def is_current(self) -> bool:
        """Whether the model is known to be as it was for this call."""
        traced = self.trace()
        return traced is not None and traced.snapshot.bind(self.values) is not None


class Match(NamedTuple):
    """A program that serves a call, and what it needs of Python's present state."""

    instance: Instance
    binding: Binding
    numbers: Numbers

    def run(self, call: Call) -> Any:
        return self.instance.run(call, self.binding, self.numbers)


def is_traced_now() -> bool:
    """Whether a call is part of a larger model that is being traced, by whichever tracer."""
    return torch._C._len_torch_dispatch_stack() > 0 and active_fake_mode() is not None


class Programs:
    """All that has been compiled for one model or function."""

    def __init__(
        self,
        subject: Subject,
        budget: Budget,
        residence: Residence | None = None,
        *,
        may_restride: bool = True,
    ) -> None:
        self.subject = subject
        self.builder = Builder(subject, budget, residence or Residence(), may_restride=may_restride)
        self._latest: Built | None = None
        #: The programs of which these are a part.
        self._whole: Callable[[], Programs | None] = lambda: None
        #: The lists have the most recently used first, and are replaced and never changed.
        self._instances: dict[_Key, list[Instance]] = {}
        self._traces: list[tuple[Hashable, Trace]] = []
        self._bindings: dict[Trace, Binding] = {}
        self._examples: dict[Hashable, _Example] = {}
        self._changes = Changes()
        self._clock = itertools.count()
        self._lock = threading.Lock()

    def __getstate__(self) -> tuple[Subject, Budget, Residence, bool]:
        """A copy finds its programs in the disk cache."""
        builder = self.builder
        return self.subject, builder.budget, builder.residence, builder.may_restride

    def __setstate__(self, state: tuple[Subject, Budget, Residence, bool]) -> None:
        Programs.__init__(self, *state[:-1], may_restride=state[-1])

    @property
    def report(self) -> Report:
        if self._latest is None:
            raise AttributeError("there is no report until the model has been called")
        return self._latest.program.report

    def part(self, subject: Subject | None = None, budget: Budget | None = None) -> Programs:
        """Other programs, which take turns with these on the device and share their `report`."""
        builder = self.builder
        part = Programs(subject or self.subject, budget or builder.budget, builder.residence)
        part._whole = weakref.ref(self)
        return part

    def _note_latest(self, built: Built) -> None:
        self._latest = built
        if whole := self._whole():
            whole._note_latest(built)

    def release(self) -> None:
        self.builder.spare.release()
        self.builder.residence.release()

    def run(self, entry: Entry, call: Call) -> Any:
        return self.find(entry, call).run(call)

    def prepare(self, entry: Entry, call: Call) -> None:
        """Does all that `call` needs short of running it."""
        instance, binding, numbers = self.find(entry, call)
        if instance.variant:
            instance.variant.weights.arrange(instance.held(binding, numbers))

    def has(self, entry: Entry, call: Call) -> bool:
        """Whether a program for `call` is loaded."""
        values = entry.function, *call.holes
        return self._match(self._key(entry, call), values, call.tensors) is not None

    def _key(self, entry: Entry, call: Call) -> _Key:
        device = self.subject.device
        try:
            request = Request.of(entry.parameters, call, training=self.subject.training)
            placement = Placement.of(call.tensors) if device and sides.has_host(device) else None
        except RuntimeError:  # Only a dense tensor has strides.
            check_inputs(entry.parameters, call)
            raise
        if self.subject.outputs and entry.method in ("", "forward"):
            request = request._replace(outputs=self.subject.outputs)
        target = Target.current(device or device_of(request.inputs) or _ANY_GPU)
        return _Key(entry.method, request, target, placement, entry.held, entry.repeats)

    def find(self, entry: Entry, call: Call) -> Match:
        key, values = self._key(entry, call), (entry.function, *call.holes)
        if (match := self._match(key, values, call.tensors)) is None:
            check_inputs(entry.parameters, call, self.subject.device)
            self.builder.spare.release()
            match = self._add(key, values, call.tensors)
        elif not key.request.modes.has_gradients:
            self.builder.spare.release()
        match.instance.last_use = next(self._clock)
        if built := match.instance.built:
            self._note_latest(built)
            self.builder.residence.admit_to_host(built.program)
        return match

    def _match(
        self, key: _Key, values: Sequence[object], inputs: Sequence[Tensor] = ()
    ) -> Match | None:
        instances = self._instances.get(key, [])
        for instance in instances:
            binding = self._bind(instance.trace, values)
            if not (binding and instance.fits(binding) and instance.trace.serves(inputs)):
                continue
            if numbers := instance.numbers_for(binding.numbers(values)):
                if instance is not instances[0]:
                    with self._lock:
                        self._put_first(key, instance)
                return Match(instance, binding, numbers)
        return None

    def _put_first(self, key: _Key, instance: Instance) -> None:
        others = (x for x in self._instances.get(key, ()) if x is not instance)
        self._instances[key] = [instance, *others]

    def _bind(self, trace: Trace, values: Sequence[object]) -> Binding | None:
        binding = self._bindings.get(trace)
        if binding and binding.holds(values):
            return binding
        if not trace.snapshot.admits(values):
            return None
        with TRACING_LOCK:  # Another thread's trace may have changed a global for the moment.
            if binding:  # The others too may hold on to what the model has let go.
                self._bindings = {}
            if binding := trace.snapshot.bind(values):
                self._bindings[trace] = binding
        return binding

    def _add(self, key: _Key, values: Sequence[object], inputs: Sequence[Tensor] = ()) -> Match:
        """A program that is tied to the values of tensors is the last resort."""
        try:
            return self._compile(key, values, None)
        except UnsupportedOpError:
            if key.repeats:  # Each step of a loop would be traced anew.
                raise
        return self._compile(key, values, inputs)

    def _compile(
        self, key: _Key, values: Sequence[object], inputs: Sequence[Tensor] | None
    ) -> Match:
        """Threads that meet one new shape at once each come here, but the cache builds it once."""
        with Progress(self.subject.title) as progress:
            progress.stage("tracing")
            recorded = self._record(key, values, inputs)
            with internal_errors():
                instance = self.builder.instantiate(
                    recorded, key.target, key.placement, key.held or 0, progress
                )
        numbers = instance.numbers_for(tuple(recorded.numbers))
        assert numbers
        instance.last_use = next(self._clock)
        with self._lock:
            if not instance.trace.is_unrepeatable:
                self._put_first(key, instance)
            self._drop_oldest()
            constants = (x if type(x) in (int, float) else id(x) for x in values[1:])
            if key.held is None and (key.placement is None or key.placement.follows_strides):
                example = _Example(key, values, weakref.ref(instance.trace))
                self._examples[key, repr(list(constants))] = example
            if len(self._examples) > _REMEMBERED:
                del self._examples[next(iter(self._examples))]
        return Match(instance, recorded.binding, numbers)

    def _drop_oldest(self) -> None:
        pairs = [(key, x) for key, instances in self._instances.items() for x in instances]
        if len(pairs) > _LOADED:
            key, oldest = min(pairs, key=lambda pair: pair[1].last_use)
            self._instances[key] = [x for x in self._instances[key] if x is not oldest]
            if not self._instances[key]:
                del self._instances[key]
        traces = {*(x.trace for _, x in pairs), *(trace for _, trace in self._traces)}
        self._bindings = {trace: x for trace, x in list(self._bindings.items()) if trace in traces}

    def _record(
        self, key: _Key, values: Sequence[object], inputs: Sequence[Tensor] | None
    ) -> Recorded:
        form = key.method, key.request.without_sizes()
        with TRACING_LOCK:
            recorded = self._replay(form, key.request, values) if inputs is None else None
            recorded = recorded or self._trace(key.request, values, inputs)
            if not recorded.trace.is_unrepeatable:
                others = (x for x in self._traces if x[1] is not recorded.trace)
                self._traces = [(form, recorded.trace), *others][:_LOADED]
        return recorded

    def _replay(
        self, form: Hashable, request: Request, values: Sequence[object]
    ) -> Recorded | None:
        known = (x for other, x in self._traces if other == form and x.is_replayable)
        bound = ((x, binding) for x in known if (binding := self._bind(x, values)))
        for earlier, binding in itertools.islice(bound, _REPLAYED):
            numbers = binding.numbers(values)
            with internal_errors():
                if recording := earlier.replay(request, binding, numbers):
                    return Recorded(request, earlier, recording, binding, numbers)
        return None

    def _trace(
        self, request: Request, values: Sequence[object], inputs: Sequence[Tensor] | None
    ) -> Recorded:
        owner = self.subject.owner
        device = None if self.subject.device else device_of(request.inputs)
        if self.subject.is_component:  # A pipeline passes scales that change from step to step.
            for name, x in zip(request.names("hole"), values[1:], strict=True):
                if type(x) is float:
                    self._changes.expect(name)
        try:
            new, recording, binding = trace(self.subject, request, values, self._changes, inputs)
        except RuntimeError as error:
            # A weight on another device says more than the failed trace does.
            if owner is not None and device and not isinstance(error, OffloadingError):
                for name, parameter in owner.named_parameters():
                    check_device(name, parameter, device)
            raise
        self._bindings[new] = binding
        return Recorded(request, new, recording, binding, binding.numbers(values))

    def save(self, path: Path) -> None:
        """Writes a program for each form of call so far, for the model as it now is."""
        examples = [x for x in self._examples.values() if not x.key.request.modes.has_gradients]
        programs, failure = [], None
        for example in sorted(examples, key=lambda x: bool(x.key.method)):
            key, values, _ = example
            try:
                match = self._match(key, values) or self._add(key, values)
                if key.placement and not match.instance.is_plain:
                    key = key._replace(placement=key.placement.for_a_file())
                    match = self._match(key, values) or self._add(key, values)
            except RuntimeError as error:
                if isinstance(error, MemoryLimitError) or example.is_current():
                    raise
                failure = error  # The model has changed, perhaps to another type.
                continue
            if type(match.instance.variant) is Variant:
                programs.append(_as_saved(key, values, match))
        if programs:
            with TRACING_LOCK:
                save_programs(path, programs)
        elif self._examples and not failure:
            raise AutoChunkError(
                "a program for training cannot be saved; save the model's state_dict(), "
                "or first call it after eval() and under torch.no_grad()"
            )
        else:
            raise AutoChunkError(
                "no program exists yet for the model as it now is; call it first"
            ) from failure

    def save_report(self, path: Path) -> None:
        if self._latest is None:
            raise AutoChunkError(
                "a report needs a model from autochunk.compile that has been given its inputs"
            )
        write_page(self._latest.job, self.report, self.subject.title, path)


def _as_saved(key: _Key, values: Sequence[object], match: Match) -> SavedProgram:
    instance, binding, numbers = match
    assert instance.variant
    instance.trace.check_can_stand_alone()
    signature = Signature(
        "" if key.method == "forward" else key.method,
        key.request.parameters,
        key.request.modes.autocast[instance.device.type == "cuda"],
        key.request.structure.with_constants(iter(values[1:])),
        instance.trace.effects.result_with(numbers.values),
        instance.variant.updates,
    )
    held = dict(zip(instance.keys, instance.held(binding, numbers), strict=True))
    return SavedProgram(instance.variant.program, signature, {x: held[x] for x in instance.used})
