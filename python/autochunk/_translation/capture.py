"""Joins a recorded model's inputs, weights and results to its translated ops."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, fx

from autochunk._dialect import complex_numbers as c
from autochunk._dialect import graph as g
from autochunk._dialect.graph import Location, Value
from autochunk._dialect.printer import Storage
from autochunk._lowerings.randomness import Randomness
from autochunk._native.files import COMPLEX_SUFFIX, stored_name
from autochunk._tracing.script import Recording, Source
from autochunk._tracing.trace import Request, Trace, without_collection
from autochunk._tracing.tracer import Subject
from autochunk._translation import float8
from autochunk._translation.translate import Translator
from autochunk.errors import AutoChunkError, UnsupportedOpError

#: The most elements that a tensor made inside `forward` may have to be written in the text.
_TABLE_LIMIT = 256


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


def _named(names: Iterable[str], values: Iterable[Value]) -> dict[str, Value]:
    result: dict[str, Value] = {}
    for name, value in zip(names, values, strict=True):
        while name in result:  # The keys 1 and "1" give the same name.
            stem = name.removesuffix(COMPLEX_SUFFIX)
            name = f"{stem}_{name[len(stem) :]}"
        result[name] = value
    return result


def _stored_type(shape: g.Shape, dtype: torch.dtype) -> tuple[g.Shape, torch.dtype]:
    return ((*shape, 2), dtype.to_real()) if dtype.is_complex else (shape, dtype)


def _as_held(stored: Value, dtype: torch.dtype) -> Value:
    return c.unpack(stored) if dtype.is_complex else float8.widen(stored, dtype)


def _check_type(name: str, dtype: torch.dtype) -> None:
    if dtype.to_real() not in g.ELEMENT_TYPES:
        raise AutoChunkError(f"{name} is unsupported: it is {dtype}")


class Capture:
    """A model's graph in the dialect, for one form of call."""

    @without_collection()
    def __init__(
        self, subject: Subject, request: Request, trace: Trace, recording: Recording
    ) -> None:
        arguments = (g.argument(*_stored_type(x.shape, x.dtype)) for x in request.inputs)
        types = (x.dtype for x in request.inputs)
        self.inputs = _named(map(stored_name, request.names("tensor"), types), arguments)
        for name, x in self.inputs.items():
            _check_type(f"input {name}", x.dtype)
        #: The weights that the model makes on the fly, by key.
        self.constants: dict[str, Tensor] = {}
        #: The constants that stand for numbers that vary, and their positions on the tape.
        self.scalars: dict[Value, int] = {}
        self.sources: dict[Source, Value] = dict(enumerate(self.inputs.values()))
        #: What the program calls each weight.
        self.stored_keys: dict[str, str] = {}
        #: The gradients of the results, by position.
        self.tangents: dict[int, Value] = {}

        randomness = Randomness()
        translator = Translator(randomness if subject.training else None)
        placeholders = (x for x in recording.graph.nodes if x.op == "placeholder")
        values = [self._declare(x, recording) for x in placeholders]
        results, updates, gradients = translator.translate(recording.graph, values)
        self.function = translator.function
        #: What the model changes in place.
        self.updates: list[Source] = list(updates)
        #: The tensors that the model returns or keeps, and then the new value of each of `updates`.
        self.outputs = _named(
            self._output_names(trace, results), map(c.pack, [*results, *updates.values()])
        )
        order = (*range(len(self.inputs)), *trace.keys)
        gradients = {source: c.pack(gradients[source]) for source in order if source in gradients}

        roots = [*self.outputs.values(), *gradients.values()]
        for value in roots:
            self.function.append(value, Location(subject.title))
        self.function.assertions = translator.assertions(roots)
        if self.function.assertions and not roots:
            raise AutoChunkError("the model checks a tensor's values, but returns no tensor")
        roots += self.function.assertions
        if unsupported := translator.unsupported(roots):
            raise UnsupportedOpError(list(dict.fromkeys(unsupported)))
        returned, changed, derived = cast(Any, recording.graph.output_node().args[0])
        names = [*self.outputs, *(f"the gradient of {self._name_of(x)}" for x in derived)]
        nodes = [*returned, *changed.values(), *derived.values()]
        for name, node in zip(names, nodes, strict=True):
            _check_type(name, node.meta["val"].dtype)

        #: The ops that the graph needs, in order.
        self.ops = self.function.needed_for(roots)
        needed = {*self.ops, *(self.sources[source] for source in updates)}
        used = {key for key, x in self.sources.items() if x in needed}
        #: The keys of the model's own tensors that the graph needs.
        self.weights = [key for key in trace.keys if key in used]
        self.constants = {key: x for key, x in self.constants.items() if key in used}
        self.scalars = {x: position for x, position in self.scalars.items() if x in needed}
        kernels = (x.operands[1] for x in self.ops if x.op in ("conv", "conv_transpose"))
        convolved = {x for kernel in kernels for x in kernel.operands}
        #: The convolution filters among `weights`.
        self.filters = [key for key in self.weights if self.sources[key] in convolved]
        self.differentiation: Differentiation | None = None
        self.seed = randomness.seed if randomness.seed in needed else None
        if gradients or self.seed:
            self._add_gradients(self.seed, gradients)

    def text(self, weights_file: str | None = None, storage: Storage | None = None) -> str:
        return self.function.print(self.inputs, self.outputs, weights_file, storage or Storage())

    def _declare(self, node: fx.Node, recording: Recording) -> Value:
        (kind, key), x = node.meta["role"], node.meta["val"]
        if kind == "tangent":
            stored = g.argument(*_stored_type(x.shape, x.dtype))
            return _as_held(self.tangents.setdefault(key, stored), x.dtype)
        if kind == "scalar":
            value = dataclasses.replace(g.splat(recording.numbers[key], x.dtype), _bounds=None)
            self.scalars[value] = key
            return value
        if kind == "literal":
            if key.numel() == 1 and key.dtype in g.ELEMENT_TYPES:
                return g.reshape(g.splat(key.item(), key.dtype), key.shape)
            if key.numel() <= _TABLE_LIMIT and key.dtype.to_real() in g.ELEMENT_TYPES:
                return c.table(key)
            literal, key = key, f"constant {len(self.constants)}"
            self.constants[key] = literal
        if isinstance(key, str):
            name = self.stored_keys[key] = stored_name(key, x.dtype)
            stored = g.weight(name, *_stored_type(x.shape, float8.stored_type(x.dtype)))
            self.sources.setdefault(key, stored)
        return _as_held(self.sources[key], x.dtype)

    def _name_of(self, source: Source) -> str:
        return list(self.inputs)[source] if isinstance(source, int) else self.stored_keys[source]

    def _output_names(self, trace: Trace, results: Sequence[Value]) -> list[str]:
        result = trace.effects.result
        parts = result.parts("output" if result.kind == "sequence" else "")
        names = [path or "output" for path, part in parts if part.kind == "tensor"]
        names += [f"kept.{i}" for i in range(len(results) - len(names))]
        names = list(map(stored_name, names, (x.dtype for x in results)))
        return [*names, *(f"new.{self._name_of(source)}" for source in self.updates)]

    def _add_gradients(self, seed: Value | None, gradients: Mapping[Source, Value]) -> None:
        function, output_names = self.function, list(self.outputs)
        tangents = self.tangents if gradients else {}
        seeds: Sequence[Value] = [seed] if seed else []
        self.inputs = _named(
            [*self.inputs, *["seed"] * len(seeds), *(f"grad.{output_names[i]}" for i in tangents)],
            [*self.inputs.values(), *seeds, *tangents.values()],
        )
        function.gradient_arguments = set(tangents.values())

        names = [f"grad.{self._name_of(source)}" for source in gradients]
        results = [
            g.move_dim(x, 1, -1) if key in self.filters else x for key, x in gradients.items()
        ]
        self.outputs = _named([*output_names, *names], [*self.outputs.values(), *results])
        added = list(self.outputs)[len(output_names) :]
        for name, (key, value) in zip(added, gradients.items(), strict=True):
            function.append(self.outputs[name], function.locate(value))
            function.gradient_results[name] = "input" if isinstance(key, int) else "weight"
        needed = set(function.needed_for(gradients.values()))
        remembered = [key for key in self.updates if self.sources[key] in needed]
        self.differentiation = Differentiation(
            bool(seeds), list(tangents), list(gradients), self.filters, remembered
        )


def find_unsupported(graph: fx.Graph) -> set[fx.Node]:
    translator = Translator()
    examples = (node.meta["val"] for node in graph.nodes if node.op == "placeholder")
    translator.translate(graph, [g.argument(x.shape, float8.held_type(x.dtype)) for x in examples])
    return set(translator.refused)
