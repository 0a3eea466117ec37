"""Finds the compiler's tools and the runtime library, which the modules here call."""

import ctypes
import os
import sys
from pathlib import Path
from typing import NoReturn

from autochunk.errors import AutoChunkError


def find(relative: str) -> Path:
    """Returns a file such as `bin/autochunk-opt`: the wheel's own, or else the checkout's."""
    package = Path(__file__).resolve().parent.parent
    if home := os.environ.get("AUTOCHUNK_HOME"):
        roots = [Path(home).absolute()]
    else:
        roots = [package / "native", package.parent.parent / "build"]
    for root in roots:
        if (root / relative).exists():
            return root / relative
    raise AutoChunkError(
        f"{relative} is not in {' or '.join(map(str, roots))}. Install the wheel, run "
        "`./dev build` in a checkout, or set AUTOCHUNK_HOME to a build or install folder."
    )


def open_runtime(*, use_errno: bool = False) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(find("lib/libautochunk.so")), use_errno=use_errno)
    except OSError as error:
        raise AutoChunkError(f"cannot load the runtime: {error}") from error
    library.autochunk_last_error.restype = ctypes.c_char_p
    return library


def tool_environment() -> dict[str, str]:
    """This process's, with the libraries that pip installs for PyTorch last on the search path."""
    wheels = [Path(x, "nvidia", y, "lib").absolute() for x in sys.path for y in ("cu13", "cudnn")]
    folders = [os.environ.get("LD_LIBRARY_PATH"), *(str(x) for x in wheels if x.is_dir())]
    return {**os.environ, "LD_LIBRARY_PATH": os.pathsep.join(filter(None, folders))}


def run_tool() -> NoReturn:
    """The entry point of each `autochunk-*` script that pip puts on PATH."""
    tool = find(f"bin/{Path(sys.argv[0]).name}")
    os.execve(tool, [tool.name, *sys.argv[1:]], tool_environment())
