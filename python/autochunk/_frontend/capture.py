"""Traces a model with torch.export, on tensors that have shapes but no data."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import logging
import operator
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from autochunk import _graph as g
from autochunk._frontend.locations import locate, locate_failure
from autochunk._frontend.mutation import replace_local_mutations
from autochunk._frontend.printer import Function
from autochunk._frontend.translate import Translator
from autochunk._graph import Location, Value
from autochunk._structure import Call, Structure, flatten
from autochunk.errors import AutoChunkError, UnsupportedOp, UnsupportedOpError

#: The most elements that a tensor made inside `forward` may have to be written in the text.
_TABLE_LIMIT = 256
_DATA_DEPENDENT = (
    GuardOnDataDependentSymNode,
    DataDependentOutputException,
    DynamicOutputShapeException,
)


@dataclass
class Capture:
    """A model's graph for one form of call."""

    function: Function
    inputs: dict[str, Value]
    #: The tensors of `result`, and then the new value of each tensor in `updates`.
    outputs: dict[str, Value]
    result: Structure
    #: What the model changes in place: an input's position, or a weight's key.
    updates: list[int | str]
    #: The weights that the model holds, by attribute path.
    weights: dict[str, Tensor]
    #: The weights that it makes on the fly, or reaches in some other way.
    constants: dict[str, Tensor]
    #: The convolution filters among `weights`.
    filters: list[str]
    #: The ops as the model calls them.
    traced: ExportedProgram

    def text(self, weights_file: str | None = None) -> str:
        return self.function.print(self.inputs, self.outputs, weights_file)

    def survives_channels_last(self) -> bool:
        """Whether the model itself would still run with its filters restrided.

        Its convolutions then give channels-last results, on which `view` can fail.
        """
        graph = self.traced.graph
        views = (torch.ops.aten.view.default, torch.ops.aten.view_as.default)
        if not any(node.target in views for node in graph.nodes):
            return True
        specs = self.traced.graph_signature.input_specs
        examples = [node.meta["val"] for node in graph.find_nodes(op="placeholder")]
        with detect_fake_mode(examples) or contextlib.nullcontext(), torch.no_grad():
            for i, spec in enumerate(specs):
                if _key(spec.target) in self.filters:
                    examples[i] = examples[i].movedim(1, -1).contiguous().movedim(-1, 1)
            try:
                with _silenced("torch._subclasses.fake_tensor"):
                    self.traced.graph_module(*examples)
            except (RuntimeError, ValueError):
                return False
        return True


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Tracing makes many objects that all stay alive; scanning them costs a third of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _silenced(logger_name: str) -> Iterator[None]:
    logger = logging.getLogger(logger_name)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def parameter_names(model: nn.Module) -> list[str]:
    """The parameters of `forward` that can be passed by position."""
    parameters = inspect.signature(model.forward).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def example_call(model: nn.Module, args: Any, kwargs: Mapping[str, Any] | None) -> Call:
    """Checks the arguments of `export` and `compile`."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(args, Tensor):
        args = (args,)
    if not isinstance(args, tuple | list):
        raise TypeError(
            f"args must be a tuple of the model's arguments, not {type(args).__name__}; "
            "pass keyword arguments as kwargs={...}"
        )
    return Call.of(parameter_names(model), args, kwargs or {})


class _TensorsOnly(nn.Module):
    """Presents a model to torch.export as a function from tensors to tensors."""

    def __init__(self, model: nn.Module, arguments: Structure, results: list[Structure]) -> None:
        super().__init__()
        self.model = model
        # Closures, because torch.export restores attributes once it is done.
        self.arguments: Callable[[], Structure] = lambda: arguments
        self.returned = results.append

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        args, kwargs = self.arguments().fill(iter(tensors))
        outputs: list[Tensor] = []
        self.returned(flatten(self.model(*args, **kwargs), outputs))
        after: list[Tensor] = []
        unchanged = flatten((args, kwargs), after) == self.arguments()
        if not unchanged or any(map(operator.is_not, after, tensors)):
            raise AutoChunkError(
                "the model changes a list, dictionary or object among its arguments "
                "(a key-value cache?), which a compiled model cannot do"
            )
        return outputs


def _export(model: nn.Module, call: Call) -> tuple[ExportedProgram, Structure]:
    results: list[Structure] = []
    # Fresh objects, or torch.export would take a tensor that is passed twice for one input.
    inputs = tuple(x.detach() for x in call.tensors)
    try:
        with torch.no_grad():
            program = torch.export.export(_TensorsOnly(model, call.structure, results), inputs)
    except _DATA_DEPENDENT as error:
        where = locate_failure(error, model)
        name = str(getattr(error, "func", "control flow"))
        reason = "it depends on a tensor's values, and tracing cannot go on past it"
        op = UnsupportedOp(name, where.module, where.file, where.line, reason)
        raise UnsupportedOpError([op]) from error
    return program, results[-1]


def _functionalize(program: ExportedProgram) -> ExportedProgram:
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # PyTorch's, about its own internals.
        functional: ExportedProgram = program.run_decompositions({})
    return functional


def _key(target: str | None) -> str:
    return str(target).removeprefix("model.")


def _held_tensor(model: nn.Module, path: str) -> Tensor | None:
    owner, _, name = path.rpartition(".")
    try:
        held = getattr(model.get_submodule(owner), name)
    except AttributeError:
        return None
    return held if isinstance(held, Tensor) else None


def _check_outputs(outputs: Sequence[Value], result: Structure) -> None:
    def check(part: Structure) -> None:
        if issubclass(part.cls, torch.SymInt | torch.SymFloat | torch.SymBool):
            raise AutoChunkError("the model returns a Python number that depends on a tensor")
        for child in part.children:
            check(child)

    check(result)
    if not outputs:
        raise AutoChunkError("the model returns no tensor")


@_without_collection()
def capture(model: nn.Module, call: Call) -> Capture:
    traced, result = _export(model, call)
    program = traced if replace_local_mutations(traced.graph_module) else _functionalize(traced)
    root = type(model).__name__
    names = call.names(parameter_names(model))
    for name, x in zip(names, call.tensors, strict=True):
        if x.dtype not in g.ELEMENT_TYPES or x.layout != torch.strided:
            raise AutoChunkError(f"input {name} is unsupported: it is {x.dtype} and {x.layout}")
    inputs = {n: g.argument(x.shape, x.dtype) for n, x in zip(names, call.tensors, strict=True)}
    arguments = iter(inputs.values())
    sources: dict[Value, tuple[str, Tensor]] = {}

    def source(spec: InputSpec) -> Value | None:
        if spec.kind == InputKind.USER_INPUT:
            return next(arguments)
        key = _key(spec.target)
        tensor = _held_tensor(model, key)
        if tensor is None:
            constant = program.constants.get(str(spec.target))
            if not isinstance(constant, Tensor):
                return None
            tensor = constant
        value = g.weight(key, tensor.shape, tensor.dtype)
        sources[value] = key, tensor
        return value

    specs = program.graph_signature.input_specs
    placeholders = program.graph.find_nodes(op="placeholder")
    values = list(map(source, specs))
    for i, (value, node) in enumerate(zip(values, placeholders, strict=True)):
        # Only a literal such as `torch.tensor([1, 2])` is sure never to change.
        is_literal = any("lift_fresh" in str(user.target) for user in node.users)
        if value and is_literal and (tensor := sources[value][1]).numel() <= _TABLE_LIMIT:
            values[i] = g.table(tensor) if tensor.dtype in g.ELEMENT_TYPES else value

    translator = Translator(functools.partial(locate, prefix="model", root=root))
    produced = translator.translate(program.graph_module, values)

    returned: list[Value] = []
    updates: dict[int | str, Value] = {}
    positions = [spec.arg.name for spec in specs if spec.kind == InputKind.USER_INPUT]
    for spec, value in zip(program.graph_signature.output_specs, produced, strict=True):
        if spec.kind == OutputKind.USER_OUTPUT:
            returned.append(value)
        elif spec.kind == OutputKind.USER_INPUT_MUTATION:
            updates[positions.index(spec.target)] = value
        elif spec.kind != OutputKind.TOKEN:
            updates[_key(spec.target)] = value
    output_names = [
        *(name or "output" for name in result.paths("output" if result.kind == "sequence" else "")),
        *(f"new.{names[t] if isinstance(t, int) else t}" for t in updates),
    ]
    outputs = dict(zip(output_names, [*returned, *updates.values()], strict=True))

    function = translator.function
    for value in outputs.values():
        function.append(value, Location(root))
    if unsupported := translator.unsupported(outputs.values()):
        raise UnsupportedOpError(list(dict.fromkeys(unsupported)))
    _check_outputs(list(outputs.values()), result)

    needed = function.needed_for(outputs.values())
    used = dict(sources[value] for value in needed if value in sources)
    used |= {key: tensor for key, tensor in sources.values() if key in updates}
    weights = {key: x for key, x in used.items() if _held_tensor(model, key) is x}
    constants = {key: x for key, x in used.items() if key not in weights}
    convolutions = (value for value in needed if value.assembly.startswith("graph.conv"))
    convolved = {
        sources[x][0] for op in convolutions for x in op.operands[1].operands if x in sources
    }
    filters = [key for key in weights if key in convolved]
    return Capture(
        function, inputs, outputs, result, list(updates), weights, constants, filters, traced
    )


def find_unsupported(model: nn.Module, call: Call) -> tuple[fx.GraphModule, Structure, set[str]]:
    """Returns `model` as a graph on flat tensors, and the names of the nodes that we lack.

    The graph changes a tensor in place only in its last nodes.
    """
    traced, result = _export(model, call)
    program = _functionalize(traced)
    translator = Translator(lambda _: Location(""))
    examples = (node.meta["val"] for node in program.graph.find_nodes(op="placeholder"))
    inputs = [g.argument(x.shape, x.dtype) if isinstance(x, Tensor) else x for x in examples]
    translator.translate(program.graph_module, inputs)
    graph = program.module(check_guards=False)
    graph.graph.set_codegen(fx.graph.CodeGen())
    graph.recompile()
    return graph, result, {node.name for node in translator.refused}
