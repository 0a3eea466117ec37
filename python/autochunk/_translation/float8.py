"""Weights that are stored as float8, for which the dialect has no type.

Such a weight is bytes, which a table widens where they are used. Its values may be moved and
widened, but nothing is rounded to float8.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch._ops import OpOverload

from autochunk._dialect import graph as g
from autochunk._dialect.graph import Value

TYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
#: It has every value of each of them.
_WIDE = torch.bfloat16
_MOVES = ("to", "_to_copy", "type_as", "clone", "embedding", "index", "index_select")


def stored_type(dtype: torch.dtype) -> torch.dtype:
    return torch.uint8 if dtype in TYPES else dtype


def held_type(dtype: torch.dtype) -> torch.dtype:
    """That of the `Value` for a tensor of this type."""
    return _WIDE if dtype in TYPES else dtype


def widen(stored: Value, dtype: torch.dtype) -> Value:
    if dtype not in TYPES:
        return stored
    values = torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).to(_WIDE)
    return g.gather(g.table(values), [stored], [-1], stored.shape)


def only_moves(op: OpOverload, operand: object, results: Sequence[Tensor]) -> bool:
    """Whether `op` rearranges or widens its first operand, which is of float8."""
    if not isinstance(operand, Tensor) or operand.dtype not in TYPES:
        return False
    is_move = op._opname in _MOVES or (op.is_view and op is not torch.ops.aten.view.dtype)
    return is_move and all(x.dtype == operand.dtype or x.dtype not in TYPES for x in results)
