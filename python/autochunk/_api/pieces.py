"""Runs a pipeline's component that cannot be compiled whole, such as a safety checker.

Its own code runs in PyTorch on the host, which takes nothing of the limit, around its layers,
each of which is a component in turn.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from autochunk._calls.programs import Programs
from autochunk._native import sides
from autochunk._state.structure import Call


class Pieces:
    def __init__(
        self, programs: Programs, wrap: Callable[[nn.Module, Programs], nn.Module]
    ) -> None:
        self._programs = programs
        self._wrap = wrap
        self._layers: dict[nn.Module, nn.Module] = {}

    def can_run(self, call: Call) -> bool:
        subject = self._programs.subject
        if not (subject.is_component and subject.device and sides.has_host(subject.device)):
            return False
        assert subject.owner is not None
        return all(map(sides.is_on_host, (*call.tensors, *subject.owner.parameters())))

    def run(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        model = self._programs.subject.owner
        assert model is not None
        earlier, self._layers = self._layers, {}
        twin = self._twin_of(model, earlier)
        try:
            return getattr(twin, method or "__call__")(*args, **kwargs)
        finally:
            changes = {k: x for k, x in vars(twin).items() if x is not vars(model).get(k)}
            vars(model).update({k: x for k, x in changes.items() if k != "_modules"})

    def _twin_of(self, module: nn.Module, earlier: dict[nn.Module, nn.Module]) -> nn.Module:
        """It has the same attributes, but compiled layers."""
        layers = {
            k: x if x is None else self._compiled(x, earlier) for k, x in module._modules.items()
        }
        twin = object.__new__(type(module))
        vars(twin).update(vars(module), _modules=layers)
        return twin

    def _compiled(self, layer: nn.Module, earlier: dict[nn.Module, nn.Module]) -> nn.Module:
        if isinstance(layer, nn.ModuleList | nn.ModuleDict):
            return self._twin_of(layer, earlier)
        if layer in earlier:
            return self._layers.setdefault(layer, earlier[layer])
        builder = self._programs.builder
        subject = builder.subject._replace(owner=layer, title=type(layer).__name__)
        compiled = self._wrap(layer, Programs(subject, builder.budget, builder.residence))
        return self._layers.setdefault(layer, compiled)
