"""Lets one thread run a model on copies of its attributes, while others use the original.

A copy of the model would not do: hooks, closures and bound methods lead back to
the original. So for the time of a trace, `nn.Module` itself asks which thread is
reading or writing.
"""

from __future__ import annotations

import contextlib
import importlib._bootstrap
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType
from typing import Any
from unittest import mock

import torch
from torch import nn

from autochunk._state.code import on_first_call, unobserved
from autochunk._state.reads import REGISTRIES, Holder, Reads, join
from autochunk._state.snapshot import MISSING
from autochunk._state.writes import holds, is_stand_in, keeping_writes

#: Held while tracing, which patches classes, and while weights move.
TRACING_LOCK = threading.RLock()

_MODULE_GLOBALS = vars(torch.nn.modules.module)


def in_this_thread(
    owner: object, name: str, replacement: Callable[..., Any]
) -> contextlib.AbstractContextManager[Any]:
    """Replaces a function of a class or of a Python module, for the calling thread alone."""
    original, thread = getattr(owner, name), threading.get_ident()

    def either(*args: Any, **kwargs: Any) -> Any:
        return (replacement if threading.get_ident() == thread else original)(*args, **kwargs)

    return mock.patch.object(owner, name, either)


def _is_data_descriptor(entry: object) -> bool:
    return hasattr(type(entry), "__set__")


class Sandbox:
    def __init__(self, reads: Reads, substitute: Callable[[FunctionType], Any]) -> None:
        """`substitute` gives what to run for the `forward` or the `generate` of a class."""
        self._reads = reads
        self._substitute = substitute
        #: By id, the modules that the call has made, which are its own to change.
        self._new: dict[int, nn.Module] = {}
        #: What `torch.nn.utils` computes afresh before each call, such as a normalised weight.
        self.scratch: set[tuple[Holder, str]] = set()
        self._is_importing = False
        self._find_and_load = importlib._bootstrap._find_and_load  # type: ignore[attr-defined]
        self._initialize = nn.Module.__init__
        self._set_in_module = nn.Module.__setattr__
        self._delete_in_module = nn.Module.__delattr__

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with (
            TRACING_LOCK,
            in_this_thread(nn.Module, "__init__", self._create),
            in_this_thread(nn.Module, "__getattribute__", self._get),
            in_this_thread(nn.Module, "__setattr__", self._set),
            in_this_thread(nn.Module, "__delattr__", self._delete),
            in_this_thread(importlib._bootstrap, "_find_and_load", self._import),
            on_first_call(self._enter),
        ):
            yield

    def restore_bypassed(self) -> list[str]:
        """Takes back the stand-ins that `object.__setattr__` has put in modules, and names them."""
        paths = []
        for shadow in self._reads.shadows.values():
            fields, before = self._reads.originals[shadow.node], shadow.original
            for name, value in list(fields.items()):
                if value is not before.get(name, MISSING) and holds(value, is_stand_in):
                    paths.append(join(shadow.node.path, name))
                    del fields[name]
                    fields.update({name: before[name]} if name in before else {})
        return paths

    def _enter(self, frame: FrameType) -> bool:
        if not self._is_importing:
            self._reads.enter(frame)
        return not self._is_importing

    def _import(self, name: str, *args: Any) -> Any:
        """An import is no part of the call: its tensors are real, and its changes stay."""
        if name in sys.modules or self._is_importing:
            return self._find_and_load(name, *args)
        self._is_importing = True
        try:
            with (
                unobserved(),
                torch._C.DisableTorchFunction(),
                torch.utils._python_dispatch._disable_current_modes(),
                keeping_writes(self._reads),
            ):
                module = self._find_and_load(name, *args)
            self._reads.observe_python_module(module)
            return module
        finally:
            self._is_importing = False

    def _create(self, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        self._new[id(module)] = module
        self._initialize(module, *args, **kwargs)

    def _get(self, module: nn.Module, name: str) -> Any:
        if name == "__class__" or id(module) in self._new:
            return object.__getattribute__(module, name)
        shadow = self._reads.shadow(module)
        if name == "__dict__":
            if sys._getframe(2).f_globals is not _MODULE_GLOBALS:  # That wants only registries.
                self._reads.read_all(shadow)
            return shadow.live
        entry = self._reads.read_from_class(type(module), name)
        if not _is_data_descriptor(entry):
            self._reads.read(shadow, name)
            if name in shadow.live:
                return shadow.live[name]
        if entry is MISSING:
            raise AttributeError(name)
        if name in ("forward", "generate") and type(entry) is FunctionType:
            entry = self._substitute(entry)
        return entry.__get__(module, type(module)) if hasattr(type(entry), "__get__") else entry

    def _holder_of(self, module: nn.Module, name: str) -> Holder | None:
        """None if `nn.Module` itself knows what to do with this name."""
        if id(module) in self._new:
            return None
        shadow = self._reads.shadow(module)
        is_registered = any(name in shadow.live.get(registry, ()) for registry in REGISTRIES)
        entry = self._reads.read_from_class(type(module), name)
        return None if is_registered or _is_data_descriptor(entry) else shadow

    def _set(self, module: nn.Module, name: str, value: object) -> None:
        shadow = self._holder_of(module, name)
        if shadow is None or isinstance(value, nn.Parameter | nn.Buffer | nn.Module):
            self._set_in_module(module, name, value)  # type: ignore[arg-type]
            return
        shadow.live[name] = value
        shadow.assigned.add(name)
        if sys._getframe(2).f_globals.get("__name__", "").startswith("torch.nn.utils"):
            self.scratch.add((shadow, name))

    def _delete(self, module: nn.Module, name: str) -> None:
        if (shadow := self._holder_of(module, name)) is None:
            self._delete_in_module(module, name)
            return
        self._reads.read(shadow, name)
        if shadow.live.pop(name, MISSING) is MISSING:
            raise AttributeError(name)
