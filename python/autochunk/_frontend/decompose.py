"""Expands one call of an operator into simpler ones, with PyTorch's decompositions.

Doing this on demand, once for each distinct call, costs a fraction of
retracing the whole model.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, fx
from torch._C import DispatchKey
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch._subclasses import FakeTensorMode
from torch.export._trace import _ignore_backend_decomps
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from autochunk._frontend.mutation import mutates, replace_local_mutations
from autochunk._lowerings import UnsupportedError


def find_decomposition(op: OpOverload) -> Callable[..., Any] | None:
    # An operator with a kernel of its own beside the composite one decomposes to itself.
    has_kernel = any(map(op.has_kernel_for_dispatch_key, (DispatchKey.CPU, DispatchKey.CUDA)))
    if op._can_decompose() and not (has_kernel and op in decomposition_table):
        return op.decompose
    if op in decomposition_table:
        return decomposition_table[op]
    # An operator such as `permute_copy` is its view, since values have no aliases here.
    view = getattr(torch.ops.aten, op._opname.removesuffix("_copy"), None)
    if op._opname.endswith("_copy") and op.namespace == "aten":
        return getattr(view, op._overloadname, None)
    return None


class Decomposer:
    def __init__(self) -> None:
        self._mode = FakeTensorMode(allow_fallback_kernels=False, allow_non_fake_inputs=True)
        self._graphs: dict[Hashable, fx.GraphModule] = {}

    def expand(self, op: OpOverload, args: Any, kwargs: Any) -> fx.GraphModule:
        """Returns a graph from the tensors among the arguments to the results."""
        leaves, spec = pytree.tree_flatten((args, kwargs))
        key = (
            op,
            torch.is_autocast_enabled("cpu"),
            torch.is_autocast_enabled("cuda"),
            str(spec),
            *map(_describe, leaves),
        )
        if key not in self._graphs:
            self._graphs[key] = self._trace(op, leaves, spec)
        return self._graphs[key]

    def _trace(self, op: OpOverload, leaves: list[Any], spec: pytree.TreeSpec) -> fx.GraphModule:
        decomposition = find_decomposition(op)
        if decomposition is None:
            random = torch.Tag.nondeterministic_seeded in op.tags
            raise UnsupportedError("its result is random" if random else "")

        def call(*tensors: Tensor) -> Any:
            stand_ins = iter(tensors)
            filled = [next(stand_ins) if isinstance(x, Tensor) else x for x in leaves]
            args, kwargs = pytree.tree_unflatten(filled, spec)
            return pytree.tree_leaves(decomposition(*args, **kwargs))

        try:
            # Without oneDNN and cuDNN, whose fused ops an LSTM would otherwise become.
            with self._mode, torch.no_grad(), _ignore_backend_decomps():
                tensors = [_like(x) for x in leaves if isinstance(x, Tensor)]
                graph: fx.GraphModule = make_fx(call)(*tensors)
                if not replace_local_mutations(graph):
                    graph = make_fx(torch.func.functionalize(graph))(*tensors)
        except Exception as error:
            raise UnsupportedError("PyTorch cannot decompose it for these arguments") from error
        if any(mutates(node) for node in graph.graph.nodes):
            raise UnsupportedError("it changes its arguments")
        return graph


def _describe(leaf: object) -> Hashable:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.stride(), leaf.storage_offset(), leaf.dtype, leaf.device
    return repr(leaf)


def _like(x: Tensor) -> Tensor:
    storage = torch.empty(
        x.untyped_storage().nbytes() // x.itemsize, dtype=x.dtype, device=x.device
    )
    return storage.as_strided(x.shape, x.stride(), x.storage_offset()).detach()
