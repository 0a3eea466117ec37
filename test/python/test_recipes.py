"""Runs the code of docs/recipes.md on small stand-ins, with AutoChunk and without."""

import re
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
import transformers

import autochunk
import test_pipelines
from benchmarks.architectures import DECODER, transformers_model
from support import assert_matches

_PAGE = (Path(__file__).parents[2] / "docs/recipes.md").read_text()
RECIPES = dict(re.findall(r"^## ([^\n]+)\n.*?^```python\n(.*?)^```", _PAGE, re.M | re.S))
LIMIT = 2_000_000


def language_model():
    config = DECODER | {"use_cache": True, "intermediate_size": 2048, "initializer_range": 0.2}
    return transformers_model("Qwen2ForCausalLM", dict, **config)[0].eval()


STAND_INS = {
    diffusers.FluxPipeline: lambda: test_pipelines.flux()[0],
    diffusers.WanPipeline: lambda: test_pipelines.wan()[0],
    diffusers.AutoencoderKL: lambda: diffusers.AutoencoderKL(**test_pipelines.SIZES).eval(),
    transformers.AutoModelForCausalLM: language_model,
    transformers.AutoTokenizer: test_pipelines.tokenizer,
}
#: For each recipe: its result, how far that may be from PyTorch's, and the sizes that shrink.
CHECKS = {
    "An image on a small card": ("image", 1e-2, {"1024": "32", "256": "6"}),
    "Video": ("frames", 1e-4, {"480": "16", "832": "32", "=81": "=5", "=30": "=2"}),
    "A long prompt": ("tokens", 1e-9, {"=200": "=5"}),
    "Training a LoRA": ("peft.load_peft_weights('adapter', 'cpu'), loss.detach()", 1e-3, {}),
    "A huge image": ("image", 1e-4, {"512": "120"}),
    "A huge volume": ("labels", 1e-2, {}),
}


def run(code, result):
    torch.manual_seed(0)
    names = {"batches": torch.randint(500, (2, 1, 256))}
    with torch.enable_grad():
        exec(code, names)
    value = eval(result, names)
    return value if isinstance(value, torch.Tensor | tuple) else torch.from_numpy(np.array(value))


@pytest.mark.parametrize(
    "title", [pytest.param(x, marks=() if "volume" in x else pytest.mark.slow) for x in RECIPES]
)
def test_recipe(title, link, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("diffusers.pipelines.wan.pipeline_wan.prompt_clean", str)  # It needs ftfy.
    for cls, make in STAND_INS.items():
        monkeypatch.setattr(cls, "from_pretrained", lambda *_, make=make, **__: make())
    Path("report.txt").write_text("a cat sleeps a dog " * 60)
    np.save("scan.npy", torch.randn(40, 40, 40).numpy())
    result, tolerance, sizes = CHECKS[title]
    code = RECIPES[title]
    for large, small in sizes.items():
        assert large in code
        code = code.replace(large, small)
    code = re.sub(r'"\d+GiB"', str(LIMIT), code).replace('"cuda"', repr(link.device))

    with link.within(LIMIT):
        ours = run(code, result)
    monkeypatch.setattr(autochunk, "compile", lambda model, **_: model)
    assert_matches(ours, run(code, result), tolerance)


def test_every_recipe_is_checked():
    assert list(RECIPES) == list(CHECKS) == re.findall(r"^## (.+)", _PAGE, re.M)
