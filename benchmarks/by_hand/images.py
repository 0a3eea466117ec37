"""Restoration, optical flow and medical volumes."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F  # noqa: N812

from benchmarks.by_hand.case import Case, fill, mlp, positions, recomputed, with_halo


class ChannelAttention(Case, field="restoration"):
    """Restormer's attention across channels, whose scores are sums over the pixels."""

    def build(self) -> None:
        self.first, self.last = nn.Conv2d(3, 32, 3, padding=1), nn.Conv2d(32, 3, 1)
        self.qkv = nn.Sequential(nn.Conv2d(32, 96, 1), nn.Conv2d(96, 96, 3, padding=1, groups=96))

    def inputs(self) -> tuple[Tensor, ...]:
        return (torch.randn(1, 3, 200 * self.scale, 264),)

    def project(self, x: Tensor) -> Any:
        return self.qkv(self.first(x))

    def forward(self, x: Tensor) -> Any:
        q, k, v = (t.reshape(1, 2, 16, -1) for t in self.project(x).chunk(3, 1))
        weights = (F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).mT).softmax(-1)
        return self.last((weights @ v).reshape(1, 32, *x.shape[2:]))

    def by_hand(self, x: Tensor) -> Tensor:
        def band(rows: slice) -> Tensor:
            return with_halo(self.project, x, 2, rows, 2).reshape(3, 2, 16, -1)

        chunks, gram, squares = self.chunks(x.shape[2], 4), x.new_zeros(2, 16, 16), x.new_zeros(())
        for rows in chunks:
            parts = band(rows)
            gram += parts[0] @ parts[1].mT
            squares = squares + parts[:2].square().sum(-1)
        weights = (gram / squares[0, :, :, None].sqrt() / squares[1, :, None].sqrt()).softmax(-1)
        return fill(
            torch.empty_like(x),
            2,
            chunks,
            lambda rows: self.last((weights @ band(rows)[2]).reshape(1, 32, -1, x.shape[3])),
        )


class WindowAttention(Case, field="restoration"):
    """SwinIR's attention within windows of 8 by 8 pixels, on two images."""

    def build(self) -> None:
        self.first, self.qkv, self.last = nn.Linear(3, 48), nn.Linear(48, 144), mlp(48, 96, 3)

    def inputs(self) -> tuple[Tensor, ...]:
        return (torch.randn(2, 128 * self.scale, 128, 3),)

    def forward(self, x: Tensor) -> Any:
        batch, height, width, _ = x.shape
        y = self.first(x)
        windows = y.view(batch, height // 8, 8, width // 8, 8, 48).transpose(2, 3)
        q, k, v = (
            self.qkv(windows.reshape(-1, 64, 48)).view(-1, 64, 3, 3, 16).permute(2, 0, 3, 1, 4)
        )
        mixed = F.scaled_dot_product_attention(q, k, v).transpose(1, 2)
        return self.last(y + mixed.reshape(windows.shape).transpose(2, 3).reshape(y.shape))

    def by_hand(self, x: Tensor) -> Tensor:
        return fill(torch.empty_like(x), 1, self.chunks(x.shape[1], 8), lambda r: self(x[:, r]))


class SeamlessTexture(Case, field="restoration"):
    """Convolutions whose padding wraps around."""

    def build(self) -> None:
        sizes = (3, 48), (48, 48), (48, 48), (48, 3)
        self.layers = nn.ModuleList(
            nn.Conv2d(*size, 3, padding=1, padding_mode="circular") for size in sizes
        )

    def inputs(self) -> tuple[Tensor, ...]:
        return (torch.randn(1, 3, 256 * self.scale, 192),)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = F.silu(layer(x))
        return x

    def by_hand(self, x: Tensor) -> Tensor:
        def part(rows: slice) -> Any:
            wrapped = (positions(rows.stop - rows.start + 8, x) + rows.start - 4) % x.shape[2]
            return self(x[:, :, wrapped])[:, :, 4:-4]

        return fill(torch.empty_like(x), 2, self.chunks(x.shape[2], 16), part)


class CorrelationLookup(Case, field="optical flow"):
    """RAFT's volume of all pairs of pixels, read around each pixel's estimated match."""

    def inputs(self) -> tuple[Tensor, ...]:
        height = 48 * self.scale
        centres = torch.rand(height * 64, 1, 1, 2) * 2 - 1
        return torch.randn(32, height, 64), torch.randn(32, 48, 64), centres

    def look_up(self, first: Tensor, second: Tensor, centres: Tensor) -> Tensor:
        volume = (first.T @ second.flatten(1)).view(-1, 1, *second.shape[1:]) / 32**0.5
        steps = torch.linspace(-0.1, 0.1, 5, device=first.device)
        offsets = torch.stack(torch.meshgrid(steps, steps, indexing="ij"), -1)
        levels = volume, F.avg_pool2d(volume, 2)
        samples = [F.grid_sample(v, centres + offsets, align_corners=True) for v in levels]
        return torch.cat(samples, 1).flatten(1)

    def forward(self, first: Tensor, second: Tensor, centres: Tensor) -> Tensor:
        return self.look_up(first.flatten(1), second, centres)

    def by_hand(self, first: Tensor, second: Tensor, centres: Tensor) -> Tensor:
        return fill(
            first.new_empty(len(centres), 50),
            0,
            self.chunks(len(centres), 64),
            lambda r: self.look_up(first.flatten(1)[:, r], second, centres[r]),
        )


class TrackedPoints(Case, field="optical flow"):
    """The features of each frame, sampled at a few points."""

    def build(self) -> None:
        self.features = nn.Conv2d(3, 32, 3, padding=1)

    def inputs(self) -> tuple[Tensor, ...]:
        frames = 64 * self.scale
        return torch.randn(frames, 3, 64, 64), torch.rand(frames, 8, 8, 2) * 2 - 1

    def forward(self, frames: Tensor, points: Tensor) -> Tensor:
        return F.grid_sample(self.features(frames), points, align_corners=False)

    def by_hand(self, frames: Tensor, points: Tensor) -> Tensor:
        out, chunks = frames.new_empty(len(frames), 32, 8, 8), self.chunks(len(frames), 1)
        return fill(out, 0, chunks, lambda r: self(frames[r], points[r]))


class OrganLabels(Case, field="medical volumes"):
    """The likeliest of 105 classes for each voxel."""

    def build(self) -> None:
        self.scores = nn.Sequential(
            *(nn.Conv3d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv3d(16, 16, 3, padding=1)),
            *(nn.ReLU(), nn.Conv3d(16, 105, 1)),
        )

    def inputs(self) -> tuple[Tensor, ...]:
        return (torch.randn(1, 1, 64 * self.scale, 40, 40),)

    def forward(self, x: Tensor) -> Any:
        return self.scores(x).argmax(1, keepdim=True).to(torch.uint8)

    def by_hand(self, x: Tensor) -> Tensor:
        out, chunks = torch.empty_like(x, dtype=torch.uint8), self.chunks(x.shape[2], 4)
        return fill(out, 2, chunks, lambda r: with_halo(self, x, 2, r, 2))


class SuperResolution(Case, field="restoration", check=True):
    """Pixels are unshuffled into channels, convolved, and shuffled out at twice the size."""

    def build(self) -> None:
        self.layers = nn.Sequential(
            *(nn.PixelUnshuffle(2), nn.Conv2d(12, 192, 3, padding=1), nn.ReLU()),
            *(nn.PixelShuffle(4), nn.Conv2d(12, 1, 3, padding=1)),
        )

    def inputs(self) -> tuple[Tensor, ...]:
        return (torch.randn(2, 3, 256 * self.scale, 128),)

    def forward(self, x: Tensor) -> Any:
        return self.layers(x)

    def by_hand(self, x: Tensor) -> Tensor:
        out = x.new_empty(2, 1, 2 * x.shape[2], 2 * x.shape[3])
        for r in self.chunks(x.shape[2], 16):
            top = max(r.start - 4, 0)
            band = self(x[:, :, top : r.stop + 4])
            out[:, :, 2 * r.start : 2 * r.stop] = band[
                :, :, 2 * (r.start - top) : 2 * (r.stop - top)
            ]
        return out


class PredictedKernels(Case, field="restoration", check=True):
    """A denoiser that predicts a 7 by 7 filter for each pixel, and applies it to patches."""

    def build(self) -> None:
        self.predict = nn.Sequential(
            nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 49, 1)
        )

    def inputs(self) -> tuple[Tensor, ...]:
        return (torch.randn(1, 3, 256 * self.scale, 160),)

    def forward(self, x: Tensor) -> Any:
        patches = F.unfold(x, 7, padding=3).view(1, 3, 49, *x.shape[2:])
        return (patches * self.predict(x).softmax(1)[:, None]).sum(2)

    def by_hand(self, x: Tensor) -> Tensor:
        chunks = self.chunks(x.shape[2], 8)
        return fill(torch.empty_like(x), 2, chunks, lambda r: with_halo(self, x, 2, r, 3))


class GlobalMatching(Case, field="optical flow", check=True):
    """GMFlow: each pixel's flow is the expected position of its match, in both directions."""

    def inputs(self) -> tuple[Tensor, ...]:
        pixels = 2500 * self.scale
        return torch.randn(pixels, 32), torch.randn(pixels, 32), torch.rand(pixels, 2)

    def forward(self, first: Tensor, second: Tensor, grid: Tensor) -> tuple[Tensor, Tensor]:
        scores = first @ second.T / 32**0.5
        return scores.softmax(1) @ grid - grid, scores.softmax(0).T @ grid - grid

    def by_hand(self, first: Tensor, second: Tensor, grid: Tensor) -> tuple[Tensor, Tensor]:
        def flow(a: Tensor, b: Tensor) -> Tensor:
            def part(r: slice) -> Any:
                return (a[r] @ b.T / 32**0.5).softmax(1) @ grid - grid[r]

            return fill(torch.empty_like(grid), 0, self.chunks(len(a), 64), part)

        return flow(first, second), flow(second, first)


class PlaneSweep(Case, field="optical flow", check=True):
    """Stereo by warping one view to each of many depths, and taking the expected depth."""

    def inputs(self) -> tuple[Tensor, ...]:
        height = 64 * self.scale
        grid = torch.rand(1, height, 48, 96, 2) * 2 - 1
        return torch.randn(1, 16, height, 96), torch.randn(1, 16, height, 96), grid

    def forward(self, view: Tensor, other: Tensor, grid: Tensor) -> Any:
        warped = F.grid_sample(other, grid.flatten(1, 2), align_corners=False)
        cost = (warped.unflatten(2, (-1, 48)) * view[:, :, :, None]).mean(1)
        return (cost.softmax(2) * positions(48, view)[:, None]).sum(2)

    def by_hand(self, view: Tensor, other: Tensor, grid: Tensor) -> Tensor:
        out, chunks = torch.empty_like(view[:, 0]), self.chunks(view.shape[2], 2)
        return fill(out, 1, chunks, lambda r: self(view[:, :, r], other, grid[:, r]))


class DiceLoss(Case, field="medical volumes", trains=True, check=True):
    """The overlap of each of 64 classes with its labels, which is a ratio of sums over voxels."""

    def build(self) -> None:
        self.head = nn.Conv3d(8, 64, 1)

    def inputs(self) -> tuple[Tensor, ...]:
        depth = 48 * self.scale
        return torch.randn(1, 8, depth, 32, 32), torch.randint(64, (1, 1, depth, 32, 32))

    def sums(self, features: Tensor, labels: Tensor) -> Tensor:
        shares = self.head(features).softmax(1)
        truth = torch.zeros_like(shares).scatter(1, labels, 1.0)
        return torch.stack([(shares * truth).sum((2, 3, 4)), (shares + truth).sum((2, 3, 4))])

    def forward(self, features: Tensor, labels: Tensor) -> Any:
        overlap, total = self.sums(features, labels)
        return (1 - 2 * overlap / total).mean()

    def by_hand(self, features: Tensor, labels: Tensor) -> Any:
        chunks = self.chunks(features.shape[2], 2)
        parts = [recomputed(self.sums, features[:, :, r], labels[:, :, r]) for r in chunks]
        overlap, total = torch.stack(parts).sum(0)
        return (1 - 2 * overlap / total).mean()


class SlidePooling(Case, field="medical volumes", check=True):
    """Gated attention pools the many patches of a whole slide into one vector."""

    def build(self) -> None:
        self.embed, self.gates, self.score = (
            mlp(32, 128, 128),
            nn.Linear(128, 128),
            nn.Linear(64, 1),
        )

    def inputs(self) -> tuple[Tensor, ...]:
        return (torch.randn(30_000 * self.scale, 32),)

    def weigh(self, patches: Tensor) -> tuple[Tensor, Tensor]:
        features = self.embed(patches)
        value, gate = self.gates(features).chunk(2, 1)
        return self.score(value.tanh() * gate.sigmoid()).T, features

    def forward(self, patches: Tensor) -> Tensor:
        scores, features = self.weigh(patches)
        return scores.softmax(1) @ features

    def by_hand(self, patches: Tensor) -> Tensor:
        totals, means = [], []
        for r in self.chunks(len(patches), 1000):
            scores, features = self.weigh(patches[r])
            totals.append(scores.logsumexp(1))
            means.append(scores.softmax(1) @ features)
        return torch.cat(totals).softmax(0)[None] @ torch.cat(means)
