"""Graphs, point clouds and proteins."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F  # noqa: N812

from benchmarks.by_hand.case import Case, fill, mlp, recomputed


class MessagePassing(Case, field="graphs"):
    """An MLP on each edge, summed into the nodes, as in GraphCast."""

    def build(self) -> None:
        self.message = nn.Sequential(mlp(128, 64, 64), nn.LayerNorm(64))

    def inputs(self) -> tuple[Tensor, ...]:
        nodes = 2000 * self.scale
        return torch.randn(nodes, 64), *(torch.randint(nodes, (50 * nodes,)) for _ in "st")

    def send(self, x: Tensor, source: Tensor, target: Tensor) -> Any:
        return self.message(torch.cat([x[source], x[target]], 1))

    def forward(self, x: Tensor, source: Tensor, target: Tensor) -> Tensor:
        return torch.zeros_like(x).index_add(0, target, self.send(x, source, target))

    def by_hand(self, x: Tensor, source: Tensor, target: Tensor) -> Tensor:
        total = torch.zeros_like(x)
        for r in self.chunks(len(source), 1000):
            total.index_add_(0, target[r], self.send(x, source[r], target[r]))
        return total


class EdgeConvolution(Case, field="point clouds"):
    """DGCNN: an MLP on the edges to each point's 16 nearest neighbours."""

    def build(self) -> None:
        self.edge = mlp(6, 64, 32)

    def inputs(self) -> tuple[Tensor, ...]:
        return (torch.randn(2, 2048 * self.scale, 3),)

    def convolve(self, centres: Tensor, cloud: Tensor) -> Any:
        distances = (centres[:, :, None] - cloud[:, None]).square().sum(-1)
        nearest = distances.topk(16, largest=False).indices
        offsets = cloud[torch.arange(2, device=cloud.device)[:, None, None], nearest]
        own = centres[:, :, None].expand_as(offsets)
        return self.edge(torch.cat([offsets - own, own], -1)).amax(2)

    def forward(self, cloud: Tensor) -> Any:
        return self.convolve(cloud, cloud)

    def by_hand(self, cloud: Tensor) -> Tensor:
        out, chunks = cloud.new_empty(*cloud.shape[:2], 32), self.chunks(cloud.shape[1], 32)
        return fill(out, 1, chunks, lambda r: self.convolve(cloud[:, r], cloud))


class TriangleAttention(Case, field="proteins"):
    """AlphaFold's attention along each row of the pairs, biased by the pairs themselves."""

    def build(self) -> None:
        self.norm, self.bias = nn.LayerNorm(16), nn.Linear(16, 4, bias=False)
        self.qkvg, self.out = nn.Linear(16, 256), nn.Linear(64, 16)

    def inputs(self) -> tuple[Tensor, ...]:
        residues = int(128 * self.scale**0.5)
        return (torch.randn(residues, residues, 16),)

    def attend(self, rows: Tensor, bias: Tensor) -> Any:
        q, k, v, gate = self.qkvg(self.norm(rows)).unflatten(2, (4, 4, 16)).permute(2, 0, 3, 1, 4)
        mixed = (q @ k.mT / 4 + bias).softmax(-1) @ v * gate.sigmoid()
        return rows + self.out(mixed.transpose(1, 2).flatten(2))

    def forward(self, pairs: Tensor) -> Any:
        return self.attend(pairs, self.bias(self.norm(pairs)).permute(2, 0, 1))

    def by_hand(self, pairs: Tensor) -> Tensor:
        bias, chunks = self.bias(self.norm(pairs)).permute(2, 0, 1), self.chunks(len(pairs), 2)
        return fill(torch.empty_like(pairs), 0, chunks, lambda r: self.attend(pairs[r], bias))


class GraphAttention(Case, field="graphs", check=True):
    """GATv2: a softmax over the edges into each node, and then a weighted sum."""

    def build(self) -> None:
        self.project, self.score = nn.Linear(64, 64), nn.Linear(64, 1)

    def inputs(self) -> tuple[Tensor, ...]:
        nodes = 2000 * self.scale
        return torch.randn(nodes, 64), *(torch.randint(nodes, (40 * nodes,)) for _ in "st")

    def weigh(self, x: Tensor, source: Tensor, target: Tensor) -> Any:
        return self.score(F.leaky_relu(x[source] + x[target])).exp()

    def forward(self, x: Tensor, source: Tensor, target: Tensor) -> Tensor:
        x = self.project(x)
        weights = self.weigh(x, source, target)
        shares = weights / x.new_zeros(len(x), 1).index_add(0, target, weights)[target]
        return torch.zeros_like(x).scatter_add(
            0, target[:, None].expand(-1, 64), x[source] * shares
        )

    def by_hand(self, x: Tensor, source: Tensor, target: Tensor) -> Tensor:
        x = self.project(x)
        out, totals = torch.zeros_like(x), x.new_zeros(len(x), 1)
        for r in self.chunks(len(source), 2000):
            weights = self.weigh(x, source[r], target[r])
            totals.index_add_(0, target[r], weights)
            out.index_add_(0, target[r], x[source[r]] * weights)
        return out.div_(totals.clamp_(min=1e-30))


class EdgeTraining(Case, field="graphs", trains=True, check=True):
    """A step of training through messages on edges, to a loss on the nodes."""

    def build(self) -> None:
        self.embed, self.message = nn.Linear(8, 32, bias=False), mlp(32, 128, 32)

    def inputs(self) -> tuple[Tensor, ...]:
        nodes = 1000 * self.scale
        return torch.randn(nodes, 8), *(torch.randint(nodes, (40 * nodes,)) for _ in "st")

    def gather(self, x: Tensor, source: Tensor, target: Tensor) -> Tensor:
        return torch.zeros_like(x).index_add(0, target, self.message(x[source] - x[target]))

    def forward(self, x: Tensor, source: Tensor, target: Tensor) -> Tensor:
        return self.gather(self.embed(x), source, target).square().mean()

    def by_hand(self, x: Tensor, source: Tensor, target: Tensor) -> Tensor:
        x = self.embed(x)
        total = torch.zeros_like(x)
        for r in self.chunks(len(source), 1000):
            total = total + recomputed(self.gather, x, source[r], target[r])
        return total.square().mean()


class ChamferDistance(Case, field="point clouds", check=True):
    """The distance from each point to the nearest of the other cloud, both ways."""

    def inputs(self) -> tuple[Tensor, ...]:
        return torch.randn(3000 * self.scale, 3), torch.randn(2500, 3)

    def forward(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        squares = a.square().sum(1)[:, None] + b.square().sum(1) - 2 * a @ b.T
        return squares.min(1).values, squares.min(0).values

    def by_hand(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        of_a, of_b = a.new_empty(len(a)), b.new_full((len(b),), torch.inf)
        for r in self.chunks(len(a), 64):
            of_a[r], nearest = self(a[r], b)
            of_b = of_b.minimum(nearest)
        return of_a, of_b


class Pillars(Case, field="point clouds", check=True):
    """PointPillars: the largest of each feature among the points in each cell of a grid."""

    def build(self) -> None:
        self.features = mlp(4, 128, 64)

    def inputs(self) -> tuple[Tensor, ...]:
        return (torch.rand(60_000 * self.scale, 4),)

    def describe(self, points: Tensor) -> tuple[int, Tensor, Tensor, str]:
        cells = (points[:, 0] * 32).long() * 32 + (points[:, 1] * 32).long()
        return 0, cells[:, None].expand(-1, 64), self.features(points), "amax"

    def forward(self, points: Tensor) -> Tensor:
        return points.new_zeros(1024, 64).scatter_reduce(*self.describe(points))

    def by_hand(self, points: Tensor) -> Tensor:
        grid = points.new_zeros(1024, 64)
        for r in self.chunks(len(points), 1000):
            grid.scatter_reduce_(*self.describe(points[r]))
        return grid


class OuterProductMean(Case, field="proteins", check=True):
    """AlphaFold's update of the pairs from an alignment of sequences."""

    def build(self) -> None:
        self.sides, self.out = nn.Linear(32, 32), nn.Linear(256, 8)

    def inputs(self) -> tuple[Tensor, ...]:
        return (torch.randn(16, int(192 * self.scale**0.5), 32),)

    def pair(self, left: Tensor, right: Tensor) -> Any:
        return self.out(torch.einsum("sic,sjd->ijcd", left, right).flatten(2)) / len(left)

    def forward(self, alignment: Tensor) -> Any:
        return self.pair(*self.sides(alignment).chunk(2, 2))

    def by_hand(self, alignment: Tensor) -> Tensor:
        left, right = self.sides(alignment).chunk(2, 2)
        out = left.new_empty(left.shape[1], left.shape[1], 8)
        return fill(out, 0, self.chunks(len(out), 4), lambda r: self.pair(left[:, r], right))
