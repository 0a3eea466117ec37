"""A function or a method that runs under a memory limit."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from types import MethodType
from typing import Any

import torch

from autochunk._calls.programs import Entry, Programs, is_traced_now
from autochunk._native.files import StrPath
from autochunk._state.snapshot import Wrapper
from autochunk._state.structure import Call
from autochunk.report import Report


def parameter_names(function: Callable[..., Any]) -> tuple[str, ...]:
    """The parameters that can be passed by position or by name."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # It is written in C.
        return ()
    return tuple(
        p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    )


class CompiledFunction(Wrapper):
    """Call it as you would the original. `report`, `save` and `save_report` are a model's."""

    def __init__(self, programs: Programs, entry: Entry) -> None:
        functools.update_wrapper(self, entry.function, updated=())
        self._programs = programs
        self._entry = entry

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # Inside a model given to torch.compile.
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        if is_traced_now():
            return self.__wrapped__(*args, **kwargs)
        return self._run(args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._programs.run(self._entry, Call(self._entry.parameters, args, kwargs))

    def __get__(self, instance: object, _: object = None) -> Any:
        """Lets it be a method of a class."""
        return self if instance is None else MethodType(self, instance)

    @property
    def report(self) -> Report:
        return self._programs.report

    def save(self, path: StrPath) -> None:
        self._programs.save(Path(path))

    def save_report(self, path: StrPath) -> None:
        self._programs.save_report(Path(path))

    def _release(self) -> None:
        self._programs.release()
