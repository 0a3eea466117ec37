"""Takes the tensors out of nested arguments or results, and puts others back in.

PyTorch's pytrees stop at classes that nobody registered, such as a dataclass
or Hugging Face's key-value cache. A `Structure` opens those too, can be hashed,
and can be stored as JSON.
"""

from __future__ import annotations

import dataclasses
import enum
import pkgutil
import types
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autochunk.errors import AutoChunkError

_SCALARS = (type(None), bool, int, float, str)
_OPAQUE = (enum.Enum, types.ModuleType, torch.SymInt, torch.SymFloat, torch.SymBool)


class Structure(NamedTuple):
    """A nested value with a hole where each tensor was."""

    #: "tensor", "constant", "sequence", "mapping" or "object".
    kind: str
    cls: type[Any]
    #: A constant's value, or the keys of the children.
    data: Any = None
    children: tuple[Structure, ...] = ()

    def fill(self, tensors: Iterator[Tensor]) -> Any:
        """Rebuilds the value around the next of `tensors`."""
        if self.kind == "tensor":
            return next(tensors)
        if self.kind == "constant":
            return self.data
        items = [child.fill(tensors) for child in self.children]
        if self.kind == "sequence":
            return self.cls(*items) if hasattr(self.cls, "_fields") else self.cls(items)
        fields = dict(zip(self.data, items, strict=True))
        if self.kind == "object":
            result = object.__new__(self.cls)
            for name, item in fields.items():
                object.__setattr__(result, name, item)
            return result
        if dataclasses.is_dataclass(self.cls):  # Hugging Face outputs drop fields that are None.
            return self.cls(**dict.fromkeys(f.name for f in dataclasses.fields(self.cls)) | fields)
        result = self.cls()
        result.update(fields)
        return result

    def paths(self, prefix: str) -> Iterator[str]:
        """A dotted name for each tensor."""
        if self.kind == "tensor":
            yield prefix
        if not self.children:
            return
        keys = self.data or getattr(self.cls, "_fields", range(len(self.children)))
        for key, child in zip(keys, self.children, strict=True):
            yield from child.paths(f"{prefix}.{key}" if prefix else str(key))

    def to_json(self) -> dict[str, Any]:
        if self.kind == "tensor":
            return {"kind": "tensor"}
        if self.kind == "constant":
            return {"kind": "constant", **_constant_to_json(self.data)}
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


def flatten(value: object, tensors: list[Tensor]) -> Structure:
    """Appends the tensors in `value` to `tensors`."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return TENSOR
    cls = type(value)
    if cls in _SCALARS:
        return Structure("constant", cls, value)
    if isinstance(value, tuple | list):
        return Structure("sequence", cls, None, _flatten_all(value, tensors))
    if isinstance(value, dict):
        return Structure("mapping", cls, tuple(value), _flatten_all(value.values(), tensors))
    if (fields := _fields(value)) is not None:
        return Structure("object", cls, tuple(fields), _flatten_all(fields.values(), tensors))
    return Structure("constant", cls, value)


def _flatten_all(items: Any, tensors: list[Tensor]) -> tuple[Structure, ...]:
    return tuple([flatten(item, tensors) for item in items])


def _fields(value: object) -> Mapping[str, object] | None:
    """The attributes of an object that is plain data."""
    if callable(value) or isinstance(value, _OPAQUE):
        return None
    if hasattr(value, "__dict__"):
        return vars(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _class_name(cls: type[Any]) -> str:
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


class Call(NamedTuple):
    """The arguments of one call, as tensors and the structure around them."""

    structure: Structure
    tensors: list[Tensor]

    @staticmethod
    def of(parameters: Sequence[str], args: Sequence[object], kwargs: Mapping[str, object]) -> Call:
        """Gives one structure whether or not `parameters` are passed by name."""
        if kwargs:
            args, kwargs = list(args), dict(kwargs)
            while len(args) < len(parameters) and parameters[len(args)] in kwargs:
                args.append(kwargs.pop(parameters[len(args)]))
            kwargs = {name: kwargs[name] for name in parameters if name in kwargs} | kwargs
        tensors: list[Tensor] = []
        return Call(flatten((tuple(args), kwargs), tensors), tensors)

    def key(self) -> Hashable:
        """Equal for the calls that one program can serve."""
        try:
            hash(self.structure)
        except TypeError as error:
            raise TypeError(f"an argument is neither a tensor nor a constant: {error}") from None
        return self.structure, *[(x.shape, x.dtype, x.layout) for x in self.tensors]

    def names(self, parameters: Sequence[str]) -> list[str]:
        """A name for each tensor, after the parameter that takes it."""
        args, kwargs = self.structure.children
        names: list[str] = []
        for i, argument in enumerate(args.children):
            names.extend(argument.paths(parameters[i] if i < len(parameters) else f"input{i}"))
        return [*names, *kwargs.paths("")]
