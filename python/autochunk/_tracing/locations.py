"""The module path and source line of a traced op."""

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from types import FrameType

from torch import fx, nn

from autochunk._dialect.graph import Location
from autochunk._state.code import is_model_code

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_GIVEN: ContextVar[Location | None] = ContextVar("location", default=None)


@functools.cache
def import_path(file: str) -> str:
    """A source file's path from where it is imported, which is the same on every machine."""
    path = Path(file)
    roots = [root for entry in sys.path if path.is_relative_to(root := Path(entry).absolute())]
    if not roots:
        return path.name
    return path.relative_to(max(roots, key=lambda root: len(root.parts))).as_posix()


def locate(
    stack: Iterable[tuple[FrameType, int]], path_of: Callable[[nn.Module], str | None], root: str
) -> Location:
    """`stack` has the innermost frame first. The model itself is called `root`."""
    if given := _GIVEN.get():
        return given
    module = source = layer = None
    for frame, line in stack:
        code, package = frame.f_code, str(frame.f_globals.get("__name__")).partition(".")[0]
        if package == "autochunk":
            continue
        # The line that calls a layer says more than the one inside torch.nn.
        if layer is None and is_model_code(frame.f_globals.get("__name__")):
            layer = code.co_filename, line
        if source is None and package != "torch":
            source = code.co_filename, line
        if module is None and code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            module = path_of(owner) if issubclass(type(owner), nn.Module) else None  # type: ignore[arg-type]
        if source and module is not None:
            break
    file, line = source or layer or ("", 0)
    return Location(module or root, file and import_path(file), line)


def location_of(node: fx.Node) -> Location | None:
    """Where Dynamo has met a node."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    frames = [
        (import_path(file), int(line)) for file, line in _FRAME.findall(node.stack_trace or "")
    ]
    frames = [frame for frame in frames if not frame[0].startswith("torch/")] or frames
    return Location(paths[-1] if paths else "graph", *frames[-1]) if frames else None


@contextlib.contextmanager
def located_at(location: Location | None) -> Iterator[None]:
    """Overrules the stack, for code that stands for other code."""
    token = _GIVEN.set(location)
    try:
        yield
    finally:
        _GIVEN.reset(token)
