"""Collects ops in the model's own order and prints them as a module."""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from autochunk._dialect.graph import ELEMENT_TYPES, Location, Value, quote

FORMAT_VERSION = 1

#: These may leave elements of their first operand unread.
_SELECTIVE = ("slice", "gather", "pool", "resample", "grid_sample")


class Storage(NamedTuple):
    """How the tensors of a function are stored."""

    #: For an argument, a weight or a constant: another of these, or a transposition of one.
    substitutes: Mapping[Value, Value] = {}
    #: Those of the arguments, after substitution, and of the results' names that are on the host.
    host_arguments: Collection[Value] = ()
    host_results: Collection[str] = ()

    def stored(self, value: Value) -> Value:
        substitute = self.substitutes.get(value)
        return (substitute.operands or [substitute])[0] if substitute else value


def _type(value: Value) -> str:
    return f"tensor<{'x'.join((*map(str, value.shape), ELEMENT_TYPES[value.dtype]))}>"


@functools.lru_cache(4096)
def _location(location: Location) -> str:
    source = f"({quote(location.file)}:{location.line}:0)" if location.file else ""
    return f"loc({quote(location.module)}{source})"


def _attributes(name: str, gradient: bool | str, is_on_host: bool) -> str:
    attributes = [f"graph.name = {quote(name)}", *["graph.host"] * is_on_host]
    if gradient:
        attributes.append("graph.gradient" + ("" if gradient is True else f' = "{gradient}"'))
    return f"{{{', '.join(attributes)}}}"


class Function:
    """The body of `@main`."""

    def __init__(self) -> None:
        self._ops: dict[Value, Location] = {}
        #: The arguments that are gradients, and by name the results, with what each is that of.
        self.gradient_arguments: set[Value] = set()
        self.gradient_results: dict[str, str] = {}
        #: These run although no result depends on them.
        self.assertions: list[Value] = []

    def append(self, value: Value, location: Location) -> None:
        """Adds `value`'s op, after those of its operands that are still missing."""
        pending = [value]
        while pending:
            missing = [x for x in pending[-1].operands if x not in self._ops]
            if missing:
                pending.extend(reversed(missing))
            else:
                self._ops.setdefault(pending.pop(), location)

    def locate(self, value: Value) -> Location:
        return self._ops[value]

    def needed_for(self, results: Iterable[Value]) -> list[Value]:
        """The values on which `results` depend, in order."""
        needed = set(results)
        for value in reversed(self._ops):
            if value in needed:
                needed.update(value.operands)
        return [value for value in self._ops if value in needed]

    def computed_in_full(self, results: Iterable[Value]) -> set[Value]:
        """The values of which `results` are sure to need every element."""
        whole = set(results)
        for value in reversed(self._ops):
            if value in whole:
                whole.update(value.operands[value.op in _SELECTIVE :])
        return whole

    def print(
        self,
        arguments: Mapping[str, Value],
        results: Mapping[str, Value],
        weights_file: str | None,
        storage: Storage,
    ) -> str:
        names: dict[Value, str] = {}
        parameters, result_types = [], []
        for name, x in arguments.items():
            names[stored := storage.stored(x)] = f"%arg{len(names)}"
            marks = _attributes(
                name, x in self.gradient_arguments, stored in storage.host_arguments
            )
            parameters.append(f"{names[stored]}: {_type(stored)} {marks}")
        for name, x in results.items():
            gradient = self.gradient_results.get(name, False)
            marks = _attributes(name, gradient, name in storage.host_results)
            result_types.append(f"{_type(x)} {marks}")
        attributes = f"graph.version = {FORMAT_VERSION}"
        if weights_file:
            attributes += f", graph.weights = {quote(weights_file)}"

        lines = [
            f"module attributes {{{attributes}}} {{",
            f"  func.func @main({', '.join(parameters)}) -> ({', '.join(result_types)}) {{",
        ]

        def add(value: Value, location: Location) -> str:
            if value not in names:
                assembly = f"graph.{value.op} {value.assembly}".replace("%", "%s")
                assembly %= tuple(names[x] for x in value.operands)
                types = _type(value)
                if value.prints_operand_types:
                    types = f"({_types(value.operands)}) -> {types}"
                names[value] = f"%{len(lines) - 2}"
                lines.append(f"    {names[value]} = {assembly} : {types} {_location(location)}")
            return names[value]

        for value in self.needed_for([*results.values(), *self.assertions]):
            add(storage.stored(value), self._ops[value])
            names[value] = add(storage.substitutes.get(value, value), self._ops[value])
        returned = list(results.values())
        lines.append(f"    return {', '.join(names[x] for x in returned)} : {_types(returned)}")
        return "\n".join([*lines, "  }", "}", ""])


def _types(values: Sequence[Value]) -> str:
    return ", ".join(map(_type, values))
