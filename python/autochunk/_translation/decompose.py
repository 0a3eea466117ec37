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

from autochunk._lowerings import UnsupportedError
from autochunk._tracing.inference import Inference, leaves_of
from autochunk._tracing.mutation import mutates, without_mutations
from autochunk._tracing.record import Recorder, new_mode
from autochunk._tracing.script import Modes, map_leaves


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
        self._inference = Inference(new_mode())
        self._graphs: dict[Hashable, fx.Graph] = {}

    def expand(self, op: OpOverload, args: Any, kwargs: Any) -> fx.Graph:
        """Returns a graph from the tensors among the arguments to the results."""
        key = op, repr(fx.node.map_aggregate((args, kwargs), _describe))
        if key not in self._graphs:
            self._graphs[key] = self._record(op, args, kwargs)
        return self._graphs[key]

    def _record(self, op: OpOverload, args: Any, kwargs: Any) -> fx.Graph:
        decomposition = find_decomposition(op)
        if decomposition is None:
            random = torch.Tag.nondeterministic_seeded in op.tags
            raise UnsupportedError("its result is random" if random else "")
        recorder = Recorder(self._inference)

        def stand_in(x: Any) -> Any:
            return recorder.placeholder_like(x) if isinstance(x, Tensor) else x

        try:
            with Modes(False, (None, None)).entered():
                args, kwargs = map_leaves(stand_in, (args, kwargs))
                with recorder.entered():
                    results = leaves_of([recorder.call(decomposition, args, kwargs)])
                recorder.graph.output(list(map(recorder.node_if_tensor, results)))
                graph = without_mutations(recorder)
        except Exception as error:
            raise UnsupportedError("PyTorch cannot decompose it for these arguments") from error
        if any(mutates(node) for node in graph.nodes):
            raise UnsupportedError("it changes its arguments")
        return graph


def _describe(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.stride(), leaf.storage_offset(), leaf.dtype, leaf.device
    return leaf
