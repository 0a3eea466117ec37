"""The backend of `torch.compile(model, backend="autochunk")`."""

from __future__ import annotations

import itertools
import operator
import threading
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.passes.split_module import split_module

from autochunk._compile import TracedModule
from autochunk._frontend.capture import find_unsupported
from autochunk._frontend.mutation import mutates
from autochunk._module import without_backward
from autochunk._options import Budget
from autochunk._structure import Call, flatten
from autochunk._weights import TRACING_LOCK
from autochunk.errors import UnsupportedOpError


def backend(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` takes `autochunk.compile`'s `max_memory` and `max_slowdown`."""
    options = {"max_memory": "auto", **(options or {})}
    if mode not in (None, "default"):
        raise ValueError(f"the autochunk backend has no mode {mode!r}")
    if unknown := sorted(options.keys() - {"max_memory", "max_slowdown"}):
        raise ValueError(f"unknown options {unknown}; autochunk takes max_memory and max_slowdown")
    return _Segment(graph, Budget.of(**options))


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
        self.roles = roles

    def forward(self, inputs: Sequence[Tensor], sizes: Sequence[object]) -> Any:
        weights = (getattr(self, name) for name in self._parameters)
        sources = {"weight": weights, "input": iter(inputs), "size": iter(sizes)}
        args = [next(sources[role]) for role in self.roles]
        with fx.traceback.preserve_node_meta():  # Keeps the model's own source lines.
            return fx.Interpreter(self.graph).run(*args)


class _Segment(nn.Module):
    """Runs one FX graph, compiled for each shape when that first comes."""

    def __init__(self, graph: fx.GraphModule, budget: Budget, *, may_split: bool = True) -> None:
        super().__init__()
        self._model = _WithWeights(graph)
        # Code outside this graph may view a convolution's result, so strides must stay.
        self._compiled = TracedModule(self._model, budget, may_restride=False)
        self._budget = budget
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
        if self._splits and (split := self._splits.get(Call.of((), (tensors, sizes), {}).key())):
            return split(tensors)
        weights = (x for x in tensors if isinstance(x, nn.Parameter))
        self._model._parameters.update({f"w{i}": x for i, x in enumerate(weights)})
        vars(self._model)["roles"] = roles = list(map(_role, args))
        try:
            return self._compiled([x for x in tensors if _role(x) == "input"], sizes)
        except UnsupportedOpError as error:
            if not self._may_split:
                raise
            listing = "".join(f"  {op}\n" for op in error.ops)
        with TRACING_LOCK:
            call = Call.of((), (tensors, sizes), {})
            roles = ["input" if role == "weight" else role for role in roles]
            split = _split(_WithWeights(self._model.graph, roles), call, self._budget)
        if not self._splits:
            warnings.warn(
                f"these operators run in PyTorch, as AutoChunk lacks them:\n{listing}"
                "max_memory now limits each compiled stretch between them on its own. It does not "
                "cover these operators, or tensors that are kept from one stretch to a later one.",
                stacklevel=1,
            )
        self._splits[call.key()] = split
        return split(tensors)


def _split(model: nn.Module, call: Call, budget: Budget) -> Callable[..., Any]:
    """Cuts the model at its unsupported ops, and compiles the stretches between them."""
    graph, result, unsupported = find_unsupported(model, call)
    in_pytorch = set()
    for node in list(graph.graph.nodes):
        if node.target is torch.ops.aten._assert_tensor_metadata.default:
            graph.graph.erase_node(node)
        elif node.target in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default):
            node.target = torch.ops.aten.reshape.default  # A cut changes strides.
        is_part = node.target is operator.getitem and node.args[0] in in_pytorch
        if node.name in unsupported or mutates(node) or is_part:
            in_pytorch.add(node)

    stretches: dict[fx.Node, int] = {}
    compiled = set()
    calls = (node for node in graph.graph.nodes if node.op == "call_function")
    for number, (is_foreign, nodes) in enumerate(itertools.groupby(calls, in_pytorch.__contains__)):
        stretches |= dict.fromkeys(nodes, number)
        if not is_foreign:
            compiled.add(f"submod_{number}")
    parts = split_module(graph, graph, stretches.__getitem__, keep_original_order=True)
    for name, part in list(parts.named_children()):
        if name in compiled and part.graph.output_node().all_input_nodes:
            setattr(parts, name, _Segment(part, budget, may_split=False))

    return lambda tensors: result.fill(iter(parts(*tensors)))
