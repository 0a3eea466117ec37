"""The forms that arguments and results can take."""

import collections
import dataclasses
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import autochunk
from support import Function, assert_matches, convnet, mlp

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Box:
    value: torch.Tensor
    label: str = "box"


@pytest.fixture(scope="module")
def compiled_mlp(device):
    model, x = mlp(device)
    return model, x, autochunk.compile(model, (x,), max_memory=None)


def test_nested_and_keyword_arguments(device, compilations):
    def function(pair, options, scale=1, *, box=None):
        total = pair.first * options["weights"][0] * scale + box.value
        return {"box": Box(total, box.label), "rest": [total.max(0), None, 3, Pair(pair.second, 1)]}

    def arguments():
        a, b, c, d = torch.randn(4, 3, device=device)
        return (Pair(a, b), {"weights": [c], "unused": None}), {"scale": 2, "box": Box(d, "in")}

    model = Function(function)
    fast = autochunk.compile(model, *arguments())
    args, kwargs = arguments()
    assert_matches(fast(*args, **kwargs), model(*args, **kwargs))
    assert len(compilations) == 1


def test_an_argument_can_be_passed_by_position_or_name(compiled_mlp, compilations):
    model, x, fast = compiled_mlp
    assert_matches(fast(input=x), model(x))
    assert compilations == []


def test_a_tensor_passed_twice_stays_two_inputs(device):
    x, y = torch.randn(2, 4, device=device)
    fast = autochunk.compile(Function(lambda a, b: (a - 2 * b, a)), (x, x))
    result = fast(x, y)
    assert_matches(result, (x - 2 * y, x))
    assert result[1].data_ptr() != x.data_ptr()


def test_in_place_ops_act_as_in_pytorch(device):
    def function(self, x, y):
        z = x * 2
        row = z[0]
        z.add_(1)  # Seen through `row`.
        z[:, 1:3] = y[:, :2]
        y.mul_(3)
        self.calls += 1
        return row * self.calls, z

    def build():
        return Function(function, calls=nn.Buffer(torch.zeros(()))).to(device)

    original, twin = build(), build()
    x, y = torch.randn(2, 3, 4, device=device)
    kept, their_y = x.clone(), y.clone()
    fast = autochunk.compile(original, (x, y))
    for _ in range(2):
        assert_matches(fast(x, y), twin(x, their_y))
    assert_matches((x, y, original.calls), (kept, their_y, twin.calls))


def test_recurrent_layers(device):
    model, x = nn.LSTM(4, 3, bidirectional=True).to(device), torch.randn(3, 2, 4, device=device)
    assert_matches(autochunk.compile(model, (x,))(x), model(x))


@pytest.mark.filterwarnings("error:Dynamo")
def test_a_compiled_model_inside_another(compiled_mlp):
    model, x, fast = compiled_mlp
    outer = nn.Sequential(fast, nn.Tanh())
    assert_matches(autochunk.compile(outer)(x), model(x).tanh())
    assert_matches(torch.compile(outer, backend="eager")(x), model(x).tanh())


def test_inputs_of_any_layout(compiled_mlp, compilations):
    model, x, fast = compiled_mlp
    misaligned = torch.randn(x.numel() + 1, device=x.device)[1:].view_as(x)
    with_gaps = torch.randn(256, 16, device=x.device)[:, ::2]
    for y in (
        x.T.contiguous().T,
        misaligned,
        with_gaps,
        x[:1].expand_as(x),
        (x * 1j).conj().imag,
        x._neg_view(),
    ):
        assert_matches(fast(y), model(y))
    assert compilations == []


def test_results_outlast_later_calls_and_inputs_are_kept(compiled_mlp):
    model, x, fast = compiled_mlp
    kept = x.clone()
    first = fast(x)
    fast(x + 1)
    assert torch.equal(x, kept)
    assert_matches(first, model(x))


def test_threads_and_streams(compiled_mlp, device):
    model, x, fast = compiled_mlp

    def work(shift):
        stream = torch.cuda.Stream() if device == "cuda" else None
        with torch.cuda.stream(stream) if stream else torch.no_grad():
            return [fast(x + shift).cpu() for _ in range(10)]

    x.cpu()  # Waits until `x` is there for the other streams.
    with ThreadPoolExecutor(4) as pool:
        for shift, results in enumerate(pool.map(work, range(4))):
            assert_matches(results, [model(x + shift).cpu()] * 10)


def test_threads_compile_and_end():
    """In a new process, as what the first trace leaves behind is at stake."""
    script = """
import threading, torch, autochunk
for width in range(4, 8):
    example = torch.nn.Linear(width, width), (torch.randn(2, width),)
    thread = threading.Thread(target=autochunk.compile, args=example)
    thread.start()
    thread.join()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False)


def test_backward_fails_and_is_not_skipped(compiled_mlp):
    _, x, fast = compiled_mlp
    with torch.enable_grad():
        assert not fast(x).requires_grad
        x = x.clone().requires_grad_()
        with pytest.raises(autochunk.AutoChunkError, match="compiled for inference"):
            (fast(x) + x).sum().backward()


def test_inference_mode_and_autocast(device):
    model, x = convnet(device)
    with torch.inference_mode(), torch.autocast(device, torch.bfloat16):
        assert_matches(autochunk.compile(model, (x.clone(),))(x), model(x), tolerance=2e-2)
    assert not any(weight.is_inference() for weight in model.parameters())


def test_an_index_out_of_range_is_an_error(device):
    model = nn.Embedding(4, 2).to(device)
    good, bad = torch.tensor([[3], [4]], device=device)
    fast = autochunk.compile(model, (good,))
    with pytest.raises(IndexError):
        fast(bad)
    assert_matches(fast(good), model(good))


def test_a_new_generator_matters_only_if_its_seed_is_read():
    def function(x, generator):
        return x + generator.initial_seed(), generator

    fast, x = autochunk.compile(function), torch.ones(2)
    returned = autochunk.compile(lambda x, generator: (x + 1, generator))
    for seed in 1, 2:
        generator = torch.Generator().manual_seed(seed)
        assert fast(x, generator)[0].equal(x + seed)
        assert returned(x, generator)[1] is generator


def test_einsum_promotes_types_unless_it_sums():
    x, y = torch.randn(3), torch.randn(3).double()
    fast = autochunk.compile(torch.einsum)
    assert_matches(fast("i,j->ij", x, y), torch.einsum("i,j->ij", x, y))
    with pytest.raises(RuntimeError, match="type"):
        fast("i,i->", x, y)


def test_wrong_arguments_are_refused_and_the_model_still_works(compiled_mlp):
    model, x, fast = compiled_mlp
    with pytest.raises(autochunk.AutoChunkError, match="on meta"):
        fast(x.to("meta"))
    with pytest.raises(autochunk.AutoChunkError, match="one type"):
        fast(x.double())
    with pytest.raises(RuntimeError, match="reduction dim"):
        fast(x[:, :3])
    with pytest.raises(TypeError, match="positional argument"):
        fast(x, x)
    if x.is_cuda:
        with pytest.raises(autochunk.AutoChunkError, match="the inputs are on cpu"):
            fast(x.cpu())
    assert_matches(fast(x), model(x))
