"""Joins a traced model's inputs, weights and results to its translated ops."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from autochunk import _graph as g
from autochunk._frontend.locations import locate
from autochunk._frontend.mutation import replace_local_mutations
from autochunk._frontend.printer import Function
from autochunk._frontend.trace import (
    PREFIX,
    Observations,
    functionalize,
    survives_channels_last,
    trace,
    weight_key,
)
from autochunk._frontend.translate import Translator
from autochunk._graph import Location, Value
from autochunk._structure import Call, Structure
from autochunk.errors import AutoChunkError, UnsupportedOpError

#: The most elements that a tensor made inside `forward` may have to be written in the text.
_TABLE_LIMIT = 256

#: An input's position, or a weight's key.
Source: TypeAlias = int | str


class Differentiation(NamedTuple):
    """What a graph that was captured for training has beyond the model's own inputs and results."""

    #: Whether a seed for random numbers follows the inputs.
    takes_seed: bool
    #: The results whose gradients are the last inputs.
    tracked: list[int]
    #: The tensors whose gradients are the last outputs. A filter's is channels-last.
    sources: list[Source]
    filters: list[str]
    #: The updated tensors whose old values the gradients depend on.
    remembered: list[Source]


@dataclass
class Capture:
    """A model's graph for one form of call."""

    function: Function
    inputs: dict[str, Value]
    #: The tensors of `result`, and then the new value of each tensor in `updates`.
    outputs: dict[str, Value]
    result: Structure
    #: What the model changes in place.
    updates: list[Source]
    #: The weights that the model holds, by attribute path.
    weights: dict[str, Tensor]
    #: The weights that it makes on the fly, or reaches in some other way.
    constants: dict[str, Tensor]
    #: The convolution filters among `weights`.
    filters: list[str]
    #: Whether the model would still run with the given filters restrided.
    survives_channels_last: Callable[[list[str]], bool]
    differentiation: Differentiation | None = None

    def text(self, weights_file: str | None = None) -> str:
        return self.function.print(self.inputs, self.outputs, weights_file)


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Tracing makes many objects that all stay alive; scanning them costs a third of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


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


def named(names: Iterable[str], values: Iterable[Value]) -> dict[str, Value]:
    result: dict[str, Value] = {}
    for name, value in zip(names, values, strict=True):
        while name in result:  # The keys 1 and "1" give the same name.
            name += "_"
        result[name] = value
    return result


def declare_inputs(model: nn.Module, call: Call) -> dict[str, Value]:
    names = call.names(parameter_names(model))
    for name, x in zip(names, call.tensors, strict=True):
        if x.dtype not in g.ELEMENT_TYPES or x.layout != torch.strided:
            raise AutoChunkError(f"input {name} is unsupported: it is {x.dtype} and {x.layout}")
    return named(names, (g.argument(x.shape, x.dtype) for x in call.tensors))


def is_table(node: fx.Node, tensor: Tensor) -> bool:
    """Whether the tensor that `node` brings is written in the text, and is no weight."""
    # Only a literal such as `torch.tensor([1, 2])` is sure never to change.
    is_literal = any("lift_fresh" in str(user.target) for user in node.users)
    return is_literal and tensor.numel() <= _TABLE_LIMIT and tensor.dtype in g.ELEMENT_TYPES


def _placeholders(
    model: nn.Module, program: ExportedProgram, inputs: Iterator[Value]
) -> tuple[list[Value | None], dict[Value, tuple[str, Tensor]]]:
    """A value for each input of `program`, and the key and tensor of those that are weights."""
    values: list[Value | None] = []
    sources = {}
    nodes = program.graph.find_nodes(op="placeholder")
    for spec, node in zip(program.graph_signature.input_specs, nodes, strict=True):
        if spec.kind == InputKind.USER_INPUT:
            values.append(next(inputs))
            continue
        key = weight_key(spec.target)
        held = _held_tensor(model, key)
        tensor = program.constants.get(str(spec.target)) if held is None else held
        if not isinstance(tensor, Tensor):
            values.append(None)
        elif is_table(node, tensor):
            values.append(g.table(tensor))
        else:
            values.append(value := g.weight(key, tensor.shape, tensor.dtype))
            sources[value] = key, tensor
    return values, sources


def _split_outputs(
    program: ExportedProgram, produced: Sequence[Value]
) -> tuple[list[Value], dict[Source, Value]]:
    """The results, and the new value of each input or weight that is changed in place."""
    returned = []
    updates: dict[Source, Value] = {}
    signature = program.graph_signature
    for spec, value in zip(signature.output_specs, produced, strict=True):
        if spec.kind == OutputKind.USER_OUTPUT:
            returned.append(value)
        elif spec.kind == OutputKind.USER_INPUT_MUTATION:
            updates[list(signature.user_inputs).index(spec.target)] = value
        elif spec.kind != OutputKind.TOKEN:
            updates[weight_key(spec.target)] = value
    return returned, updates


@without_collection()
def capture(model: nn.Module, call: Call) -> Capture:
    inputs = declare_inputs(model, call)
    traced, seen = trace(model, call)
    program = traced if replace_local_mutations(traced.graph_module) else functionalize(traced)
    placeholders, sources = _placeholders(model, program, iter(inputs.values()))
    root = type(model).__name__
    translator = Translator(functools.partial(locate, prefix=PREFIX, root=root))
    returned, updates = _split_outputs(
        program, translator.translate(program.graph_module, placeholders)
    )
    survives = functools.partial(survives_channels_last, traced)
    return assemble(model, translator, seen, inputs, sources, returned, updates, survives)


def assemble(
    model: nn.Module,
    translator: Translator,
    seen: Observations,
    inputs: dict[str, Value],
    sources: Mapping[Value, tuple[str, Tensor]],
    returned: Sequence[Value],
    updates: Mapping[Source, Value],
    survives: Callable[[list[str]], bool],
    gradients: Sequence[Value] = (),
) -> Capture:
    """Checks a translated graph, and finds the weights among `sources` that it needs.

    That includes those for `gradients`, which the caller adds to the outputs.
    """
    paths = seen.result.paths("output" if seen.result.kind == "sequence" else "")
    names = [path or "output" for path in paths]
    names += [f"new.{list(inputs)[key] if isinstance(key, int) else key}" for key in updates]
    outputs = named(names, [*returned, *updates.values()])
    function = translator.function
    results = [*outputs.values(), *gradients]
    for value in results:
        function.append(value, Location(type(model).__name__))
    function.assertions = translator.assertions(results)
    results += function.assertions
    if unsupported := translator.unsupported(results):
        raise UnsupportedOpError(list(dict.fromkeys(unsupported)))
    _check_outputs(list(outputs.values()), seen.result)

    needed = function.needed_for(results)
    used = dict(sources[value] for value in needed if value in sources)
    if state := sorted(seen.hidden_state & used.keys()):
        raise AutoChunkError(
            f"the model carries {', '.join(state)} from one call to the next; "
            "register it as a buffer and change it in place, as with copy_()"
        )
    used |= {key: tensor for key, tensor in sources.values() if key in updates}
    weights = {key: x for key, x in used.items() if _held_tensor(model, key) is x}
    constants = {key: x for key, x in used.items() if key not in weights}
    kernels = (op.operands[1] for op in needed if op.assembly.startswith("graph.conv"))
    convolved = {sources[x][0] for kernel in kernels for x in kernel.operands if x in sources}
    filters = [key for key in weights if key in convolved]
    return Capture(
        function, inputs, outputs, seen.result, list(updates), weights, constants, filters, survives
    )


def find_unsupported(model: nn.Module, call: Call) -> tuple[fx.GraphModule, Structure, set[str]]:
    """Returns `model` as a graph on flat tensors, and the names of the nodes that we lack.

    The graph changes a tensor in place only in its last nodes.
    """
    traced, seen = trace(model, call)
    program = functionalize(traced)
    translator = Translator(lambda _: Location(""))
    examples = (node.meta["val"] for node in program.graph.find_nodes(op="placeholder"))
    inputs = [g.argument(x.shape, x.dtype) if isinstance(x, Tensor) else x for x in examples]
    translator.translate(program.graph_module, inputs)
    graph = program.module(check_guards=False)
    graph.graph.set_codegen(fx.graph.CodeGen())
    graph.recompile()
    return graph, seen.result, {node.name for node in translator.refused}
