"""Walks an FX graph of ATen operators and writes each as graph ops."""

import functools
import math
import operator
import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload

from autochunk._dialect import complex_numbers as c
from autochunk._dialect import graph as g
from autochunk._dialect.graph import Location, Value
from autochunk._dialect.printer import Function
from autochunk._lowerings import Result, UnsupportedError, find_lowering
from autochunk._lowerings.checks import Check, find_checks
from autochunk._lowerings.randomness import Randomness
from autochunk._tracing.inference import is_dynamic, leaves_of
from autochunk._tracing.script import map_leaves
from autochunk._translation import float8
from autochunk._translation.decompose import Decomposer
from autochunk.errors import AutoChunkError, UnsupportedOp

#: PyTorch refuses mixed types for these, but only once they run.
_OF_ONE_TYPE = re.compile(r"linear|matmul|b?mm|addmm|baddbmm|conv\dd|convolution")


class Translator:
    """Goes on past an unsupported op, so that all of them can be reported at once."""

    def __init__(self, randomness: Randomness | None = None) -> None:
        self.function = Function()
        self.refused: list[fx.Node] = []
        self._location = Location("")
        self._randomness = randomness
        self._decomposer = Decomposer()
        self._expanding: list[OpOverload] = []
        #: Stand-ins for what could not be translated. None marks the mere consequence of another.
        self._stand_ins: dict[Value, UnsupportedOp | None] = {}
        self._checks: list[Check] = []

    def translate(self, graph: fx.Graph, inputs: Iterable[Any]) -> Any:
        """Returns the outputs of `graph`, given a `Value` for each tensor among its inputs."""
        inputs = iter(inputs)
        values: dict[fx.Node, Any] = {}
        for node in graph.nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "placeholder":
                role = node.meta["role"]
                is_table = self._expanding and role and role.kind == "literal"
                values[node] = c.table(role.key) if is_table else next(inputs)
            elif node.op == "output":
                return args[0]
            elif self._expanding:  # The op that is being decomposed gives the location.
                values[node] = self._call(node, args, kwargs)
            else:
                values[node] = self._record(node, args, kwargs)
        raise ValueError("the graph has no output")

    def unsupported(self, results: Iterable[Value]) -> list[UnsupportedOp]:
        """The unsupported ops on which `results` depend."""
        return list(filter(None, map(self._stand_ins.get, self.function.needed_for(results))))

    def assertions(self, results: Iterable[Value]) -> list[Value]:
        """What a call must check beside computing `results`."""
        whole = self.function.computed_in_full(results)
        return [
            check.assertion
            for check in self._checks
            if check.implied_by not in whole
            # Code that is dead need not be supported.
            and (check.is_explicit or not self._is_lacking(check.assertion))
        ]

    def _is_lacking(self, value: Value) -> bool:
        stand_ins = self._stand_ins.keys()
        return bool(stand_ins and stand_ins & self.function.needed_for([value]))

    def _record(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        self._location = location = node.meta["location"]
        known = len(self._checks)
        try:
            results = self._call(node, args, kwargs)
        except UnsupportedError as error:
            self.refused.append(node)
            operands = _values_in(args, kwargs)
            stand_in = functools.partial(self._stand_in, node, str(error), operands)
            results = map_leaves(stand_in, node.meta["val"])
        for check in self._checks[known:]:
            self.function.append(check.assertion, location)
        # A backward operator gives the input's gradient first. The others can free memory before.
        order = reversed if str(node.target).endswith("_backward.default") else iter
        for result in order(leaves_of([results])):
            if isinstance(result, Value):
                self.function.append(result, location)
        return results

    def _stand_in(
        self, node: fx.Node, reason: str, operands: Sequence[Value], example: object
    ) -> Value:
        value = Value("", "", operands, (), torch.bool)
        if isinstance(example, Tensor) and not is_dynamic(example):
            value.shape, value.dtype = tuple(example.shape), example.dtype
        where = self._location
        op = UnsupportedOp(str(node.target), where.module, where.file, where.line, reason)
        inherited = any(is_dynamic(x.meta.get("val")) for x in node.all_input_nodes)
        self._stand_ins[value] = None if inherited else op
        return value

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        op = node.target
        if op is operator.getitem:
            return args[0] if isinstance(args[0], Value) else args[0][args[1]]
        assert isinstance(op, OpOverload)
        if not op._schema.returns:  # An assertion or a profiler's mark.
            self._checks += find_checks(op, None, args, kwargs)
            return None

        example = node.meta.get("val")
        examples: Any = fx.node.map_arg((node.args, node.kwargs), lambda x: x.meta.get("val"))
        tensors, is_complex = _check_types(op, example, (*examples[0], *examples[1].values()))
        if "unique" in op._opname:  # Of an empty tensor, for which PyTorch infers the wrong types.
            raise UnsupportedError
        results: Any = ()
        if any(x.numel() for x in tensors):
            results = self._lower(node, op, tensors[0], (args, kwargs), examples, is_complex)
        lowered = [results] if isinstance(results, Value) else list(results)
        results = iter(lowered)

        def conform(expected: object) -> Value | None:
            value = next(results, None)
            if not isinstance(expected, Tensor):
                return None
            if not expected.numel():
                return g.splat(0, float8.held_type(expected.dtype), expected.shape)
            if value is None:
                return self._stand_in(node, "only its first result is supported", (), expected)
            return g.cast(g.reshape(value, expected.shape), float8.held_type(expected.dtype))

        conformed = map_leaves(conform, example)
        if is_complex:
            conformed = map_leaves(lambda x: x and c.split([x], lowered)[0], conformed)
        # PyTorch checks in the kernels that it runs, of which a composite operator has none.
        if all(outer._can_decompose() for outer in self._expanding):
            self._checks += find_checks(op, leaves_of([conformed])[0], args, kwargs)
        return conformed

    def _lower(
        self,
        node: fx.Node,
        op: OpOverload,
        first: Tensor,
        arguments: Any,
        examples: Any,
        is_complex: bool,
    ) -> Value | Sequence[Value]:
        args, kwargs = arguments
        if op._opname == "as_strided":
            args, kwargs = _over_storage(args, examples[0][0], first), {}
        if op._opname == "as_strided_scatter":
            base = examples[0][0]
            if base.storage_offset() or not base.is_contiguous():
                raise UnsupportedError("it writes into a view")
        if _OF_ONE_TYPE.fullmatch(op._opname):
            types = {str(x.dtype) for x in leaves_of(args) if isinstance(x, Value)}
            if len(types) > 1:
                raise AutoChunkError(
                    f"{op} in {self._location.module} is given {' and '.join(sorted(types))}, "
                    "but its operands must have one type"
                )
        lowering = self._randomness.find_lowering(op) if self._randomness else None
        if lowering := lowering or find_lowering(op):
            out = Result.like(first)._replace(dtype=float8.held_type(first.dtype))
            if node.meta.get("was_in_place") and torch.Tag.pointwise in op.tags:
                out = out._replace(dtype=_out_of_place_type(op, examples))
            try:
                lowered = lowering(out, *args, **kwargs)
                if is_complex:
                    return c.split(leaves_of([lowered]), _values_in(*arguments))
                return lowered
            except c.NoComplexFormError:
                pass
            except UnsupportedError as error:
                if str(error):  # With no reason, the lowering only defers to the decomposition.
                    raise
        if op in self._expanding:
            raise UnsupportedError
        self._expanding.append(op)
        try:
            graph = self._decomposer.expand(op, *examples)
            results: Sequence[Value] = self.translate(graph, _values_in(*arguments))
        finally:
            self._expanding.pop()
        return results


def _values_in(args: Any, kwargs: Any) -> list[Value]:
    return [x for x in leaves_of((*args, *kwargs.values())) if isinstance(x, Value)]


def _check_types(
    op: OpOverload, example: object, arguments: Sequence[object]
) -> tuple[list[Tensor], bool]:
    """Returns the tensors among an op's results, and whether it meets a complex one."""
    leaves = leaves_of((example, arguments))
    if is_dynamic(leaves):
        raise UnsupportedError("it turns a tensor's values into a size or a Python number")
    tensors = [x for x in leaves_of([example]) if isinstance(x, Tensor)]
    is_complex = False
    for x in leaves:
        if isinstance(x, Tensor):
            is_complex |= x.dtype.is_complex
            is_moved = x.dtype in float8.TYPES and float8.only_moves(
                op, next(iter(arguments), None), tensors
            )
            if not (x.dtype.to_real() in g.ELEMENT_TYPES or is_moved) or x.layout != torch.strided:
                raise UnsupportedError(
                    f"it uses {x.dtype if x.layout == torch.strided else x.layout}"
                )
    if not tensors:
        raise UnsupportedError
    return tensors, is_complex


def _out_of_place_type(op: OpOverload, examples: Any) -> torch.dtype:
    """The type in which `half += float` is computed before it is rounded."""
    args, kwargs = examples
    if len({x.dtype for x in args if isinstance(x, Tensor)}) > 1:
        with args[0].fake_mode:
            args = [op(*args, **kwargs)]
    dtype: torch.dtype = args[0].dtype
    return dtype


def _over_storage(args: Sequence[Any], source: Tensor, view: Tensor) -> tuple[Any, ...]:
    """Restates `as_strided` on its operand's elements in memory order."""
    order = sorted(range(source.dim()), key=source.stride().__getitem__, reverse=True)
    offset = int(view.storage_offset() - source.storage_offset())
    last = offset + sum((n - 1) * s for n, s in zip(view.shape, view.stride(), strict=True))
    strides = [math.prod(source.shape[d] for d in order[i + 1 :]) for i in range(len(order))]
    dense = all(
        source.shape[d] == 1 or source.stride(d) == s for d, s in zip(order, strides, strict=True)
    )
    if not dense or offset < 0 or last >= source.numel():
        raise UnsupportedError("it reads memory that is not its operand's")
    storage = g.reshape(g.transpose(args[0], order), [source.numel()])
    return storage, view.shape, view.stride(), offset
