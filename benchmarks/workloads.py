"""The models that every benchmark draws on: public architectures with seeded random weights."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

Example: TypeAlias = tuple[nn.Module, tuple[Tensor, ...]]

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16, "f64": torch.float64}


class Adapter(nn.Module):
    """Gives a library model a plain tensors-in, tensors-out signature."""

    def __init__(self, model: nn.Module, call: Callable[..., object]) -> None:
        super().__init__()
        self.model = model
        self.call = call

    def forward(self, *inputs: Tensor) -> object:
        return self.call(self.model, *inputs)


def unet(size: int) -> Example:
    """diffusers' default UNet2DModel on a size x size sample, at timestep 50."""
    from diffusers import UNet2DModel

    model = Adapter(UNet2DModel(), lambda m, x, t: m(x, t).sample)
    return model, (torch.randn(1, 3, size, size), torch.tensor([50]))


def unet_plain(size: int) -> Example:
    """The same UNet with attention written as matmul, softmax, matmul."""
    from diffusers.models.attention_processor import Attention, AttnProcessor

    model, inputs = unet(size)
    for module in model.modules():
        if isinstance(module, Attention):
            module.set_processor(AttnProcessor())
    return model, inputs


def vae(size: int, switch: bool = False) -> Example:
    """The Stable Diffusion VAE decoder, producing a size x size image. The switch is tiling."""
    from diffusers import AutoencoderKL

    model = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
        sample_size=512,
    )
    if switch:
        model.enable_tiling()
    latent = torch.randn(1, 4, size // 8, size // 8)
    return Adapter(model, lambda m, z: m.decode(z).sample), (latent,)


def score_tokens(model: nn.Module, ids: Tensor) -> Any:
    """The log-probability of each next token."""
    logits = model(ids, use_cache=False).logits[:, :-1]
    return logits.log_softmax(-1).gather(-1, ids[:, 1:, None])


def gpt2(size: int) -> Example:
    """GPT-2 small scoring `size` tokens."""
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_positions=size))
    return Adapter(model, score_tokens), (torch.randint(50257, (1, size)),)


def vit(size: int) -> Example:
    """timm's ViT-B/16 on a size x size image."""
    import timm

    model = timm.create_model("vit_base_patch16_224", img_size=size)
    return model, (torch.randn(1, 3, size, size),)


def esmfold(size: int, switch: bool = False) -> Example:
    """One ESMFold trunk block on `size` residues. The switch is its own chunking, by 64."""
    from transformers.models.esm.configuration_esm import TrunkConfig
    from transformers.models.esm.modeling_esmfold import EsmFoldTriangularSelfAttentionBlock

    block = EsmFoldTriangularSelfAttentionBlock(TrunkConfig())
    for weight in block.parameters():  # Many start at zero, which would hide wrong results.
        if weight.dim() == 2:
            nn.init.normal_(weight, std=weight.shape[1] ** -0.5)
    chunk = 64 if switch else None
    model = Adapter(block, lambda m, s, z, mask: m(s, z, mask=mask, chunk_size=chunk))
    return model, (torch.randn(1, size, 1024), torch.randn(1, size, size, 128), torch.ones(1, size))


def resnet152(size: int) -> Example:
    """torchvision's ResNet-152 on a batch of `size` 224 x 224 images."""
    from torchvision import models

    model = models.resnet152()
    for name, weight in model.named_parameters():
        if name.endswith("bn3.weight"):  # At 1, fifty untrained blocks overflow f16.
            nn.init.constant_(weight, 0.2)
    return model, (torch.randn(size, 3, 224, 224),)


BUILDERS: dict[str, Callable[..., Example]] = {
    f.__name__: f for f in (unet, unet_plain, vae, gpt2, vit, esmfold, resnet152)
}
#: The models whose library has a memory switch of its own.
SWITCHED = ("vae", "esmfold")
#: The models that PyTorch runs fastest in the channels-last layout.
CONVOLUTIONAL = ("unet", "unet_plain", "vae", "resnet152")


def convert(example: Example, dtype: torch.dtype) -> Example:
    """Changes the model in place."""
    model, inputs = example
    return model.to(dtype), tuple(x.to(dtype) if x.is_floating_point() else x for x in inputs)


class Workload(NamedTuple):
    name: str
    size: int
    dtype: str

    def __str__(self) -> str:
        return f"{self.name} {self.size} {self.dtype}"

    def build(self, device: str, **options: bool) -> Example:
        """The same weights and inputs each time, made right on the device."""
        torch.manual_seed(0)
        with torch.device(device):
            model, inputs = BUILDERS[self.name](self.size, **options)
        return convert((model.eval().to(device), inputs), DTYPES[self.dtype])
