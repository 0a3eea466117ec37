"""Compiles PyTorch models to run under a memory limit."""

import importlib
from typing import TYPE_CHECKING

from autochunk import _versions
from autochunk.errors import AutoChunkError, MemoryLimitError, UnsupportedOpError
from autochunk.report import Report

if TYPE_CHECKING:
    from autochunk._api.compile import compile, release
    from autochunk._api.export import export
    from autochunk._api.load import load
    from autochunk._api.module import CompiledModule

__all__ = [
    "AutoChunkError",
    "CompiledModule",
    "MemoryLimitError",
    "Report",
    "UnsupportedOpError",
    "compile",
    "export",
    "load",
    "release",
]

_versions.check_pytorch()

# These load on first use: the command-line tools start through this package, and should not
# wait for PyTorch; and onnx is optional.
_HOMES = {
    "compile": "compile",
    "export": "export",
    "load": "load",
    "release": "compile",
    "CompiledModule": "module",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "onnx_backend":
            return importlib.import_module("autochunk.onnx_backend")
        if name not in _HOMES:
            raise AttributeError(f"module 'autochunk' has no attribute {name!r}")
        return getattr(importlib.import_module(f"autochunk._api.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
