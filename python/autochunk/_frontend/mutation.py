"""Rewrites in-place ops, such as `relu_`, whose effect no other tensor can see.

Most models have no others, and are spared PyTorch's general functionalisation,
which traces the model a second time.
"""

from collections import defaultdict

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree

#: In training these update their running statistics, though their schemas do not say so.
_HIDDEN_MUTATORS = ("batch_norm", "native_batch_norm", "instance_norm")


def mutates(node: fx.Node) -> bool:
    op = node.target
    if not isinstance(op, OpOverload):
        return False
    if op._opname in _HIDDEN_MUTATORS:
        return node.args[3] is not None and bool(node.args[5])
    return op._schema.is_mutable and op._opname != "detach_"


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


def _storages(node: fx.Node) -> set[StorageWeakRef]:
    values = pytree.tree_leaves(node.meta.get("val"))
    dense = (x for x in values if isinstance(x, Tensor) and x.layout == torch.strided)
    return {StorageWeakRef(x.untyped_storage()) for x in dense}


def replace_local_mutations(module: fx.GraphModule) -> bool:
    """Makes `module` free of mutation and returns True, or else leaves it as it is."""
    for child in module.children():
        if isinstance(child, fx.GraphModule) and _mutates_anywhere(child):
            return False
    nodes = list(module.graph.nodes)
    if not any(map(mutates, nodes)):
        return True

    # A storage can be seen until the last use of any tensor so far that lies in it.
    positions = {node: i for i, node in enumerate(nodes)}
    visible_until: dict[StorageWeakRef, int] = defaultdict(int)
    replacements = {}
    for node, position in positions.items():
        storages = _storages(node)
        if mutates(node):
            variant = _out_of_place(node.target)
            if variant is None or any(visible_until[s] > position for s in storages):
                return False
            replacements[node] = variant
        is_external = node.op in ("placeholder", "get_attr")
        last_use = (
            len(nodes) if is_external else max(map(positions.__getitem__, node.users), default=0)
        )
        for storage in storages:
            visible_until[storage] = max(visible_until[storage], last_use)

    for node, variant in replacements.items():
        node.target = variant
        node.meta["was_in_place"] = True
    return True


def _mutates_anywhere(module: fx.GraphModule) -> bool:
    graphs = (m.graph for m in module.modules() if isinstance(m, fx.GraphModule))
    return any(mutates(node) for graph in graphs for node in graph.nodes)
