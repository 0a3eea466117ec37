"""A small diffusion UNet, with group norm, skip connections and attention.

`python examples/unet.py` exports it to unet.mlir and unet.safetensors, beside this file.
"""

import math
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

import autochunk

TIME_FEATURES = 32


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm1 = nn.GroupNorm(8, inputs)
        self.conv1 = nn.Conv2d(inputs, outputs, 3, padding=1)
        self.time = nn.Linear(TIME_FEATURES, outputs)
        self.norm2 = nn.GroupNorm(8, outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1)
        self.shortcut = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        h = self.conv1(functional.silu(self.norm1(x))) + self.time(time)[:, :, None, None]
        result: Tensor = self.conv2(functional.silu(self.norm2(h))) + self.shortcut(x)
        return result


class SelfAttention(nn.Module):
    def __init__(self, channels: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.GroupNorm(8, channels)
        self.qkv = nn.Linear(channels, 3 * channels)
        self.out = nn.Linear(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.norm(x).flatten(2).transpose(1, 2)
        query, key, value = (
            part.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for part in self.qkv(tokens).chunk(3, dim=-1)
        )
        mixed = functional.scaled_dot_product_attention(query, key, value)
        update: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return x + update.transpose(1, 2).reshape(x.shape)


class UNet(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.time = nn.Sequential(nn.Linear(TIME_FEATURES, TIME_FEATURES), nn.SiLU())
        self.stem = nn.Conv2d(3, width, 3, padding=1)
        self.down = ResidualBlock(width, width)
        self.downsample = nn.Conv2d(width, 2 * width, 3, stride=2, padding=1)
        self.middle = ResidualBlock(2 * width, 2 * width)
        self.attention = SelfAttention(2 * width, heads=4)
        self.upsample = nn.Sequential(
            nn.Upsample(scale_factor=2), nn.Conv2d(2 * width, 2 * width, 3, padding=1)
        )
        self.up = ResidualBlock(3 * width, width)
        self.head = nn.Sequential(
            nn.GroupNorm(8, width), nn.SiLU(), nn.Conv2d(width, 3, 3, padding=1)
        )

    def forward(self, image: Tensor, step: Tensor) -> Tensor:
        octaves = torch.arange(TIME_FEATURES // 2, device=image.device) / (TIME_FEATURES // 2)
        angles = step[:, None] * torch.exp(-math.log(10_000) * octaves)
        time = self.time(torch.cat([angles.sin(), angles.cos()], dim=1).to(image.dtype))

        skip = self.down(self.stem(image), time)
        x = self.attention(self.middle(self.downsample(skip), time))
        x = self.up(torch.cat([self.upsample(x), skip], dim=1), time)
        noise: Tensor = self.head(x)
        return noise


def build(size: int = 64) -> tuple[UNet, tuple[Tensor, Tensor]]:
    """The model with seeded weights, and its inputs for one `size` x `size` image."""
    torch.manual_seed(0)
    return UNet().eval(), (torch.randn(1, 3, size, size), torch.tensor([50]))


if __name__ == "__main__":
    autochunk.export(*build(), Path(__file__).with_suffix(".mlir"))
