"""ATen operators as graph ops. Any other operator is first decomposed into these."""

from autochunk._lowerings import (  # noqa: F401  Each registers its lowerings.
    creation,
    fourier,
    gradients,
    grids,
    indexing,
    movement,
    norms,
    pointwise,
    products,
    reductions,
    resampling,
    special,
    windows,
)
from autochunk._lowerings.registry import LOWERINGS, Result, UnsupportedError, find_lowering

__all__ = ["LOWERINGS", "Result", "UnsupportedError", "find_lowering"]
