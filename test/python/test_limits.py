"""Every form of `max_memory`, against what the allocator sees."""

import pickle

import pytest
import torch
from torch import nn

import autochunk
import unet
from benchmarks.measure import peak_bytes, tf32
from support import Function, assert_matches, assert_within_limit, mlp, needs_gpu


def test_a_unet_under_half_its_memory(device):
    model, args = unet.build(size=128)
    model, args = model.to(device), [x.to(device) for x in args]
    expected = model(*args)
    fast = autochunk.compile(model, args, max_memory="50%")
    assert_matches(fast(*args), expected)
    assert_within_limit(fast, args, device)
    assert fast.report.limit_bytes == fast.report.unchunked_bytes // 2
    assert fast.report.regions[0].modules[0] in str(fast.report)


@pytest.mark.parametrize(("limit", "size"), [(200_000, 200_000), (" 200 kib", 204_800)])
def test_sizes(limit, size, device):
    model, x = mlp(device)
    fast = autochunk.compile(model, (x,), max_memory=limit)
    assert fast.report.limit_bytes == size < fast.report.unchunked_bytes
    assert_matches(fast(x), model(x))
    assert_within_limit(fast, (x,), device)


def test_ample_memory_gives_no_loops(device):
    model, x = mlp(device)
    automatic = autochunk.compile(model, (x,)).report
    unlimited = autochunk.compile(model, (x,), max_memory=None).report
    assert automatic.regions == unlimited.regions == []
    assert automatic.peak_bytes == unlimited.unchunked_bytes < automatic.limit_bytes
    assert unlimited.limit_bytes is None


def test_min_stays_within_the_slowdown(device):
    model, x = mlp(device)
    report = autochunk.compile(model, (x,), max_memory="min", max_slowdown=4).report
    assert report.peak_bytes < report.unchunked_bytes
    assert report.seconds <= 4 * report.unchunked_seconds


def test_a_refusal_names_a_limit_that_works(device):
    model, x = mlp(device)
    with pytest.raises(autochunk.MemoryLimitError) as refusal:
        autochunk.compile(model, (x,), max_memory=100)
    minimum = pickle.loads(pickle.dumps(refusal.value)).minimum_bytes
    fast = autochunk.compile(model, (x,), max_memory=minimum)
    assert_matches(fast(x), model(x))
    assert_within_limit(fast, (x,), device)
    with pytest.raises(autochunk.MemoryLimitError):
        autochunk.compile(model, (x,), max_memory=minimum - 1)


def test_an_output_that_alone_passes_the_limit_is_named(device):
    model, x = Function(lambda x: x * x.T), torch.randn(1024, 1, device=device)
    with pytest.raises(
        autochunk.MemoryLimitError, match=r"outputs alone take 4\.00 MiB"
    ) as refusal:
        autochunk.compile(model, (x,), max_memory="3MiB")
    fast = autochunk.compile(model, (x,), max_memory=refusal.value.minimum_bytes)
    assert_within_limit(fast, (x,), device)


def test_a_smaller_shape_that_needs_more_memory(device):
    """Windows that must divide the length, as some vision transformers have."""

    def forward(x):
        windows = x.unflatten(0, (-1, 16)) if len(x) % 16 == 0 else x[None]
        return ((windows @ windows.mT).tanh() @ windows).flatten(0, 1)

    model, x = Function(forward), torch.randn(2048, 4, device=device)
    fast = autochunk.compile(model, (x,), max_memory="512KiB")
    assert not fast.report.regions
    assert_matches(fast(x[:1021]), model(x[:1021]))
    assert fast.report.regions
    assert_within_limit(fast, (x[:1021],), device)


@needs_gpu
def test_a_convolution_whose_fastest_engine_wants_gigabytes():
    model = nn.Conv2d(128, 128, 3, padding=1).half().cuda()
    x = torch.randn(16, 128, 512, 512, device="cuda", dtype=torch.float16)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        expected = model(x)
        assert peak_bytes(lambda: model(x), "cuda") >= expected.nbytes + 2**31
    fast = autochunk.compile(model, (x,), max_memory=expected.nbytes + 2**25)
    torch.testing.assert_close(fast(x), expected, atol=4e-3, rtol=0)
    assert_within_limit(fast, (x,), "cuda")


def test_a_model_too_large_to_run_unchunked_compiles(device):
    model = Function(lambda x: (x @ x.T).relu() @ x)
    x = torch.randn(2**18, 2, device=device)
    report = autochunk.compile(model, (x,), max_memory="1GiB").report
    assert report.peak_bytes <= 2**30
    assert report.unchunked_bytes >= 2**38


@pytest.mark.parametrize(
    ("limit", "error"),
    [(0.5, TypeError), (True, TypeError), ("", ValueError), ("lots", ValueError), (-1, ValueError)],
)
def test_a_malformed_limit_is_refused(limit, error):
    with pytest.raises(error, match=r"max.memory|limit"):
        autochunk.compile(*mlp(), max_memory=limit)


def test_tf32_follows_pytorchs_flags(device, compilations):
    model, x = mlp(device)
    x = x[:64]
    fast = autochunk.compile(model, (x,))
    with tf32(True):
        fast(x)
    assert ["--matmul-tf32" in flags for flags in compilations] == (
        [False, True] if device == "cuda" else [False]
    )
