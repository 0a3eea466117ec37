"""Takes the tensors out of nested arguments or results, and puts others back in.

PyTorch's pytrees stop at classes that nobody registered, such as a dataclass
or Hugging Face's key-value cache. A `Structure` opens those too, can be hashed,
and can be stored as JSON.
"""

from __future__ import annotations

import dataclasses
import enum
import pkgutil
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autochunk._state.code import PLAIN_OBJECTS, is_model_code
from autochunk.errors import AutoChunkError

_SCALARS = (type(None), bool, int, float, str)
_NONE: Iterator[Any] = iter(())


class Structure(NamedTuple):
    """A nested value without its tensors."""

    #: "tensor", "constant", "sequence", "mapping" or "object". Never stored are "hole", for any
    #: other value that was taken out, and "again", for a container that has come before.
    kind: str
    cls: type[Any]
    #: A constant's value, the keys of the children, or the number of the earlier container.
    data: Any = None
    children: tuple[Structure, ...] = ()

    def fill(self, tensors: Iterator[Any], holes: Iterator[Any] = _NONE, built: Any = None) -> Any:
        """Rebuilds the value around the next of `tensors` and of `holes`."""
        if self.kind == "tensor":
            return next(tensors)
        if self.kind == "constant":
            return self.data
        if self.kind == "hole":
            return next(holes)
        if self.kind == "again":
            return built[self.data]
        built = [] if built is None else built
        built.append(self._build([child.fill(tensors, holes, built) for child in self.children]))
        return built[-1]

    def _build(self, items: list[Any]) -> Any:
        if self.kind == "sequence":
            return self.cls(*items) if hasattr(self.cls, "_fields") else self.cls(items)
        fields = dict(zip(self.data, items, strict=True))
        if self.kind == "object":
            result = self.cls() if self.cls is SimpleNamespace else object.__new__(self.cls)
            for name, item in fields.items():
                object.__setattr__(result, name, item)
            return result
        if dataclasses.is_dataclass(self.cls):  # Hugging Face outputs drop fields that are None.
            return self.cls(**dict.fromkeys(f.name for f in dataclasses.fields(self.cls)) | fields)
        result = self.cls()
        result.update(fields)
        return result

    def with_constants(self, holes: Iterator[Any]) -> Structure:
        """Has the next of `holes` in place of each hole."""
        if self.kind == "hole":
            return Structure("constant", type(value := next(holes)), value)
        return self._replace(children=tuple([x.with_constants(holes) for x in self.children]))

    def parts(self, prefix: str = "") -> Iterator[tuple[str, Structure]]:
        """Each part with a dotted name, containers after their contents."""
        if self.children:
            keys = self.data or getattr(self.cls, "_fields", range(len(self.children)))
            for key, child in zip(keys, self.children, strict=True):
                yield from child.parts(f"{prefix}.{key}" if prefix else str(key))
        yield prefix, self

    def to_json(self) -> dict[str, Any]:
        if self.kind == "tensor":
            return {"kind": "tensor"}
        if self.kind == "constant":
            return {"kind": "constant", **_constant_to_json(self.data)}
        if self.kind in ("hole", "again"):
            raise AutoChunkError("cannot save a result that is one of the model's own objects")
        return {
            "kind": self.kind,
            "class": _class_name(self.cls),
            "keys": [_constant_to_json(key) for key in self.data or ()],
            "children": [child.to_json() for child in self.children],
        }

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> Structure:
        kind = stored["kind"]
        if kind == "tensor":
            return TENSOR
        if kind == "constant":
            value = _constant_from_json(stored)
            return Structure(kind, type(value), value)
        keys = None if kind == "sequence" else tuple(map(_constant_from_json, stored["keys"]))
        children = tuple(map(Structure.from_json, stored["children"]))
        return Structure(kind, _find_class(stored["class"]), keys, children)


TENSOR = Structure("tensor", Tensor)
_HOLE = Structure("hole", object)


class Leaves:
    """What has been taken out of nested values."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.holes: list[Any] = []
        #: In the order of `Structure.parts`.
        self.containers: list[Any] = []

    def flatten(self, value: Any) -> Structure:
        cls = type(value)
        if issubclass(cls, Tensor):
            self.tensors.append(value)
            return TENSOR
        if cls in _SCALARS:
            return self.leaf(value)
        if issubclass(cls, tuple | list):
            kind, keys, items = "sequence", None, value
        elif issubclass(cls, dict):
            kind, keys, items = "mapping", tuple(value), value.values()
        elif (fields := fields_of(value)) is not None:
            kind, keys, items = "object", tuple(fields), fields.values()
        else:
            return self.leaf(value)
        children = tuple(map(self.flatten, items))
        self.containers.append(value)
        return Structure(kind, cls, keys, children)

    def leaf(self, value: object) -> Structure:
        return Structure("constant", type(value), value)

    def hole(self, value: object) -> Structure:
        self.holes.append(value)
        return _HOLE


def flatten(value: object, tensors: list[Tensor]) -> Structure:
    """Appends the tensors in `value` to `tensors`."""
    leaves = Leaves()
    leaves.tensors = tensors
    return leaves.flatten(value)


def keep_only(value: object, names: Sequence[str | int]) -> Any:
    """A copy of a result with None in all but these of its fields."""
    fields: Mapping[Any, object] | None
    if isinstance(value, tuple | list):
        kind, fields = (
            "sequence",
            dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True)),
        )
    else:
        kind, fields = (
            ("mapping", value) if isinstance(value, dict) else ("object", fields_of(value))
        )
    present = [key for key, x in (fields or {}).items() if x is not None]
    if fields is None or not set(names) <= set(present):
        found = present or f"a {'tensor' if isinstance(value, Tensor) else type(value).__name__}"
        raise ValueError(f"outputs names {list(names)}, but the model returns {found}")
    items = [x if key in names else None for key, x in fields.items()]
    return Structure(kind, type(value), tuple(fields))._build(items)


def fields_of(value: object) -> Mapping[str, object] | None:
    """The attributes of an object that is plain data."""
    cls = type(value)
    is_plain = issubclass(cls, PLAIN_OBJECTS) or is_model_code(cls.__module__)
    if callable(value) or not is_plain or issubclass(cls, (enum.Enum, *_SCALARS)):
        return None
    if hasattr(value, "__dict__"):
        return vars(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _class_name(cls: type[Any]) -> str:
    if not isinstance(cls, type):
        raise AutoChunkError("cannot save a result that has a deque or a defaultdict")
    if "<locals>" in cls.__qualname__:
        raise AutoChunkError(f"cannot save {cls.__qualname__}: define the class at module level")
    return f"{cls.__module__}:{cls.__qualname__}"


def _find_class(name: str) -> type[Any]:
    try:
        cls: type[Any] = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise AutoChunkError(f"the model's arguments or results need the class {name}") from error
    return cls


def _constant_to_json(value: object) -> dict[str, Any]:
    if isinstance(value, enum.Enum):
        return {"enum": _class_name(type(value)), "value": value.name}
    if isinstance(value, _SCALARS):
        return {"value": value}
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if isinstance(value, type):
        return {"class": _class_name(value)}
    raise AutoChunkError(f"cannot save an argument or result of type {type(value).__name__}")


def _constant_from_json(stored: Mapping[str, Any]) -> object:
    if "enum" in stored:
        return getattr(_find_class(stored["enum"]), stored["value"])
    if "dtype" in stored:
        return getattr(torch, stored["dtype"])
    if "device" in stored:
        return torch.device(stored["device"])
    return _find_class(stored["class"]) if "class" in stored else stored["value"]


class Call(Leaves):
    """The arguments of one call. Whatever is neither tensor, text, flag nor None is a hole."""

    def __init__(
        self, parameters: Sequence[str], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> None:
        """Has one structure whether or not `parameters` are passed by name."""
        super().__init__()
        #: How many arguments were given by position.
        self.positional = len(args)
        if kwargs:
            args, kwargs = list(args), dict(kwargs)
            while len(args) < len(parameters) and parameters[len(args)] in kwargs:
                args.append(kwargs.pop(parameters[len(args)]))
            kwargs = {name: kwargs[name] for name in parameters if name in kwargs} | kwargs
        try:
            self.structure = self.flatten((tuple(args), kwargs))
        except RecursionError:
            raise AutoChunkError("an argument contains itself") from None

    def leaf(self, value: object) -> Structure:
        return super().leaf(value) if type(value) in (type(None), bool, str) else self.hole(value)

    def names(self, parameters: Sequence[str]) -> list[str]:
        return argument_names(self.structure, parameters, "tensor")


def argument_names(structure: Structure, parameters: Sequence[str], *kinds: str) -> list[str]:
    """A name for each part of a call that is of one of these kinds, after its parameter."""
    args, kwargs = structure.children
    names = [*parameters, *(f"input{i}" for i in range(len(parameters), len(args.children)))]
    keys = tuple(names[: len(args.children)])
    parts = (*args._replace(data=keys).parts(), *kwargs.parts(), ("", structure))
    return [name for name, part in parts if part.kind in kinds]
