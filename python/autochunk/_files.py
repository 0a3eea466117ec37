"""Writes files so that a failure leaves the earlier ones whole."""

import contextlib
import ctypes
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypeAlias

import safetensors.torch
from torch import Tensor

StrPath: TypeAlias = str | os.PathLike[str]


@contextlib.contextmanager
def staging_folder(destination: Path) -> Iterator[Path]:
    """A temporary folder from which a file can be renamed to `destination`."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".autochunk-", dir=destination.parent) as folder:
        yield Path(folder)


def _exchange(a: Path, b: Path) -> bool:
    """Swaps two paths in one step, if both exist and the file system can."""
    at_cwd, exchange = -100, 2
    renameat2 = ctypes.CDLL(None).renameat2
    return bool(renameat2(at_cwd, os.fsencode(a), at_cwd, os.fsencode(b), exchange) == 0)


def replace_folder(new: Path, path: Path) -> None:
    """Moves `new`, from a staging folder, to `path`. What was there goes to the staging folder."""
    if _exchange(new, path):
        return
    old = new.with_name(f"{new.name}.old")
    if path.exists():
        path.rename(old)
    try:
        new.rename(path)
    except BaseException:
        if old.exists():
            old.rename(path)
        raise


def write_weights(weights: Mapping[str, Tensor], path: Path) -> None:
    """Writes `weights` row-major as safetensors, which refuses tensors that share memory."""
    storages = set()
    packed = {}
    for key, weight in weights.items():
        if weight.is_meta:
            raise ValueError(f"the weight {key} is on the meta device and has no data to save")
        tensor = weight.detach().cpu().contiguous()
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
