"""`autochunk.export`."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from autochunk._api.compile import describe, example_call
from autochunk._dialect.printer import Storage
from autochunk._native import host, sides
from autochunk._native.files import StrPath, write_weights
from autochunk._state.sandbox import TRACING_LOCK
from autochunk._streaming.placement import Device, Layout, Placement
from autochunk._tracing.trace import Request, trace
from autochunk._tracing.tracer import check_inputs
from autochunk._translation.capture import Capture
from autochunk.errors import AutoChunkError, UnsupportedOpError, internal_errors


def export(
    model: Callable[..., Any],
    args: Sequence[Any] | Tensor,
    path: StrPath,
    *,
    kwargs: Mapping[str, Any] | None = None,
    weights: bool = True,
    training: bool = False,
    device: Device = None,
) -> None:
    """Writes `model(*args, **kwargs)` to `path` in the graph dialect.

    The weights go beside it, with the suffix `.safetensors`, unless `weights`
    is false. The model is traced on shapes alone and is never run. With
    `training`, the graph also has the gradient of each tensor that requires one.
    With `device`, it is the graph for that GPU, and marks what lies on the host.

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
    graph, storage, tensors = capture(model, args, kwargs, training=training, device=device)
    path.parent.mkdir(parents=True, exist_ok=True)
    with host.temporary_folder(path.parent) as folder:
        (folder / path.name).write_text(graph.text(weights_path.name, storage), encoding="ascii")
        if weights:
            write_weights(tensors, folder / weights_path.name)
            (folder / weights_path.name).replace(weights_path)
        (folder / path.name).replace(path)


def capture(
    model: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None,
    *,
    training: bool,
    device: Device = None,
) -> tuple[Capture, Storage, dict[str, Tensor]]:
    """The graph of one call, which stands alone, and its weights."""
    subject, entry = describe(model, training=training, device=device)
    call = example_call(entry, args, kwargs)
    check_inputs(entry.parameters, call, subject.device)
    with TRACING_LOCK, torch.set_grad_enabled(training):
        request = Request.of(entry.parameters, call, training=training)
        for inputs in (None, ()):  # A file may depend on values, but not on those of its inputs.
            try:
                values = entry.function, *call.holes
                traced, recording, binding = trace(subject, request, values, None, inputs)
                traced.check_can_stand_alone()
                with internal_errors():
                    graph = Capture(subject, request, traced, recording)
                break
            except UnsupportedOpError:
                if inputs is not None:
                    raise
    if not graph.outputs:
        raise AutoChunkError("the model returns no tensor")
    held = dict(zip(traced.keys, binding.tensors(), strict=True))
    weights, storage = {key: held[key] for key in graph.weights}, Storage()
    if subject.device and sides.has_host(subject.device):
        placement = Placement.of(call.tensors).for_a_file()
        layout = Layout(placement, subject.device, graph, weights, None)
        layout.place_results(traced, recording)
        storage = layout.storage({})
    return graph, storage, weights | graph.constants
