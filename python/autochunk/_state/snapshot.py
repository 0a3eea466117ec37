"""The Python state that a trace has read, and a quick check that it is still so.

A `Snapshot` describes that state by structure, not by identity: another list
with equal contents fits it, and so does another weight of the same type. Binding
a snapshot walks the present objects, which takes milliseconds. The `Binding`
then checks each call in a few loops that stay out of Python: mostly, that no
dictionary has a new version.
"""

from __future__ import annotations

import itertools
import operator
import pathlib
import threading
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch._C._dynamo.guards import TensorGuards, dict_version

#: The value of a key or attribute that is not there.
MISSING: Any = object()
SEQUENCES = (list, deque, set)
#: What changes without becoming another object, and has no dictionary whose version would tell.
BY_ELEMENTS = (np.ndarray, bytearray, ContextVar, threading.local, torch.Generator)

_BY_TEXT = (float, complex, np.generic)  # So that NaN equals itself, and 0.0 is not -0.0.
_BY_EQUALITY = (
    *(int, str, bytes, range, slice, frozenset, BuiltinMethodType, MethodType),
    *(pathlib.PurePath, torch.device),
)


def same(a: Any, b: Any) -> bool:
    """Whether code can be expected to do the same with two constants."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if issubclass(type(a), tuple):
        return len(a) == len(b) and all(map(same, a, b))
    if issubclass(type(a), _BY_TEXT):
        return repr(a) == repr(b)
    return issubclass(type(a), _BY_EQUALITY) and bool(a == b)


def items_of(value: Any) -> dict[Any, Any]:
    """The contents of a container, by key or position."""
    if issubclass(type(value), dict):
        return {key: dict.__getitem__(value, key) for key in value}
    if issubclass(type(value), set):
        return dict.fromkeys(value)
    return dict(enumerate(value)) if issubclass(type(value), (tuple, list, deque)) else {}


def attribute_of(value: object, name: str) -> Any:
    try:
        return object.__getattribute__(value, name)
    except (AttributeError, ValueError):  # The latter is an empty cell.
        return MISSING


def is_wrapper(value: object) -> bool:
    """Whether it is a tensor that is made of others, as torchao's quantised weights are."""
    return issubclass(type(value), Tensor) and hasattr(type(value), "__tensor_flatten__")


class Wrapper:
    """Stands for `__wrapped__`. Its other attributes are of no account to a trace."""

    __wrapped__: Any


class TensorType(NamedTuple):
    """What a trace knows of a tensor."""

    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype
    device: torch.device
    #: None where no gradient is computed.
    requires_grad: bool | None

    @staticmethod
    def of(x: Tensor, *, with_gradients: bool) -> TensorType:
        requires_grad = x.requires_grad if with_gradients else None
        return TensorType(x.shape, x.stride(), x.dtype, x.device, requires_grad)


@dataclass(eq=False)
class Node:
    """An object that a trace has met. An edge leads to another node, or is a constant."""

    cls: type[Any]
    #: How the model would spell it, as in "layers.0.weight".
    path: str
    items: dict[Any, Any] = field(default_factory=dict)
    #: All of a container's keys, unless only `items` matter.
    keys: tuple[Any, ...] | None = None
    attributes: dict[str, Any] = field(default_factory=dict)
    #: Set for a tensor that the trace has used. Its strides matter only if `needs_strides`.
    tensor: TensorType | None = None
    needs_strides: bool = False
    #: Set for a tensor whose elements Python has read, and for each of `BY_ELEMENTS`.
    elements: object = None

    def describes(self, x: Tensor) -> bool:
        if self.tensor is None:
            return True
        shape, strides, dtype, device, requires_grad = self.tensor
        return (
            (x.shape, x.dtype, x.device, x.layout) == (shape, dtype, device, torch.strided)
            and requires_grad in (None, x.requires_grad)
            and (not self.needs_strides or x.stride() == strides)
        )

    def walk(self) -> Iterator[Node]:
        """This node, and those that can be reached from it."""
        found, pending = {self}, [self]
        while pending:
            yield (node := pending.pop())
            edges = (*node.items.values(), *node.attributes.values())
            children = {x for x in edges if type(x) is Node} - found
            found |= children
            pending += children


def elements_of(value: Any) -> object:
    if isinstance(value, Tensor):
        return repr(value.tolist())
    if isinstance(value, ContextVar):
        return (value.get(MISSING),)
    if isinstance(value, threading.local):
        return tuple(vars(value).items())
    if isinstance(value, torch.jit.ScriptModule):
        return value.training, *value.parameters(), *value.buffers()
    if isinstance(value, torch.Generator):  # No program draws from one, so any other will do.
        return value.device
    if isinstance(value, bytearray):
        return bytes(value)
    return value.shape, str(value.dtype), value.tobytes()


@dataclass
class Snapshot:
    #: An edge for each value that a call supplies, and then for each of `fixed`.
    roots: list[Any] = field(default_factory=list)
    #: What the trace reached in other ways: namespaces, and what it found in opaque objects.
    fixed: list[object] = field(default_factory=list)
    #: The nodes whose values each call needs.
    tensors: list[Node] = field(default_factory=list)
    numbers: list[Node] = field(default_factory=list)

    def admits(self, values: Sequence[object]) -> bool:
        """Whether the constants among `values` are the traced ones."""
        return all(type(a) is Node or same(a, b) for a, b in zip(self.roots, values, strict=False))

    def bind(self, values: Sequence[object]) -> Binding | None:
        """None if the state that `values` lead to is not this one."""
        try:
            return Binding(self, values, must_fit=True)
        except _MismatchError:
            return None


class _MismatchError(Exception):
    pass


class _Attributes(NamedTuple):
    owner: object

    def __getitem__(self, name: Any) -> Any:
        return attribute_of(self.owner, name)


#: Where a tensor or a number is looked up. Holding the tensor would keep a replaced one alive.
_Slot: TypeAlias = tuple[Any, Any]


def _stamp(edge: object, value: object) -> object:
    """What stays the same object while an entry need not be bound again."""
    if type(edge) is not Node:
        return value
    return type(value) if edge.cls in (int, float) else value


class Binding:
    """The present objects of a snapshot."""

    def __init__(self, snapshot: Snapshot, values: Sequence[object], *, must_fit: bool) -> None:
        """The call that was traced is served even if it has left something changed."""
        self._snapshot = snapshot
        self._must_fit = must_fit
        self._does_fit = True
        self._objects: dict[Node, Any] = {}
        self._slots: dict[Node, _Slot] = {}
        self._nodes_by_id: dict[int, Node] = {}
        self._dictionaries: list[dict[Any, Any]] = []
        self._entries: list[tuple[Node, dict[Hashable, object]]] = []
        self._empty: list[Iterable[Any]] = []
        self._sequences: list[Any] = []
        self._modules: list[nn.Module] = []
        self._module_dictionaries: list[object] = []
        self._owners: list[object] = []
        self._names: list[str] = []
        self._attributes: list[object] = []
        self._versions: list[int] = []

        self._values = roots = [*values, *snapshot.fixed]
        for position, edge in enumerate(snapshot.roots):
            self._visit(edge, roots[position], (roots, position))
        self._contents = list(itertools.chain.from_iterable(self._sequences))
        self._lengths = list(map(len, self._sequences))
        self._instances = [x for node, x in self._objects.items() if node.attributes]
        self._classes = list(map(type, self._instances))
        self._arrays = [
            node for node in (*self._objects, *self._slots) if node.elements is not None
        ]
        self._holders = [self._slots[node][0] for node in snapshot.tensors]
        self._keys = [self._slots[node][1] for node in snapshot.tensors]
        self._guards = TensorGuards(
            *self.tensors(), dynamic_dims_sizes=None, dynamic_dims_strides=None
        )
        self._expect(self._elements_hold())

    def _expect(self, condition: bool) -> None:
        if not condition and self._must_fit:
            raise _MismatchError
        self._does_fit &= condition

    def __getitem__(self, node: Node) -> Any:
        if node in self._objects:
            return self._objects[node]
        holder, key = self._slots[node]
        return holder[key]

    def has(self, container: object) -> bool:
        return id(container) in self._nodes_by_id

    def tensors(self) -> list[Tensor]:
        return list(map(operator.getitem, self._holders, self._keys))

    def numbers(self, values: Sequence[Any]) -> tuple[float, ...]:
        slots = map(self._slots.__getitem__, self._snapshot.numbers)
        return tuple([(values if holder is self._values else holder)[key] for holder, key in slots])

    def _visit(self, edge: object, value: Any, slot: _Slot) -> None:
        if type(edge) is not Node:
            self._expect(same(edge, value))
        elif type(value) is not edge.cls:
            self._expect(False)
        elif edge in self._objects or edge in self._slots:
            self._expect(self[edge] is value)
        elif issubclass(edge.cls, (Tensor, int, float)):
            self._expect(edge.describes(value))
            self._slots[edge] = slot
            self._visit_attributes(edge, value)
        else:
            self._objects[edge] = value
            is_mutable = not issubclass(edge.cls, (tuple, MethodType, FunctionType))
            self._expect(not is_mutable or self._nodes_by_id.setdefault(id(value), edge) is edge)
            self._visit_items(edge, value)
            self._visit_attributes(edge, value)

    def _visit_attributes(self, node: Node, value: Any) -> None:
        for name, child in node.attributes.items():
            attribute = attribute_of(value, name)
            self._visit(child, attribute, (_Attributes(value), name))
            if name == "__dict__" and issubclass(node.cls, nn.Module):  # Most are, so be quick.
                self._modules.append(value)
                self._module_dictionaries.append(attribute)
                continue
            self._owners.append(value)
            self._names.append(name)
            self._attributes.append(attribute)

    def _visit_items(self, node: Node, value: Any) -> None:
        if node.keys is None and not node.items:
            return
        is_dictionary = issubclass(node.cls, dict)
        version = dict_version(value) if is_dictionary and node.keys != () else 0
        items = value if node.cls is dict else items_of(value)
        self._expect(node.keys is None or tuple(items) == node.keys)
        for key, edge in node.items.items():
            self._visit(edge, items.get(key, MISSING), (value, key))
        if node.keys == ():
            self._empty.append(value)
        elif is_dictionary:
            self._dictionaries.append(value)
            self._versions.append(version)
            self._entries.append((node, self._stamps(node, items)))
        # Reordering an OrderedDict gives it no new version.
        if node.keys and (issubclass(node.cls, SEQUENCES) or node.cls is OrderedDict):
            self._sequences.append(value)

    @staticmethod
    def _stamps(node: Node, items: dict[Any, Any]) -> dict[Hashable, object]:
        stamps = {key: _stamp(edge, items.get(key, MISSING)) for key, edge in node.items.items()}
        return {key: id(x) if isinstance(x, Tensor) else x for key, x in stamps.items()}

    def holds(self, values: Sequence[object]) -> bool:
        """False if anything has been replaced, even by its equal."""
        try:
            return (
                self._does_fit
                and all(map(self._fits, self._snapshot.roots, values, self._values))
                and self._dictionaries_hold()
                and not any(self._empty)
                and list(map(len, self._sequences)) == self._lengths
                and _identical(itertools.chain.from_iterable(self._sequences), self._contents)
                and list(map(type, self._instances)) == self._classes
                and _identical(map(vars, self._modules), self._module_dictionaries)
                and _identical(
                    map(object.__getattribute__, self._owners, self._names), self._attributes
                )
                and self._guards.check(*self.tensors())
                and self._elements_hold()
            )
        except (AttributeError, ValueError):
            return False

    @staticmethod
    def _fits(edge: object, value: object, bound: object) -> bool:
        return same(_stamp(edge, value), _stamp(edge, bound))

    def _dictionaries_hold(self) -> bool:
        versions = list(map(dict_version, self._dictionaries))
        if versions == self._versions:
            return True
        changed = map(operator.ne, versions, self._versions)
        for i in itertools.compress(itertools.count(), changed):
            (node, stamps), items = self._entries[i], self._dictionaries[i]
            if node.keys is not None and tuple(items) != node.keys:
                return False
            if not all(map(same, self._stamps(node, items).values(), stamps.values())):
                return False
        self._versions = versions
        return True

    def _elements_hold(self) -> bool:
        return all(same(elements_of(self[node]), node.elements) for node in self._arrays)


def _identical(a: Iterable[object], b: Iterable[object]) -> bool:
    return all(map(operator.is_, a, b))
