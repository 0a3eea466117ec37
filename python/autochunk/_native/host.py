"""Free memory, the disk cache and folders, as the runtime library keeps them for the tools too."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_double, c_int64, c_void_p
from pathlib import Path

import torch

from autochunk import _native
from autochunk.errors import AutoChunkError

_INVALID_ARGUMENT = 1


@functools.cache
def _library() -> ctypes.CDLL:
    return _native.open_runtime(use_errno=True)


def _call(name: str, *arguments: object) -> None:
    """Calls a function of lib/Runtime/Api/PythonApi.cpp."""
    function = getattr(_library(), f"autochunk_python_{name}")
    if status := function(*(os.fsencode(x) if isinstance(x, Path) else x for x in arguments)):
        cause = ctypes.get_errno()
        message = _library().autochunk_last_error().decode(errors="replace")
        if cause:
            raise OSError(cause, message)
        raise (ValueError if status == _INVALID_ARGUMENT else AutoChunkError)(message)


def _ask_text(name: str, *arguments: object) -> str:
    _call(name, *arguments, byref(text := c_char_p()))
    return os.fsdecode(text.value or b"")


def element_types() -> dict[torch.dtype, str]:
    """The name in MLIR of each type, in the order of their numbers in the C API."""
    rows = map(str.split, _ask_text("element_types").splitlines())
    return {getattr(torch, ours): in_mlir for ours, in_mlir in rows}


def free_bytes() -> int:
    _call("free_host_bytes", byref(free := c_int64()))
    return free.value


def automatic_limit(free: int) -> int:
    """What "auto" stands for on a device with `free` bytes."""
    _call("automatic_limit", c_int64(free), byref(limit := c_int64()))
    return limit.value


def size_bytes(limit: str) -> int | None:
    """None for a limit that is no size, such as "40%"."""
    _call("size_bytes", limit.encode(), byref(size := c_double()))
    return int(size.value) or None


def cache_folder() -> Path | None:
    folder = _ask_text("cache_folder")
    return Path(folder) if folder else None


def mark_used(entry: Path) -> None:
    _call("mark_used", entry)


def note_added(entry: Path) -> None:
    """Keeps the cache within its bound."""
    _call("note_added", entry)


@functools.cache
def program_files() -> list[str]:
    """The names of the files that a program may have."""
    return _ask_text("program_files").split()


@contextlib.contextmanager
def _draft(opener: str, place: Path | None) -> Iterator[tuple[c_void_p, Path]]:
    handle = c_void_p()
    try:
        yield handle, Path(_ask_text(opener, place, byref(handle)))
    finally:
        _call("draft_close", handle)


@contextlib.contextmanager
def temporary_folder(parent: Path | None = None) -> Iterator[Path]:
    """If this process is killed, the next such folder in the same place removes this one."""
    with _draft("draft_in", parent) as (_, folder):
        yield folder


@contextlib.contextmanager
def new_model(destination: Path) -> Iterator[Path]:
    """An empty folder to fill, which then replaces an earlier model or an empty folder."""
    with _draft("draft_of_model", destination) as (handle, folder):
        yield folder
        _call("draft_publish", handle, destination)
