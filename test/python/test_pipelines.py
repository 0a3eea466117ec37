"""One limit for a whole diffusers pipeline, whose weights are on the host."""

import copy
import warnings

import diffusers
import peft
import pytest
import torch
import transformers
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
from torch import nn

import autochunk
from support import assert_matches, needs_gpu

LIMIT = 400_000
SIZES = {"block_out_channels": (8,), "norm_num_groups": 4, "layers_per_block": 1}
TEXT = {"hidden_size": 16, "intermediate_size": 4096, "num_attention_heads": 2}


def tokenizer():
    words = ["<pad>", "a", "cat", "dog", "sleeps"]
    model = transformers.BertTokenizer({x: i for i, x in enumerate(["[UNK]", *words])})
    model.model_max_length = 6
    return model


def clip():
    config = transformers.CLIPTextConfig(vocab_size=16, num_hidden_layers=1, eos_token_id=2, **TEXT)
    return transformers.CLIPTextModel(config)


def quiet(pipeline):
    pipeline.set_progress_bar_config(disable=True)
    for part in pipeline.components.values():
        if isinstance(part, nn.Module):
            part.eval()
    return pipeline


def stable_diffusion(cls=diffusers.StableDiffusionPipeline, **parts):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = diffusers.UNet2DConditionModel(
        **SIZES, **blocks, cross_attention_dim=16, attention_head_dim=2, sample_size=64
    )
    defaults = {
        "unet": unet,
        "vae": diffusers.AutoencoderKL(**SIZES),
        "text_encoder": clip(),
        "tokenizer": tokenizer(),
        "scheduler": diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        **dict.fromkeys(("safety_checker", "feature_extractor")),
    }
    return quiet(cls(**defaults | parts, requires_safety_checker=False))


def draw(pipeline, prompt="a cat", seed=0, size=16, **options):
    options = {"num_inference_steps": 3, "output_type": "pt", **options}
    options |= {"height": size, "width": size} if size else {}
    options.setdefault("generator", torch.Generator().manual_seed(seed))
    return pipeline(prompt, **options)[0]


def test_components_take_turns_under_one_limit(link, compilations):
    pipeline = stable_diffusion()
    assert sum(x.nbytes for x in pipeline.text_encoder.parameters()) > LIMIT
    before = link.held_bytes()
    with link.within(LIMIT):
        fast = link.compile(pipeline, max_memory=LIMIT)
        assert type(fast) is type(pipeline)
        assert_matches(draw(fast), draw(pipeline))
        assert len(compilations) == 3
        other = {"prompt": "a dog sleeps", "seed": 1, "guidance_scale": 3}
        assert_matches(draw(fast, **other), draw(pipeline, **other))
        assert len(compilations) == 3
    assert len(fast.vae._autochunk.programs._traces) == 1  # It is given each new generator.
    assert not isinstance(pipeline.unet, autochunk.CompiledModule)
    assert fast.unet.report.kept_bytes
    autochunk.release(fast)
    assert link.held_bytes() == before


def test_a_pipeline_takes_no_example():
    with pytest.raises(TypeError, match="a pipeline takes no args"):
        autochunk.compile(stable_diffusion(), ("a cat",))


@pytest.mark.slow
def test_loras_schedulers_callbacks_and_sizes(link, tmp_path):
    pipeline = stable_diffusion()
    fast = link.compile(pipeline, max_memory=LIMIT)
    plain, unet = draw(fast), copy.deepcopy(pipeline.unet)
    unet.add_adapter(peft.LoraConfig(target_modules=["to_v"], init_lora_weights=False))
    type(pipeline).save_lora_weights(tmp_path, peft.get_peft_model_state_dict(unet))

    def halve(_, step, timestep, tensors):
        return {"latents": tensors["latents"] / 2}

    with link.within(LIMIT):
        fast.load_lora_weights(tmp_path, weight_name="pytorch_lora_weights.safetensors")
        assert not torch.allclose(draw(fast), plain)
        assert_matches(draw(fast), draw(pipeline))
        fast.fuse_lora()
        fast.unload_lora_weights()
        for each in (fast, pipeline):
            each.scheduler = diffusers.EulerAncestralDiscreteScheduler(steps_offset=1)
        options = {"size": 24, "callback_on_step_end": halve}
        assert_matches(draw(fast, **options), draw(pipeline, **options))


@pytest.mark.slow
def test_image_to_image_inpainting_and_a_controlnet(link):
    image, mask = torch.rand(1, 3, 16, 16), (torch.rand(1, 1, 16, 16) < 0.5).float()
    base = stable_diffusion()
    net = diffusers.ControlNetModel.from_unet(base.unet, conditioning_embedding_out_channels=[4])
    for parameter in net.parameters():
        parameter.normal_(std=0.1)
    for cls, parts, options in (
        (diffusers.StableDiffusionImg2ImgPipeline, {}, {"size": None}),
        (diffusers.StableDiffusionInpaintPipeline, {}, {"mask_image": mask}),
        (diffusers.StableDiffusionControlNetPipeline, {"controlnet": net}, {}),
    ):
        pipeline = stable_diffusion(cls, **base.components, **parts)
        with link.within(LIMIT):
            fast = link.compile(pipeline, max_memory=LIMIT)
            assert_matches(
                draw(fast, image=image, **options), draw(pipeline, image=image, **options)
            )
            autochunk.release(fast)


@pytest.mark.slow
def test_a_controlnet_that_stops_halfway_compiles_nothing(link, compilations):
    base, counts = stable_diffusion(), []
    net = diffusers.ControlNetModel.from_unet(base.unet, conditioning_embedding_out_channels=[5])
    for parameter in net.parameters():
        parameter.normal_(std=0.1)
    cls = diffusers.StableDiffusionControlNetPipeline
    pipeline = stable_diffusion(cls, **base.components, controlnet=net)
    options = {"image": torch.rand(1, 3, 16, 16), "control_guidance_end": 0.5}

    def count(*args):
        counts.append(len(compilations))
        return args[-1]

    ours = draw(link.compile(pipeline, max_memory=LIMIT), **options, callback_on_step_end=count)
    assert_matches(ours, draw(pipeline, **options))
    assert len(set(counts)) == 1


@pytest.mark.slow
def test_a_component_that_cannot_be_traced_runs_around_its_layers(link):
    vision = {"image_size": 16, "patch_size": 8, "num_hidden_layers": 1, **TEXT}
    config = transformers.CLIPConfig(vision_config=vision, projection_dim=8)
    pipeline = stable_diffusion(
        safety_checker=StableDiffusionSafetyChecker(config),
        feature_extractor=transformers.CLIPImageProcessor(size=16, crop_size=16),
    )
    fast = link.compile(pipeline, max_memory=LIMIT)
    with link.within(LIMIT):
        with pytest.warns(UserWarning, match="SafetyChecker.forward runs on the CPU, around"):
            assert_matches(draw(fast), draw(pipeline))
        pixels, images = torch.randn(1, 3, 16, 16), torch.rand(1, 3, 16, 16)
    autochunk.release(fast)
    with link.within(LIMIT), warnings.catch_warnings(action="error"):
        verdicts = (x.safety_checker(images=images, clip_input=pixels)[1] for x in (fast, pipeline))
        assert next(verdicts) == next(verdicts)


def t5(cls=transformers.T5EncoderModel):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 4096, "num_heads": 2, "num_layers": 1}
    return cls(cls.config_class(vocab_size=16, **sizes))


def flux():
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        num_attention_heads=2,
        attention_head_dim=16,
        axes_dims_rope=(4, 6, 6),
        guidance_embeds=True,
        joint_attention_dim=16,
        pooled_projection_dim=16,
    )
    vae = diffusers.AutoencoderKL(**SIZES, shift_factor=0.1)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    parts = scheduler, vae, clip(), tokenizer(), t5(), tokenizer(), transformer
    return quiet(diffusers.FluxPipeline(*parts)), {"max_sequence_length": 6}


def wan():
    transformer = diffusers.WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=12, text_dim=16, ffn_dim=32, num_layers=1
    )
    vae = diffusers.AutoencoderKLWan(base_dim=3, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    pipeline = diffusers.WanPipeline(
        tokenizer=tokenizer(),
        text_encoder=t5(transformers.UMT5EncoderModel),
        transformer=transformer,
        vae=vae,
        scheduler=diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True
        ),
    )
    return quiet(pipeline), {"max_sequence_length": 6, "num_frames": 5}


@pytest.mark.slow
@pytest.mark.parametrize("make", [flux, wan])
def test_transformers_draw_images_and_video(make, link, compilations, monkeypatch):
    monkeypatch.setattr("diffusers.pipelines.wan.pipeline_wan.prompt_clean", str)  # It needs ftfy.
    pipeline, options = make()
    with link.within(LIMIT), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*runs on the CPU")
        fast = link.compile(pipeline, max_memory=LIMIT)
        assert_matches(draw(fast, **options), draw(pipeline, **options))
        count = len(compilations)
        draw(fast, "a dog sleeps", seed=1, guidance_scale=2.5, **options)
        assert len(compilations) == count


@needs_gpu
def test_a_gpus_generator_gives_the_noise_that_it_would_there():
    pipeline = stable_diffusion(scheduler=diffusers.EulerAncestralDiscreteScheduler(steps_offset=1))
    fast = autochunk.compile(pipeline, device="cuda", max_memory=LIMIT)
    ours = draw(fast, generator=torch.Generator("cuda").manual_seed(0))
    theirs = draw(pipeline.to("cuda"), generator=torch.Generator("cuda").manual_seed(0))
    assert_matches(ours, theirs.cpu())
