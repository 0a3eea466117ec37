"""Writes weights."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

import safetensors.torch
import torch
from torch import Tensor

StrPath: TypeAlias = str | os.PathLike[str]

#: Ends the name of a complex tensor in a program and in its weights file. There it is real, with
#: a last dimension for its two parts.
COMPLEX_SUFFIX = ":complex"


def stored_name(name: str, dtype: torch.dtype) -> str:
    return name + COMPLEX_SUFFIX * dtype.is_complex


def as_stored(x: Tensor) -> Tensor:
    """A program takes float8 as bytes."""
    return x.detach().view(torch.uint8) if x.is_floating_point() and x.itemsize == 1 else x.detach()


def write_weights(weights: Mapping[str, Tensor], path: Path) -> None:
    """Writes `weights` row-major as safetensors, which refuses tensors that share memory."""
    storages = set()
    packed = {}
    for key, weight in weights.items():
        if weight.is_meta:
            raise ValueError(f"the weight {key} is on the meta device and has no data to save")
        tensor = as_stored(weight).cpu().contiguous()
        if tensor.is_complex():
            key, tensor = key + COMPLEX_SUFFIX, torch.view_as_real(tensor.resolve_conj())
        storage = tensor.untyped_storage()
        is_alone = storage.data_ptr() not in storages and storage.nbytes() == tensor.nbytes
        packed[key] = tensor if is_alone else tensor.clone()
        storages.add(storage.data_ptr())
    path.touch()
    permissions = path.stat().st_mode
    try:
        safetensors.torch.save_file(packed, path)
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot write the weights: {error}") from error
    path.chmod(permissions)  # safetensors ignores the umask.
