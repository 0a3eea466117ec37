"""The builds of PyTorch that AutoChunk works with. None of this imports PyTorch."""

import contextlib
import importlib.metadata
import re

from autochunk.errors import AutoChunkError

#: As in pyproject.toml.
_OLDEST_PYTORCH = (2, 11)
CUDA = 13
INSTALL_PYTORCH = "`pip install --upgrade --force-reinstall torch`"


def check_pytorch() -> None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        found = importlib.metadata.version("torch")
        if tuple(map(int, re.findall(r"\d+", found)[:2])) < _OLDEST_PYTORCH:
            oldest = ".".join(map(str, _OLDEST_PYTORCH))
            raise ImportError(
                f"AutoChunk needs PyTorch {oldest} or later, not {found}. "
                "Run `pip install --upgrade torch`."
            )


def check_cuda(built_for: str | None) -> None:
    """Takes `torch.version.cuda`. The GPU's backend shares PyTorch's cuDNN and cuBLAS."""
    if (built_for or "").partition(".")[0] != str(CUDA):
        kind = f"for CUDA {built_for}" if built_for else "without CUDA"
        raise AutoChunkError(
            f"this PyTorch is built {kind}, and on a GPU AutoChunk needs a build for CUDA {CUDA}. "
            f"{INSTALL_PYTORCH} installs one, which needs NVIDIA's driver 580 or later."
        )
