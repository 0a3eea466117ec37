"""Further popular models, which check that speed carries over from those of `workloads`."""

import math

import torch

from benchmarks.example import Adapter, Example, get_last_logits


def clip(size: int) -> Example:
    """CLIP's ViT-L/14 with 8 of its 24 layers, on `size` images."""
    from transformers import CLIPVisionConfig, CLIPVisionModel

    widths = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
    model = CLIPVisionModel(CLIPVisionConfig(num_hidden_layers=8, patch_size=14, **widths))
    return Adapter(model, lambda m, x: m(x).pooler_output), (torch.randn(size, 3, 224, 224),)


def dit(size: int) -> Example:
    """DiT-XL/2 with 8 of its 28 layers, on `size` latents of 64 x 64."""
    from diffusers import DiTTransformer2DModel

    model = DiTTransformer2DModel(num_layers=8, sample_size=64)
    inputs = torch.randn(size, 4, 64, 64), *torch.randint(1000, (2, size))
    return Adapter(model, lambda m, *x: m(*x).sample), inputs


def deberta(size: int) -> Example:
    """DeBERTa-v3-base with 6 of its 12 layers, on `size` sequences of 512 tokens."""
    from transformers import DebertaV2Config, DebertaV2Model

    config = DebertaV2Config(
        hidden_size=768,
        intermediate_size=3072,
        num_attention_heads=12,
        num_hidden_layers=6,
        relative_attention=True,
        position_buckets=256,
        position_biased_input=False,
        pos_att_type=["p2c", "c2p"],
        norm_rel_ebd="layer_norm",
        share_att_key=True,
    )
    model = Adapter(DebertaV2Model(config), lambda m, ids: m(ids).last_hidden_state)
    return model, (torch.randint(128000, (size, 512)),)


def whisper(size: int) -> Example:
    """The encoder of Whisper large with 6 of its 32 layers, on `size` clips of 30 seconds."""
    from transformers.models.whisper.modeling_whisper import WhisperConfig, WhisperEncoder

    widths = {"d_model": 1280, "encoder_ffn_dim": 5120, "encoder_attention_heads": 20}
    model = WhisperEncoder(WhisperConfig(encoder_layers=6, num_mel_bins=128, **widths))
    return Adapter(model, lambda m, x: m(x).last_hidden_state), (torch.randn(size, 128, 3000),)


def deeplab(size: int) -> Example:
    """torchvision's DeepLabV3 on ResNet-50, on `size` images of 520 x 520."""
    from torchvision.models.segmentation import deeplabv3_resnet50

    model = Adapter(deeplabv3_resnet50(weights_backbone=None), lambda m, x: m(x)["out"])
    return model, (torch.randn(size, 3, 520, 520),)


def ltx(size: int) -> Example:
    """LTX-Video's transformer with 6 of its 28 blocks, on 2 x `size` frames of 512 x 768."""
    from diffusers import LTXVideoTransformer3DModel

    grid = (size + 7) // 8, 16, 24
    model = Adapter(LTXVideoTransformer3DModel(num_layers=6), lambda m, *x: m(*x, *grid).sample)
    latent, text = torch.randn(2, math.prod(grid), 128), torch.randn(2, 128, 4096)
    return model, (latent, text, torch.tensor([500, 500]), torch.ones(2, 128))


def esm2(size: int) -> Example:
    """ESM-2 650M with 8 of its 33 layers, on `size` proteins of 1,024 residues."""
    from transformers import EsmConfig, EsmModel

    widths = {"hidden_size": 1280, "intermediate_size": 5120, "num_attention_heads": 20}
    tokens = {"vocab_size": 33, "pad_token_id": 1, "position_embedding_type": "rotary"}
    config = EsmConfig(num_hidden_layers=8, **tokens, **widths)
    model = Adapter(EsmModel(config), lambda m, ids: m(ids).last_hidden_state)
    return model, (torch.randint(4, 24, (size, 1024)),)


def phi3(size: int) -> Example:
    """Phi-3-mini with 4 of its 32 layers, giving the last logits of `size` x 4,096 tokens."""
    from transformers import Phi3Config, Phi3ForCausalLM

    model = Adapter(Phi3ForCausalLM(Phi3Config(num_hidden_layers=4)), get_last_logits)
    return model, (torch.randint(32000, (size, 4096)),)


def videomae(size: int) -> Example:
    """VideoMAE-B with 6 of its 12 layers, classifying `size` clips of 16 frames."""
    from transformers import VideoMAEConfig, VideoMAEForVideoClassification

    model = VideoMAEForVideoClassification(VideoMAEConfig(num_hidden_layers=6, num_labels=400))
    return Adapter(model, lambda m, x: m(x).logits), (torch.randn(size, 16, 3, 224, 224),)


def cogvideox(size: int) -> Example:
    """CogVideoX-2B's transformer with 3 of its 30 blocks, on `size` frames of 480 x 720."""
    from diffusers import CogVideoXTransformer3DModel

    model = Adapter(CogVideoXTransformer3DModel(num_layers=3), lambda m, *x: m(*x).sample)
    latent = torch.randn(1, (size + 3) // 4, 16, 60, 90)
    return model, (latent, torch.randn(1, 226, 4096), torch.tensor([500]))


def auraflow(size: int) -> Example:
    """AuraFlow with 1 + 3 of its 4 + 32 blocks, on `size` latents of 128 x 128."""
    from diffusers import AuraFlowTransformer2DModel

    model = AuraFlowTransformer2DModel(
        sample_size=128, num_mmdit_layers=1, num_single_dit_layers=3, pos_embed_max_size=4096
    )
    inputs = torch.randn(size, 4, 128, 128), torch.randn(size, 256, 2048), torch.rand(size)
    return Adapter(model, lambda m, *x: m(*x).sample), inputs


def w2v_bert(size: int) -> Example:
    """W2v-BERT 2.0, a Conformer, with 3 of its 24 layers, on `size` clips of 30 seconds."""
    from transformers import Wav2Vec2BertConfig, Wav2Vec2BertModel

    model = Wav2Vec2BertModel(Wav2Vec2BertConfig(num_hidden_layers=3))
    return Adapter(model, lambda m, x: m(x).last_hidden_state), (torch.randn(size, 1500, 160),)


def siglip(size: int) -> Example:
    """SigLIP SO400M with 6 of its 27 layers, on `size` images of 384 x 384."""
    from transformers import SiglipVisionConfig, SiglipVisionModel

    widths = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16}
    config = SiglipVisionConfig(num_hidden_layers=6, image_size=384, patch_size=14, **widths)
    model = Adapter(SiglipVisionModel(config), lambda m, x: m(x).pooler_output)
    return model, (torch.randn(size, 3, 384, 384),)


def cogview4(size: int) -> Example:
    """CogView4 with 3 of its 28 blocks, on `size` latents of 128 x 128."""
    from diffusers import CogView4Transformer2DModel

    model = CogView4Transformer2DModel(num_layers=3, num_attention_heads=32, attention_head_dim=128)
    latent, text = torch.randn(size, 16, 128, 128), torch.randn(size, 256, 4096)
    sides, corner = torch.full((size, 2), 1024.0), torch.zeros(size, 2)
    inputs = latent, text, torch.full((size,), 500), sides, sides.clone(), corner
    return Adapter(model, lambda m, *x: m(*x).sample), inputs


def starcoder2(size: int) -> Example:
    """StarCoder2-3B with 4 of its 30 layers, giving the last logits of `size` tokens."""
    from transformers import Starcoder2Config, Starcoder2ForCausalLM

    config = Starcoder2Config(num_hidden_layers=4, sliding_window=4096)
    model = Adapter(Starcoder2ForCausalLM(config), get_last_logits)
    return model, (torch.randint(49152, (1, size)),)


def spectrogram(size: int) -> Example:
    """The Audio Spectrogram Transformer with 6 of its 12 layers, on `size` clips."""
    from transformers import ASTConfig, ASTModel

    model = Adapter(ASTModel(ASTConfig(num_hidden_layers=6)), lambda m, x: m(x).pooler_output)
    return model, (torch.randn(size, 1024, 128),)


def inception(size: int) -> Example:
    """timm's Inception-v3 on `size` images of 299 x 299."""
    import timm

    model = timm.create_model("inception_v3")
    torch.optim.swa_utils.update_bn([torch.randn(8, 3, 299, 299)], model)
    return model, (torch.randn(size, 3, 299, 299),)


BUILDERS = (
    *(clip, dit, deberta, whisper, deeplab, ltx, esm2, phi3, videomae),
    *(cogvideox, auraflow, w2v_bert, siglip, cogview4, starcoder2, spectrogram, inception),
)
