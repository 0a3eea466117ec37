"""Every form of `max_memory`, against what the allocator sees."""

import pickle

import pytest
import torch

import autochunk
import unet
from benchmarks.measure import tf32
from support import Function, assert_matches, assert_within_limit, mlp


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
