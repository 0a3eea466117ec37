"""A diffusers pipeline under one limit.

Each component is compiled, and all share one residence, so they take turns on the device. With
its weights on the host, the pipeline itself runs there, and so do the tensors between components.
"""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from autochunk._api.proxy import Proxy
from autochunk._calls.programs import Programs
from autochunk._native.options import Budget
from autochunk._streaming.residence import Residence
from autochunk._tracing.tracer import Subject


def is_pipeline(model: object) -> bool:
    module = sys.modules.get("diffusers.pipelines.pipeline_utils")
    return module is not None and isinstance(model, module.DiffusionPipeline)


def models_of(pipeline: Any) -> dict[str, nn.Module]:
    return {name: x for name, x in vars(pipeline).items() if isinstance(x, nn.Module)}


def compile_pipeline(pipeline: Any, budget: Budget, device: torch.device | None) -> Any:
    """Returns another pipeline, which shares the scheduler, the tokenizers and the weights."""
    compiled, residence = copy.copy(pipeline), Residence()
    for name, model in models_of(pipeline).items():
        model = model.__wrapped__ if isinstance(model, Proxy) else model
        subject = Subject(model, type(model).__name__, False, device, is_component=True)
        vars(compiled)[name] = Proxy.of(model, Programs(subject, budget, residence))
    if device and device.type == "cuda":
        _admit_gpu_generators()
    return compiled


def _admit_gpu_generators() -> None:
    """diffusers refuses to draw noise for the CPU from a GPU's generator."""
    home = sys.modules["diffusers.utils.torch_utils"]
    original = vars(home.randn_tensor).get("_original", home.randn_tensor)
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("randn_tensor") is original:
            module.randn_tensor = _drawing_on_gpus(original)  # type: ignore[attr-defined]


@functools.cache
def _drawing_on_gpus(draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(draw)
    def randn_tensor(
        shape: Any, generator: Any = None, device: Any = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        first = generator[0] if isinstance(generator, list) else generator
        if (
            first is None
            or first.device.type != "cuda"
            or torch.device(device or "cpu").type != "cpu"
        ):
            return draw(shape, generator, device, *args, **kwargs)
        return draw(shape, generator, first.device, *args, **kwargs).cpu()

    vars(randn_tensor)["_original"] = draw
    return randn_tensor
