"""`autochunk.export`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from autochunk import _host
from autochunk._files import StrPath, write_weights
from autochunk._frontend.capture import capture, example_call
from autochunk._frontend.joint import capture_step
from autochunk._weights import TRACING_LOCK


def export(
    model: nn.Module,
    args: Sequence[Any] | Tensor,
    path: StrPath,
    *,
    kwargs: Mapping[str, Any] | None = None,
    weights: bool = True,
    training: bool = False,
) -> None:
    """Writes `model(*args, **kwargs)` to `path` in the graph dialect.

    The weights go beside it, with the suffix `.safetensors`, unless `weights`
    is false. The model is traced on shapes alone and is never run. With
    `training`, the graph also has the gradient of each tensor that requires one.

    Raises:
        UnsupportedOpError: with every operator that has no form in the dialect.
    """
    path = Path(path)
    weights_path = path.with_suffix(".safetensors")
    if path == weights_path:
        raise ValueError(
            f"{path} is the name of the weights file; give the model's, ending in .mlir"
        )
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give the name of a .mlir file")
    with TRACING_LOCK, torch.set_grad_enabled(training):
        graph = (capture_step if training else capture)(model, example_call(model, args, kwargs))
    path.parent.mkdir(parents=True, exist_ok=True)
    with _host.temporary_folder(path.parent) as folder:
        (folder / path.name).write_text(graph.text(weights_path.name), encoding="ascii")
        if weights:
            write_weights(graph.weights | graph.constants, folder / weights_path.name)
            (folder / weights_path.name).replace(weights_path)
        (folder / path.name).replace(path)
