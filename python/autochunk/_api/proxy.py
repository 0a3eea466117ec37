"""The compiled model: an object of the original's class, whose attributes are the original's."""

from __future__ import annotations

import copy
import functools
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from types import FrameType, MethodType
from typing import Any

import torch
from torch import nn

from autochunk._api.driver import Driver
from autochunk._api.function import CompiledFunction, parameter_names
from autochunk._api.module import CompiledModule
from autochunk._api.pieces import Pieces
from autochunk._calls.programs import Entry, Programs, is_traced_now
from autochunk._generation import is_known, loop_of
from autochunk._native.files import StrPath
from autochunk._state.code import traced_by
from autochunk._state.snapshot import Wrapper
from autochunk._state.structure import Call, Structure
from autochunk._tracing.substitutes import GeneratesError
from autochunk._tracing.trace import OffloadingError
from autochunk.errors import AutoChunkError, MemoryLimitError, UnsupportedOpError
from autochunk.report import Report

#: The proxy's own attributes. Any other is read from the original, and set on it.
_OWN = {
    *("report", "save", "save_report", "__call__", "__wrapped__", "_autochunk"),
    *("__reduce_ex__", "__copy__", "__deepcopy__"),
}
#: The methods that manage a model, even where they are given tensors.
_MANAGEMENT = re.compile(r"(^|_)(save|load|set|register|push)(_|$)|state_dict|^__")
#: Those that change a model, and may call a layer to do so. They must not be stopped halfway.
_SURGERY = re.compile(
    r"(^|_)(add|delete|remove|enable|disable|init|reset|resize|tie|(un)?(fuse|merge|load))(_|$)"
)
_HOOK_REGISTRATION = re.compile(r"register_(full_)?(forward|backward)(_pre)?_hook")


class _ComputesError(BaseException):
    """No `except Exception` in the model is to catch it."""


def _stop_at_a_module(frame: FrameType, *_: object) -> None:
    if frame.f_code is nn.Module._call_impl.__code__:
        raise _ComputesError


class _Forward(CompiledFunction):
    def __init__(self, programs: Programs, entry: Entry) -> None:
        super().__init__(programs, entry)
        self._pieces = Pieces(programs, Proxy.of)
        #: The forms of call that run in pieces.
        self._broken: set[Structure] = set()
        self._driver = Driver(programs, Proxy.of)
        #: Those that call `generate`.
        self._driven: set[Structure] = set()

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._compute(Call(self._entry.parameters, args, kwargs), args, kwargs)

    @property
    def _title(self) -> str:
        return f"{self._programs.subject.title}.{self._entry.method or 'forward'}"

    def _compute(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._broken and call.structure in self._broken and self._pieces.can_run(call):
            return self._pieces.run(self._entry.method, args, kwargs)
        if self._driven and call.structure in self._driven:
            return self._driver.run(self._entry.function, args, kwargs)
        try:
            match = self._programs.find(self._entry, call)
        except MemoryLimitError:
            raise
        except GeneratesError:
            self._driven.add(call.structure)
            return self._compute(call, args, kwargs)
        except AutoChunkError as error:
            if isinstance(error, OffloadingError) or not self._pieces.can_run(call):
                self._give_up(error)
                return self._entry.function(*args, **kwargs)
            message = f"{self._title} runs on the CPU, around its compiled layers: {error}"
        else:
            return match.run(call)
        result = self._pieces.run(self._entry.method, args, kwargs)
        self._broken.add(call.structure)
        warnings.warn(message, stacklevel=4)
        return result

    def _give_up(self, error: AutoChunkError) -> None:
        """Returns if the call may run in PyTorch."""
        raise error


class _Method(_Forward):
    """A method other than `forward`, which may or may not compute."""

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        entry = self._entry
        call = Call(entry.parameters, args, kwargs)
        if not call.tensors:
            if _SURGERY.search(entry.method):
                return entry.function(*args, **kwargs)
            try:
                with traced_by(_stop_at_a_module):
                    return entry.function(*args, **kwargs)
            except _ComputesError:
                pass
        return self._compute(call, args, kwargs)

    def _give_up(self, error: AutoChunkError) -> None:
        limit = self._programs.builder.budget.limit
        if limit not in (None, "auto"):
            preface = f"{self._title} cannot be held to the memory limit: "
            if isinstance(error, UnsupportedOpError):
                raise UnsupportedOpError(error.ops, preface) from error
            raise AutoChunkError(f"{preface}{error}") from error
        if limit:
            message = f"{self._title} runs in PyTorch, with no memory limit: {error}"
            warnings.warn(message, stacklevel=5)


class _Generate(_Method):
    """transformers' `generate`, whose loop runs in Python around compiled steps."""

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        method: Any = self._entry.function
        if isinstance(method, functools.partial):
            args, kwargs = method.args + args, method.keywords | kwargs
            method = method.func
        if not is_known(method):
            return super()._run(args, kwargs)
        loop = loop_of(method)
        if loop is None or "adapter_names" in kwargs:  # For those, peft hooks each layer.
            self._give_up(AutoChunkError("only transformers' own loop is supported"))
            return method(*args, **kwargs)
        from autochunk._generation.loop import generate  # It imports transformers.

        return generate(self._programs, loop, self._give_up, args, kwargs)


def is_generate(function: object) -> bool:
    return is_known(function.func if isinstance(function, functools.partial) else function)


def compile_function(programs: Programs, entry: Entry) -> CompiledFunction:
    if is_generate(entry.function):
        return _Generate(programs, entry._replace(method="generate"))
    return _Forward(programs, entry)


class _Parts(nn.Module):
    """What a proxy has of its own. Hooks on it run around the program, and are not traced."""

    def __init__(self, programs: Programs, model: nn.Module) -> None:
        super().__init__()
        self.programs = programs
        self.call = _Forward(programs, Entry("", model, parameter_names(model.forward)))
        self.methods: dict[str, CompiledFunction] = {}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)

    def has_hooks(self) -> bool:
        forward = self._forward_hooks or self._forward_pre_hooks
        return bool(forward or self._backward_hooks or self._backward_pre_hooks)

    def compiled(self, name: str, function: Callable[..., Any]) -> CompiledFunction:
        if name not in self.methods or self.methods[name].__wrapped__ != function:
            cls = {"forward": _Forward, "generate": _Generate}.get(name, _Method)
            self.methods[name] = cls(
                self.programs, Entry(name, function, parameter_names(function))
            )
        return self.methods[name]


def _as_hook_of(proxy: Proxy, hook: Callable[..., Any], _: nn.Module, *args: Any) -> Any:
    return hook(proxy, *args)


class Proxy(CompiledModule, Wrapper):
    _autochunk: _Parts

    def __init_subclass__(cls) -> None:
        """The original's bases are not to hear of this class."""

    @staticmethod
    def of(model: nn.Module, programs: Programs) -> Proxy:
        proxy: Proxy = object.__new__(_proxy_class(type(model)))  # type: ignore[arg-type]
        object.__setattr__(proxy, "__wrapped__", model)
        object.__setattr__(proxy, "_autochunk", _Parts(programs, model))
        _watch_assignments()
        return proxy

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # Inside a model given to torch.compile.
            return torch.compiler.disable(Proxy.__call__)(self, *args, **kwargs)
        parts = self._autochunk
        return (parts if parts.has_hooks() else parts.call)(*args, **kwargs)

    def __getattribute__(self, name: str) -> Any:
        if name in _OWN:
            return object.__getattribute__(self, name)
        model = self.__wrapped__
        value: Any = getattr(model, name)
        is_method = type(value) is MethodType and isinstance(value.__self__, nn.Module)
        if not (is_method or name == "forward") or is_traced_now():
            return value
        if _HOOK_REGISTRATION.fullmatch(name):
            register = getattr(self._autochunk, name)
            return lambda hook, *a, **k: register(
                functools.partial(_as_hook_of, self, hook), *a, **k
            )
        if name == "forward":
            return self._autochunk.compiled(name, value)
        if value.__self__ is model and vars(nn.Module).get(name) is value.__func__:
            return MethodType(vars(nn.Module)[name], self)
        is_management = hasattr(nn.Module, name) or _MANAGEMENT.search(name)
        call = value if is_management else self._autochunk.compiled(name, value)

        @functools.wraps(value.__func__)
        def method(_: Proxy, /, *args: Any, **kwargs: Any) -> Any:
            result = call(*args, **kwargs)
            return self if result is model else result

        vars(method)["_compiled"] = call
        return MethodType(method, self)

    def __getattr__(self, name: str) -> Any:
        """Python comes here when the lookup has failed, to hear why."""
        return Proxy.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        compiled = self._autochunk.methods.get(name)
        if compiled and any(x is compiled for x in (value, getattr(value, "_compiled", None))):
            value = compiled.__wrapped__  # Libraries take a method off, and later put it back.
        setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        return Proxy.of, (self.__wrapped__, self._autochunk.programs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Proxy:
        return Proxy.of(*copy.deepcopy((self.__wrapped__, self._autochunk.programs), memo))

    def __copy__(self) -> Proxy:
        return Proxy.of(self.__wrapped__, self._autochunk.programs)

    @property
    def report(self) -> Report:
        return self._autochunk.programs.report

    def save(self, path: StrPath) -> None:
        self._autochunk.programs.save(Path(path))

    def save_report(self, path: StrPath) -> None:
        self._autochunk.programs.save_report(Path(path))

    def _release(self) -> None:
        self._autochunk.programs.release()


@functools.lru_cache(256)
def _proxy_class(cls: Any) -> type[Proxy]:
    """Libraries choose what to do by a class's name and module."""
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}
    bases = (Proxy,) if cls is nn.Module else (Proxy, cls)
    proxy_class: type[Proxy] = type(cls)(cls.__name__, bases, names)
    return proxy_class


def _assign_as_method(module: nn.Module, name: str, value: object) -> None:
    """Makes `model.forward = compile(model)` replace the method, and not add a submodule."""
    if isinstance(value, Proxy) and callable(getattr(type(module), name, None)):
        is_own = value.__wrapped__ is module
        vars(module)[name] = value.forward if is_own else value._autochunk.call
        # A hook cannot stop the registration, which now goes to a dictionary that nobody has.
        vars(module)["_modules"] = dict(module._modules)


@functools.cache
def _watch_assignments() -> None:
    nn.modules.module.register_module_module_registration_hook(_assign_as_method)
