"""A Flux pipeline under one limit, beside eager and diffusers' group offloading.

The transformer has 6 + 12 of its 19 + 38 blocks, and T5-XXL 8 of its 24. CLIP and the VAE are
whole. Each runner prints one line of JSON.
"""

import argparse
import contextlib
import json
import time
from typing import Any

import torch
from torch import Tensor

import autochunk
from autochunk._api.pipeline import models_of
from autochunk._native import sides
from autochunk._streaming.pinning import Pins
from benchmarks.measure import median_ms, relative_error

MIB = 2**20


def build(device: str, *, tiny: bool) -> Any:
    import diffusers
    import transformers

    def tokenizer(length: int) -> Any:
        words = {"[UNK]": 0, "a": 1, "lighthouse": 2}
        return transformers.BertTokenizer(words, model_max_length=length)

    t5 = {"d_model": 4096, "d_ff": 10240, "num_heads": 64, "num_layers": 8}
    clip = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
    flux = {"num_layers": 6, "num_single_layers": 12}
    widths = (32,) * 4 if tiny else (128, 256, 512, 512)
    if tiny:
        t5 = {"d_model": 32, "d_ff": 32, "num_heads": 1, "num_layers": 1}
        clip = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
        clip |= {"num_hidden_layers": 1}
        flux = dict.fromkeys(("num_layers", "num_single_layers", "num_attention_heads"), 1)
        flux |= {"joint_attention_dim": 32, "pooled_projection_dim": 32}
    torch.manual_seed(0)
    with torch.device(device):
        models = {
            "text_encoder": transformers.CLIPTextModel(transformers.CLIPTextConfig(**clip)),
            "text_encoder_2": transformers.T5EncoderModel(
                transformers.T5Config(feed_forward_proj="gated-gelu", **t5)
            ),
            "transformer": diffusers.FluxTransformer2DModel(**flux),
            "vae": diffusers.AutoencoderKL(
                down_block_types=("DownEncoderBlock2D",) * 4,
                up_block_types=("UpDecoderBlock2D",) * 4,
                block_out_channels=widths,
                layers_per_block=2,
                latent_channels=16,
                shift_factor=0.1159,
                scaling_factor=0.3611,
            ),
        }
    # Offloading hooks only one of two modules that share a weight.
    models["text_encoder_2"].encoder.embed_tokens = models["text_encoder_2"].shared
    pipeline = diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        tokenizer=tokenizer(77),
        tokenizer_2=tokenizer(512),
        **{name: x.eval() for name, x in models.items()},
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline.to(device, torch.float32 if tiny else torch.bfloat16)


def measure(runner: str, pipeline: Any, options: Any, expected: Tensor | None) -> Tensor:
    """The peaks include the first image, and all that is on the GPU."""

    def draw() -> Tensor:
        size, seeded = 32 if options.tiny else 1024, torch.Generator().manual_seed(0)
        settings = {"num_inference_steps": options.steps, "output_type": "pt", "generator": seeded}
        image: Tensor = pipeline("a lighthouse", height=size, width=size, **settings)[0]
        return image.cpu()

    if options.device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    image = draw()
    row = {"runner": runner, "first_s": round(time.perf_counter() - start, 1)}
    row["ms"] = round(median_ms(draw, options.device, 3))
    if options.device == "cuda":
        row["mib"] = round(torch.cuda.max_memory_allocated() / MIB, 1)
        row["reserved_mib"] = torch.cuda.max_memory_reserved() // MIB
    if expected is not None:
        row["error"] = relative_error([image], [expected])
    print(json.dumps(row), flush=True)
    return image


def main() -> None:
    from diffusers.hooks import apply_group_offloading

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-memory", default="2GiB")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--tiny", action="store_true", help="small models, to rehearse")
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cuda", "cpu"], default=default)
    options = parser.parse_args()
    torch.set_grad_enabled(False)

    pipeline = build(options.device, tiny=options.tiny)
    expected = measure("eager", pipeline, options, None)
    models = [x.cpu() for x in models_of(pipeline).values()]
    # diffusers would otherwise make pinned copies, which are no faster and take long.
    pins = Pins()
    pins.add((w for x in models for w in x.parameters()), torch.device(options.device))
    if options.device == "cuda":
        torch._C._cuda_clearCublasWorkspaces()  # They are eager's.
    with sides.simulation() if options.device == "cpu" else contextlib.nullcontext():
        fast = autochunk.compile(pipeline, device=options.device, max_memory=options.max_memory)
        measure("autochunk", fast, options, expected)
        autochunk.release(fast)
    if options.device == "cuda":
        settings = {"offload_type": "leaf_level", "use_stream": True, "record_stream": True}
        for model in models:
            apply_group_offloading(model, torch.device("cuda"), **settings)
        measure("offload", pipeline, options, expected)


if __name__ == "__main__":
    main()
