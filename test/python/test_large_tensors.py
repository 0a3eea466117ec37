"""Tensors on both sides of 2^31 and 2^32 elements, on a GPU."""

import fcntl
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812

import autochunk
from support import Function

IS_SMALL = torch.cuda.is_available() and torch.cuda.get_device_properties().total_memory < 2**35
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(IS_SMALL, reason="needs a GPU of 32 GiB")]


@pytest.fixture
def compile_for(tmp_path_factory):
    """Gives a compiled model and its input. Tests compile side by side, but run in turn."""
    with (tmp_path_factory.getbasetemp().parent / "large.lock").open("w") as lock:

        def prepare(model, shape):
            x = torch.empty((), device="cuda", dtype=torch.float16).expand(shape)
            fast = autochunk.compile(model.to(x), (x,), max_memory=None)
            fcntl.flock(lock, fcntl.LOCK_EX)
            return fast, x.contiguous()

        yield prepare
        torch.cuda.empty_cache()


def _conv(rank, groups):
    layer = getattr(nn, f"Conv{rank}d")(64, 64, 3, padding=1, groups=groups)
    return Function(lambda self, x: self.conv(x.movedim(-1, 1)).movedim(1, -1), conv=layer)


def _attention(x):
    heads = x.transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2)


#: A model, and the shape of its input. -1 stands for the dimension that grows, along which each
#: position of the result depends on the same one of the input and at most its two neighbours.
LARGE = {
    "pointwise": lambda: (Function(lambda x: x.sin() * x[:, :1]), (-1, 4099)),
    "transpose": lambda: (Function(lambda x: x.mT.flip(1) + 1), (-1, 61, 67)),
    "softmax of rows": lambda: (Function(lambda x: x.softmax(1)), (-1, 4099)),
    "softmax of columns": lambda: (Function(lambda x: x.log_softmax(0)), (61, -1)),
    "scan": lambda: (Function(lambda x: x.cumsum(1)), (-1, 3, 64)),
    "product": lambda: (nn.Linear(64, 64), (-1, 64)),
    "attention": lambda: (Function(_attention), (-1, 128, 4, 64)),
    "attention of small heads": lambda: (Function(_attention), (-1, 128, 4, 32)),
    "conv 1-D": lambda: (_conv(1, 1), (1, -1, 64)),
    "conv": lambda: (_conv(2, 1), (1, -1, 509, 64)),
    "conv of a batch": lambda: (_conv(2, 1), (-1, 23, 29, 64)),
    "grouped conv": lambda: (_conv(2, 4), (1, -1, 509, 64)),
    "depthwise conv": lambda: (_conv(2, 64), (1, -1, 509, 64)),
    "conv 3-D": lambda: (_conv(3, 1), (1, -1, 61, 67, 64)),
}


@pytest.mark.parametrize("name", LARGE)
@pytest.mark.parametrize("side", ["below", "above"])
@pytest.mark.parametrize("bits", [31, 32])
def test_tensors_on_both_sides_of_32_bit_indices(name, side, bits, compile_for):
    model, shape = LARGE[name]()
    dim = shape.index(-1)
    length = (2**bits - 1) // -math.prod(shape) + (side == "above") * 3
    fast, x = compile_for(model, [length if n < 0 else n for n in shape])
    result = fast(x.normal_())

    # PyTorch takes the whole in pieces that are far from any such boundary.
    model, step = model.float(), -(-length // 64)
    for start in range(0, length, step):
        size = min(step, length - start)
        low, high = max(start - 1, 0), min(start + size + 1, length)
        expected = model(x.narrow(dim, low, high - low).float()).narrow(dim, start - low, size)
        error = (result.narrow(dim, start, size) - expected).abs_()
        assert error.max() < 2e-3 * expected.abs().max()


@pytest.mark.parametrize("length", [2**31 - 1, 2**31 + 11, 2**32 - 1, 2**32 + 11])
def test_one_dimension_on_both_sides_of_32_bits(length, compile_for):
    model = Function(lambda x: (x.argmax(), x.sum(), x.flip(0)[:3], x.softmax(0)))
    fast, x = compile_for(model, [length])
    x.zero_()
    x[-2], x[1] = 30, 29
    place, total, last, softmax = fast(x)
    assert (place.item(), total.item(), last.tolist()) == (length - 2, 59, [0, 30, 0])
    expected = [math.exp(n) / (math.exp(30) + math.exp(29) + length - 2) for n in (29, 0, 30)]
    assert softmax[[1, -3, -2]].tolist() == pytest.approx(expected, abs=1e-3)
