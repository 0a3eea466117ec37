"""Builds a snapshot of what a call reads, and hands the call copies to work on.

A module's attributes are observed one by one as they are read. Containers and
plain objects are observed whole, and copied. Globals, closure cells and classes
are observed when code that names them starts to run; they cannot be copied, so
they are *shared* with the rest of the process.
"""

from __future__ import annotations

import collections
import copy
import enum
import functools
import gc
import io
import os
import pickle
import random
import sys
import types
import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from types import CellType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from autochunk._state.code import (
    PLAIN_OBJECTS,
    assigns_globals,
    global_names,
    is_model_code,
    names_in_text,
)
from autochunk._state.numbers import Changes, Tape
from autochunk._state.snapshot import (
    BY_ELEMENTS,
    MISSING,
    Node,
    Snapshot,
    Wrapper,
    attribute_of,
    elements_of,
    is_wrapper,
    items_of,
    same,
)

REGISTRIES = ("_parameters", "_buffers", "_modules")

_COPIED = (dict, collections.OrderedDict, collections.defaultdict, list, collections.deque, set)
_SIMPLE = (int, float, str, bytes, type, enum.Enum, types.NoneType)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_FIELDS: dict[type[Any], Sequence[str]] = {
    CellType: ["cell_contents"],
    FunctionType: ["__code__"],
    MethodType: ["__func__", "__self__"],
    functools.partial: ["func", "args", "keywords"],
}
#: Where a decorator keeps the functions behind an entry of a class or of a Python module.
_DECORATED: dict[type[Any], Sequence[str]] = {
    property: ("fget", "fset"),
    functools.cached_property: ("func",),
    **dict.fromkeys((staticmethod, classmethod, functools._lru_cache_wrapper), ("__wrapped__",)),
}
#: The entries of a class that are patched while tracing, or that Python adds when it likes.
_UNWATCHED = {
    *("__getattribute__", "__setattr__", "__delattr__", "__init__"),
    *("__slotnames__", "__annotations__", "__dataclass_fields__", "__doc__"),
}


@dataclass(eq=False)
class Holder:
    """An object that the call could change, and what was in it."""

    node: Node
    #: The object that the call works on.
    live: Any
    is_shared: bool
    items: dict[Any, Any] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    #: Whether it is a namespace, of which `items` has only the entries that were read.
    is_namespace: bool = False
    #: The class whose dictionary it is.
    cls: type[Any] | None = None
    #: The keys that were assigned to, perhaps with the value that they had.
    assigned: set[str] = field(default_factory=set)
    #: For the shadow of a module, the attributes that the module itself had.
    original: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(node: Node, value: object, attributes: Collection[str], *, is_shared: bool) -> Holder:
        fields = {name: attribute_of(value, name) for name in attributes}
        return Holder(node, value, is_shared, items_of(value), fields)


def join(path: str, key: object) -> str:
    if type(key) is str and key in (
        "__dict__",
        "__self__",
        "__wrapped__",
        "cell_contents",
        *REGISTRIES,
    ):
        return path
    name = key if isinstance(key, int | str) else type(key).__name__
    return f"{path}.{name}" if path else str(name)


def _is_constant(value: Any) -> bool:
    cls = type(value)
    if issubclass(cls, (*_SIMPLE, ModuleType)):
        return True
    if issubclass(cls, tuple):
        return all(map(_is_constant, value))
    if issubclass(cls, (Tensor, nn.Module, Wrapper, *BY_ELEMENTS, *_COPIED, *PLAIN_OBJECTS)):
        return False
    if cls is FunctionType:
        return not is_model_code(value.__globals__.get("__name__"))
    return cls not in _FIELDS and not is_model_code(cls.__module__)


def _fields_of(value: object) -> Sequence[str]:
    cls = type(value)
    if issubclass(cls, Wrapper):
        return ["__wrapped__"]
    if cls in _FIELDS or cls in _COPIED:
        return _FIELDS.get(cls, ())
    bases = (base for base in cls.__mro__ if "__slots__" in vars(base))
    members = (x for base in bases for x in vars(base).values())
    slots = [x.__name__ for x in members if type(x) is types.MemberDescriptorType]
    slots = [x for x in slots if type(getattr(cls, x)) is types.MemberDescriptorType]
    return [name for name in ("__dict__", *slots) if attribute_of(value, name) is not MISSING]


def _blank_copy(value: object) -> Any:
    """Something to put copies of the contents in, or else the value itself."""
    cls = type(value)
    if cls in _COPIED or cls is types.SimpleNamespace:
        return copy.copy(value)
    is_plain = cls.__new__ is object.__new__ and not hasattr(cls, "__del__")
    return object.__new__(cls) if is_plain and not issubclass(cls, Wrapper) else value


def _functions_in(value: Any) -> list[FunctionType]:
    if type(value) is FunctionType:
        return [value]
    names = _DECORATED.get(type(value), ())
    return [x for name in names for x in _functions_in(getattr(value, name))]


class Reads:
    def __init__(self, changes: Changes | None, shared: Collection[int]) -> None:
        """`shared` has the ids of objects that are not to be copied."""
        self.snapshot = Snapshot()
        self.tape = Tape()
        self.holders: list[Holder] = []
        #: By id, the node of each object that was met and of each copy.
        self.nodes: dict[int, Node] = {}
        self.originals: dict[Node, Any] = {}
        #: The nodes that more than one edge leads to.
        self.aliased: set[Node] = set()
        #: The objects that were copied, and later turned out to be shared.
        self.conflicts: set[Node] = set()
        #: By id, the model's code that has run.
        self.codes: dict[int, CodeType] = {}
        #: By id, the objects whose contents cannot be observed, and their paths.
        self.opaque: dict[int, tuple[object, str]] = {}
        self.names: set[str] = set()
        self._texts: set[str] = set()
        self._changes = changes
        self._shared = shared
        self._given: dict[Node, Any] = {}
        self.shadows: dict[int, Holder] = {}
        self._namespaces: dict[int, Holder] = {}
        self._classes: dict[type[Any], list[dict[str, Any]]] = {}
        self._python_modules: dict[int, ModuleType] = {}
        #: By the id of their code, the functions that have not run yet.
        self._functions: dict[int, list[FunctionType]] = collections.defaultdict(list)
        self._generators: dict[int, tuple[object, bytes]] = {}
        self._fixed_edges: list[object] = []

    def observe_roots(self, values: Sequence[object], paths: Sequence[str]) -> list[Any]:
        """Returns what the call is to be given for each of the values that it brings."""
        observed = [self._observe(x, path, False) for x, path in zip(values, paths, strict=True)]
        self.snapshot.roots = [edge for edge, _ in observed]
        return [given for _, given in observed]

    def finish(self) -> Snapshot:
        self.tape.is_open = False
        for node, value in list(self.originals.items()):
            if issubclass(node.cls, torch.jit.ScriptModule):  # Its attributes are in C++.
                node.elements = elements_of(value)
            elif issubclass(node.cls, Tensor):
                for name in self.names & vars(value).keys():
                    path = join(node.path, name)
                    node.attributes[name] = self._observe(vars(value)[name], path, True)[0]
        self.snapshot.roots += self._fixed_edges
        return self.snapshot

    def node_of(self, value: object, path: str) -> Node:
        """The node of an object that the call has got hold of, by whichever way."""
        if id(value) not in self.nodes:
            self._fix(value, self._observe(value, path, True)[0])
        return self.nodes[id(value)]

    def is_unrepeatable(self) -> bool:
        """Whether the call has drawn a number, changed an array or stepped an iterator."""
        arrays = (node for node in self.originals if issubclass(node.cls, np.ndarray))
        classes = {type(x) for x, _ in self.opaque.values()}
        has_iterator = any(hasattr(x, "__next__") and not issubclass(x, io.IOBase) for x in classes)
        has_generator = any(node.cls is torch.Generator for node in self.originals)
        return (
            any(pickle.dumps(x) != state for x, state in self._generators.values())
            or not all(same(elements_of(self.originals[node]), node.elements) for node in arrays)
            or (has_iterator and "next" in self.names)
            or (has_generator and not self.names.isdisjoint(("initial_seed", "get_state")))
        )

    def _fix(self, value: object, edge: object) -> None:
        self.snapshot.fixed.append(value)
        self._fixed_edges.append(edge)

    # Values

    def _observe(self, value: Any, path: str, shared: bool) -> tuple[Any, Any]:
        """Returns the edge for the snapshot, and what the call is to see."""
        if node := self.nodes.get(id(value)):
            self.aliased.add(node)
            if shared and self._given[node] is not value:
                self._share(node)
                return node, value
            return node, self._given[node]
        cls = type(value)
        may_vary = cls in (int, float) and not shared
        if may_vary and self._changes and self._changes.varies(path, value):
            self.snapshot.numbers.append(node := Node(cls, path))
            return node, self.tape.input(value)
        if _is_constant(value):
            self._observe_constant(value, path)
            return value, value

        node = Node(cls, path)
        if issubclass(cls, (Tensor, nn.Module, *BY_ELEMENTS)) and not issubclass(cls, Wrapper):
            node.elements = elements_of(value) if issubclass(cls, BY_ELEMENTS) else None
            self._register(node, value, value)
            for name, part in vars(value).items() if is_wrapper(value) else ():
                node.attributes[name] = self._observe(part, join(path, name), True)[0]
            return node, value
        given = self._observe_contents(node, value, shared or id(value) in self._shared)
        if cls is FunctionType:
            self._observe_function(value)
        self.observe_class(cls)
        return node, given

    def _register(self, node: Node, value: object, given: object) -> None:
        self.nodes[id(value)] = self.nodes[id(given)] = node
        self.originals[node], self._given[node] = value, given

    def _observe_contents(self, node: Node, value: Any, shared: bool) -> Any:
        cls = node.cls
        given = value if shared else _blank_copy(value)
        is_immutable = cls in (tuple, MethodType) or hasattr(cls, "_make")
        shared = shared or (given is value and not is_immutable)
        self._register(node, value, given)
        holder = Holder(node, given, shared)
        if issubclass(cls, (tuple, *_COPIED)):
            items = items_of(value)
            node.keys = tuple(items)
            for key, item in items.items():
                edge, holder.items[key] = self._observe(item, join(node.path, key), shared)
                node.items[key] = edge
                if given is not value and holder.items[key] is not item:
                    given[key] = holder.items[key]
        for name in _fields_of(value):
            edge, field = self._observe(attribute_of(value, name), join(node.path, name), shared)
            if given is not value and cls is types.SimpleNamespace:
                field = self._adopt(vars(given), field)
            elif given is not value:
                object.__setattr__(given, name, field)
            node.attributes[name], holder.attributes[name] = edge, field
        if not is_immutable:
            self.holders.append(holder)
        elif not shared:
            parts = (holder.attributes or holder.items).values()
            given = MethodType(*parts) if cls is MethodType else tuple.__new__(cls, parts)
            self._register(node, value, given)
        return given

    def observe_again(self, holder: Holder) -> None:
        """Takes the present contents of a shared object for those that the call has found."""
        node, live = holder.node, holder.live
        keys = tuple(node.items if holder.is_namespace else items_of(live))
        node.items, holder.items = {}, {}
        if holder.is_namespace:
            for key in keys:
                self.read(holder, key)
        else:
            self.holders.remove(holder)
            self._observe_contents(node, live, True)

    def _adopt(self, fields: dict[str, Any], copied: dict[str, Any]) -> dict[str, Any]:
        """Lets `fields`, the dictionary of an object that takes no other, be the copy."""
        fields.update(copied)
        node = self.nodes.pop(id(copied))
        self._register(node, self.originals[node], fields)
        next(x for x in reversed(self.holders) if x.live is copied).live = fields
        return fields

    def _share(self, node: Node) -> None:
        """Watches the originals too, as the call can reach them beside their copies."""
        if node in self.conflicts or issubclass(node.cls, nn.Module):
            return
        self.conflicts.add(node)
        value = self.originals.get(node)
        if self._given.get(node) is not value:
            self.holders.append(Holder.of(node, value, node.attributes, is_shared=True))
            for edge in (*node.items.values(), *node.attributes.values()):
                if type(edge) is Node:
                    self._share(edge)

    def _observe_constant(self, value: Any, path: str) -> None:
        cls = type(value)
        if issubclass(cls, ModuleType):
            self.observe_python_module(value)
        elif issubclass(cls, type):
            self.observe_class(value)
        elif cls is FunctionType:
            self._observe_function(value)
        elif cls in (weakref.ref, types.MappingProxyType):
            (target,) = [value()] if cls is weakref.ref else gc.get_referents(value)
            if not _is_constant(target) and not issubclass(type(target), (Tensor, nn.Module)):
                self.aliased.add(self.node_of(target, path))
        elif not issubclass(cls, (*_SIMPLE, tuple, CodeType)):
            owner = value.__self__ if cls is types.BuiltinMethodType else value
            if issubclass(type(owner), _GENERATORS) and type(owner) is not random.SystemRandom:
                self._generators.setdefault(id(owner), (owner, pickle.dumps(owner)))
            elif type(owner) in _COPIED:
                self.aliased.add(self.node_of(owner, path))
            elif owner is value:
                self.opaque.setdefault(id(value), (value, path))

    # Modules

    def shadow(self, module: nn.Module) -> Holder:
        """Holds the module's attributes as the call sees them."""
        if id(module) not in self.shadows:
            node = self.node_of(module, type(module).__name__)
            fields = attribute_of(module, "__dict__")
            inner = node.attributes["__dict__"] = Node(dict, node.path)
            holder = self.shadows[id(module)] = Holder(inner, dict(fields), False, dict(fields))
            holder.original = dict(fields)
            self._register(inner, fields, holder.live)
            self.holders.append(holder)
            self.observe_class(type(module))
            for name in REGISTRIES:
                self.read(holder, name)
        return self.shadows[id(module)]

    def read(self, holder: Holder, name: str) -> None:
        """Observes an entry of a shadow or of a namespace, unless the call has written it."""
        if name in holder.node.items or name in holder.assigned:
            return
        value = (holder.live if holder.is_shared else holder.items).get(name, MISSING)
        path, is_untouched = join(holder.node.path, name), holder.live.get(name) is value
        edge = given = value
        if holder.is_shared and (functions := _functions_in(value)):
            for function in functions:
                self._observe_function(function)
            if type(value) is functools._lru_cache_wrapper:
                self._observe_constant(value, path)
        elif value is not MISSING:
            edge, given = self._observe(value, path, holder.is_shared)
        holder.node.items[name] = edge
        if value is not MISSING:
            holder.items[name] = given
            if is_untouched and not holder.is_shared:
                holder.live[name] = given

    def read_all(self, holder: Holder) -> None:
        if holder.node.keys is None:
            holder.node.keys = tuple(holder.items)
            for name in holder.node.keys:
                self.read(holder, name)

    # Code

    def enter(self, frame: FrameType) -> None:
        """Observes what a function that starts to run can name."""
        code, variables = frame.f_code, frame.f_globals
        if not is_model_code(variables.get("__name__")):
            return
        self.codes[id(code)] = code
        for function in self._functions.pop(id(code), ()):
            self._observe_function(function)

        # Disassembling is slow, and needless where an attribute's name could only match code.
        names: Sequence[str] = [name for name in code.co_names if name in variables]
        is_code = (callable(x) or type(x) is ModuleType for x in map(variables.get, names))
        if assigns_globals(code) or not all(is_code):
            names = global_names(code)
        texts = names_in_text(code)
        for name in (*names, *(texts if "globals" in code.co_names else ())):
            self.read(self._namespace(variables, ""), name)

        new = {*code.co_names, *texts} - self.names
        self._texts.update(texts)
        self.names |= new
        for module in list(self._python_modules.values()):
            self._read_names(module, new)
        for name in new & sys.modules.keys():  # What the function imports itself.
            self.observe_python_module(sys.modules[name])
        if "environ" in code.co_names or "getenv" in code.co_names:
            environment = self._namespace(os.environ._data, "environ")  # type: ignore[attr-defined]
            for key in texts:
                self.read(environment, os.fsencode(key))  # type: ignore[arg-type]

    def _namespace(self, entries: dict[Any, Any], path: str) -> Holder:
        if id(entries) not in self._namespaces:
            holder = Holder(Node(type(entries), path), entries, True, is_namespace=True)
            self._namespaces[id(entries)] = holder
            self.holders.append(holder)
            self._fix(entries, holder.node)
        return self._namespaces[id(entries)]

    def observe_python_module(self, module: ModuleType) -> None:
        if id(module) not in self._python_modules and issubclass(type(module), ModuleType):
            self._python_modules[id(module)] = module
            self._read_names(module, set(self.names))

    def _read_names(self, module: ModuleType, names: set[str]) -> None:
        """Of PyTorch's and Python's own modules, only a function is likely to be replaced."""
        entries = attribute_of(module, "__dict__")
        title = entries.get("__name__", "")
        absent = self._texts if is_model_code(title) else ()
        for name in sorted(x for x in names if x in entries or x in absent):
            value = entries.get(name)
            is_routine = issubclass(
                type(value), (FunctionType, types.BuiltinMethodType, MethodType)
            )
            if is_model_code(title) or is_routine or type(value) is ModuleType:
                self.read(self._namespace(entries, title), name)

    def observe_class(self, cls: type[Any]) -> None:
        if cls in self._classes:
            return
        # The dictionaries behind the read-only views.
        self._classes[cls] = gc.get_referents(*map(vars, cls.__mro__))
        for base, entries in zip(cls.__mro__, self._classes[cls], strict=True):
            is_watched = is_model_code(base.__module__) and not issubclass(base, Wrapper)
            if is_watched and id(entries) not in self._namespaces:
                holder = self._namespace(entries, base.__name__)
                holder.cls = base
                for name in [x for x in entries if x not in _UNWATCHED]:
                    self.read(holder, name)

    def read_from_class(self, cls: type[Any], name: str) -> Any:
        """An entry of a class or of its bases. It matters that those before it have none."""
        for entries in self._classes[cls]:
            if name in entries:
                return entries[name]
            if holder := self._namespaces.get(id(entries)):
                self.read(holder, name)
        return MISSING

    def _observe_function(self, function: FunctionType) -> None:
        """Its cells and defaults matter only if it runs."""
        code = function.__code__
        if not is_model_code(function.__globals__.get("__name__")):
            # Of a decorator's wrapper, only the wrapped function matters.
            if type(wrapped := vars(function).get("__wrapped__")) is FunctionType:
                self._observe_function(wrapped)
            return
        has_attributes = vars(function) and "__wrapped__" not in vars(function)
        if id(code) not in self.codes and not has_attributes:
            self._functions[id(code)].append(function)
            return
        if (node := self.nodes.get(id(function))) is None:
            self._register(node := Node(FunctionType, function.__name__), function, function)
            self._fix(function, node)
        if "__closure__" in node.attributes:
            return
        node.attributes |= {"__code__": code, "__closure__": None}
        if function.__closure__:
            closure = node.attributes["__closure__"] = Node(tuple, node.path)
            for i, name in enumerate(code.co_freevars):
                closure.items[i] = self._observe(function.__closure__[i], name, True)[0]
        for name in ("__defaults__", "__kwdefaults__", "__dict__"):
            if value := getattr(function, name):
                node.attributes[name] = self._observe(value, function.__name__, True)[0]
