"""The short-time Fourier transform and its inverse, on frames that can be chunked."""

from typing import Any

import torch
from torch import Tensor, _refs
from torch.nn import functional

from autochunk._tracing.assertions import require


def stft(
    x: Tensor,
    size: int,
    hop: int | None = None,
    window_size: int | None = None,
    window: Tensor | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    """PyTorch's own cuts the frames with `as_strided`, which hides what each reads."""
    framing = size, hop, window_size, window, False, "constant"
    return _refs.stft(x, *framing, normalized, onesided, return_complex, align_to_window)


def istft(
    x: Tensor,
    size: int,
    hop: int | None = None,
    window_size: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    """PyTorch's own reads values to check the window, and its reference needs an even size."""
    hop, window_size = size // 4 if hop is None else hop, window_size or size
    if not x.is_complex() or x.ndim not in (2, 3) or not x.numel():
        raise RuntimeError("istft takes a complex tensor of 2 or 3 dimensions that is not empty")
    frequencies, count = x.shape[-2:]
    onesided = frequencies != size if onesided is None else onesided
    if frequencies != (size // 2 + 1 if onesided else size):
        raise RuntimeError(f"istft is given {frequencies} frequencies for n_fft={size}")
    window = x.real.new_ones(window_size) if window is None else window
    if not 0 < hop <= window_size <= size or window.shape != (window_size,):
        raise RuntimeError("istft needs 0 < hop_length <= win_length == len(window) <= n_fft")
    if onesided if return_complex else window.is_complex():
        raise RuntimeError("istft's result is complex for a complex window, and never if onesided")

    left = (size - window_size) // 2
    window = functional.pad(window, (left, size - window_size - left))
    inverse: Any = torch.fft.ifft if return_complex else torch.fft.irfft
    frames = inverse(x.mT, size, norm="ortho" if normalized else None) * window
    total, start = size + hop * (count - 1), size // 2 if center else 0
    length = total - 2 * start if length is None else length

    def overlap(frames: Tensor) -> Tensor:
        shape = *frames.shape[:-2], total
        signal: Tensor = torch.ops.aten.unfold_backward(frames, shape, len(shape) - 1, size, hop)
        return signal[..., start : start + length]

    envelope = overlap(window.square().expand(count, size))
    require(envelope.abs().min() < 1e-11, "istft's windows add up to zero somewhere", False)
    return functional.pad(overlap(frames) / envelope, (0, length - len(envelope)))
