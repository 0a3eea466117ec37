"""Gives static sizes to the rows that a mask selects, as a loop over experts does.

    rows = torch.where(mask)[0]
    out.index_add_(0, rows, expert(x[rows]))

A selection gets room for every element of its mask, and the chosen rows come first. That is sound
while each operator treats the rows one by one, until they are written back. Products skip the
padding, and writes send it to a spare row.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from autochunk._tracing.assertions import require
from autochunk._tracing.experts import routed_matmul
from autochunk._tracing.inference import UNKNOWN_NUMBERS, leaves_of
from autochunk._tracing.record import Recorder

_RESHAPES = {"view", "reshape", "_unsafe_view", "flatten", "unflatten"}
#: These treat the rows one by one, if their result still has as many.
_BY_ROW = {
    *_RESHAPES,
    *("to", "_to_copy", "type_as", "clone", "contiguous", "detach", "alias", "copy"),
    *("squeeze", "unsqueeze", "expand", "expand_as", "t", "transpose", "permute"),
    *("select", "slice", "unbind", "chunk", "split", "split_with_sizes", "cat", "stack"),
    *("sum", "mean", "amax", "layer_norm", "rms_norm", "gelu", "silu", "glu", "where"),
}
_READS = {"index", "index_select"}
_WRITES = {"index_put", "_index_put_impl", "index_add", "index_copy", "scatter_add"}


class _MixesRowsError(Exception):
    pass


def _open_dims(x: object) -> list[int]:
    sizes = x.shape if isinstance(x, Tensor) else ()
    return [dim for dim, size in enumerate(sizes) if isinstance(size, torch.SymInt)]


def _symbol_of(x: Any) -> Any:
    sizes = [x.shape[dim].node.expr for dim in _open_dims(x)]
    if len(sizes) != 1 or not sizes[0].is_Symbol:
        raise _MixesRowsError
    return sizes[0]


def _examples(nodes: Any) -> list[Any]:
    return leaves_of([fx.node.map_arg(nodes, lambda node: node.meta["val"])])


def with_static_selections(recorder: Recorder) -> Recorder:
    """Another recording; or the same, if it selects nothing or does more with the rows."""
    assert recorder.inference.mode.shape_env
    if not recorder.inference.mode.shape_env.var_to_range:
        return recorder
    padding = _Padding(Recorder(recorder.inference))
    try:
        padding.record(recorder.graph)
    except (_MixesRowsError, RuntimeError):
        return recorder
    return padding.recorder


class _Padding:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._values: dict[fx.Node, Any] = {}
        #: By the symbol of its size, which rows of each selection are chosen.
        self._chosen: dict[Any, Tensor] = {}

    def record(self, graph: fx.Graph) -> None:
        recorder = self.recorder
        with torch.no_grad(), torch._C._DisableAutocast(), recorder.entered():
            for node in graph.nodes:
                recorder.location = node.meta.get("location", recorder.location)
                self._values[node] = recorder.call(self._run, (node,), {})

    def _run(self, node: fx.Node) -> Any:
        if node.op == "placeholder":
            return self.recorder.placeholder_like(node.meta["val"], node.meta["role"])
        args: Any
        kwargs: Any
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._values.__getitem__)
        if node.target is operator.getitem:
            return args[0][args[1]]
        operands, results = _examples(node.all_input_nodes), leaves_of([node.meta.get("val")])
        if any(isinstance(x, UNKNOWN_NUMBERS) for x in results):
            raise _MixesRowsError
        if any(map(_open_dims, (*operands, *results))):
            return self._run_on_rows(node, args, kwargs, results)
        if node.op == "output":
            returned = fx.node.map_aggregate(args[0], self.recorder.node_if_tensor)
            return self.recorder.graph.output(returned)
        return node.target(*args, **kwargs)  # type: ignore[operator]

    def _run_on_rows(self, node: fx.Node, args: Any, kwargs: Any, results: list[Any]) -> Any:
        op: Any = node.target
        name = getattr(op, "_opname", "").removesuffix("_")
        if name in ("nonzero", "nonzero_numpy") or op is torch.ops.aten.where.default:
            self._check_is_static(node.args[0])
            positions, chosen = _select(args[0])
            self._note(results[0], chosen)
            return positions if name == "nonzero" else positions.unbind(1)
        if name in _READS | _WRITES and not _open_dims(_examples(node.args[0])[0]):
            return self._index(node, name, list(args), kwargs, results[0])

        first: Any = next((x for x in _examples(node.args) if _open_dims(x)), None)
        chosen = self._find_chosen(first)
        if any(len(self._find_chosen(x)) != len(chosen) for x in results):
            raise _MixesRowsError
        if name in ("linear", "matmul", "mm") and _open_dims(first) == [0] and first.ndim == 2:
            self._check_is_static(node.args[1:])
            matrix, bias = args[1].mT if name == "linear" else args[1], [*args, None][2]
            if matrix.ndim == 2 and matrix.is_floating_point():
                routes = torch.where(chosen, 0, -1)[:, None]
                product = routed_matmul(args[0][:, None], matrix[None], routes)[:, 0]
                return product if bias is None else product + bias
        if name in _RESHAPES:
            before = {math.prod(x.shape[: _open_dims(x)[0]]) for x in (first, results[0])}
            if len(before) > 1:
                raise _MixesRowsError
        elif name not in _BY_ROW and torch.Tag.pointwise not in op.tags:
            raise _MixesRowsError

        def pad_size(x: Any) -> Any:
            if not isinstance(x, UNKNOWN_NUMBERS):
                return x
            if name not in {*_RESHAPES, "expand"} or x.node.expr not in self._chosen:
                raise _MixesRowsError
            return len(chosen)

        args, kwargs = fx.node.map_aggregate((args, kwargs), pad_size)
        return op(*args, **kwargs)

    def _check_is_static(self, nodes: Any) -> None:
        if any(map(_open_dims, _examples(nodes))):
            raise _MixesRowsError

    def _find_chosen(self, example: Any) -> Tensor:
        if (symbol := _symbol_of(example)) not in self._chosen:
            raise _MixesRowsError
        return self._chosen[symbol]

    def _note(self, example: Any, chosen: Tensor) -> None:
        """Two selections that meet have been given one symbol, and must have one size."""
        if (known := self._chosen.setdefault(_symbol_of(example), chosen)) is not chosen:
            if known.shape != chosen.shape:
                raise _MixesRowsError
            require(known.sum() == chosen.sum(), "two masks select different numbers of rows")

    def _index(self, node: fx.Node, name: str, args: list[Any], kwargs: Any, result: Any) -> Any:
        """Reads a selection from a static tensor, or writes one to it."""
        has_list = isinstance(args[1], Sequence)
        indices: list[Any] = (
            list(args[1]) if has_list else [None] * (args[1] % args[0].ndim) + [args[2]]
        )
        examples = _examples(node.args[1 if has_list else 2])
        dim, index = next((dim, x) for dim, x in enumerate(indices) if x is not None)
        given = [x for x in examples if x is not None]
        if index.dtype == torch.bool and len(given) == 1:
            self._check_is_static(node.args[1])
            positions, chosen = _select(index)
            indices[dim:] = positions.unbind(1)
            if name in _READS:
                self._note(result, chosen)
        elif all(_open_dims(x) == [0] and x.ndim == given[0].ndim for x in given):
            if any(x.dtype == torch.bool for x in given):
                raise _MixesRowsError
            chosen = self._find_chosen(given[0])
            indices = [x if x is None else _pad(x, chosen, 0) for x in indices]
        else:
            raise _MixesRowsError

        def call(op: Any, x: Tensor) -> Any:
            where = [indices] if has_list else [dim, indices[dim]]
            return op(x, *where, *args[1 + len(where) :], **kwargs)

        x, op = args[0], node.target
        if name in _READS:
            return call(op, x)
        for each in filter(_open_dims, _examples(node.args)):
            self._note(each, chosen)
        index, size = indices[dim], x.shape[dim]
        # A position that is out of range stays so, with one more row.
        moved = index + (index >= size).long() - (index < 0).long()
        indices[dim] = _pad(moved, chosen, size).to(index.dtype)
        roomy = torch.cat([x, x.narrow(dim, 0, 1)], dim)
        written = call(op, roomy).narrow(dim, 0, size)
        return x.copy_(written) if op._schema.is_mutable else written  # type: ignore[union-attr]


def _pad(index: Tensor, chosen: Tensor, position: int) -> Tensor:
    return index.where(chosen.view(-1, *[1] * (index.ndim - 1)), position)


def _select(mask: Tensor) -> tuple[Tensor, Tensor]:
    """The positions that `nonzero` gives, padded with zeros, and which rows are not padding."""
    rows = torch.arange(mask.numel(), device=mask.device)
    return mask.nonzero_static(size=len(rows), fill_value=0), rows < mask.bool().sum()
