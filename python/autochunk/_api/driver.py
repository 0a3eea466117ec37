"""Runs a function, or a module's method, that calls transformers' `generate`.

No trace could hold that loop. So the function's own code runs in Python, and each module that it
calls, or has generate, is compiled under the limit.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from autochunk._calls.programs import Programs
from autochunk._generation import is_known
from autochunk._state.sandbox import TRACING_LOCK
from autochunk._state.structure import keep_only

#: The driver whose function this thread is in, and not in a module that the function has called.
_ACTIVE: contextvars.ContextVar[Driver | None] = contextvars.ContextVar("driver", default=None)
_RUNNING: list[Driver] = []


def _get_attribute(module: nn.Module, name: str) -> Any:
    """A call of a module first asks it for `_compiled_call_impl`."""
    value = object.__getattribute__(module, name)
    if name not in ("generate", "_compiled_call_impl") or (driver := _ACTIVE.get()) is None:
        return value
    if name == "generate" and not is_known(value):
        return value

    def call(*args: Any, **kwargs: Any) -> Any:
        with _activated(None):
            compiled = driver.compiled(module)
            return (compiled.generate if name == "generate" else compiled)(*args, **kwargs)

    return call


@contextlib.contextmanager
def _activated(driver: Driver | None) -> Iterator[None]:
    token = _ACTIVE.set(driver)
    try:
        yield
    finally:
        _ACTIVE.reset(token)


class Driver:
    def __init__(
        self, programs: Programs, wrap: Callable[[nn.Module, Programs], nn.Module]
    ) -> None:
        self._programs = programs
        self._wrap = wrap
        #: The modules of the latest run, and of the one before.
        self._compiled: dict[nn.Module, nn.Module] = {}
        self._earlier: dict[nn.Module, nn.Module] = {}

    def compiled(self, module: nn.Module) -> Any:
        if module not in self._compiled:
            subject = self._programs.subject._replace(
                owner=module, title=type(module).__name__, outputs=None
            )
            known = self._earlier.get(module)
            self._compiled[module] = (
                self._wrap(module, self._programs.part(subject)) if known is None else known
            )
        return self._compiled[module]

    def run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._earlier, self._compiled = self._compiled, {}
        function = function._call_impl if isinstance(function, nn.Module) else function
        with self._intercepting(), _activated(self):
            result = function(*args, **kwargs)
        outputs = self._programs.subject.outputs
        return keep_only(result, outputs) if outputs else result

    @contextlib.contextmanager
    def _intercepting(self) -> Iterator[None]:
        with TRACING_LOCK:  # A trace replaces the same method, and puts back what it found.
            nn.Module.__getattribute__ = _get_attribute  # type: ignore[method-assign, assignment]
            _RUNNING.append(self)
        try:
            yield
        finally:
            with TRACING_LOCK:
                _RUNNING.remove(self)
                if not _RUNNING:
                    del nn.Module.__getattribute__
