"""Works out, as a model is traced, the values that it needs in Python or for a size.

They are known if they follow from sizes, constants, small weights and inputs of integers, as
the grid of a vision-language model's patches does. The operators that led to such a value then
run on the CPU, and the trace holds only while what they read stays the same.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from autochunk._tracing.inference import (
    DATA_DEPENDENT,
    is_dynamic,
    leaves_of,
    storage_of,
    written_by,
)

if TYPE_CHECKING:
    from autochunk._tracing.record import Recorder

aten = torch.ops.aten
#: The most elements of a tensor that is computed. It is not for running the model itself.
_MOST_ELEMENTS = 1 << 22
_HOST = torch.device("cpu")


class UnknownError(Exception):
    """A value cannot be had while tracing."""


@contextlib.contextmanager
def _on_real_tensors() -> Iterator[None]:
    with (
        torch.utils._python_dispatch._disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
    ):
        yield


def _tensors_of(node: fx.Node) -> list[Tensor]:
    return [x for x in leaves_of([node.meta["val"]]) if isinstance(x, Tensor)]


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype == torch.bool and index.ndim > 0


def _counts_a_mask(op: OpOverload, args: Any) -> bool:
    """One value can be assigned through a mask without that."""
    assigns = op._opname in ("index_put", "index_put_", "_index_put_impl_")
    if not (assigns or op._opname == "index") or not any(map(_is_mask, args[1])):
        return False
    return not assigns or args[2].numel() != 1 or sum(x is not None for x in args[1]) > 1


def _run(target: Any, args: Any, kwargs: Any) -> Any:
    if target is not operator.getitem and torch.Tag.nondeterministic_seeded in target.tags:
        raise UnknownError
    args, kwargs = fx.node.map_aggregate(
        (args, kwargs), lambda x: _HOST if isinstance(x, torch.device) else x
    )
    return target(*args, **kwargs)


class Known:
    def __init__(self, recorder: Recorder, reveal: Callable[[Any], Tensor]) -> None:
        """`reveal` gives the real tensor of a source, or raises `UnknownError`."""
        self._recorder = recorder
        self._reveal = reveal
        #: The values that no operator has changed in place.
        self._steady: dict[fx.Node, Any] = {}

    def resolve(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """The result of an operator that needs its operands' values, or else None."""
        recorder = self._recorder
        with contextlib.suppress(UnknownError):
            if _counts_a_mask(op, args):
                indices = [x for index in args[1] for x in self._positions(index)]
                with recorder:
                    return op(args[0], indices, *args[2:], **kwargs)
        with contextlib.suppress(*DATA_DEPENDENT):
            if op._schema.is_mutable or not is_dynamic(recorder.inference.run(op, args, kwargs)):
                return None
        with contextlib.suppress(UnknownError):
            return self._fold(op, args, kwargs)
        if op._can_decompose():  # Only some of its operands may have to be known.
            with recorder:
                return op.decompose(*args, **kwargs)
        return None

    def _positions(self, index: Tensor | None) -> Sequence[Tensor | None]:
        return self._fold(aten.nonzero_numpy.default, (index,), {}) if _is_mask(index) else [index]

    def _fold(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        def constant(x: Tensor) -> Any:
            literal = self._recorder.literal(x)
            with self._recorder:
                return aten._to_copy(literal, device=leaves_of(args)[0].fake_device)

        return pytree.tree_map_only(Tensor, constant, self._call(op, args, kwargs))

    def _call(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """What `op` gives for the values of these stand-ins, with its tensors on the CPU."""
        arguments = fx.node.map_aggregate((args, kwargs), self._recorder.node_if_tensor)
        operands: list[fx.Node] = []
        fx.node.map_arg(arguments, operands.append)
        nodes, has_writes = self._history(operands)
        values = {} if has_writes else self._steady
        with _on_real_tensors():
            # The sources come first, so that nothing runs in vain.
            for node in sorted(nodes, key=lambda x: x.op != "placeholder"):
                if node not in values:
                    values[node] = self._evaluate(node, values)
            return _run(op, *fx.node.map_arg(arguments, values.__getitem__))

    def _evaluate(self, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        if node.op != "placeholder":
            return _run(node.target, *fx.node.map_arg((node.args, node.kwargs), values.__getitem__))
        (kind, key), like = node.meta["role"], node.meta["val"]
        real = key if kind == "literal" else self._reveal(key)
        copy = torch.empty_like(real, device=_HOST)
        if like.is_contiguous():  # As its stand-in is, so that the same views are possible.
            copy = copy.contiguous()
        return copy.copy_(real.detach())

    def _history(self, results: Sequence[fx.Node]) -> tuple[list[fx.Node], bool]:
        """In order, the nodes that give `results` their present values, and whether any writes."""
        found, pending = set(), list(results)
        written: set[Hashable] = set()
        while pending:
            if (node := pending.pop()) in found:
                continue
            found.add(node)
            pending += node.all_input_nodes
            if node.op == "placeholder" and node.meta["role"].kind not in ("literal", "source"):
                raise UnknownError
            if is_dynamic((node.meta["val"], node.args)):
                raise UnknownError
            for x in _tensors_of(node):
                if x.numel() > _MOST_ELEMENTS:
                    raise UnknownError
                if (storage := storage_of(x)) in self._recorder.written and storage not in written:
                    written.add(storage)
                    pending += self._writers_of(storage)
        return sorted(found), bool(written)

    def _writers_of(self, storage: Hashable) -> list[fx.Node]:
        return [
            node
            for node in self._recorder.graph.nodes
            if isinstance(node.target, OpOverload) and node.target._schema.is_mutable
            for x in written_by(node.target, node.args, node.kwargs)
            if storage_of(x.meta["val"]) == storage
        ]
