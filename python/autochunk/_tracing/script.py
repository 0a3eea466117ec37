"""The calls that a model has made to PyTorch's functions, with its sizes left open.

Playing a script back for other sizes runs none of the model's own code. Each
function sees plain sizes, and decides by them as it would in PyTorch.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, fx

from autochunk._dialect.graph import Location
from autochunk._state.numbers import Position, Tape
from autochunk._state.snapshot import TensorType, same
from autochunk._tracing.inference import contiguous_strides, leaves_of, storage_of
from autochunk._tracing.mutation import without_mutations
from autochunk._tracing.record import Recorder, Role
from autochunk._tracing.scalars import Scalar, call_with_scalars
from autochunk._tracing.selections import with_static_selections
from autochunk.errors import AutoChunkError

#: An input's position, or a weight's key.
Source: TypeAlias = int | str

_DEVICES = ("cpu", "cuda")


class Register(NamedTuple):
    """Refers to one of a script's tensors."""

    number: int


class _Size(tuple[Any, ...]):
    """A `torch.Size`, which cannot hold references."""

    __slots__ = ()


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    cls = type(value)
    if cls is Register or cls is Position or not issubclass(cls, (tuple, list, dict, slice)):
        return function(value)
    if cls is slice:
        return slice(*map_leaves(function, (value.start, value.stop, value.step)))
    if issubclass(cls, dict):
        return {key: map_leaves(function, x) for key, x in value.items()}
    items = [map_leaves(function, x) for x in value]
    if cls is torch.Size or cls is _Size:
        return (torch.Size if all(type(x) is int for x in items) else _Size)(items)
    return items if issubclass(cls, list) else tuple(items)


class Modes(NamedTuple):
    """What a thread sets with `torch.no_grad` and `torch.autocast`."""

    has_gradients: bool
    autocast: tuple[torch.dtype | None, ...]

    @staticmethod
    def current() -> Modes:
        cpu = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        cuda = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None
        return Modes(torch.is_grad_enabled(), (cpu, cuda))

    def apply(self) -> None:
        torch._C._set_grad_enabled(self.has_gradients)
        for device, dtype in zip(_DEVICES, self.autocast, strict=True):
            torch.set_autocast_enabled(device, dtype is not None)
            if dtype is not None:
                torch.set_autocast_dtype(device, dtype)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """With nothing else that the caller has set, which could keep or change a stand-in."""
        before, types = Modes.current(), list(map(torch.get_autocast_dtype, _DEVICES))
        has_cache = torch.is_autocast_cache_enabled()
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.utils._python_dispatch._disable_current_modes())
            if torch._C._autograd._top_saved_tensors_default_hooks(False):
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_itself, _itself))
            stack.callback(torch.set_autocast_cache_enabled, has_cache)
            for device, dtype in zip(_DEVICES, types, strict=True):
                stack.callback(torch.set_autocast_dtype, device, dtype)
            stack.callback(before.apply)
            torch.set_autocast_cache_enabled(False)
            self.apply()
            yield


def _itself(x: Tensor) -> Tensor:
    return x


class Produced(NamedTuple):
    """A tensor that a step gave, and what the model could ask of it without another step."""

    register: int
    rank: int
    dtype: torch.dtype
    device: torch.device

    def fits(self, x: object) -> bool:
        return isinstance(x, Tensor) and (x.ndim, x.dtype, x.device) == self[1:]


class Step(NamedTuple):
    #: None brings in the source `arguments`.
    function: Callable[..., Any] | None
    arguments: Any
    modes: Modes
    location: Location
    #: The length of the tape before this step.
    tape_length: int
    #: For each leaf of the result: a `Produced`, the `Position` of a size, or a constant.
    results: list[Any]


class Alias(NamedTuple):
    """A source, or a view of one, that the model keeps."""

    source: Source
    #: The arguments of `as_strided`, or None for the source itself.
    geometry: tuple[Sequence[int], Sequence[int], int] | None = None
    requires_grad: bool = False


@dataclass
class Recording:
    """A model's operators for one choice of sizes."""

    #: Returns the outputs, a new value for each source that changes, and each source's gradient.
    graph: fx.Graph
    #: The tape's results.
    numbers: list[Any]
    #: The numbers that vary, and that the graph nevertheless holds as constants.
    baked: set[int]
    #: For each tensor that the model keeps in Python's objects, its output or what it aliases.
    kept: list[int | Alias]

    @property
    def outputs(self) -> list[fx.Node]:
        return list(self.graph.output_node().args[0][0])  # type: ignore[arg-type, index]

    @property
    def updates(self) -> list[Source]:
        return list(self.graph.output_node().args[0][1])  # type: ignore[arg-type, index]

    @property
    def aliased(self) -> set[Source]:
        return {x.source for x in self.kept if isinstance(x, Alias) and x.geometry}


@dataclass
class Script:
    tape: Tape
    may_draw: bool
    #: Where the sources appear to be, wherever they are.
    device: torch.device | None = None
    steps: list[Step] = field(default_factory=list)
    #: The registers of the tensors that the model returns, and of those that it keeps.
    returned: list[int] = field(default_factory=list)
    kept: list[int] = field(default_factory=list)
    #: The registers whose storage is written to at some point.
    written: set[int] = field(default_factory=set)

    def play(
        self, sources: Mapping[Source, TensorType], inputs: Sequence[float]
    ) -> Playback | None:
        """None if the model would do something else, or fail, for these sources and numbers."""
        playback = Playback(self, [])
        modes = Modes.current()
        with playback.recorder.entered():
            for step in self.steps:
                if not self.tape.advance(playback.numbers, inputs, step.tape_length):
                    return None
                if step.function is None:
                    playback.add_source(step.arguments, sources[step.arguments])
                    continue
                if step.modes != modes:
                    (modes := step.modes).apply()
                try:
                    results = leaves_of([playback.execute(step)])
                except Exception:  # Tracing again says why, or finds the model's way round it.
                    return None
                if len(results) != len(step.results):
                    return None
                if not all(map(playback.accept, results, step.results)):
                    return None
        is_whole = self.tape.advance(playback.numbers, inputs, len(self.tape.values))
        return playback if is_whole else None


class Playback:
    """One run of a script's steps: the first, as the model makes them, or a later one."""

    def __init__(self, script: Script, numbers: list[Any]) -> None:
        self.recorder = Recorder(may_draw=script.may_draw)
        self.numbers = numbers
        self.tensors: list[Tensor] = []
        self.sources: dict[Source, Tensor] = {}
        self._script = script
        self._placeholders: dict[Source, fx.Node] = {}
        self._baked: set[int] = set()
        self._outputs: list[Tensor] = []
        self._kept: list[int | Alias] = []
        self._gradients: dict[Source, Tensor] = {}

    def add_source(self, source: Source, like: TensorType) -> Tensor:
        like = like._replace(device=self._script.device or like.device)
        x = self.sources[source] = self.recorder.placeholder(like, Role("source", source))
        self._placeholders[source] = self.recorder.node_of(x)
        self.tensors.append(x)
        return x

    def execute(self, step: Step) -> Any:
        varying: list[int] = []

        def resolve(leaf: Any) -> Any:
            if type(leaf) is Register:
                return self.tensors[leaf.number]
            if type(leaf) is not Position:
                return leaf
            if leaf.step in self._script.tape.varying:
                varying.append(leaf.step)
            return self.numbers[leaf.step]

        assert step.function
        self.recorder.location = step.location
        args, kwargs = map_leaves(resolve, step.arguments)
        if varying and (result := self._execute_with_scalars(step, resolve)) is not None:
            return result
        self._baked.update(varying)
        if step.function == Tensor.data.__set__:  # type: ignore[attr-defined]
            return self.recorder.call(self.recorder.assign_data, args, {})
        return self.recorder.call(step.function, args, kwargs)

    def _execute_with_scalars(self, step: Step, resolve: Callable[[Any], Any]) -> Tensor | None:
        is_varying = self._script.tape.varying.__contains__

        def scalar(leaf: Any) -> Any:
            if type(leaf) is not Position or not is_varying(leaf.step):
                return resolve(leaf)

            def as_tensor(dtype: torch.dtype) -> Tensor:
                like = TensorType((), (), dtype.to_real(), torch.device("cpu"), None)
                x = self.recorder.placeholder(like, Role("scalar", leaf.step))
                return x.to(dtype) if dtype.is_complex else x

            return Scalar(self.numbers[leaf.step], as_tensor)

        args, kwargs = step.arguments
        elsewhere: list[Any] = []
        map_leaves(elsewhere.append, (args[:-1], kwargs))
        if not args or any(type(x) is Position and is_varying(x.step) for x in elsewhere):
            return None
        operands = step.function, map_leaves(scalar, args), map_leaves(resolve, kwargs)
        result: Tensor | None = self.recorder.call(call_with_scalars, operands, {})
        return result

    def accept(self, result: Any, traced: Any) -> bool:
        """Takes in a part of a step's result, if the model could not tell it from `traced`."""
        if type(traced) is Position:
            self.numbers.append(result)
            return type(result) is int
        if type(traced) is not Produced:
            return same(result, traced)
        if traced.register == len(self.tensors):
            self.tensors.append(result)
        elif self.tensors[traced.register] is not result:
            # As `contiguous` may, it now gives a copy where it gave its operand. The script cannot
            # tell which of the two is meant later on, but only a write would show the difference.
            if traced.register in self._script.written:
                return False
            self.tensors[traced.register] = result
        return traced.fits(result)

    def is_written(self, source: Source) -> bool:
        x, before = self.sources[source], self._placeholders[source].meta["val"]
        return storage_of(x) in self.recorder.written or storage_of(x) != storage_of(before)

    def end_forward(self) -> None:
        self._outputs = [self.tensors[i] for i in self._script.returned]
        by_storage = {storage_of(x): source for source, x in self.sources.items()}
        for x in map(self.tensors.__getitem__, self._script.kept):
            source = by_storage.get(storage_of(x))
            if source is not None and x.dtype == self.sources[source].dtype and not x.is_conj():
                geometry = x.shape, x.stride(), int(x.storage_offset())
                is_view = x is not self.sources[source]
                self._kept.append(Alias(source, geometry if is_view else None, x.requires_grad))
                continue
            if not any(x is output for output in self._outputs):
                self._outputs.append(x)
            self._kept.append([x is output for output in self._outputs].index(True))

    def differentiate(self) -> None:
        """Records the backward pass, for a gradient of each output that can have one."""
        tracked, tangents = [], []
        with torch._C.DisableTorchFunction():
            for i, x in enumerate(self._outputs):
                if x.requires_grad:
                    strides = contiguous_strides(x.shape)
                    like = TensorType(x.shape, strides, x.dtype, x.device, None)
                    tracked.append(x)
                    tangents.append(self.recorder.placeholder(like, Role("tangent", i)))
        if not tracked:
            return
        Modes(True, (None, None)).apply()
        with torch.autograd.set_multithreading_enabled(False), torch._C._EnablePythonDispatcher():
            # `torch.autograd.backward` would hide a custom backward function from the tracer.
            torch.autograd.Variable._execution_engine.run_backward(
                (*tracked,), (*tangents,), False, False, (), True, accumulate_grad=True
            )
        with torch._C.DisableTorchFunction():
            leaves = {source: x for source, x in self.sources.items() if x.is_leaf}
            self._gradients = {key: x.grad for key, x in leaves.items() if x.grad is not None}

    def finish(self) -> Recording:
        recorder = self.recorder
        with recorder.entered(), torch.no_grad():
            recorder.add_assertions()
        updates = {}
        for source, x in self.sources.items():
            before = self._placeholders[source].meta["val"]
            if (x.shape, x.dtype, x.device) != (before.shape, before.dtype, before.device):
                name = f"input {source}" if isinstance(source, int) else source
                raise AutoChunkError(f"the model changes the shape, type or device of {name}")
            if self.is_written(source):
                updates[source] = x
        returned: Any = self._outputs, updates, self._gradients
        recorder.graph.output(fx.node.map_aggregate(returned, recorder.node_if_tensor))
        graph = without_mutations(with_static_selections(recorder))
        return Recording(graph, self.numbers, self._baked, self._kept)
