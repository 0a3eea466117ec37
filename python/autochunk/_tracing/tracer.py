"""Writes a script while a model runs, and stands between the model and its real tensors."""

from __future__ import annotations

import contextlib
import itertools
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, _refs, nn
from torch._subclasses import FakeTensor
from torch._subclasses.fake_tensor import is_fake
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from autochunk._dialect.graph import Location, is_exact
from autochunk._state.code import unobserved
from autochunk._state.numbers import Number, Position
from autochunk._state.reads import Reads
from autochunk._state.sandbox import in_this_thread
from autochunk._state.snapshot import Node, TensorType, elements_of, is_wrapper
from autochunk._state.structure import Call
from autochunk._state.writes import Write
from autochunk._tracing.assertions import find_assertion, require
from autochunk._tracing.exporting import as_if_exporting
from autochunk._tracing.functions import intercept_functions
from autochunk._tracing.inference import leaves_of, storage_of
from autochunk._tracing.known import Known, UnknownError
from autochunk._tracing.locations import locate
from autochunk._tracing.script import (
    Modes,
    Playback,
    Produced,
    Register,
    Script,
    Source,
    Step,
    map_leaves,
)
from autochunk.errors import AutoChunkError

_CONSTANTS = (
    *(type(None), type(...), type(NotImplemented), bool, int, float, complex, str),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_DEVICE_QUERIES = {getattr(Tensor, x).__get__ for x in ("device", "is_cuda", "is_cpu")}
#: What `Produced` already vouches for.
_TYPE_QUERIES = {
    *_DEVICE_QUERIES,
    *(getattr(Tensor, x).__get__ for x in ("dtype", "ndim", "is_nested")),
    *(Tensor.dim, Tensor.is_floating_point, Tensor.is_complex),
    *(torch.is_floating_point, torch.is_complex),
}
_SIZE_QUERIES = {Tensor.shape.__get__, Tensor.size, Tensor.numel, torch.numel, Tensor.stride}  # type: ignore[attr-defined]
_VALUE_QUERIES = {
    *(Tensor.item, Tensor.tolist),
    *(Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__),
}
_SETTINGS = {torch._C._set_grad_enabled, torch._C._set_multithreading_enabled}
#: What recomputes under `use_reentrant=False`. Later PyTorch has two such generators.
_CHECKPOINTERS = [x for x in vars(checkpoint) if x.startswith("_checkpoint_without_reentrant_gen")]
#: The most elements of a weight that Python may read. Each call compares them.
_READABLE_ELEMENTS = 256

_active = threading.local()


def is_tracing() -> bool:
    """Whether this thread is running a model on stand-ins."""
    return getattr(_active, "is_set", False)


def _is_real(x: Tensor) -> bool:
    return not isinstance(x, FakeTensor) and not torch._C._functorch.is_functorch_wrapped_tensor(x)


def _lists_tensors(args: Sequence[Any]) -> bool:
    lists = (x for x in args if isinstance(x, list | tuple))
    return any(isinstance(x, Tensor) for x in leaves_of(lists))


def _swap_data(a: Tensor, b: Tensor) -> None:
    a.data, b.data = b.detach(), a.detach()


class Subject(NamedTuple):
    """What is being compiled."""

    #: The module whose names its weights and ops take.
    owner: nn.Module | None
    title: str
    #: Whether it may draw random numbers, and have gradients.
    training: bool
    #: Where it runs, if not where its inputs are. It is traced as if all its tensors were there.
    device: torch.device | None = None
    #: The only fields of its result that a call of it returns.
    outputs: tuple[str | int, ...] | None = None
    #: Whether it is a part of a pipeline.
    is_component: bool = False


class Tracer(TorchFunctionMode):
    def __init__(self, reads: Reads, subject: Subject, *, is_open: bool) -> None:
        """`is_open` leaves the sizes open, so that the script can serve others."""
        super().__init__()
        owner, title, training, device, *_ = subject
        self.script = Script(reads.tape, may_draw=training, device=device)
        self.playback = Playback(self.script, reads.tape.values)
        #: The node of each weight, by its key.
        self.weights: dict[str, Node] = {}
        #: The inputs whose values the trace has used, by position.
        self.read_inputs: dict[int, Tensor] = {}
        self._reads = reads
        self._title = title
        self._is_open = self._is_whole = is_open
        self._with_gradients = torch.is_grad_enabled()
        self._default_dtype = torch.get_default_dtype()
        self._registers: dict[int, int] = {}
        self._stand_ins: dict[int, Tensor] = {}
        self._reals: dict[int, Tensor] = {}
        self._entry = 0
        members = (
            (owner.named_modules(), owner.named_parameters(), owner.named_buffers())
            if owner
            else ()
        )
        #: By id, in PyTorch's order.
        self.names = {id(x): name for name, x in itertools.chain(*members)}

    @property
    def is_replayable(self) -> bool:
        return self._is_whole and not self.playback.recorder.has_strays

    @contextlib.contextmanager
    def entered(self, entry: FrameType) -> Iterator[None]:
        """`entry` is the frame that calls the model."""
        self._entry = id(entry)
        with contextlib.ExitStack() as stack:
            stack.enter_context(as_if_exporting(is_tracing))
            stack.enter_context(intercept_functions(self._apply, self._note_function))
            for name in _CHECKPOINTERS:
                stack.enter_context(in_this_thread(checkpoint, name, lambda *_, **__: iter([None])))
            # `Module.to` swaps stand-ins, which no mode would see.
            stack.enter_context(in_this_thread(torch.utils, "swap_tensors", _swap_data))
            stack.enter_context(mock.patch.object(_active, "is_set", True, create=True))
            # With those flags, this makes `torch.compile` step aside.
            stack.enter_context(torch._guards.tracing(torch._guards.TracingContext(None)))
            stack.enter_context(self.playback.recorder.entered())
            stack.enter_context(self)
            stack.callback(setattr, self.playback.recorder, "stand_in", None)
            self.playback.recorder.stand_in = self.stand_in
            yield

    def _apply(self, cls: type, apply: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        if self.playback.recorder.is_called:
            return apply(*args)
        if cls is checkpoint.CheckpointFunction:  # The plan decides what to recompute.
            return args[0](*args[2:])
        return apply(*(self.stand_in(x) if isinstance(x, Tensor) else x for x in args))

    def _note_function(self) -> None:
        """A script would lose the function's own gradient."""
        self._is_whole &= self.playback.recorder.is_called or not torch.is_grad_enabled()

    def add_source(self, source: Source, like: TensorType) -> Tensor:
        self.script.steps.append(self._step(None, source, Location("")))
        x = self.playback.add_source(source, like)
        self._registers[id(x)] = len(self.playback.tensors) - 1
        return x

    def stand_in(self, x: Tensor) -> Tensor:
        if not _is_real(x):
            return x
        if id(x) not in self._stand_ins:
            node = self._reads.node_of(x, "tensor")
            key = self.names.get(id(x), node.path or "tensor")
            while key in self.weights:
                key += "_"
            _check_is_plain(key, x, self.script.device)
            with torch._C.DisableTorchFunction():
                node.tensor = TensorType.of(x, with_gradients=self._with_gradients)
            self._reads.snapshot.tensors.append(node)
            self.weights[key] = node
            stand_in = self._stand_ins[id(x)] = self.add_source(key, node.tensor)
            self._reals[id(stand_in)] = x
        return self._stand_ins[id(x)]

    def restores(self, write: Write) -> bool:
        """Whether it puts a weight back. For a stand-in, `Module.to` makes a new parameter."""
        new, old = write.value, self._stand_ins.get(id(write.holder.items.get(write.key)))
        if old is None or not isinstance(new, FakeTensor) or not isinstance(new, nn.Parameter):
            return False
        alike = {
            (storage_of(x), x.storage_offset(), x.shape, x.stride(), x.dtype) for x in (new, old)
        }
        return len(alike) == 1 and not old.requires_grad

    def register_of(self, x: Tensor) -> int:
        x = self.stand_in(x)
        if id(x) not in self._registers:  # It comes from where no mode sees, as with `vmap`.
            self._is_whole = False
        return self._register(x)

    def _register(self, x: Tensor) -> int:
        if id(x) not in self._registers:
            self._registers[id(x)] = len(self.playback.tensors)
            self.playback.tensors.append(x)
        return self._registers[id(x)]

    def finish(self) -> None:
        written = self.playback.recorder.written
        tensors = enumerate(self.playback.tensors if self._is_whole else ())
        self.script.written = {i for i, x in tensors if written and storage_of(x) in written}

    def locate(self, stack: Iterator[tuple[FrameType, int]]) -> Location:
        inner = itertools.takewhile(lambda entry: id(entry[0]) != self._entry, stack)
        return locate(inner, self._path_of, self._title)

    def _path_of(self, module: nn.Module) -> str | None:
        node = self._reads.nodes.get(id(module))
        return self.names.get(id(module), node and node.path)

    def __torch_function__(
        self, function: Any, _: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _TYPE_QUERIES and len(args) == 1:
            x = args[0]
            while is_wrapper(x) and function in _DEVICE_QUERIES:
                x = getattr(x, x.__tensor_flatten__()[0][0])
            return function(x if is_wrapper(x) else self.stand_in(x))
        if function in _SETTINGS:
            return function(*args)
        with unobserved():
            if function in _VALUE_QUERIES and self._may_read(args[0]):
                return self._read(function, args[0])
            if function is Tensor.__bool__ and (found := find_assertion(sys._getframe(1))):
                self._record(require, (args[0], *found), {})
                return found[1]
            if function is torch._assert and isinstance(args[0], Tensor):
                function = require
            if function in (torch.tensor, torch.as_tensor) and _lists_tensors(args[:1]):
                function = _refs.tensor  # The original would read their memory.
            return self._record(function, args, kwargs or {})

    def _may_read(self, x: Tensor) -> bool:
        """Whether `x` is a small weight that still has its real elements."""
        if not _is_real(x) or x.numel() > _READABLE_ELEMENTS or x.is_meta:
            return False
        stand_in = self.stand_in(x)
        source = next(key for key, x in self.playback.sources.items() if x is stand_in)
        return not self.playback.is_written(source)

    def _read(self, function: Callable[[Tensor], Any], x: Tensor) -> Any:
        with torch.utils._python_dispatch._disable_current_modes():
            self._reads.nodes[id(x)].elements = elements_of(x)
            return function(x)

    def work_out_values(self, inputs: Sequence[Tensor]) -> None:
        """Lets the model have the values that follow from its small weights and these inputs."""

        def reveal(source: Source) -> Tensor:
            if isinstance(source, str):
                x = self._reals[id(self.playback.sources[source])]
                if x.numel() > _READABLE_ELEMENTS or x.is_meta:
                    raise UnknownError
                self._reads.nodes[id(x)].elements = elements_of(x)
                return x
            if source >= len(inputs) or not is_exact((x := inputs[source]).dtype) or x.is_meta:
                raise UnknownError
            if source not in self.read_inputs:
                self.read_inputs[source] = x.to("cpu", copy=True)
            return self.read_inputs[source]

        self.playback.recorder.known = Known(self.playback.recorder, reveal)

    def _refer(self, leaf: Any) -> Any:
        if type(leaf) in _CONSTANTS:
            return leaf
        if isinstance(leaf, Number):
            return self._reads.tape.refer(leaf)
        if is_wrapper(leaf):  # Its parts get stand-ins as they reach operators.
            self._is_whole = False
            with torch._C.DisableTorchFunction():
                if self._with_gradients and leaf.requires_grad and leaf.is_leaf:
                    raise AutoChunkError(f"a {type(leaf).__name__} cannot be trained; freeze it")
            if not is_fake(leaf):
                self._reads.node_of(leaf, "tensor")
            return leaf
        if isinstance(leaf, Tensor):
            return Register(self.register_of(leaf))
        # A hook or a generator could hold on to this run.
        self._is_whole &= type(leaf).__module__ == "numpy"
        return leaf.copy() if type(leaf).__name__ == "ndarray" else leaf

    def _step(self, function: Any, arguments: Any, location: Location) -> Step:
        return Step(
            function, arguments, Modes.current(), location, len(self._reads.tape.values), []
        )

    def _record(self, function: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        arguments = map_leaves(self._refer, (args, kwargs))
        is_size = function in _SIZE_QUERIES
        location = self.playback.recorder.location
        if not is_size:
            location = self.locate(traceback.walk_stack(sys._getframe(2)))
        step = self._step(function, arguments, location)
        self._is_whole &= torch.get_default_dtype() == self._default_dtype
        try:
            result = self.playback.execute(step)
        except BaseException:
            self._is_whole = False  # The model may catch it.
            raise
        self.script.steps.append(step)
        if is_size and self._is_open and isinstance(args[0], FakeTensor):
            sizes = [self._open(step, size) for size in leaves_of([result])]
            return type(result)(sizes) if isinstance(result, tuple) else sizes[0]
        step.results.extend(map(self._produced, leaves_of([result])))
        return self._reals.get(id(result), result)

    def _open(self, step: Step, size: Any) -> Any:
        if type(size) is not int:
            self._is_whole = False
            return size
        number = self._reads.tape.size(size)
        step.results.append(Position(number.position))
        return number

    def _produced(self, x: Any) -> Any:
        if not isinstance(x, Tensor) or is_wrapper(x):
            self._is_whole &= type(x) in _CONSTANTS
            return x
        return Produced(self._register(x), x.ndim, x.dtype, x.device)


def check_inputs(parameters: Sequence[str], call: Call, device: torch.device | None = None) -> None:
    for name, x in zip(call.names(parameters), call.tensors, strict=True):
        _check_is_plain(f"input {name}", x, device)


def _check_is_plain(name: str, x: Tensor, device: torch.device | None) -> None:
    """Refuses a tensor whose elements are not simply in its storage, on `device` or the host."""
    cls = type(x)
    if nn.parameter.is_lazy(x):
        raise AutoChunkError(f"{name} has no shape yet; call the original model once first")
    if cls.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise AutoChunkError(f"{name} is unsupported: it is a {cls.__name__}")
    with torch._C.DisableTorchFunction():
        if x.layout != torch.strided or x.is_nested or x.is_quantized:
            kind = "nested" if x.is_nested else "quantized" if x.is_quantized else x.layout
            raise AutoChunkError(f"{name} is unsupported: it is {kind}")
        if device and not (x.is_cpu or x.device == device):
            raise AutoChunkError(f"the model is compiled for {device}, but {name} is on {x.device}")
