"""The model families that AutoChunk promises to run, in small configurations."""

import functools

import diffusers
import timm
import torch
import torchvision
from diffusers.models.attention_processor import Attention, AttnProcessor
from torch import randn

import diffusers_pipeline
from benchmarks import workloads
from benchmarks.architectures import DECODER, ENCODER, tokens, transformers_model


def unet(**options):
    model = diffusers.UNet2DModel(
        block_out_channels=(32, 64),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        **options,
    )
    return model, {"sample": randn(1, 3, 48, 48), "timestep": 50}


def unet_plain():
    model, kwargs = unet()
    for module in model.modules():
        if isinstance(module, Attention):
            module.set_processor(AttnProcessor())
    return model, kwargs


def conditional_unet():
    return diffusers_pipeline.small_pipeline().unet, {
        "sample": randn(2, 4, 32, 32),
        "timestep": torch.tensor(981),
        "encoder_hidden_states": randn(2, 7, 32),
    }


def vae_decoder():
    return diffusers_pipeline.small_pipeline().vae.decoder, {"sample": randn(1, 4, 32, 32)}


def vae_encoder():
    return diffusers_pipeline.small_pipeline().vae.encoder, {"sample": randn(1, 3, 64, 64)}


def gpt2():
    """Scores tokens, like the benchmark's workload."""
    model, _ = transformers_model("GPT2LMHeadModel", dict, n_embd=64, n_layer=2, n_head=4)
    scorer = workloads.Adapter(model, workloads.score_tokens)
    return scorer, torch.randint(50257, (1, 96))


def llama():
    """With its defaults, so that the result holds a key-value cache."""
    config = DECODER | {"use_cache": True, "intermediate_size": 1024, "tie_word_embeddings": True}
    return transformers_model("LlamaForCausalLM", tokens, **config)


def bert():
    return transformers_model("BertModel", tokens, **ENCODER)


def vit():
    model = timm.create_model("vit_tiny_patch16_224", img_size=256, depth=2)
    return model, randn(2, 3, 256, 256)


def esmfold():
    model, inputs = workloads.esmfold(32)
    return model, *inputs


def _torchvision(name):
    return torchvision.models.get_model(name, num_classes=10), randn(6, 3, 64, 64)


LIBRARY_MODELS = {
    f.__name__: f
    for f in (
        unet,
        unet_plain,
        conditional_unet,
        vae_decoder,
        vae_encoder,
        gpt2,
        llama,
        bert,
        vit,
        esmfold,
    )
}
TORCHVISION_MODELS = {
    name: functools.partial(_torchvision, name)
    for name in (
        *("mnasnet0_5", "resnet18", "resnet50", "resnext50_32x4d", "densenet121", "squeezenet1_1"),
        *("vgg11_bn", "mobilenet_v2", "mobilenet_v3_small", "shufflenet_v2_x0_5"),
    )
}


def build(name):
    """Returns the model, its arguments and its keyword arguments."""
    model, *args = (LIBRARY_MODELS | TORCHVISION_MODELS)[name]()
    return (model, (), args[0]) if isinstance(args[0], dict) else (model, tuple(args), {})
