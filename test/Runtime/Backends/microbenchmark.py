"""Times the CUDA backend's library calls beside PyTorch's, on the shapes of real models.

Usage: python test/Runtime/Backends/microbenchmark.py [PART_OF_A_NAME...]
"""

import sys
import time
from functools import partial

import torch
from harness import Attention, attention, bf16, conv, f16, f32, f64, matmul
from torch.nn import functional

torch.backends.cudnn.benchmark = True

FIRST, INNER, LAST = ([pads, (1, 1)] for pads in [(1, 0), (0, 0), (0, 1)])
unet = partial(conv, f32, tf32=True)
CASES = {
    "attention unet tf32": partial(attention, f32, 1, 56, 9216, 8, tf32=True),
    "attention unet f32": partial(attention, f32, 1, 56, 9216, 8),
    "attention unet f16": partial(attention, f16, 1, 56, 9216, 8),
    "attention esmfold": partial(
        attention, bf16, 768, 4, 768, 32, biases=[(768, 1, 1, 768), (1, 4, 768, 768)]
    ),
    "attention esmfold chunk": partial(
        attention, bf16, 32, 4, 768, 32, biases=[(32, 1, 1, 768), (1, 4, 768, 768)]
    ),
    "attention gpt2": partial(attention, bf16, 1, 12, 32768, 64, causal=True),
    "attention vit": partial(attention, bf16, 1, 12, 16385, 64),
    "attention wan": partial(attention, bf16, 1, 12, 32760, 128),
    "attention flux": partial(attention, bf16, 1, 24, 4608, 128),
    **{f"attention rate {n}": partial(attention, bf16, 2, 16, 8192, n) for n in (32, 64, 96, 128)},
    "attention heads of 72": partial(attention, bf16, 4, 16, 4096, 72),
    "attention gemma": partial(attention, bf16, 2, 8, 8192, 256, causal=True),
    "attention bert": partial(attention, bf16, 64, 12, 512, 64),
    "attention t5": partial(attention, bf16, 4, 12, 4096, 64, biases=[(1, 12, 4096, 4096)]),
    "attention swin": partial(attention, bf16, 8192, 4, 49, 32, biases=[(1, 4, 49, 49)]),
    "attention vae": partial(attention, bf16, 1, 1, 65536, 512),
    "attention vae chunk": partial(attention, bf16, 1, 1, 8192, 512, keys=65536),
    "conv vae": partial(conv, bf16, (1, 2048, 2048, 128), 128, 3),
    "conv vae residual": partial(conv, bf16, (1, 512, 512, 512), 512, 3, residual="in place"),
    "conv vae first strip": partial(conv, bf16, (1, 129, 2048, 128), 128, 3, pads=FIRST),
    "conv vae inner strip": partial(conv, bf16, (1, 130, 2048, 128), 128, 3, pads=INNER),
    "conv vae last strip": partial(conv, bf16, (1, 129, 2048, 128), 128, 3, pads=LAST),
    "conv vae 2x2": partial(conv, bf16, (1, 128, 1024, 256), 256, 2, pads=[(1, 0), (0, 1)]),
    "conv vae in": partial(conv, bf16, (1, 256, 256, 4), 512, 3),
    "conv vae out": partial(conv, bf16, (1, 257, 2048, 128), 3, 3, pads=FIRST),
    "conv unet": partial(unet, (1, 192, 192, 224), 224, 3),
    "conv unet first strip": partial(unet, (1, 49, 192, 448), 224, 3, pads=FIRST),
    "conv unet inner strip": partial(unet, (1, 50, 192, 448), 224, 3, pads=INNER),
    "conv unet deep": partial(unet, (1, 24, 24, 1792), 896, 3, residual="apart"),
    "conv unet middle": partial(unet, (1, 96, 96, 448), 448, 3),
    "conv unet thin strip": partial(unet, (1, 6, 192, 448), 224, 3, pads=INNER),
    "conv unet down": partial(unet, (1, 24, 24, 672), 672, 3, stride=2),
    "conv unet in": partial(unet, (1, 192, 192, 3), 224, 3),
    "conv unet out": partial(unet, (1, 192, 192, 224), 3, 3),
    "conv unet f32 strip": partial(conv, f32, (1, 49, 192, 448), 224, 3, pads=FIRST),
    "conv f64": partial(conv, f64, (12, 28, 28, 128), 128, 3, activation="relu"),
    "conv odd channels": partial(conv, f16, (1, 64, 64, 64, 30), 30, 3),
    "conv without bias": partial(conv, f16, (32, 56, 56, 64), 64, 3, bias=False, residual="apart"),
    "conv resnet stem": partial(conv, f16, (32, 224, 224, 3), 64, 7, stride=2, activation="relu"),
    "conv resnet 3x3": partial(conv, f16, (128, 14, 14, 256), 256, 3, activation="relu"),
    "conv silu": partial(conv, f16, (128, 32, 32, 128), 128, 3, activation="silu"),
    "conv resnet 1x1": partial(
        conv, f16, (128, 14, 14, 256), 1024, 1, residual="in place", activation="relu"
    ),
    "conv depthwise strip": partial(conv, f16, (12, 56, 56, 144), 144, 3, groups=144, pads=FIRST),
    "conv depthwise 3": partial(conv, f16, (128, 56, 56, 144), 144, 3, groups=144),
    "conv depthwise 5": partial(conv, f16, (256, 28, 28, 240), 240, 5, groups=240),
    "conv depthwise 7": partial(conv, f16, (256, 56, 56, 96), 96, 7, groups=96),
    "conv depthwise 3 by 2": partial(conv, f16, (128, 112, 112, 96), 96, 3, groups=96, stride=2),
    "conv depthwise 5 by 2": partial(conv, f16, (256, 56, 56, 144), 144, 5, groups=144, stride=2),
    "conv vit patches": partial(
        conv, bf16, (1, 2048, 2048, 3), 768, 16, stride=16, pads=[(0, 0), (0, 0)]
    ),
    "matmul gpt2 logits": partial(matmul, bf16, (2048, 768), (768, 50257), transposed="rhs"),
    "matmul gpt2 mlp": partial(
        matmul, bf16, (32768, 768), (768, 3072), bias=True, activation="gelu"
    ),
    "matmul unet": partial(
        matmul, f32, (9216, 448), (448, 1344), transposed="rhs", bias=True, tf32=True
    ),
    "matmul of two batches": partial(matmul, bf16, (64, 1, 128, 64), (1, 64, 64, 128)),
    "matmul erf gelu": partial(
        matmul, f16, (100352, 384), (384, 1536), transposed="rhs", bias=True, activation="erf gelu"
    ),
    "matmul esmfold": partial(matmul, bf16, (128, 768, 768), (128, 768, 768), transposed="rhs"),
}


def milliseconds(run):
    """The device's time for one run, from a graph of several."""
    run()
    graph, count = torch.cuda.CUDAGraph(), 4
    with torch.cuda.graph(graph):
        for _ in range(count):
            run()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / count


def run_pytorch(call):
    if not isinstance(call.problem, Attention):
        return call.reference(*call.inputs)
    mask = sum(call.inputs[3:]) if call.problem.numBiases else None
    heads_first = (x.transpose(1, 2) for x in call.inputs[:3])
    output = functional.scaled_dot_product_attention(
        *heads_first, mask, is_causal=call.problem.causal
    )
    return output.transpose(1, 2)


def main(filters):
    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU, and this times the CUDA backend")
    torch.set_default_device("cuda")
    print(f"{'':26} {'ms':>8} {'PyTorch':>8} {'grant MiB':>10} {'tuning s':>9} {'difference':>11}")
    for name, make in CASES.items():
        if filters and not any(part in name for part in filters):
            continue
        call = make()
        torch.backends.cudnn.allow_tf32 = call.problem.allowTF32
        torch.backends.cuda.matmul.allow_tf32 = call.problem.allowTF32
        start = time.perf_counter()
        call.run()
        torch.cuda.synchronize()
        tuning = time.perf_counter() - start
        call.output.normal_()  # Tuning spoils a residual that is also the output.
        expected = run_pytorch(call).double()
        difference = (call.run() - expected).norm() / expected.norm()
        ours, theirs = milliseconds(call.run), milliseconds(partial(run_pytorch, call))
        grant = call.header.workspaceBytes / 2**20
        print(f"{name:26} {ours:8.3f} {theirs:8.3f} {grant:10.2f} {tuning:9.2f} {difference:11.1e}")


if __name__ == "__main__":
    main(sys.argv[1:])
