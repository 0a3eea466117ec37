"""The module path and source line of a traced op."""

import functools
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

from torch import fx, nn

from autochunk._graph import Location

_FRAME = re.compile(r'File "(.*)", line (\d+)')


@functools.cache
def _import_path(file: str) -> str:
    """A source file's path from where it is imported, which is the same on every machine."""
    path = Path(file)
    roots = [root for entry in sys.path if path.is_relative_to(root := Path(entry).absolute())]
    if not roots:
        return path.name
    return path.relative_to(max(roots, key=lambda root: len(root.parts))).as_posix()


def locate(node: fx.Node, prefix: str, root: str) -> Location:
    """Drops `prefix` from module paths, and calls the model itself `root`."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    module = paths[-1][len(prefix) :].lstrip(".") if paths and paths[-1].startswith(prefix) else ""
    frames = [(file, int(line)) for file, line in _FRAME.findall(node.stack_trace or "")]
    return _innermost(module or root, frames)


class FrameLocator:
    """Finds a place in a model from Python's stack."""

    def __init__(self, model: nn.Module) -> None:
        self._root = type(model).__name__
        self._paths = {id(module): path for path, module in model.named_modules()}

    def locate(self, stack: Iterable[tuple[FrameType, int]]) -> Location:
        """`stack` has the outermost frame first."""
        module, frames = None, []
        for frame, line in stack:
            module = self._paths.get(id(frame.f_locals.get("self")), module)
            if module is not None:
                frames.append((frame.f_code.co_filename, line))
        return _innermost(module or self._root, frames)


def _innermost(module: str, frames: list[tuple[str, int]]) -> Location:
    frames = [(_import_path(file), line) for file, line in frames]
    frames = [frame for frame in frames if not frame[0].startswith("autochunk/")]
    # The line that calls a layer says more than the one inside torch.nn.
    frames = [frame for frame in frames if not frame[0].startswith("torch/")] or frames
    return Location(module, *frames[-1]) if frames else Location(module)
