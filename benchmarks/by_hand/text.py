"""Retrieval, and the losses and masks of language models."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F  # noqa: N812

from benchmarks.by_hand.case import Case, mlp, positions, recomputed


class NearestPassages(Case, field="retrieval"):
    """The ten best of many passages, which are embedded on the way."""

    def build(self) -> None:
        self.embed = nn.Linear(16, 64)

    def inputs(self) -> tuple[Tensor, ...]:
        return torch.randn(64, 64), torch.randn(100_003 * self.scale, 16)

    def forward(self, queries: Tensor, passages: Tensor) -> tuple[Tensor, ...]:
        return tuple((queries @ F.normalize(self.embed(passages)).T).topk(10))

    def by_hand(self, queries: Tensor, passages: Tensor) -> tuple[Tensor, ...]:
        best, where = queries.new_empty(64, 0), queries.new_empty(64, 0, dtype=torch.int64)
        for r in self.chunks(len(passages), 4096):
            scores, found = self(queries, passages[r])
            best, order = torch.cat([best, scores], 1).topk(10)
            where = torch.cat([where, found + r.start], 1).gather(1, order)
        return best, where


class ContrastivePairs(Case, field="retrieval", trains=True):
    """CLIP's loss, over the rows and the columns of one large matrix."""

    def build(self) -> None:
        self.left, self.right = nn.Linear(32, 32), nn.Linear(32, 32)

    def inputs(self) -> tuple[Tensor, ...]:
        return torch.randn(2048 * self.scale, 32), torch.randn(2048 * self.scale, 32)

    def embed(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        return F.normalize(self.left(a)) * 10, F.normalize(self.right(b))

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        a, b = self.embed(a, b)
        logits, labels = a @ b.T, positions(len(a), a)
        return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2

    def by_hand(self, a: Tensor, b: Tensor) -> Any:
        def part(x: Tensor, y: Tensor, r: slice) -> Tensor:
            return F.cross_entropy(x[r] @ y.T, positions(len(x), x)[r], reduction="sum")

        a, b = self.embed(a, b)
        jobs = [(x, y, r) for x, y in ((a, b), (b, a)) for r in self.chunks(len(a), 64)]
        return sum(recomputed(part, *job) for job in jobs) / (2 * len(a))


class Perplexity(Case, field="language"):
    """The loss of each next token, for a batch of sequences that is flattened."""

    def build(self) -> None:
        self.body, self.head = nn.Linear(96, 96), nn.Linear(96, 8000, bias=False)

    def inputs(self) -> tuple[Tensor, ...]:
        length = 512 * self.scale
        return torch.randn(3, length, 96), torch.randint(8000, (3, length))

    def forward(self, hidden: Tensor, ids: Tensor) -> Tensor:
        logits = self.head(self.body(hidden))[:, :-1]
        return F.cross_entropy(logits.reshape(-1, 8000), ids[:, 1:].reshape(-1), reduction="sum")

    def by_hand(self, hidden: Tensor, ids: Tensor) -> Any:
        def part(rows: Tensor, labels: Tensor) -> Tensor:
            return F.cross_entropy(self.head(self.body(rows)), labels, reduction="sum")

        chunks = self.chunks(ids.shape[1] - 1, 64)
        pairs = zip(hidden[:, :-1], ids[:, 1:], strict=True)
        return sum(recomputed(part, x[r], y[r]) for x, y in pairs for r in chunks)


class WideVocabulary(Perplexity, field="language", trains=True):
    """The same with gradients. The vocabulary is 83 times the width."""


class PaddedPrompts(Case, field="language"):
    """A causal layer on a batch that is padded on the left."""

    def build(self) -> None:
        self.query, self.key_value = nn.Linear(64, 64), nn.Linear(64, 64)
        self.feed = mlp(64, 256, 64)

    def inputs(self) -> tuple[Tensor, ...]:
        length = 2048 * self.scale
        return torch.randn(2, length, 64), torch.arange(length) >= torch.tensor([[0], [300]])

    def layer(self, x: Tensor, key_value: Tensor, is_token: Tensor, rows: slice) -> Any:
        k, v = key_value[:, : rows.stop].unflatten(2, (2, 2, 16)).permute(2, 0, 3, 1, 4)
        q, at = (
            self.query(x[:, rows]).unflatten(2, (4, 16)).transpose(1, 2),
            positions(rows.stop, x),
        )
        mask = (at <= at[rows, None]) & is_token[:, None, None, : rows.stop]
        mask |= at == at[rows, None]
        mixed = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        return self.feed(x[:, rows] + mixed.transpose(1, 2).flatten(2))

    def forward(self, x: Tensor, is_token: Tensor) -> Any:
        return self.layer(x, self.key_value(x), is_token, slice(0, x.shape[1]))

    def by_hand(self, x: Tensor, is_token: Tensor) -> Tensor:
        key_value, out = self.key_value(x), torch.empty_like(x)
        for r in self.chunks(x.shape[1], 64):
            out[:, r] = self.layer(x, key_value, is_token, r)
        return out


class LateInteraction(Case, field="retrieval", check=True):
    """ColBERT: each query token's best match in each document, summed, and the best documents."""

    def inputs(self) -> tuple[Tensor, ...]:
        return torch.randn(8, 32, 32), torch.randn(600 * self.scale, 64, 32)

    def score(self, queries: Tensor, documents: Tensor) -> Tensor:
        return torch.einsum("qic,djc->qdij", queries, documents).amax(3).sum(2)

    def forward(self, queries: Tensor, documents: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.score(queries, documents).topk(5))

    def by_hand(self, queries: Tensor, documents: Tensor) -> tuple[Tensor, ...]:
        parts = [self.score(queries, documents[r]) for r in self.chunks(len(documents), 16)]
        return tuple(torch.cat(parts, 1).topk(5))


class Distillation(Case, field="language", trains=True, check=True):
    """The divergence of a student's tokens from a teacher's, of which some are masked."""

    def build(self) -> None:
        self.student = nn.Sequential(mlp(64, 64, 64), nn.Linear(64, 4000, bias=False))
        self.teacher = nn.Linear(64, 4000, bias=False).requires_grad_(False)

    def inputs(self) -> tuple[Tensor, ...]:
        length = 384 * self.scale
        return torch.randn(4, length, 64), (torch.rand(4, length) < 0.8).float()

    def forward(self, hidden: Tensor, mask: Tensor) -> Tensor:
        ours, theirs = (
            f(hidden).flatten(0, 1).log_softmax(1) for f in (self.student, self.teacher)
        )
        divergence = F.kl_div(ours, theirs, reduction="none", log_target=True).sum(1)
        return (divergence * mask.flatten()).sum()

    def by_hand(self, hidden: Tensor, mask: Tensor) -> Any:
        chunks = self.chunks(hidden.shape[1], 16)
        return sum(recomputed(self, hidden[:, r], mask[:, r]) for r in chunks)


class Preferences(Case, field="language", trains=True, check=True):
    """DPO's loss, on the summed log-probabilities of chosen and of rejected answers."""

    def build(self) -> None:
        self.embed, self.body = nn.Embedding(6000, 48), mlp(48, 96, 48)
        self.head = nn.Linear(48, 6000, bias=False)

    def inputs(self) -> tuple[Tensor, ...]:
        return (torch.randint(6000, (4, 300 * self.scale)),)

    def score(self, hidden: Tensor, ids: Tensor) -> Any:
        return self.head(hidden).log_softmax(2).gather(2, ids[..., None]).sum((1, 2))

    def prefer(self, scores: Any) -> Tensor:
        return -F.logsigmoid((scores[:2] - scores[2:]) / 10).mean()

    def forward(self, ids: Tensor) -> Tensor:
        return self.prefer(self.score(self.body(self.embed(ids))[:, :-1], ids[:, 1:]))

    def by_hand(self, ids: Tensor) -> Tensor:
        hidden, chunks = self.body(self.embed(ids)), self.chunks(ids.shape[1] - 1, 16)
        return self.prefer(
            sum(recomputed(self.score, hidden[:, r], ids[:, 1:][:, r]) for r in chunks)
        )


class PackedDocuments(Case, field="language", check=True):
    """Causal attention within each of the documents in one sequence, with ALiBi's slopes."""

    def build(self) -> None:
        self.qkv, self.out = nn.Linear(64, 192), nn.Linear(64, 64)

    def inputs(self) -> tuple[Tensor, ...]:
        length = 2000 * self.scale
        return torch.randn(1, length, 64), (torch.rand(length) < 0.005).cumsum(0)

    def attend(self, qkv: Tensor, documents: Tensor, rows: slice) -> Any:
        q, k, v = qkv[:, : rows.stop].unflatten(2, (3, 4, 16)).permute(2, 0, 3, 1, 4)
        at, documents = positions(rows.stop, qkv), documents[: rows.stop]
        sees = (at <= at[rows, None]) & (documents == documents[rows, None])
        bias = (at - at[rows, None]) * 0.25 ** (positions(4, qkv)[:, None, None] + 1)
        mask = bias.masked_fill(~sees, -torch.inf)[None]
        mixed = F.scaled_dot_product_attention(q[:, :, rows], k, v, mask)
        return self.out(mixed.transpose(1, 2).flatten(2))

    def forward(self, x: Tensor, documents: Tensor) -> Any:
        return self.attend(self.qkv(x), documents, slice(0, x.shape[1]))

    def by_hand(self, x: Tensor, documents: Tensor) -> Tensor:
        qkv, out = self.qkv(x), torch.empty_like(x)
        for r in self.chunks(x.shape[1], 32):
            out[:, r] = self.attend(qkv, documents, r)
        return out
