"""What is traced in place of those methods of libraries' modules that could not be."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from autochunk._tracing import experts
from autochunk.errors import AutoChunkError

_BUILT_IN_EXPERTS = (None, "auto", "eager", "batched_mm", "grouped_mm")


class GeneratesError(AutoChunkError):
    """The model calls transformers' `generate`, whose loop depends on the tokens that it makes."""


def _experts(module: Any, original: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    is_ours = module.config._experts_implementation in _BUILT_IN_EXPERTS
    return (experts.forward if is_ours else original)(module, *args, **kwargs)


class _Rounding(TorchFunctionMode):
    """Rounds each step in f16, as a kernel does only if told to. That defines a GGUF weight."""

    def __torch_function__(
        self, function: Any, _: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_arithmetic = function in (Tensor.mul, Tensor.add, Tensor.sub)
        if is_arithmetic and args[0].dtype == torch.float16:
            return function(args[0].float(), *args[1:]).half()
        return function(*args, **kwargs or {})


def _gguf_linear(layer: Any, inputs: Tensor) -> Tensor:
    """diffusers' own arithmetic, without the subclass of `Tensor` that it passes around."""
    weight, bias, dtype = layer.weight, layer.bias, layer.compute_dtype
    if (kind := getattr(weight, "quant_type", None)) is not None:
        utils = sys.modules["diffusers.quantizers.gguf.utils"]
        elements, size = utils.GGML_QUANT_SIZES[kind]
        blocks = weight.view(torch.uint8).reshape(-1, size)
        with _Rounding():
            rows = utils.dequantize_functions[kind](blocks, elements, size)
        weight = rows.reshape(weight.shape[0], -1)
    return functional.linear(inputs, weight.to(dtype), None if bias is None else bias.to(dtype))


def _generate(*_: object, **__: object) -> None:
    raise GeneratesError(
        "it calls generate, whose loop only the result of autochunk.compile can run"
    )


def substitute_for(method: FunctionType) -> Any:
    """`method` is a `forward` or a `generate` in the class of a module."""
    if method.__qualname__ in ("GenerationMixin.generate", "WhisperGenerationMixin.generate"):
        return _generate
    match method.__globals__.get("__name__"):
        case "transformers.integrations.moe":
            interface = inspect.getclosurevars(method).nonlocals.get("experts_interface")
            if interface is method.__globals__["ALL_EXPERTS_FUNCTIONS"]:
                return functools.partialmethod(_experts, method)
        case "diffusers.quantizers.gguf.utils":
            return _gguf_linear
        case "diffusers.models.transformers.transformer_hidream_image":
            if method.__qualname__ == "MOEFeedForwardSwiGLU.forward":
                return experts.hidream_forward
    return method
