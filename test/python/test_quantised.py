"""Weights of 8 bits and fewer stay that small, and are widened as they are used."""

import itertools
import warnings

import diffusers
import gguf
import pytest
import torch
from diffusers.quantizers.gguf.utils import SUPPORTED_GGUF_QUANT_TYPES, GGUFLinear, GGUFParameter
from torch import nn
from torch.nn import functional as F  # noqa: N812

import autochunk
from autochunk._translation import float8
from support import Function, assert_matches
from test_family import small_unet
from test_pipelines import LIMIT, draw, flux


@pytest.mark.parametrize("dtype", float8.TYPES, ids=str)
def test_every_value_of_float8(dtype, device):
    weight = torch.arange(256, dtype=torch.uint8, device=device).view(dtype).view(16, 16).T
    model, x = Function(lambda self, x: self.w[1:].to(x) * x, w=weight), torch.ones(16).to(device)
    fast = autochunk.compile(model)
    torch.testing.assert_close(fast(x), model(x), rtol=0, atol=0, equal_nan=True)
    assert model.w.dtype == dtype


def test_float8_streams_in_slices(link, tmp_path):
    weight = nn.Parameter(torch.randn(1024, 256).to(torch.float8_e4m3fn), requires_grad=False)
    model, x = (
        Function(lambda self, x: F.linear(x, self.w.to(x.dtype)), w=weight),
        torch.randn(2, 256),
    )
    for limit in (weight.nbytes // 2, None):
        fast = link.compile(model, max_memory=limit)
        assert_matches(fast(x), model(x))
        assert fast.report.upload_bytes + fast.report.kept_bytes <= weight.nbytes + 2 * x.nbytes
    fast.save(tmp_path / "saved")
    assert_matches(autochunk.load(tmp_path / "saved")(x), model(x))


@pytest.mark.slow
def test_layerwise_casting(link):
    model, args = small_unet()
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    fast = link.compile(model, max_memory=None)
    for scale in (1, 2):
        assert_matches(fast(*args), model(*args))
        weight = model.conv_in.weight
        weight.data = (weight.float() * scale + 1).to(torch.float8_e4m3fn)
    assert fast.report.weight_bytes < sum(x.numel() for x in model.parameters()) * 2


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: x.to(self.w.dtype).float(),
        lambda self, x: self.w.float().mul_(x).to(self.w.dtype).float(),
        lambda self, x: self.w.to(torch.float8_e5m2).float(),
        lambda self, x: self.w.view(torch.uint8),
        lambda self, x: self.w[1:],
        lambda self, x: self.w.copy_(x).float(),
    ],
)
def test_nothing_is_rounded_to_float8(function):
    model = Function(function, w=torch.ones(4).to(torch.float8_e4m3fn))
    with pytest.raises(autochunk.AutoChunkError, match="float8"):
        autochunk.compile(model, (torch.ones(4),))


class Int8(torch.Tensor):
    """A weight of integers and scales, made as torchao makes its own."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values, scales):
        x = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=values.device)
        x.values, x.scales = values, scales
        return x

    def __tensor_flatten__(self):
        return ["values", "scales"], None

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        if op._opname in ("detach", "t"):
            return Int8(op(args[0].values), op(args[0].scales))
        *others, weight = args
        return op(*others, weight.values.float() * weight.scales)


def quantised():
    weight = Int8(torch.randint(-128, 128, (512, 256), dtype=torch.int8), torch.rand(512, 1))
    return nn.Parameter(weight, requires_grad=False)


def test_a_weight_that_is_made_of_other_tensors(link):
    model, x = nn.Linear(256, 512), torch.randn(2, 256)
    model.weight = quantised()
    fast = link.compile(model, max_memory=100_000)
    for change in (
        lambda: None,
        lambda: model.weight.values.data.neg_(),
        lambda: setattr(model.weight, "scales", torch.rand(512, 1)),
        lambda: setattr(model, "weight", quantised()),
    ):
        change()
        assert_matches(fast(x), model(x))
        assert_matches(fast(x[:1]), model(x[:1]))
    assert fast.report.weight_bytes < 2 * 512 * 256


def test_it_cannot_be_changed_or_trained():
    model = Function(lambda self, x: self.w.mul_(2), w=quantised())
    with pytest.raises(autochunk.AutoChunkError, match="changes a Int8"):
        autochunk.compile(model, (torch.ones(1),))
    model = Function(lambda self, x: F.linear(x, self.w), w=quantised().requires_grad_())
    with pytest.raises(autochunk.AutoChunkError, match="cannot be trained"):
        autochunk.compile(model, (torch.ones(1, 256),), training=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_bytes_read_as_another_type(dtype, device):
    every = torch.arange(2**16, dtype=torch.int32, device=device).short()
    x = torch.cat([every, every[torch.randperm(2**16)]]).view(torch.uint8).view(8, -1)

    def views(x):
        return x.view(dtype), x.view(torch.int8), x.view(torch.int32).view(torch.int16)

    torch.testing.assert_close(
        autochunk.compile(views)(x), views(x), rtol=0, atol=0, equal_nan=True
    )


def gguf_weight(kind, rows, columns):
    """Any bytes are a weight, and those without a large exponent give finite numbers."""
    elements, size = gguf.GGML_QUANT_SIZES[kind]
    data = torch.randint(256, (rows, columns // elements * size), dtype=torch.uint8)
    halves = data.view(torch.float16)
    halves[~(halves.abs() < 1)] = 0.3
    return GGUFParameter(data, quant_type=kind)


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(x, id=x.name, marks=[] if x.name == "Q4_K" else pytest.mark.slow)
        for x in SUPPORTED_GGUF_QUANT_TYPES
    ],
)
def test_gguf_streams_in_slices(link, kind):
    model, x = GGUFLinear(512, 1024, True, torch.float32), torch.randn(2, 512)
    model.weight = gguf_weight(kind, 1024, 512)
    fast = link.compile(model, max_memory=150_000)
    with link.within(150_000):
        assert_matches(fast(x), model(x), 1e-6)
    assert fast.report.weight_bytes == model.weight.nbytes + model.bias.nbytes
    model.weight = gguf_weight(kind, 1024, 512)
    assert_matches(fast(x), model(x), 1e-6)


@pytest.mark.slow
def test_a_gguf_file_as_diffusers_loads_it(link, tmp_path):
    pipeline, options = flux()
    pipeline.transformer.save_config(tmp_path)
    writer = gguf.GGUFWriter(path := tmp_path / "flux.gguf", "flux")
    kinds = itertools.cycle(gguf.GGMLQuantizationType[x] for x in ("Q8_0", "Q4_0", "Q5_1", "BF16"))
    for name, x in pipeline.transformer.state_dict().items():
        kind = next(kinds) if x.ndim == 2 and x.shape[1] % 32 == 0 else None
        writer.add_tensor(name, gguf.quantize(x.numpy(), kind) if kind else x.numpy(), None, kind)
    for write in writer.write_header_to_file, writer.write_kv_data_to_file:
        write()
    writer.write_tensors_to_file()
    writer.close()
    pipeline.transformer = type(pipeline.transformer).from_single_file(
        path, config=str(tmp_path), quantization_config=diffusers.GGUFQuantizationConfig()
    )
    assert isinstance(pipeline.transformer.proj_out, GGUFLinear)
    with link.within(LIMIT), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*runs on the CPU")
        fast = link.compile(pipeline, max_memory=LIMIT)
        assert_matches(draw(fast, **options), draw(pipeline, **options))
