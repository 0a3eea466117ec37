"""Sizes and branches that follow from small weights and from inputs of integers."""

import pytest
import torch
from torch import nn

import autochunk
from support import Function, assert_matches


def by_grid(x, grid):
    """As a vision-language model treats the patches of its images."""
    counts = grid.prod(1)
    pieces = [piece.softmax(0) for piece in x.split(counts.tolist())]
    widths = torch.zeros_like(counts)
    widths[1:] += grid[1:, 1]
    owners = widths.repeat_interleave(counts)
    y = torch.cat(pieces) * torch.tensor([grid.max(), 2], device=x.device)
    y[owners > 0] = x[owners > 0] * len(owners.unique())
    return y if grid[0, 0] > 1 else -y


def test_a_program_serves_the_values_that_it_was_traced_for(device, compilations, tmp_path):
    fast = autochunk.compile(by_grid)
    for grid in ([[2, 3], [2, 2]], [[1, 2], [2, 4]], [[2, 3], [2, 2]]):
        args = torch.randn(10, 2, device=device), torch.tensor(grid, device=device)
        assert_matches(fast(*args), by_grid(*args))
    assert len(compilations) == 2
    with pytest.raises(autochunk.UnsupportedOpError):
        fast.save(tmp_path / "saved")
    with pytest.raises(autochunk.UnsupportedOpError):
        autochunk.export(by_grid, args, tmp_path / "model.mlir")


def test_sizes_follow_a_buffer(device, tmp_path):
    def pad_to_frames(self, x):
        frames = (len(x) / self.stride).ceil().long()
        return nn.functional.pad(x, (0, frames * self.stride - len(x))).view(frames, -1)

    model = Function(pad_to_frames, stride=nn.Buffer(torch.tensor(4))).to(device)
    fast, x = autochunk.compile(model), torch.randn(10, device=device)
    assert_matches(fast(x), model(x))
    model.stride += 3
    assert_matches(fast(x), model(x))
    autochunk.export(model, x, tmp_path / "model.mlir")
    assert "tensor<2x7xf32>" in (tmp_path / "model.mlir").read_text()


def test_what_follows_from_floats_that_are_passed_stays_unknown():
    def overwritten(x, counts):
        counts = counts.clone()
        counts[:1].copy_(x[:1])
        return x[: counts.sum()]

    with pytest.raises(autochunk.UnsupportedOpError):
        autochunk.compile(overwritten)(torch.ones(5), torch.tensor([1, 2]))
