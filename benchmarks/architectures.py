"""The architectures of the coverage sweep, in small configurations with random weights."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn, randn

#: A model and its keyword arguments.
Example: TypeAlias = tuple[nn.Module, dict[str, Any]]


def timm_model(name: str, size: int = 96, **options: Any) -> Example:
    import timm

    return timm.create_model(name, num_classes=10, **options), {"x": randn(4, 3, size, size)}


def transformers_model(name: str, inputs: Callable[[], dict[str, Any]], **config: Any) -> Example:
    import transformers

    model_class = getattr(transformers, name)
    return model_class(model_class.config_class(**config)), inputs()


def diffusers_model(name: str, inputs: Callable[[], dict[str, Any]], **config: Any) -> Example:
    import diffusers

    return getattr(diffusers, name)(**config), inputs()


def tokens(length: int = 256) -> dict[str, Tensor]:
    """Two sequences, the second of them padded."""
    mask = torch.arange(length) < torch.tensor([[length], [length * 2 // 3]])
    return {"input_ids": torch.randint(5, 500, (2, length)), "attention_mask": mask.long()}


def token_pairs() -> dict[str, Tensor]:
    return tokens() | {"decoder_input_ids": torch.randint(5, 500, (2, 48))}


def pixels() -> dict[str, Tensor]:
    return {"pixel_values": randn(2, 3, 128, 128)}


def denoising(name: str, *shape: int, **others: Tensor) -> dict[str, Tensor]:
    return {name: randn(shape), "timestep": torch.tensor([50] * shape[0]), **others}


def timm_entry(name: str, size: int = 96, **options: Any) -> tuple[str, Callable[[], Example]]:
    return f"timm/{name}", functools.partial(timm_model, name, size, **options)


def transformers_entry(name: str, inputs: Any, **config: Any) -> tuple[str, Callable[[], Example]]:
    return f"transformers/{name}", functools.partial(transformers_model, name, inputs, **config)


def diffusers_entry(name: str, inputs: Any, **config: Any) -> tuple[str, Callable[[], Example]]:
    return f"diffusers/{name}", functools.partial(diffusers_model, name, inputs, **config)


LAYERS = {
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
ENCODER = LAYERS | {"vocab_size": 512, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = ENCODER | {"num_key_value_heads": 2, "use_cache": False}
SEQ2SEQ = {
    "d_model": 64,
    **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 256 for side in ("encoder", "decoder")},
    **{key: ENCODER[key] for key in ("vocab_size", "pad_token_id", "bos_token_id", "eos_token_id")},
    "use_cache": False,
}
DIT = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 16}

ARCHITECTURES = dict(
    [
        timm_entry("convnext_atto", depths=(1, 1, 2, 1)),
        timm_entry("convnextv2_atto", depths=(1, 1, 2, 1)),
        timm_entry("efficientnet_b0"),
        timm_entry("tf_efficientnetv2_b0"),
        timm_entry("regnety_002"),
        timm_entry("resnest14d"),
        timm_entry("skresnet18"),
        timm_entry("ghostnet_050"),
        timm_entry("repvgg_a0"),
        timm_entry("dla34"),
        timm_entry("inception_v3", 107),
        timm_entry("nf_regnet_b0"),
        timm_entry("mobilevit_xxs", 128),
        timm_entry("edgenext_xx_small", 128),
        timm_entry("poolformer_s12"),
        timm_entry("pvt_v2_b0"),
        timm_entry("swin_tiny_patch4_window7_224", 224, depths=(2, 2, 2, 2), embed_dim=24),
        timm_entry("maxvit_pico_rw_256", 256),
        timm_entry("levit_128s", 224),
        timm_entry("xcit_nano_12_p16_224", depth=2),
        timm_entry("cait_xxs24_224", 224, depth=2),
        timm_entry("eva02_tiny_patch14_224", 224, depth=2),
        timm_entry("mixer_s16_224", 224),
        timm_entry("focalnet_tiny_srf"),
        transformers_entry("RobertaForMaskedLM", tokens, **ENCODER),
        transformers_entry("AlbertModel", tokens, **ENCODER),
        transformers_entry("DebertaV2Model", tokens, **ENCODER, relative_attention=True),
        transformers_entry("ModernBertModel", tokens, **ENCODER, cls_token_id=1, sep_token_id=2),
        transformers_entry("MPNetModel", tokens, **ENCODER),
        transformers_entry("GPTNeoXForCausalLM", tokens, **ENCODER, use_cache=False),
        transformers_entry("MistralForCausalLM", tokens, **DECODER, sliding_window=64),
        transformers_entry("Qwen3ForCausalLM", tokens, **DECODER, head_dim=16),
        transformers_entry("Gemma2ForCausalLM", tokens, **DECODER, head_dim=16, sliding_window=64),
        transformers_entry("Phi3ForCausalLM", tokens, **DECODER),
        transformers_entry("MixtralForCausalLM", tokens, **DECODER, num_local_experts=4),
        transformers_entry("BloomForCausalLM", tokens, vocab_size=512, use_cache=False),
        transformers_entry(
            "T5Model",
            token_pairs,
            vocab_size=512,
            d_model=64,
            d_ff=256,
            num_layers=2,
            use_cache=False,
        ),
        transformers_entry("BartModel", token_pairs, **SEQ2SEQ),
        transformers_entry(
            "WhisperModel",
            lambda: {
                "input_features": randn(1, 80, 3000),
                "decoder_input_ids": torch.randint(5, 500, (1, 32)),
            },
            **SEQ2SEQ,
        ),
        transformers_entry(
            "Wav2Vec2Model", lambda: {"input_values": randn(1, 16000)}, **LAYERS, conv_dim=(32,) * 7
        ),
        transformers_entry("CLIPVisionModel", pixels, **LAYERS, image_size=128, patch_size=8),
        transformers_entry(
            "Dinov2Model", pixels, hidden_size=96, num_hidden_layers=2, patch_size=8
        ),
        transformers_entry("SegformerForSemanticSegmentation", pixels, depths=[1, 1, 1, 1]),
        diffusers_entry("AutoencoderTiny", lambda: {"sample": randn(1, 3, 128, 128)}),
        diffusers_entry("VQModel", lambda: {"sample": randn(1, 3, 48, 48)}),
        diffusers_entry(
            "UNet3DConditionModel",
            lambda: denoising("sample", 1, 4, 4, 24, 24, encoder_hidden_states=randn(1, 7, 32)),
            block_out_channels=(32, 64),
            down_block_types=("CrossAttnDownBlock3D", "DownBlock3D"),
            up_block_types=("UpBlock3D", "CrossAttnUpBlock3D"),
            layers_per_block=1,
            cross_attention_dim=32,
            attention_head_dim=8,
        ),
        diffusers_entry(
            "DiTTransformer2DModel",
            lambda: denoising("hidden_states", 2, 4, 32, 32, class_labels=torch.tensor([3, 7])),
            **DIT,
        ),
        diffusers_entry(
            "FluxTransformer2DModel",
            lambda: denoising(
                "hidden_states",
                *(1, 256, 64),
                encoder_hidden_states=randn(1, 16, 32),
                pooled_projections=randn(1, 32),
                img_ids=torch.randint(16, (256, 3)).float(),
                txt_ids=torch.zeros(16, 3),
            ),
            **DIT,
            num_single_layers=2,
            joint_attention_dim=32,
            pooled_projection_dim=32,
            axes_dims_rope=(4, 6, 6),
        ),
    ]
)


@torch.no_grad()
def enliven(model: nn.Module, run: Callable[[], object]) -> None:
    """Puts `model` in eval mode, with weights that cannot hide a wrong result.

    Libraries start many weights at or near zero, and untrained batch norm lets
    the signal die or explode. `run` calls the model.
    """
    for weight in model.parameters():
        if weight.numel() and weight.abs().max() < 1e-3:
            weight.normal_(std=0.1 if weight.dim() < 2 else weight[0].numel() ** -0.5)
    model.eval()
    norms = [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    hooks = [norm.register_forward_pre_hook(_fit_statistics) for norm in norms]
    if hooks:
        run()
    for hook in hooks:
        hook.remove()


def _fit_statistics(norm: Any, inputs: tuple[Tensor, ...]) -> None:
    """Goes halfway to the true statistics, with which a deep untrained network is chaotic."""
    channels = inputs[0].transpose(0, 1).flatten(1)
    norm.running_mean = channels.mean(1) / 2
    squares = (channels - norm.running_mean[:, None]).square()
    norm.running_var = (squares.mean(1) + squares.mean()) / 2
