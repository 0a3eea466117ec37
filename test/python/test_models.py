"""Whole models, chunked, against PyTorch."""

import copy

import pytest
import timm
import torch
import transformers
from torch.utils import _pytree as pytree

import diffusers_pipeline
import model_cases
from benchmarks.architectures import enliven
from benchmarks.measure import relative_error
from benchmarks.workloads import DTYPES
from support import assert_matches, compile_tightly, tensors_of

#: The cases that run by default. The rest are slow.
QUICK = {
    *(("unet_plain", "f32"), ("vae_decoder", "bf16"), ("vae_encoder", "f32"), ("gpt2", "f32")),
    *(("llama", "bf16"), ("bert", "f16"), ("vit", "f32"), ("esmfold", "f32")),
    *(("resnet18", "f16"), ("squeezenet1_1", "f64"), ("shufflenet_v2_x0_5", "f32")),
}
CASES = [
    pytest.param(name, dtype, marks=() if (name, dtype) in QUICK else pytest.mark.slow)
    for name in model_cases.LIBRARY_MODELS | model_cases.TORCHVISION_MODELS
    for dtype in DTYPES
    if dtype != "f64" or name in model_cases.TORCHVISION_MODELS
]


def moved(inputs, device, dtype):
    def move(x):
        return x.to(device, dtype if x.is_floating_point() else x.dtype)

    return pytree.tree_map_only(torch.Tensor, move, inputs)


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_family(name, dtype, device):
    model, *inputs = model_cases.build(name)
    enliven(model, lambda: model(*inputs[0], **inputs[1]))
    model = model.to(device, DTYPES[dtype])
    args, kwargs = moved(inputs, device, DTYPES[dtype])
    expected = model(*args, **kwargs)

    fast = compile_tightly(model, args, kwargs)
    result = fast(*args, **kwargs)
    assert fast.report.regions
    if dtype in ("f32", "f64"):
        assert_matches(result, expected, tolerance=1e-4 if dtype == "f32" else 1e-10)
    else:
        assert_matches(result, expected, tolerance=float("inf"))
        args, kwargs = moved((args, kwargs), device, torch.float32)
        truth = tensors_of(copy.deepcopy(model).float()(*args, **kwargs))
        theirs = relative_error(tensors_of(expected), truth)
        assert relative_error(tensors_of(result), truth) <= 1.5 * theirs


def test_a_diffusers_pipeline_gives_the_same_image(device):
    assert diffusers_pipeline.main(["--device", device, "--size", "64", "--steps", "2"]) == 0


@pytest.mark.slow
def test_pretrained_gpt2(device):
    name = "openai-community/gpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    text = "The Eiffel Tower stands in Paris. " * 20 + "The Eiffel Tower stands in"
    kwargs = {**tokenizer(text, return_tensors="pt").to(device), "logits_to_keep": 1}
    fast = compile_tightly(model, (), kwargs)
    result = fast(**kwargs)
    assert fast.report.regions
    assert_matches(result, model(**kwargs))
    assert tokenizer.decode(result.logits[0, -1].argmax()) == " Paris"


@pytest.mark.slow
def test_pretrained_resnet18(device):
    model = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).to(device).eval()
    images = torch.randn(2, 3, 224, 224, device=device)
    fast = compile_tightly(model, (images,))
    assert fast.report.regions
    assert_matches(fast(images), model(images))
