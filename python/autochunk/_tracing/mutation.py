"""Frees a recorded graph of operators that work in place.

Most, such as `relu_`, have an effect that no other tensor can see, and simply
become their plain namesakes. Only a graph with others needs PyTorch's general
functionalisation, which records it a second time.
"""

import operator
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload

from autochunk._tracing.inference import leaves_of, storage_of
from autochunk._tracing.record import Recorder


def mutates(node: fx.Node) -> bool:
    op = node.target
    return isinstance(op, OpOverload) and op._schema.is_mutable and op._opname != "detach_"


def without_mutations(recorder: Recorder) -> fx.Graph:
    """The graph must return the final value of each placeholder whose change matters."""
    if not recorder.written or _replace_local_mutations(recorder.graph):
        return recorder.graph
    return _functionalize(recorder.graph, Recorder(recorder.inference))


def _out_of_place(op: OpOverload) -> OpOverload | None:
    name = op._opname
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    variant: OpOverload | None = getattr(
        getattr(torch.ops.aten, name, None), op._overloadname, None
    )
    if (
        variant is None
        or variant is op
        or variant._schema.is_mutable
        or torch.Tag.inplace_view in op.tags
    ):
        return None
    types = [[str(a.type) for a in each._schema.arguments] for each in (op, variant)]
    return variant if op.namespace == "aten" and types[0] == types[1] else None


def _storages(node: fx.Node) -> set[Hashable]:
    return {storage_of(x) for x in leaves_of([node.meta.get("val")]) if isinstance(x, Tensor)}


def _replace_local_mutations(graph: fx.Graph) -> bool:
    """Makes `graph` free of mutation and returns True, or else leaves it as it is."""
    # A storage can be seen until the last use of any tensor so far that lies in it.
    positions = {node: i for i, node in enumerate(graph.nodes)}
    visible_until: dict[Hashable, int] = defaultdict(int)
    replacements = {}
    for node, position in positions.items():
        storages = _storages(node)
        if mutates(node):
            variant = _out_of_place(node.target)
            if variant is None or any(visible_until[s] > position for s in storages):
                return False
            replacements[node] = variant
        last_use = max(map(positions.__getitem__, node.users), default=0)
        for storage in storages:
            visible_until[storage] = max(visible_until[storage], last_use)

    for node, variant in replacements.items():
        node.target = variant
        node.meta["was_in_place"] = True
    return True


def _wrap(x: Any) -> Any:
    return torch._to_functional_tensor(x) if isinstance(x, Tensor) else x


def _unwrap(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return x
    torch._functionalize_sync(x)
    return torch._from_functional_tensor(x)


def _functionalize(graph: fx.Graph, recorder: Recorder) -> fx.Graph:
    """Only views and mutations go through PyTorch, which would decompose the other operators."""
    values: dict[fx.Node, Any] = {}

    def run(node: fx.Node) -> Any:
        args: Any
        kwargs: Any
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "placeholder":
            return _wrap(recorder.placeholder_like(node.meta["val"], node.meta["role"]))
        if node.target is operator.getitem:
            return args[0][args[1]]
        is_view = any(_storages(node) & _storages(x) for x in node.all_input_nodes)
        if is_view or mutates(node):
            torch._enable_functionalization(reapply_views=True)
            try:
                return node.target(*args, **kwargs)  # type: ignore[operator]
            finally:
                torch._disable_functionalization()
        args, kwargs = fx.node.map_aggregate((args, kwargs), _unwrap)
        if node.op == "output":
            return recorder.graph.output(fx.node.map_aggregate(args[0], recorder.node_if_tensor))
        return fx.node.map_aggregate(node.target(*args, **kwargs), _wrap)  # type: ignore[operator]

    with torch.no_grad(), torch._C._DisableAutocast(), recorder.entered():
        for node in graph.nodes:
            recorder.location = node.meta.get("location", recorder.location)
            values[node] = recorder.call(run, (node,), {})
    return recorder.graph
