"""The backend of `torch.compile(model, backend="autochunk")`."""

from __future__ import annotations

import itertools
import operator
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.fx.passes.split_module import split_module

from autochunk._calls.programs import Entry, Programs
from autochunk._calls.variant import without_backward
from autochunk._native.options import Budget
from autochunk._state.structure import Call, flatten
from autochunk._streaming.placement import find_device
from autochunk._streaming.residence import Residence
from autochunk._tracing.locations import located_at, location_of
from autochunk._tracing.trace import Request, trace
from autochunk._tracing.tracer import Subject
from autochunk._translation.capture import find_unsupported
from autochunk.errors import UnsupportedOpError

_OPTIONS = ("max_memory", "max_slowdown", "device", "max_host_memory")


class _Settings(NamedTuple):
    budget: Budget
    device: torch.device | None


#: Dynamo does not say which graphs are of one model, so those with equal settings share the limit.
_RESIDENCES: weakref.WeakValueDictionary[_Settings, Residence] = weakref.WeakValueDictionary()


def backend(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` takes `autochunk.compile`'s `device` and its limits."""
    options = {"max_memory": "auto", **(options or {})}
    if mode not in (None, "default"):
        raise ValueError(f"the autochunk backend has no mode {mode!r}")
    if unknown := sorted(options.keys() - _OPTIONS):
        raise ValueError(f"unknown options {unknown}; autochunk takes {', '.join(_OPTIONS)}")
    device = find_device(options.pop("device", None))
    settings = _Settings(Budget.of(**options), device)
    return _Segment(graph, settings)


def _role(argument: object) -> str:
    if isinstance(argument, Tensor):
        return "weight" if isinstance(argument, nn.Parameter) else "input"
    return "size"


class _WithWeights(nn.Module):
    """Calls a graph whose arguments include parameters, and holds those as its own.

    The sizes that a dynamic graph takes are kept apart, so that it traces to the
    same text as a static one and finds the same program in the cache.
    """

    def __init__(self, graph: fx.GraphModule, roles: Sequence[str] = ()) -> None:
        super().__init__()
        self.graph = graph
        self.roles = tuple(roles)

    def forward(self, inputs: Sequence[Tensor], sizes: Sequence[object]) -> Any:
        weights = iter(self._parameters.values())
        sources = {"weight": weights, "input": iter(inputs), "size": iter(sizes)}
        interpreter = fx.Interpreter(self.graph, garbage_collect_values=False)
        interpreter.args_iter = (next(sources[role]) for role in self.roles)
        for node in self.graph.graph.nodes:
            with located_at(node.meta.get("location") or location_of(node)):
                result = interpreter.env[node] = interpreter.run_node(node)
        return result


class _Segment(nn.Module):
    """Runs one FX graph, compiled for each shape when that first comes."""

    def __init__(
        self, graph: fx.GraphModule, settings: _Settings, *, may_split: bool = True
    ) -> None:
        super().__init__()
        self._model = _WithWeights(graph)
        self._settings = settings
        subject = Subject(self._model, "graph", False, settings.device)
        residence = _RESIDENCES.setdefault(settings, Residence())
        # Code outside this graph may view a convolution's result, so strides must stay.
        self._programs = Programs(subject, settings.budget, residence, may_restride=False)
        self._may_split = may_split
        self._splits: dict[Hashable, Callable[..., Any]] = {}
        # Modules of one class share a graph, and take turns to put their weights in.
        self._lock = threading.RLock()

    def forward(self, *args: Any) -> Any:
        tensors = [x for x in args if isinstance(x, Tensor)]
        with self._lock, torch.no_grad():
            result = self._run(args, tensors)
        outputs: list[Tensor] = []
        structure = flatten(result, outputs)
        return structure.fill(iter(without_backward(outputs, tensors)))

    def _run(self, args: Sequence[Any], tensors: list[Tensor]) -> Any:
        sizes = [x for x in args if _role(x) == "size"]
        if self._splits and (split := self._splits.get(_key(tensors, sizes))):
            return split(tensors)
        weights = (x for x in tensors if isinstance(x, nn.Parameter))
        self._model._parameters.update({f"w{i}": x for i, x in enumerate(weights)})
        vars(self._model)["roles"] = roles = tuple(map(_role, args))
        call = Call((), ([x for x in tensors if _role(x) == "input"], sizes), {})
        try:
            return self._programs.run(Entry("", self._model, ()), call)
        except UnsupportedOpError as error:
            if not self._may_split:
                raise
            listing = "".join(f"  {op}\n" for op in error.ops)
        model = _WithWeights(
            self._model.graph, ["input" if role == "weight" else role for role in roles]
        )
        split = _split(model, Call((), (tensors, sizes), {}), self._settings)
        if not self._splits:
            warnings.warn(
                f"these operators run in PyTorch, as AutoChunk lacks them:\n{listing}"
                "max_memory now limits each compiled stretch between them on its own. It does not "
                "cover these operators, or tensors that are kept from one stretch to a later one.",
                stacklevel=1,
            )
        self._splits[_key(tensors, sizes)] = split
        return split(tensors)


def _key(tensors: Sequence[Tensor], sizes: Sequence[object]) -> Hashable:
    return Request.of((), Call((), tensors, {}), training=False), repr(sizes)


def _split(model: nn.Module, call: Call, settings: _Settings) -> Callable[..., Any]:
    """Cuts the model at its unsupported ops, and compiles the stretches between them."""
    request, values = Request.of((), call, training=False), (model, *call.holes)
    traced, recording, binding = trace(Subject(model, "graph", False), request, values, None)
    graph, in_pytorch = recording.graph, find_unsupported(recording.graph)
    for node in graph.nodes:
        if node.target in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default):
            node.target = torch.ops.aten.reshape.default  # A cut changes strides.
        if node.target is operator.getitem and node.args[0] in in_pytorch:
            in_pytorch.add(node)

    stretches: dict[fx.Node, int] = {}
    compiled = set()
    calls = (node for node in graph.nodes if node.op == "call_function")
    for number, (is_foreign, nodes) in enumerate(itertools.groupby(calls, in_pytorch.__contains__)):
        stretches |= dict.fromkeys(nodes, number)
        if not is_foreign:
            compiled.add(f"submod_{number}")
    placeholders = [node for node in graph.nodes if node.op == "placeholder"]
    roles = [node.meta["role"] for node in placeholders]
    for node in placeholders:
        node.target = node.name
    whole = fx.GraphModule(nn.Module(), graph)
    parts = split_module(whole, whole, stretches.__getitem__, keep_original_order=True)
    for name, part in list(parts.named_children()):
        if name in compiled and part.graph.output_node().all_input_nodes:
            setattr(parts, name, _Segment(part, settings, may_split=False))
    held = dict(zip(traced.keys, binding.tensors(), strict=True))
    result = traced.effects.result

    def run(tensors: Sequence[Tensor]) -> Any:
        sources: dict[Any, Tensor] = dict(enumerate(tensors)) | held
        outputs, updates, _ = parts(
            *(x.key if x.kind == "literal" else sources[x.key] for x in roles)
        )
        for source, value in updates.items():
            sources[source].copy_(value)
        return result.fill(iter(outputs))

    return run
