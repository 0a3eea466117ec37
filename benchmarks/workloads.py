"""The models that every benchmark draws on: public architectures with seeded random weights."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint_sequential

from benchmarks import breadth
from benchmarks.example import Adapter, Example, get_last_logits

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16, "f64": torch.float64}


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


def bert(size: int) -> Example:
    """BERT-base on 64 sequences of `size` tokens."""
    from transformers import BertConfig, BertModel

    model = Adapter(BertModel(BertConfig()), lambda m, ids: m(ids).last_hidden_state)
    return model, (torch.randint(30522, (64, size)),)


def flux(size: int, **config: int) -> Example:
    """Flux at full width with 6 + 12 of its 19 + 38 blocks, on `size` image tokens."""
    from diffusers import FluxTransformer2DModel

    model = FluxTransformer2DModel(**{"num_layers": 6, "num_single_layers": 12} | config)
    text = torch.randn(1, 512, 4096), torch.randn(1, 768)
    positions = torch.randint(128, (size, 3)).float(), torch.zeros(512, 3)
    inputs = torch.randn(1, size, 64), *text, torch.rand(1), *positions
    return Adapter(model, lambda m, *x: m(*x).sample), inputs


class VolumeNet(nn.Module):
    """A 3-D UNet with instance norm, which labels each voxel with one of 100 classes."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()

        def stage(inputs: int, outputs: int, stride: int) -> nn.Module:
            convs = nn.Conv3d(inputs, outputs, 3, stride, 1), nn.Conv3d(outputs, outputs, 3, 1, 1)
            parts = ((x, nn.InstanceNorm3d(outputs, affine=True), nn.LeakyReLU()) for x in convs)
            return nn.Sequential(*itertools.chain(*parts))

        steps = list(itertools.pairwise((1, *widths)))
        self.down = nn.ModuleList(stage(a, b, 1 + (a > 1)) for a, b in steps)
        self.rise = nn.ModuleList(nn.ConvTranspose3d(b, a, 2, 2) for a, b in steps[:0:-1])
        self.up = nn.ModuleList(stage(2 * a, a, 1) for a, _ in steps[:0:-1])
        self.head = nn.Conv3d(widths[0], 100, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for down in self.down:
            skips.append(x := down(x))
        for rise, up, skip in zip(self.rise, self.up, skips[-2::-1], strict=True):
            x = up(torch.cat([rise(x), skip], 1))
        scores: Tensor = self.head(x)
        return scores.argmax(1).to(torch.uint8)


def volume(size: int, width: int = 32, depth: int = 4) -> Example:
    """VolumeNet on a cube of `size` voxels a side."""
    return VolumeNet([width << i for i in range(depth)]), (torch.randn(1, 1, size, size, size),)


def wan_vae(size: int) -> Example:
    """Wan's VAE, decoding `size` frames of 720 x 1280."""
    from diffusers import AutoencoderKLWan

    latent = torch.randn(1, 16, (size + 3) // 4, 90, 160)
    return Adapter(AutoencoderKLWan(), lambda m, z: m.decode(z).sample), (latent,)


def wan14b(size: int, **config: int) -> Example:
    """The transformer of Wan 14B, with its 40 blocks, on `size` frames of 480 x 832."""
    from diffusers import WanTransformer3DModel

    latent = torch.randn(1, 16, (size + 3) // 4, 60, 104)
    inputs = latent, torch.tensor([500]), torch.randn(1, 512, 4096)
    return Adapter(WanTransformer3DModel(**config), lambda m, *x: m(*x).sample), inputs


def wan(size: int) -> Example:
    """The same for Wan 1.3B, with 6 of its 30 blocks."""
    return wan14b(size, num_attention_heads=12, ffn_dim=8960, num_layers=6)


def _llama(layers: int) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=layers,
        num_key_value_heads=8,
        vocab_size=128256,
        max_position_embeddings=2**20,
    )
    return LlamaForCausalLM(config)


def llama(size: int) -> Example:
    """Llama 1B with 8 of its 16 layers, giving the last logits of `size` tokens."""
    return Adapter(_llama(8), get_last_logits), (torch.randint(128256, (1, size)),)


def llama_loss(size: int, switch: bool = False) -> Example:
    """Its loss with 4 layers, for training. The switch is Liger's kernels, with checkpoints."""
    model = _llama(4)
    if switch:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama(model=model)
        model.gradient_checkpointing_enable()
    loss = Adapter(model, lambda m, ids: m(ids, labels=ids, use_cache=False).loss[None])
    return loss, (torch.randint(128256, (1, size)),)


def t5(size: int) -> Example:
    """T5-base's encoder, whose attention has a learnt bias by distance, on 4 x `size` tokens."""
    from transformers import T5Config, T5EncoderModel

    model = T5EncoderModel(T5Config(d_model=768, d_ff=3072, num_layers=12, num_heads=12))
    ids = torch.randint(32000, (4, size))
    return Adapter(model, lambda m, ids: m(ids).last_hidden_state), (ids,)


def swin(size: int) -> Example:
    """timm's Swin-B with a third stage of 6 blocks, on `size` images."""
    import timm

    model = timm.create_model("swin_base_patch4_window7_224", depths=(2, 2, 6, 2))
    return model, (torch.randn(size, 3, 224, 224),)


def convnext(size: int) -> Example:
    """timm's ConvNeXt-T on `size` images."""
    import timm

    return timm.create_model("convnext_tiny", ls_init_value=0.3), (torch.randn(size, 3, 224, 224),)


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


def _checkpointed(resnet: Any, images: Tensor) -> Any:
    stem = resnet.conv1, resnet.bn1, nn.ReLU(), resnet.maxpool
    blocks = *resnet.layer1, *resnet.layer2, *resnet.layer3, *resnet.layer4
    chain = nn.Sequential(*stem, *blocks, resnet.avgpool, nn.Flatten(), resnet.fc)
    return checkpoint_sequential(chain, 12, images, use_reentrant=False)


def _calibrate(model: nn.Module) -> None:
    """Gives batch norms real statistics, without which activations fade to zero in f16."""
    torch.optim.swa_utils.update_bn([torch.randn(8, 3, 224, 224)], model)


def classifier(name: str, size: int, switch: bool = False) -> Example:
    """A torchvision model on `size` images of 224 x 224. A ResNet's switch is 12 checkpoints."""
    from torchvision import models

    model = models.get_model(name)
    for key, weight in model.named_parameters():
        if key.endswith("bn3.weight"):  # At 1, fifty untrained blocks overflow f16.
            nn.init.constant_(weight, 0.2)
    if name.startswith(("mnasnet", "mobilenet", "efficientnet")):
        _calibrate(model)
    return Adapter(model, _checkpointed) if switch else model, (torch.randn(size, 3, 224, 224),)


ZOO = (
    *(f"mnasnet{width}" for width in ("0_5", "0_75", "1_0", "1_3")),
    *(f"resnet{depth}" for depth in (18, 34, 50, 101, 152)),
    *("resnext50_32x4d", "resnext101_32x8d", "resnext101_64x4d"),
    *("wide_resnet50_2", "wide_resnet101_2"),
    *(f"densenet{depth}" for depth in (121, 161, 169, 201)),
    *("squeezenet1_0", "squeezenet1_1"),
    *(f"vgg{depth}{norm}" for depth in (11, 13, 16, 19) for norm in ("", "_bn")),
    *("mobilenet_v2", "mobilenet_v3_small", "mobilenet_v3_large"),
    *(f"shufflenet_v2_x{width}" for width in ("0_5", "1_0", "1_5", "2_0")),
)
BUILDERS: dict[str, Callable[..., Example]] = {
    **{f.__name__: f for f in (unet, unet_plain, vae, gpt2, bert, vit, esmfold)},
    **{f.__name__: f for f in (flux, wan, wan14b, wan_vae, volume)},
    **{f.__name__: f for f in (llama, llama_loss, t5, swin, convnext)},
    **{f.__name__: f for f in breadth.BUILDERS},
    **{name: functools.partial(classifier, name) for name in (*ZOO, "efficientnet_v2_s")},
}
#: The models whose library has a memory switch of its own.
SWITCHED = ("vae", "esmfold", "llama_loss")
#: The models that PyTorch runs fastest in the channels-last layout.
CONVOLUTIONAL = (
    "unet",
    "unet_plain",
    "vae",
    "convnext",
    "deeplab",
    "inception",
    "efficientnet_v2_s",
    *ZOO,
)


#: The models whose size is not their batch.
USUAL_SIZES = {
    "unet": 192,
    "unet_plain": 192,
    "vae": 2048,
    "gpt2": 32768,
    "bert": 512,
    "flux": 4096,
    "wan": 81,
    "wan14b": 81,
    "ltx": 161,
    "cogvideox": 49,
    "starcoder2": 16384,
    "wan_vae": 81,
    "volume": 512,
    "vit": 2048,
    "esmfold": 768,
    "llama": 32768,
    "llama_loss": 16384,
    "t5": 4096,
}


def find_model(text: str) -> str:
    """The model with this name, or else the only one whose name holds it."""
    names = [text] if text in BUILDERS else [name for name in BUILDERS if text.lower() in name]
    if len(names) != 1:
        raise ValueError(f"{text!r} must name one model out of: {', '.join(names or BUILDERS)}")
    return names[0]


def convert(example: Example, dtype: torch.dtype) -> Example:
    """Changes the model in place."""
    model, inputs = example
    return model.to(dtype), tuple(x.to(dtype) if x.is_floating_point() else x for x in inputs)


class Workload(NamedTuple):
    name: str
    size: int
    dtype: str
    training: bool = False

    def __str__(self) -> str:
        return f"{self.name} {self.size} {self.dtype}{' training' * self.training}"

    def build(self, device: str, **options: int) -> Example:
        """The same weights and inputs each time, made right on the device."""
        torch.manual_seed(0)
        with torch.device(device):
            model, inputs = BUILDERS[self.name](self.size, **options)
        if self.training:
            for module in model.modules():
                if isinstance(module, nn.Dropout):  # So that results can be compared.
                    module.p = 0
            if self.name in CONVOLUTIONAL:
                model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        return convert((model.train(self.training).to(device), inputs), DTYPES[self.dtype])
