"""Libraries skip their checks of tensors' values where `torch.compiler` says that it exports."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch


class _Flag:
    """Stands in for a flag that all threads share."""

    def __init__(self, is_set: Callable[[], bool], otherwise: bool) -> None:
        self._is_set, self._otherwise = is_set, otherwise

    def __bool__(self) -> bool:
        return self._is_set() or self._otherwise

    def __or__(self, other: object) -> bool:
        return bool(self) or bool(other)

    def __and__(self, other: object) -> bool:
        return bool(self) and bool(other)

    __ror__, __rand__ = __or__, __and__


@contextlib.contextmanager
def as_if_exporting(is_this_thread: Callable[[], bool]) -> Iterator[None]:
    """Makes `is_compiling()` and `is_exporting()` true, for this thread alone."""
    compiler: Any = torch.compiler
    with contextlib.ExitStack() as stack:
        if hasattr(compiler, "_session_flags"):  # Later PyTorch has flags for each thread.
            keys = compiler._IS_COMPILING, compiler._IS_EXPORTING
            stack.enter_context(compiler._session_flags(*keys))
        else:
            for name in ("_is_compiling_flag", "_is_exporting_flag"):
                flag = _Flag(is_this_thread, bool(getattr(compiler, name)))
                stack.enter_context(mock.patch.object(compiler, name, flag))
        yield
