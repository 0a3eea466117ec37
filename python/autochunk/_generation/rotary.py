"""Rotary embeddings whose frequencies follow the length: dynamic NTK, and Phi's LongRoPE.

They choose by the last position of a call, which a chunk does not have. So they choose in Python
before each call, and keep to that within its programs.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn


def _kinds(module: Any) -> dict[str | None, str]:
    """By the type of layer, if they differ."""
    kinds = getattr(module, "rope_type", {})
    return kinds if isinstance(kinds, dict) else {None: kinds}


def _rescales(kind: object) -> bool:
    return isinstance(kind, str) and ("dynamic" in kind or kind == "longrope")


def find(model: nn.Module) -> list[Any]:
    return [x for x in model.modules() if any(map(_rescales, _kinds(x).values()))]


def rescale(module: Any, positions: Tensor) -> None:
    device = next(module.buffers()).device
    last = positions.amax(-1, keepdim=True).to(device)
    for layer_type in _kinds(module):
        module.forward(torch.empty(0, device=device), last, *filter(None, [layer_type]))


@contextlib.contextmanager
def fixed(model: nn.Module) -> Iterator[None]:
    """Only for a trace, in which no other thread sees the change."""
    kinds = {module: module.rope_type for module in find(model)}
    for module, kind in kinds.items():
        module.rope_type = dict.fromkeys(kind, "default") if isinstance(kind, dict) else "default"
    try:
        yield
    finally:
        for module, kind in kinds.items():
            module.rope_type = kind
