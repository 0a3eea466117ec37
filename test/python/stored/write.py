"""Writes a file of each stored format to a folder, with PyTorch's results for seeded inputs.

Run it once for a new format version. The folders of earlier versions never change.
"""

import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F  # noqa: N812

import autochunk
from autochunk import _native
from autochunk._native import compiler

PORTABLE = "--arch=x86-64"


class Model(nn.Module):
    """Has each op that an importer writes, and each library call of inference."""

    def __init__(self):
        super().__init__()
        self.up = nn.ConvTranspose2d(2, 8, 2, 2)
        self.norm = nn.GroupNorm(2, 8)
        self.conv = nn.Conv2d(8, 4, 3, padding=1, padding_mode="reflect")
        self.table = nn.Embedding(5, 4)
        self.linear = nn.Linear(4, 4)

    def forward(self, image, *, ids, scale=1):
        y = F.interpolate(self.up(image), scale_factor=2, mode="bilinear")
        y = F.max_pool2d(self.conv(F.silu(self.norm(y))), 8).flatten(2).mT
        y = torch.cat([y[:, ::2], self.table(ids)], 1)[:, None]
        y = F.scaled_dot_product_attention(self.linear(y), y, y, is_causal=True)[0, 0]
        y = (y + torch.arange(4) * scale).softmax(1).cumsum(0)
        rows = ids.mT.expand(-1, 4)
        return {"y": y.scatter_add(0, rows, y[:3]), "more": [image[0, 0, 0].argsort(), y.dtype]}


def compile_with_the_tool(folder, source, output, *flags, limit="70%"):
    flags = [*flags, f"--max-memory={limit}", "-o", output]
    subprocess.run([_native.find("bin/autochunk-compile"), source, *flags], cwd=folder, check=True)


def write_inference(folder):
    model, image, ids = Model().eval(), torch.randn(1, 2, 8, 6), torch.tensor([[4, 0, 2]])
    kwargs = {"ids": ids, "scale": 0.5}
    autochunk.export(model, (image,), folder / "model.mlir", kwargs=kwargs)

    run = compiler._run_compiler
    with mock.patch.object(compiler, "_run_compiler", lambda a, b, c: run(a, [*b, PORTABLE], c)):
        fast = autochunk.compile(model, (image,), kwargs, max_memory="70%")
        fast(image[..., :2], **kwargs)
    fast.save(folder / "model.compiled")

    whole, narrow = (model(x, **kwargs) for x in (image, image[..., :2]))
    results = {"y": whole["y"], "order": whole["more"][0], "narrow_y": narrow["y"]}
    return {"image": image, "ids": ids, **results}


def write_training(folder):
    model = nn.Sequential(nn.Conv1d(2, 8, 3), nn.Tanh(), nn.Conv1d(8, 1, 3))
    x, gradient = torch.randn(2, 2, 64), torch.randn(2, 1, 60)
    autochunk.export(model, (x,), folder / "step.mlir", training=True)
    compile_with_the_tool(folder, "step.mlir", "step.compiled", PORTABLE)

    (result := model(x)).backward(gradient)
    results = {"result": result, "filter_gradient": model[0].weight.grad.mT}
    return {"x": x, "gradient": gradient, **results}


if __name__ == "__main__":
    (root := Path(sys.argv[1])).mkdir()
    torch.manual_seed(0)
    with torch.no_grad():
        tensors = write_inference(root)
    tensors |= write_training(root)
    save_file(
        {k: x.detach().contiguous() for k, x in tensors.items()}, root / "pytorch.safetensors"
    )
    for name in ("model", "step"):
        compile_with_the_tool(root, f"{name}.mlir", f"{name}.cuda.compiled", "--arch=sm_80")
    on_host = "--on-host=weights,inputs,outputs"
    compile_with_the_tool(root, "step.mlir", "streamed.compiled", PORTABLE, on_host, limit="50%")
    # Nothing opens the source, or needs the scratch folder's path.
    for source in [*root.rglob("program.cpp"), *root.rglob("program.cu")]:
        source.unlink()
    for module in root.rglob("program.mlir"):
        module.write_text(re.sub(r'loc\("/[^"]*/', 'loc("', module.read_text()))
