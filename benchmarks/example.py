"""A model and its inputs, as a workload builds them."""

from collections.abc import Callable
from typing import Any, TypeAlias

from torch import Tensor, nn

Example: TypeAlias = tuple[nn.Module, tuple[Tensor, ...]]


class Adapter(nn.Module):
    """Gives a library model a plain tensors-in, tensors-out signature."""

    def __init__(self, model: nn.Module, call: Callable[..., object]) -> None:
        super().__init__()
        self.model = model
        self.call = call

    def forward(self, *inputs: Tensor) -> object:
        return self.call(self.model, *inputs)


def get_last_logits(model: nn.Module, ids: Tensor) -> Any:
    return model(ids, use_cache=False, logits_to_keep=1).logits
