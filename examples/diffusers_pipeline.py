"""Runs a Stable Diffusion pipeline whose weights are on the host under one memory limit.

    python examples/diffusers_pipeline.py --model FOLDER_OR_NAME --size 2048 --max-memory 3GiB

Without --model it uses small components with random weights, and downloads nothing.
"""

import argparse
import sys
from typing import Any

import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel

import autochunk


def small_pipeline() -> Any:
    torch.manual_seed(0)
    unet = UNet2DConditionModel(
        sample_size=64,
        block_out_channels=(32, 64),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=32,
    )
    vae = AutoencoderKL(
        block_out_channels=(32, 64),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
    )
    return StableDiffusionPipeline(
        unet=unet.eval(),
        vae=vae.eval(),
        scheduler=DDIMScheduler(steps_offset=1, clip_sample=False),
        text_encoder=None,
        tokenizer=None,
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a Stable Diffusion 1 or 2 pipeline")
    parser.add_argument("--prompt", default="a lighthouse at dusk")
    parser.add_argument("--size", type=int, default=128)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--max-memory", default="70%")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(argv)
    torch.backends.cudnn.allow_tf32 = False  # So that the two images can be compared closely.

    if options.model:
        pipeline = StableDiffusionPipeline.from_pretrained(options.model)
        prompt: dict[str, Any] = {"prompt": options.prompt}
    else:
        pipeline = small_pipeline()
        positive, negative = torch.randn(2, 1, 7, 32)
        prompt = {"prompt_embeds": positive, "negative_prompt_embeds": negative}

    def generate(pipeline: Any) -> Any:
        return pipeline(
            **prompt,
            height=options.size,
            width=options.size,
            num_inference_steps=options.steps,
            generator=torch.Generator().manual_seed(0),
            output_type="pt",
        ).images.cpu()

    # Each part compiles on its first call, and shares the pipeline's weights.
    fast = autochunk.compile(pipeline, device=options.device, max_memory=options.max_memory)
    images = generate(fast)
    print(f"UNet: {fast.unet.report}\nVAE: {fast.vae.report}")
    if options.device == "cuda":
        print(f"The GPU held at most {torch.cuda.max_memory_allocated():,} bytes.")

    difference = float((images - generate(pipeline.to(options.device))).abs().max()) * 255
    print(f"The images differ by at most {difference:.3f} of 255 levels.")
    return 0 if difference < 1 else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
