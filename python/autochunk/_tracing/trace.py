"""Traces a call once, for every size and state with which the model would do the same."""

from __future__ import annotations

import contextlib
import functools
import gc
import logging
import sys
import traceback
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._functorch import config as functorch_config

from autochunk._state.code import compares_identities, compares_number_types
from autochunk._state.numbers import Changes
from autochunk._state.reads import Reads
from autochunk._state.sandbox import TRACING_LOCK, Sandbox
from autochunk._state.snapshot import Binding, Node, TensorType
from autochunk._state.structure import Call, Structure, argument_names, keep_only
from autochunk._state.writes import Write, find_writes, holds, is_stand_in, is_tensor, undo
from autochunk._tracing.effects import Effects, argument_holders
from autochunk._tracing.inference import DATA_DEPENDENT
from autochunk._tracing.overrides import above_autograd
from autochunk._tracing.record import Recorder
from autochunk._tracing.script import Modes, Recording, Source
from autochunk._tracing.substitutes import GeneratesError, substitute_for
from autochunk._tracing.tracer import Subject, Tracer
from autochunk.errors import AutoChunkError, UnsupportedOp, UnsupportedOpError, internal_errors


class OffloadingError(AutoChunkError):
    """Another library's hooks move the model's weights as it runs."""


class Request(NamedTuple):
    """All that a call's graph depends on, but for Python's state and the call's holes."""

    parameters: tuple[str, ...]
    positional: int
    structure: Structure
    inputs: tuple[TensorType, ...]
    #: For each input, the first that is the same object.
    twins: tuple[int, ...]
    #: The names of the attributes that Python has given to inputs.
    extras: tuple[str, ...]
    modes: Modes
    default_dtype: torch.dtype
    default_device: torch.device | None
    #: The only fields of the result that are wanted.
    outputs: tuple[str | int, ...] | None = None

    @staticmethod
    def of(parameters: tuple[str, ...], call: Call, *, training: bool) -> Request:
        has_gradients, autocast = Modes.current()
        has_gradients &= training
        inputs = tuple([TensorType.of(x, with_gradients=has_gradients) for x in call.tensors])
        first: dict[int, int] = {}
        twins = tuple([first.setdefault(id(x), i) for i, x in enumerate(call.tensors)])
        extras = tuple([name for x in call.tensors for name in vars(x)])
        device = torch.get_default_device() if torch._C._len_torch_function_stack() else None
        modes = Modes(has_gradients, autocast)
        return Request(
            parameters,
            call.positional,
            call.structure,
            inputs,
            twins,
            extras,
            modes,
            torch.get_default_dtype(),
            device,
        )

    def without_sizes(self) -> Hashable:
        return self._replace(inputs=tuple([(len(x.shape), *x[2:]) for x in self.inputs]))  # type: ignore[misc]

    def names(self, *kinds: str) -> list[str]:
        return argument_names(self.structure, self.parameters, *kinds)


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Tracing makes many objects that all stay alive; scanning them costs a third of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _held_on(device: torch.device) -> Iterator[None]:
    """The model's plain tensors, which `to` would leave behind, may meet those of the CPU."""
    before = torch._C._only_lift_cpu_tensors()
    torch._C._set_only_lift_cpu_tensors(True)  # Or `torch.tensor` would use the device.
    try:
        with functorch_config.patch(fake_tensor_prefer_device_type=device.type):
            yield
    finally:
        torch._C._set_only_lift_cpu_tensors(before)


@contextlib.contextmanager
def _on_stand_ins(modes: Modes, device: torch.device | None) -> Iterator[None]:
    logger = logging.getLogger(
        "torch._subclasses.fake_tensor"
    )  # It logs each error that it raises.
    held = _held_on(device) if device else contextlib.nullcontext()
    with TRACING_LOCK, without_collection(), above_autograd(), modes.entered(), held:
        was_disabled, logger.disabled = logger.disabled, True
        try:
            yield
        finally:
            logger.disabled = was_disabled


class _Attempt(NamedTuple):
    """What a trace assumes until it learns better."""

    #: Whether sizes, and numbers that vary, have stand-ins.
    is_open: bool = True
    #: Whether a tensor that is passed twice is one input.
    merges_twins: bool = False
    #: The ids of the objects that are not copied.
    shared: frozenset[int] = frozenset()


class _RetryError(Exception):
    def __init__(self, attempt: _Attempt) -> None:
        self.attempt = attempt


def trace(
    subject: Subject,
    request: Request,
    values: Sequence[object],
    changes: Changes | None,
    inputs: Sequence[Tensor] | None = None,
) -> tuple[Trace, Recording, Binding]:
    """`values` has the function to call, and then the holes of the call.

    Without `changes`, the trace is for this one call: each input stays apart, and its graph
    gives only what the model returns. With `inputs`, which may be empty, the model can have the
    values that are `known`, and the trace serves only these sizes.
    """
    attempt = _Attempt(is_open=changes is not None and inputs is None)
    while True:
        try:
            with _on_stand_ins(request.modes, subject.device):
                run = _Run(subject, request, changes, attempt)
                if inputs is not None:
                    run.tracer.work_out_values(inputs)
                effects = run.call(values)
                with internal_errors():
                    return run.finish(effects, values)
        except _RetryError as retry:
            attempt = retry.attempt
        except (UnsupportedOpError, GeneratesError):
            raise
        except Exception:
            if not attempt.is_open:
                raise
            attempt = attempt._replace(is_open=False)  # Some code wants a real `int`.


class _Run:
    """One attempt to trace."""

    def __init__(
        self, subject: Subject, request: Request, changes: Changes | None, attempt: _Attempt
    ) -> None:
        self._request = request
        self._attempt = attempt
        self._is_kept = changes is not None
        self.reads = Reads(changes if attempt.is_open else None, attempt.shared)
        self._sandbox = Sandbox(self.reads, substitute_for)
        self.tracer = Tracer(self.reads, subject, is_open=attempt.is_open)

    def call(self, values: Sequence[object]) -> Effects:
        request, reads, tracer = self._request, self.reads, self.tracer
        function, *holes = reads.observe_roots(values, ["", *request.names("hole")])
        inputs = [tracer.add_source(i, x) for i, x in enumerate(request.inputs)]
        if self._attempt.merges_twins:
            inputs = [inputs[i] for i in request.twins]
        containers: list[Any] = []
        args, kwargs = request.structure.fill(iter(inputs), iter(holes), containers)
        named = zip(
            request.parameters[request.positional :], args[request.positional :], strict=False
        )
        args, kwargs = args[: request.positional], dict(named) | kwargs
        arguments = argument_holders(containers, request.names("sequence", "mapping", "object"))
        reads.holders += arguments
        for container in containers:
            reads.observe_class(type(container))
        try:
            with self._explained():
                with tracer.entered(sys._getframe()), self._sandbox.entered():
                    result = function(*args, **kwargs)
                if request.outputs:
                    result = keep_only(result, request.outputs)
                writes = find_writes(reads, self._sandbox.scratch)
                self._check_assumptions(writes)
                changes = [x for x in writes if not tracer.restores(x)]
                effects = Effects(result, changes, reads, containers, arguments)
                tracer.script.returned = list(map(tracer.register_of, effects.returned))
                if self._is_kept:
                    tracer.script.kept = list(map(tracer.register_of, effects.kept))
                effects.returned = effects.kept = []
                self.is_replayable = tracer.is_replayable
                tracer.playback.end_forward()
                if request.modes.has_gradients:
                    self._differentiate(writes)
        finally:
            for write in find_writes(reads, self._sandbox.scratch):
                if write.holder.is_shared:
                    undo(write)
            leaks = self._clear_leaks()
        if leaks:
            raise AutoChunkError(
                f"the model keeps a tensor in {leaks[0]}, where it cannot be followed"
            )
        return effects

    def _differentiate(self, writes: Sequence[Write]) -> None:
        recorder = self.tracer.playback.recorder
        if self.is_replayable:  # It then has no hook, and no autograd function of its own.
            with recorder.entered():
                self.tracer.playback.differentiate()
            return
        count, names = len(recorder.graph.nodes), set(self.reads.names)
        with self.tracer.entered(sys._getframe()), self._sandbox.entered():
            self.tracer.playback.differentiate()
        before = {(x.holder, x.key): _ids(x.value) for x in writes}
        for write in find_writes(self.reads, self._sandbox.scratch):
            if before.get((write.holder, write.key)) != _ids(write.value):
                raise AutoChunkError(
                    f"the model's backward pass changes {write.path}, as a compiled one cannot"
                )
        tags = (getattr(node.target, "tags", ()) for node in list(recorder.graph.nodes)[count:])
        if "set_rng_state" in self.reads.names - names and any(
            torch.Tag.nondeterministic_seeded in x for x in tags
        ):
            raise AutoChunkError(
                "the model's backward pass draws its random numbers again; use "
                "torch.utils.checkpoint, or no checkpoints, as the plan recomputes what it must"
            )

    def _check_assumptions(self, writes: Sequence[Write]) -> None:
        reads, attempt = self.reads, self._attempt
        if lost := sorted(x for x in reads.names.intersection(self._request.extras) if x[0] != "_"):
            raise AutoChunkError(f"the model reads {lost[0]} from an input tensor; pass it apart")
        changed = {*(write.holder.node for write in writes), *reads.snapshot.numbers}
        if any(
            not changed.isdisjoint(node.walk())
            for node in reads.conflicts
            if node in reads.originals and not issubclass(node.cls, Tensor)
        ):
            shared = {id(reads.originals[x]) for x in reads.conflicts if x in reads.originals}
            if not shared <= attempt.shared:
                raise _RetryError(attempt._replace(shared=attempt.shared | shared))
        if attempt.is_open and any(map(compares_number_types, reads.codes.values())):
            raise _RetryError(attempt._replace(is_open=False))
        has_twins = len(set(self._request.twins)) < len(self._request.twins)
        if self._is_kept and has_twins and not attempt.merges_twins:
            playback = self.tracer.playback
            is_written = any(playback.is_written(i) for i in range(len(self._request.twins)))
            if is_written or any(map(compares_identities, reads.codes.values())):
                raise _RetryError(attempt._replace(merges_twins=True))

    def _clear_leaks(self) -> list[str]:
        """Empties the caches that hold stand-ins, and returns the other places that do."""
        mode, leaks = self.tracer.playback.recorder.inference.mode, []

        def is_ours(x: Any) -> bool:
            return is_tensor(x) and x.fake_mode is mode

        for value, path in self.reads.opaque.values():
            if type(value) is functools._lru_cache_wrapper:
                if holds(value, is_stand_in):
                    value.cache_clear()
            elif not callable(value) and holds(value, is_ours, depth=4):
                leaks.append(path)
        return leaks + self._sandbox.restore_bypassed()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Says where tracing has stopped, unless the error is one that the original raises too."""
        try:
            yield
        except _RetryError:
            raise
        except Exception as error:
            stack = list(traceback.walk_tb(error.__traceback__))
            where = self.tracer.locate(reversed(stack))
            files = (code.co_filename for code in self.reads.codes.values())
            if any(x.endswith(("accelerate/hooks.py", "group_offloading.py")) for x in files):
                raise OffloadingError(
                    "the model has offloading hooks of accelerate or diffusers, which move its "
                    f"weights as it runs; remove them. Tracing stopped in {where.module}: {error}"
                ) from error
            # A kernel that is given such a size raises a plain error.
            if isinstance(error, DATA_DEPENDENT) or "only concrete integers" in str(error):
                name = str(getattr(error, "func", "control flow"))
                reason = "it depends on a tensor's values, and tracing cannot go on past it"
                op = UnsupportedOp(name, where.module, where.file, where.line, reason)
                raise UnsupportedOpError([op]) from error
            if "leaf Variable that requires grad" in str(error):
                raise AutoChunkError(
                    f"{where.module} changes in place an input or a weight that requires a gradient"
                ) from error
            if isinstance(error, RecursionError):
                raise AutoChunkError(
                    f"{where.module}, or its state, is nested too deeply"
                ) from error
            is_pytorchs = any(frame.f_code is Recorder.call.__code__ for frame, _ in stack)
            if not is_pytorchs or isinstance(
                error, AutoChunkError | IndexError | TypeError | ValueError
            ):
                raise
            raise AutoChunkError(
                f"cannot trace {where.module} ({where.file}:{where.line}): {error}"
            ) from error

    def finish(
        self, effects: Effects, values: Sequence[object]
    ) -> tuple[Trace, Recording, Binding]:
        self.tracer.finish()
        recording = self.tracer.playback.finish()
        trace = Trace(self, effects, recording, self._attempt.merges_twins)
        return trace, recording, Binding(trace.snapshot, values, must_fit=False)


def _ids(value: object) -> object:
    return list(map(id, value)) if type(value) is list else id(value)


class Trace:
    """What a call does, for any state that its snapshot describes."""

    def __init__(self, run: _Run, effects: Effects, first: Recording, merges_twins: bool) -> None:
        self.effects = effects
        self.merges_twins = merges_twins
        #: Whether it serves only the call that it was made for.
        self.is_unrepeatable = run.reads.is_unrepeatable()
        self.snapshot = run.reads.finish()
        self.script = run.tracer.script
        self.is_replayable = run.is_replayable
        self._read_inputs = run.tracer.read_inputs
        order = {id(run.reads.nodes.get(x)): i for i, x in enumerate(run.tracer.names)}
        weights = sorted(run.tracer.weights.items(), key=lambda x: order.get(id(x[1]), len(order)))
        #: The key of each of the snapshot's tensors.
        self.keys = [key for key, _ in weights]
        self._nodes: dict[Source, Node] = dict(weights)
        self.snapshot.tensors = list(self._nodes.values())
        for node in self._with_strides(first):
            node.needs_strides = True

    def serves(self, inputs: Sequence[Tensor]) -> bool:
        """Whether those of the inputs that the model has read in Python are as they were."""
        return all(
            i < len(inputs) and torch.equal(inputs[i].cpu(), x)
            for i, x in self._read_inputs.items()
        )

    def check_can_stand_alone(self) -> None:
        """Refuses what only holds with Python's help, and so cannot be saved or exported."""
        self.effects.check_can_stand_alone()
        if self.is_unrepeatable:
            raise AutoChunkError(
                "the model draws a number, steps an iterator or changes an array in Python, "
                "which only autochunk.compile's own result can repeat"
            )
        if self.merges_twins:
            raise AutoChunkError(
                "the model was given one tensor twice, and its result depends on that"
            )

    def _with_strides(self, recording: Recording) -> list[Node]:
        """The weights for which it matters whether a view, or `contiguous`, gives their memory."""
        return [
            self._nodes[x] for x in (*recording.updates, *recording.aliased) if x in self._nodes
        ]

    def _sources(self, request: Request, binding: Binding) -> dict[Source, TensorType]:
        describe = functools.partial(TensorType.of, with_gradients=request.modes.has_gradients)
        weights = zip(self.keys, map(describe, binding.tensors()), strict=True)
        return dict((*enumerate(request.inputs), *weights))

    def replay(
        self, request: Request, binding: Binding, numbers: Sequence[float]
    ) -> Recording | None:
        """The graph for other sizes and numbers, unless the model would branch another way."""
        if not self.is_replayable:
            return None
        with _on_stand_ins(request.modes, self.script.device):
            playback = self.script.play(self._sources(request, binding), numbers)
            if playback is None:
                return None
            playback.end_forward()
            if request.modes.has_gradients:
                with playback.recorder.entered():
                    playback.differentiate()
            recording = playback.finish()
        return recording if all(x.needs_strides for x in self._with_strides(recording)) else None

    def survives_channels_last(
        self, filters: Collection[str], request: Request, binding: Binding, numbers: Sequence[float]
    ) -> bool:
        """Whether the original would still run with `filters` restrided.

        Its convolutions then give channels-last results, on which `view` can fail.
        """
        if not any(step.function in (Tensor.view, Tensor.view_as) for step in self.script.steps):
            return True
        sources = self._sources(request, binding)
        wanted = {key: _channels_last(sources[key]) for key in filters}
        if all(sources[key] == like for key, like in wanted.items()):
            return True
        with _on_stand_ins(request.modes, self.script.device):
            return self.is_replayable and self.script.play(sources | wanted, numbers) is not None


def _channels_last(like: TensorType) -> TensorType:
    order = (0, *range(2, len(like.shape)), 1)
    return like._replace(strides=torch.empty_permuted(like.shape, order, device="meta").stride())
