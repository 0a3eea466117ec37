"""Compiles PyTorch models to run under a memory limit."""

from autochunk._export import export
from autochunk.errors import AutoChunkError, MemoryLimitError, UnsupportedOpError

__all__ = ["AutoChunkError", "MemoryLimitError", "UnsupportedOpError", "export"]
