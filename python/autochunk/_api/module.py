"""What `compile` and `load` return for a model."""

from __future__ import annotations

from torch import nn

from autochunk._native.files import StrPath
from autochunk.report import Report


class CompiledModule(nn.Module):
    """A model that runs under a memory limit. Use it as you would the original."""

    @property
    def report(self) -> Report:
        """The plan for the latest call's inputs, or before any call for the example's."""
        raise NotImplementedError

    def save(self, path: StrPath) -> None:
        """Writes the weights, and the program for every shape so far, to the folder `path`.

        `autochunk.load`, `autochunk-run` and the C API open it. It replaces an
        earlier compiled model or an empty folder, and nothing else.
        """
        raise NotImplementedError

    def save_report(self, path: StrPath) -> None:
        """Writes `report` as one HTML page, with the time that other limits would take."""
        raise NotImplementedError

    def _release(self) -> None:
        raise NotImplementedError
