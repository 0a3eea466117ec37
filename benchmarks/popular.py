"""Architectures that were picked for how much they are used, before any had been tried.

They are in small configurations with random weights, as those of `architectures` are.
"""

from typing import Any

import torch
from torch import randint, randn

from benchmarks.architectures import (
    DECODER,
    ENCODER,
    LAYERS,
    SEQ2SEQ,
    denoising,
    diffusers_entry,
    pixels,
    timm_entry,
    token_pairs,
    tokens,
    transformers_entry,
)

_IMAGE_TOKEN = 3
_BASE = LAYERS | {"hidden_size": 96, "intermediate_size": 384, "num_attention_heads": 12}
_DIT = {"num_layers": 2, "num_attention_heads": 12, "attention_head_dim": 16}
_VISION = _BASE | {"image_size": 128, "patch_size": 8}


def _text() -> dict[str, Any]:
    """Two prompts, as for guidance."""
    return {"encoder_hidden_states": randn(2, 16, 32)}


def _text_mask(name: str = "encoder_attention_mask") -> dict[str, Any]:
    return {name: (torch.arange(16) < torch.tensor([[16], [11]])).long()}


def _captioned() -> dict[str, Any]:
    return pixels() | tokens(32)


def _prompt_with_image(count: int) -> dict[str, Any]:
    ids = randint(5, 500, (1, count + 64))
    ids[:, 8 : 8 + count] = _IMAGE_TOKEN
    ids[:, 7] = 4
    return {"input_ids": ids, "logits_to_keep": 1}


def _clip() -> dict[str, Any]:
    return {"pixel_values": randn(2, 8, 3, 64, 64)}


def _waveform() -> dict[str, Any]:
    return {"input_values": randn(1, 16000)}


_IMAGE = [
    timm_entry("mobilenetv4_conv_small", 128),
    timm_entry("beit_base_patch16_224", 224, depth=2, embed_dim=96),
    timm_entry("swinv2_tiny_window8_256", 256, depths=(2, 2, 2, 2), embed_dim=24),
    timm_entry("hrnet_w18_small", 128),
    timm_entry("fastvit_t8", 128),
    timm_entry("tiny_vit_5m_224", 224),
    timm_entry("hiera_tiny_224", 224, stages=(1, 1, 1, 1), embed_dim=24),
    transformers_entry(
        "SiglipModel", _captioned, text_config=ENCODER | _BASE, vision_config=_VISION
    ),
    transformers_entry(
        "BlipForConditionalGeneration",
        _captioned,
        text_config=ENCODER | {"sep_token_id": 2, "use_cache": False},
        vision_config=_VISION | {"initializer_range": 0.02},
    ),
    transformers_entry(
        "SamModel",
        lambda: {
            "pixel_values": randn(1, 3, 256, 256),
            "input_points": torch.rand(1, 1, 2, 2) * 256,
        },
        vision_config={
            "hidden_size": 64,
            "mlp_dim": 256,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "image_size": 256,
            "patch_size": 8,
            "output_channels": 32,
            "num_pos_feats": 16,
            "global_attn_indexes": [1],
            "initializer_range": 0.02,
        },
        prompt_encoder_config={"hidden_size": 32, "image_size": 256, "patch_size": 8},
        mask_decoder_config={"hidden_size": 32, "mlp_dim": 64, "num_attention_heads": 2},
    ),
    transformers_entry(
        "DepthAnythingForDepthEstimation",
        lambda: {"pixel_values": randn(1, 3, 140, 196)},
        backbone_config={
            "model_type": "dinov2",
            "hidden_size": 48,
            "num_hidden_layers": 4,
            "out_indices": [1, 2, 3, 4],
            "reshape_hidden_states": False,
        },
        reassemble_hidden_size=48,
        neck_hidden_sizes=[8, 16, 32, 48],
        fusion_hidden_size=16,
        initializer_range=0.1,
    ),
    transformers_entry(
        "DetrForObjectDetection",
        lambda: {"pixel_values": randn(1, 3, 256, 256)},
        backbone_config={
            "model_type": "resnet",
            "depths": [1] * 4,
            "hidden_sizes": [16, 32, 64, 64],
            "embedding_size": 16,
            "out_features": ["stage4"],
        },
        **{key: x for key, x in SEQ2SEQ.items() if key.startswith(("d_", "encoder", "decoder"))},
    ),
    diffusers_entry(
        "SD3Transformer2DModel",
        lambda: denoising(
            "hidden_states", 2, 16, 48, 48, **_text(), pooled_projections=randn(2, 32)
        ),
        **_DIT,
        joint_attention_dim=32,
        caption_projection_dim=192,
        pooled_projection_dim=32,
    ),
    diffusers_entry(
        "PixArtTransformer2DModel",
        lambda: denoising("hidden_states", 2, 4, 48, 48, **_text(), **_text_mask()),
        **_DIT,
        sample_size=48,
        cross_attention_dim=192,
        caption_channels=32,
    ),
    diffusers_entry(
        "SanaTransformer2DModel",
        lambda: denoising("hidden_states", 2, 32, 32, 32, **_text(), **_text_mask()),
        **_DIT,
        num_cross_attention_heads=12,
        cross_attention_head_dim=16,
        cross_attention_dim=192,
        caption_channels=32,
    ),
    diffusers_entry(
        "QwenImageTransformer2DModel",
        lambda: (
            denoising("hidden_states", 2, 576, 16, **_text())
            | _text_mask("encoder_hidden_states_mask")
            | {"img_shapes": [(1, 24, 24)], "txt_seq_lens": [16]}
        ),
        **_DIT,
        in_channels=16,
        out_channels=4,
        joint_attention_dim=32,
        axes_dims_rope=(4, 6, 6),
    ),
    diffusers_entry(
        "AutoencoderDC",
        lambda: {"sample": randn(1, 3, 64, 64)},
        latent_channels=8,
        attention_head_dim=8,
        **{
            f"{side}_{key}": value
            for side in ("encoder", "decoder")
            for key, value in {
                "block_types": ("ResBlock", "EfficientViTBlock"),
                "block_out_channels": (16, 32),
                "layers_per_block": (1, 1),
                "qkv_multiscales": ((), (5,)),
            }.items()
        },
    ),
]

_VIDEO = [
    transformers_entry(
        "VideoMAEForVideoClassification", _clip, **_VISION | {"image_size": 64}, num_frames=8
    ),
    transformers_entry("TimesformerForVideoClassification", _clip, **_VISION | {"image_size": 64}),
    diffusers_entry(
        "CogVideoXTransformer3DModel",
        lambda: denoising("hidden_states", 2, 3, 16, 24, 24, **_text()),
        **_DIT,
        time_embed_dim=16,
        text_embed_dim=32,
        max_text_seq_length=16,
        sample_width=24,
        sample_height=24,
        sample_frames=9,
    ),
    diffusers_entry(
        "HunyuanVideoTransformer3DModel",
        lambda: denoising(
            "hidden_states",
            *(2, 16, 3, 24, 24),
            **_text(),
            **_text_mask(),
            pooled_projections=randn(2, 32),
            guidance=torch.tensor([3.5, 3.5]),
        ),
        **_DIT,
        num_single_layers=1,
        num_refiner_layers=1,
        text_embed_dim=32,
        pooled_projection_dim=32,
        rope_axes_dim=(4, 6, 6),
    ),
    diffusers_entry(
        "LTXVideoTransformer3DModel",
        lambda: (
            denoising("hidden_states", 2, 432, 16, **_text(), **_text_mask())
            | {"num_frames": 3, "height": 12, "width": 12}
        ),
        **_DIT,
        in_channels=16,
        out_channels=16,
        cross_attention_dim=192,
        caption_channels=32,
    ),
    diffusers_entry(
        "UNetSpatioTemporalConditionModel",
        lambda: denoising(
            "sample",
            *(1, 4, 8, 24, 24),
            encoder_hidden_states=randn(1, 1, 32),
            added_time_ids=torch.tensor([[6, 127, 0.02]]),
        ),
        block_out_channels=(32, 64),
        down_block_types=("CrossAttnDownBlockSpatioTemporal", "DownBlockSpatioTemporal"),
        up_block_types=("UpBlockSpatioTemporal", "CrossAttnUpBlockSpatioTemporal"),
        layers_per_block=1,
        cross_attention_dim=32,
        num_attention_heads=(2, 4),
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=24,
    ),
    diffusers_entry(
        "AutoencoderKLCogVideoX",
        lambda: {"sample": randn(1, 3, 9, 32, 32)},
        block_out_channels=(8, 8, 8, 8),
        latent_channels=4,
        layers_per_block=1,
        norm_num_groups=2,
    ),
]

_AUDIO = [
    transformers_entry(
        "ASTForAudioClassification",
        lambda: {"input_values": randn(2, 512, 128)},
        **_BASE,
        max_length=512,
    ),
    transformers_entry("WavLMModel", _waveform, **LAYERS, conv_dim=(32,) * 7),
    transformers_entry(
        "EncodecModel",
        lambda: {"input_values": randn(1, 1, 6400)},
        hidden_size=16,
        num_filters=4,
        codebook_size=64,
        codebook_dim=16,
        num_lstm_layers=1,
        target_bandwidths=[1.5],
    ),
    transformers_entry(
        "ClapAudioModel",
        lambda: {"input_features": randn(1, 1, 1001, 64)},
        patch_embeds_hidden_size=16,
        hidden_size=128,
        depths=[2, 1, 1, 1],
    ),
    transformers_entry(
        "SpeechT5HifiGan",
        lambda: {"spectrogram": randn(1, 64, 80)},
        upsample_initial_channel=64,
        initializer_range=0.1,
    ),
    diffusers_entry(
        "StableAudioDiTModel",
        lambda: (
            denoising("hidden_states", 2, 8, 512, **_text(), global_hidden_states=randn(2, 1, 32))
            | {"rotary_embedding": (randn(513, 8), randn(513, 8))}
        ),
        **_DIT,
        in_channels=8,
        out_channels=8,
        num_key_value_attention_heads=6,
        cross_attention_dim=32,
        cross_attention_input_dim=32,
        global_states_input_dim=32,
        time_proj_dim=8,
    ),
    diffusers_entry(
        "AutoencoderOobleck",
        lambda: {"sample": randn(1, 2, 8192)},
        encoder_hidden_size=16,
        downsampling_ratios=[2, 4],
        channel_multiples=[1, 2],
        decoder_channels=16,
        decoder_input_channels=8,
    ),
]

_TEXT = [
    transformers_entry(
        "DistilBertModel", tokens, vocab_size=512, dim=64, n_layers=2, n_heads=4, hidden_dim=256
    ),
    transformers_entry("ElectraForPreTraining", tokens, **ENCODER),
    transformers_entry("Qwen2Model", tokens, **DECODER),
    transformers_entry("Gemma3TextModel", tokens, **DECODER, head_dim=16, sliding_window=64),
    transformers_entry(
        "OPTModel",
        tokens,
        vocab_size=512,
        hidden_size=64,
        ffn_dim=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        use_cache=False,
    ),
    transformers_entry("MarianModel", token_pairs, **SEQ2SEQ, decoder_start_token_id=0),
    transformers_entry(
        "MambaModel",
        lambda: tokens(32),
        vocab_size=512,
        hidden_size=32,
        num_hidden_layers=2,
        use_cache=False,
    ),
    transformers_entry(
        "LlavaForConditionalGeneration",
        lambda: _prompt_with_image(256) | {"pixel_values": randn(1, 3, 128, 128)},
        vision_config=_VISION | {"model_type": "clip_vision_model"},
        text_config=DECODER | {"model_type": "llama"},
        image_token_index=_IMAGE_TOKEN,
    ),
    transformers_entry(
        "Qwen2_5_VLForConditionalGeneration",
        lambda: (
            (prompt := _prompt_with_image(64))
            | {"mm_token_type_ids": (prompt["input_ids"] == _IMAGE_TOKEN).int()}
            | {"pixel_values": randn(256, 1176), "image_grid_thw": torch.tensor([[1, 16, 16]])}
        ),
        vision_config={
            "depth": 2,
            "hidden_size": 64,
            "intermediate_size": 256,
            "num_heads": 4,
            "out_hidden_size": 64,
            "fullatt_block_indexes": [1],
        },
        text_config=DECODER
        | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}},
        image_token_id=_IMAGE_TOKEN,
        vision_start_token_id=4,
    ),
]

POPULAR = {f"popular/{name}": build for name, build in (*_IMAGE, *_VIDEO, *_AUDIO, *_TEXT)}
