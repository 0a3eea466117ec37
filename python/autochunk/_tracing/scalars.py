"""Gives PyTorch's commonest functions a tensor in place of a Python number that keeps changing."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autochunk._dialect.graph import compute_type

_ARITHMETIC: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    **dict.fromkeys(("add", "radd", "iadd"), operator.add),
    **dict.fromkeys(("sub", "isub"), operator.sub),
    **dict.fromkeys(("mul", "rmul", "imul", "multiply"), operator.mul),
    **dict.fromkeys(("div", "idiv", "truediv", "itruediv", "true_divide"), operator.truediv),
    **dict.fromkeys(("rdiv", "rtruediv"), lambda x, y: x.reciprocal() * y),
    "rsub": lambda x, y: y - x,
}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
#: Which argument the new tensor is filled from.
_FACTORIES = {
    "tensor": 0,
    "as_tensor": 0,
    "scalar_tensor": 0,
    "full": 1,
    "full_like": 1,
    "new_full": 2,
}


class Scalar(NamedTuple):
    """A number that changes, in the place of an argument."""

    value: float
    #: Gives a stand-in of no dimensions for it.
    as_tensor: Callable[[torch.dtype], Tensor]


def call_with_scalars(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Tensor | None:
    """None, and nothing has happened, if the function needs the number itself."""
    full_name = getattr(function, "__name__", "")
    name = full_name.strip("_")
    if name in _FACTORIES and len(args) == _FACTORIES[name] + 1:
        return _filled(function, args, kwargs)
    if kwargs or len(args) != 2 or (name not in _ARITHMETIC and name not in _COMPARISONS):
        return None
    x, scalar = args
    if not isinstance(x, Tensor) or type(scalar) is not Scalar or x.dtype == torch.bool:
        return None
    dtype = torch.result_type(x, scalar.value)
    if name in _COMPARISONS:
        result: Tensor = getattr(operator, name)(x.to(dtype), scalar.as_tensor(dtype))
        return x.copy_(result) if full_name == f"{name}_" else result
    if "div" in name and not dtype.is_floating_point:
        dtype = torch.get_default_dtype()
    is_in_place = full_name == f"{name}_" or name.startswith("i")
    if is_in_place and dtype != x.dtype:
        return None
    wide = compute_type(dtype)
    result = _ARITHMETIC[name](x.to(wide), scalar.as_tensor(wide))
    return x.copy_(result) if is_in_place else result.to(dtype)


def _filled(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Tensor | None:
    *others, data = args
    scalars = data if type(data) in (list, tuple) else [data]
    if not scalars or any(type(x) is not Scalar for x in scalars) or kwargs.get("requires_grad"):
        return None
    values = [x.value for x in scalars]
    example: Tensor = function(*others, values if scalars is data else values[0], **kwargs)
    parts = [x.as_tensor(example.dtype) for x in scalars]
    return example.new_empty(example.shape).copy_(
        torch.stack(parts) if scalars is data else parts[0]
    )
