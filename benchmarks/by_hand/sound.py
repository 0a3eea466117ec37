"""Audio and speech."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F  # noqa: N812

from benchmarks.by_hand.case import Case, fill, mlp, positions, recomputed, with_halo


class HarmonicSynthesizer(Case, field="audio"):
    """A bank of oscillators, whose phases are running sums of their frequencies."""

    def build(self) -> None:
        self.controls = nn.Linear(2, 128)

    def inputs(self) -> tuple[Tensor, ...]:
        return (torch.randn(48_000 * self.scale, 2),)

    def play(self, controls: Tensor, start: Tensor | float) -> tuple[Tensor, Tensor]:
        pitch, loudness = self.controls(controls).chunk(2, 1)
        phase = (pitch.tanh() * 1e-4).cumsum(0) + start
        return (phase.sin() * loudness).sum(1), phase[-1]

    def forward(self, controls: Tensor) -> Tensor:
        return self.play(controls, 0.0)[0]

    def by_hand(self, controls: Tensor) -> Tensor:
        out, phase = controls.new_empty(len(controls)), controls.new_zeros(64)
        for r in self.chunks(len(controls), 1000):
            out[r], phase = self.play(controls[r], phase.clone())
        return out


class LatentPooling(Case, field="audio"):
    """A Perceiver's few latents attend to every sample of a long recording."""

    def build(self) -> None:
        self.latents = nn.Parameter(torch.randn(1, 4, 16, 32))
        self.keys, self.values = mlp(4, 64, 128), mlp(4, 64, 128)

    def inputs(self) -> tuple[Tensor, ...]:
        return (torch.randn(1, 40_000 * self.scale, 4),)

    def project(self, x: Tensor) -> list[Tensor]:
        return [f(x).unflatten(2, (4, 32)).transpose(1, 2) for f in (self.keys, self.values)]

    def forward(self, x: Tensor) -> Tensor:
        keys, values = self.project(x)
        return F.scaled_dot_product_attention(self.latents, keys, values)

    def by_hand(self, x: Tensor) -> Tensor:
        out, total = torch.zeros_like(self.latents), x.new_full((1, 4, 16, 1), -math.inf)
        for r in self.chunks(x.shape[1], 1000):
            keys, values = self.project(x[:, r])
            scores = self.latents @ keys.mT / 32**0.5
            grown = torch.logaddexp(total, scores.logsumexp(-1, keepdim=True))
            out, total = out * (total - grown).exp() + (scores - grown).exp() @ values, grown
        return out


class TransducerJoint(Case, field="speech", trains=True):
    """The lattice of an RNN transducer, of which a loss needs two symbols at each node."""

    def build(self) -> None:
        self.encode, self.predict = nn.Linear(40, 64), nn.Embedding(500, 64)
        self.joint = nn.Linear(64, 500)

    def inputs(self) -> tuple[Tensor, ...]:
        return torch.randn(2, 160 * self.scale, 40), torch.randint(1, 500, (2, 48))

    def score(self, frames: Tensor, text: Tensor, labels: Tensor) -> Any:
        lattice = self.joint((frames[:, :, None] + text[:, None]).tanh()).log_softmax(-1)
        wanted = labels[:, None, :, None].expand(*lattice.shape[:3], 1)
        return -torch.logaddexp(lattice[..., 0], lattice.gather(3, wanted)[..., 0]).sum()

    def forward(self, sound: Tensor, labels: Tensor) -> Any:
        return self.score(self.encode(sound), self.predict(labels), labels)

    def by_hand(self, sound: Tensor, labels: Tensor) -> Any:
        frames, text = self.encode(sound), self.predict(labels)
        chunks = self.chunks(sound.shape[1], 4)
        return sum(recomputed(self.score, frames[:, r], text, labels) for r in chunks)


class DistanceBias(Case, field="speech"):
    """Attention over a long utterance, with a learnt bias for each distance, as in WavLM."""

    def build(self) -> None:
        self.qkv, self.bias = nn.Linear(64, 192), nn.Embedding(129, 4)

    def inputs(self) -> tuple[Tensor, ...]:
        return (torch.randn(1, 1500 * self.scale, 64),)

    def attend(self, qkv: Tensor, rows: slice) -> Tensor:
        q, k, v = qkv.unflatten(2, (3, 4, 16)).permute(2, 0, 3, 1, 4)
        at = positions(qkv.shape[1], qkv)
        bias = self.bias((at - at[rows, None]).clamp(-64, 64) + 64).permute(2, 0, 1)
        return F.scaled_dot_product_attention(q[:, :, rows], k, v, bias[None]).transpose(1, 2)

    def forward(self, x: Tensor) -> Tensor:
        return self.attend(self.qkv(x), slice(None))

    def by_hand(self, x: Tensor) -> Tensor:
        qkv, out = self.qkv(x), x.new_empty(*x.shape[:2], 4, 16)
        for r in self.chunks(x.shape[1], 32):
            out[:, r] = self.attend(qkv, r)
        return out


class FramedFilterbank(Case, field="audio", check=True):
    """A learnt spectrogram: overlapping frames, many filters, and a few bands of their power."""

    def build(self) -> None:
        self.filters, self.bands = nn.Linear(400, 1024, bias=False), nn.Linear(512, 8)

    def inputs(self) -> tuple[Tensor, ...]:
        return (torch.randn(2, 160_240 * self.scale),)

    def forward(self, wave: Tensor) -> Any:
        power = self.filters(wave.unfold(1, 400, 80)).unflatten(2, (512, 2)).square().sum(3)
        return self.bands(power.log1p())

    def by_hand(self, wave: Tensor) -> Tensor:
        frames = (wave.shape[1] - 400) // 80 + 1
        out, chunks = wave.new_empty(2, frames, 8), self.chunks(frames, 64)
        return fill(out, 1, chunks, lambda r: self(wave[:, 80 * r.start : 80 * r.stop + 320]))


class ResidualCodes(Case, field="audio", check=True):
    """A codec's residual quantizer: the nearest of 1,024 codes, four times over."""

    def build(self) -> None:
        self.encode = nn.Conv1d(1, 32, 9, padding=4)
        self.books = nn.Parameter(torch.randn(4, 1024, 32) / 4)

    def inputs(self) -> tuple[Tensor, ...]:
        return (torch.randn(2, 1, 4000 * self.scale),)

    def forward(self, wave: Tensor) -> Tensor:
        rest, codes = self.encode(wave).mT.reshape(-1, 32), []
        for book in self.books:
            codes.append((book.square().sum(1) - 2 * rest @ book.T).argmin(1))
            rest = rest - book[codes[-1]]
        return torch.stack(codes).view(4, 2, -1)

    def by_hand(self, wave: Tensor) -> Tensor:
        out = wave.new_empty(4, 2, wave.shape[2], dtype=torch.int64)
        chunks = self.chunks(wave.shape[2], 128)
        return fill(out, 2, chunks, lambda r: with_halo(self, wave, 2, r, 4))


class CumulativeNorm(Case, field="speech", check=True):
    """Conv-TasNet's causal norm, by the statistics of all the channels and earlier frames."""

    def build(self) -> None:
        self.first, self.last = nn.Conv1d(2, 256, 1), nn.Conv1d(256, 2, 1)

    def inputs(self) -> tuple[Tensor, ...]:
        return (torch.randn(1, 2, 32_000 * self.scale),)

    def separate(self, x: Tensor, start: int, before: Tensor) -> tuple[Tensor, Tensor]:
        y = self.first(x).relu()
        sums = torch.stack([y.mean(1), y.square().mean(1)]).cumsum(2) + before
        mean, square = sums / (positions(x.shape[2], x) + start + 1)
        return self.last((y - mean) * (square - mean.square() + 1e-5).rsqrt()), sums[..., -1:]

    def forward(self, x: Tensor) -> Tensor:
        return self.separate(x, 0, x.new_zeros(()))[0]

    def by_hand(self, x: Tensor) -> Tensor:
        out, sums = torch.empty_like(x), x.new_zeros(())
        for r in self.chunks(x.shape[2], 1000):
            out[:, :, r], sums = self.separate(x[:, :, r], r.start, sums)
        return out
