"""A compiled model among the other users of its GPU."""

import gc
import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import autochunk
from autochunk import _native
from support import Function, assert_matches, assert_within_limit, convnet, mlp, needs_gpu

MIB = 2**20


def in_new_process(function, **environment):
    """Runs a function of this file, and returns what it prints."""
    script = f"""
import torch, {Path(__file__).stem} as tests
torch.manual_seed(0)
torch.backends.cudnn.allow_tf32 = False
torch.no_grad()(tests.{function.__name__})()
"""
    environment |= {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-X", "faulthandler", "-c", script]
    return subprocess.check_output(command, env=os.environ | environment, text=True)


def many_launches():
    layers = [m for _ in range(8) for m in (nn.Linear(256, 256), nn.LayerNorm(256))]
    return nn.Sequential(*layers).cuda().eval()


def call_while_others_wait():
    model, inputs = many_launches(), torch.randn(40, 64, 256, device="cuda")
    fast, expected = autochunk.compile(model, (inputs[0],)), model(inputs)
    other, y = mlp("cuda")
    autochunk.compile(other, (y,))(y)
    done = threading.Event()

    def repeat(action):
        while not done.wait(0.001):
            action()

    waits = [torch.cuda.synchronize, torch.accelerator.synchronize, torch.cuda.empty_cache]
    with ThreadPoolExecutor(4) as pool:
        actions = [*waits, lambda: autochunk.compile(other, (y,))(y)]
        threads = [pool.submit(repeat, torch.no_grad()(action)) for action in actions]
        try:
            # There are more addresses than graphs, so each call records.
            results = [fast(x) for _ in range(15) for x in inputs]
        finally:
            done.set()
    for thread in threads:
        thread.result()
    assert_matches(torch.stack(results), expected.repeat(15, 1, 1))


@needs_gpu
@pytest.mark.parametrize("allocator", ["native", "cudaMallocAsync"])
def test_other_threads_may_wait_for_the_device(allocator):
    in_new_process(call_while_others_wait, PYTORCH_ALLOC_CONF=f"backend:{allocator}")


def free_during_captures():
    def collect_in_a_thread():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(gc.collect).result()

    for make in (mlp, convnet):
        for collect in (gc.collect, collect_in_a_thread):
            model, x = make("cuda")
            held = [autochunk.compile(model, (x,))]
            held[0](x)
            held.append(held)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                y = x + 1
                del held
                collect()
                y = y * 2
            graph.replay()
            assert torch.equal(y, (x + 1) * 2)


@needs_gpu
def test_a_model_may_be_freed_during_a_capture():
    in_new_process(free_during_captures)


def replay_after_freeing():
    log = os.memfd_create("log")

    def count_closed():
        gc.collect()
        return os.pread(log, 2**24, 0).count(b"a program's life took")

    stderr = os.dup(2)
    os.dup2(log, 2)
    try:
        _replay_after_freeing(count_closed)
    finally:
        os.dup2(stderr, 2)


def _replay_after_freeing(count_closed):
    model, x = many_launches(), torch.randn(64, 256, device="cuda")
    fast = autochunk.compile(model, (x,))
    fast(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = fast(x)
    del fast
    assert count_closed() == 0
    x.normal_()
    graph.replay()
    assert_matches(y, model(x))

    del graph
    for others in range(1, 50):  # The driver lets go in a thread of its own.
        assert_matches(autochunk.compile(model, (x,))(x), y)
        if count_closed() == others + 1:
            return
        time.sleep(0.1)
    raise AssertionError("the program outlived the graph")


@needs_gpu
def test_a_graph_keeps_the_program_that_it_captured():
    in_new_process(replay_after_freeing, AUTOCHUNK_CUDA_LOG="1")


def compile_with_a_full_cache():
    def fill_the_cache():
        ballast, size = [], 2**36
        while size >= MIB:
            try:
                ballast.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
            except torch.OutOfMemoryError:
                size //= 2

    model, x = convnet()
    expected = model(x).cuda()
    model, x = model.cuda(), x.cuda()
    fill_the_cache()
    fast = autochunk.compile(model, (x,))
    fill_the_cache()
    assert_matches(fast(x), expected)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        fill_the_cache()
        assert_matches(fast(x), expected)


@needs_gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.usefixtures("alone_on_the_gpu")
def test_compiles_when_the_cache_holds_the_whole_card(device):
    in_new_process(compile_with_a_full_cache)


@pytest.fixture(params=[False, True], ids=["strict", "warn_only"])
def determinism(request):
    """Switches it on when called."""
    yield lambda: torch.use_deterministic_algorithms(True, warn_only=request.param)
    torch.use_deterministic_algorithms(False)


def test_determinism_follows_the_flag_of_each_call(device, determinism):
    model = Function(lambda i, v: v.new_zeros(64, 2).index_add(0, i, v))
    i, v = torch.randint(64, (200_000,), device=device), torch.randn(200_000, 2, device=device)
    fast = autochunk.compile(model, (i, v))
    assert_matches(fast(i, v), model(i, v))
    determinism()
    first = fast(i, v)
    assert_matches(first, model(i, v))
    assert all(torch.equal(fast(i, v), first) for _ in range(8))


def print_a_deterministic_step():
    layers = [nn.Embedding(64, 64), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.Linear(62, 512)]
    model, ids = nn.Sequential(*layers).cuda(), torch.randint(64, (64, 32, 40), device="cuda")
    fast = autochunk.compile(model, (ids,), training=True, max_memory=None)
    for flag in (False, True):
        torch.use_deterministic_algorithms(flag)
        with torch.enable_grad():
            gradients = torch.autograd.grad(fast(ids).sin().sum(), list(model.parameters()))
    print([x.view(torch.int32).sum().item() for x in gradients])


@needs_gpu
def test_deterministic_processes_agree(tmp_path):
    def run(name):
        return in_new_process(print_a_deterministic_step, AUTOCHUNK_CACHE_DIR=str(tmp_path / name))

    with ThreadPoolExecutor() as pool:
        assert len(set(pool.map(run, "abc"))) == 1


def check_limits(settings=("",)):
    model = nn.Sequential(nn.Linear(256, 4096), nn.GELU(), nn.Linear(4096, 256)).cuda()
    x = torch.randn(17_000, 256, device="cuda")
    fast = autochunk.compile(model, (x,), max_memory="70MiB")
    for setting in settings:
        if setting:
            torch._C._accelerator_setAllocatorSettings(setting)
        assert_matches(fast(x), model(x))
        for excess in (0, 18 * MIB):  # A cached block may be handed out whole.
            torch.cuda.empty_cache()
            torch.empty(fast.report.arena_bytes + excess, dtype=torch.uint8, device="cuda")
            assert_within_limit(fast, (x,), "cuda")


def check_limits_as_settings_change():
    check_limits(["", "max_split_size_mb:32", "roundup_power2_divisions:2"])


@needs_gpu
@pytest.mark.parametrize(
    "settings",
    [
        "max_split_size_mb:24,max_non_split_rounding_mb:30",
        "roundup_power2_divisions:[16:4,>:2]",
        "expandable_segments:True",
        "backend:cudaMallocAsync",
    ],
)
def test_the_limit_holds_for_each_allocator(settings):
    in_new_process(check_limits, PYTORCH_ALLOC_CONF=settings)


@needs_gpu
def test_the_limit_holds_when_the_allocator_changes():
    in_new_process(check_limits_as_settings_change)


@pytest.mark.parametrize(
    ("allocator", "charged"),
    [("0,0,0", 34), (f"{32 * MIB},{20 * MIB},0", 53), ("0,0,2", 49), ("0,0,2,2,2,2,2,8,2", 37)],
)
def test_a_plan_counts_the_allocators_rounding(allocator, charged, tmp_path):
    """The model has an output of 33 MiB and no arena."""
    x = torch.empty(33 * MIB // 4)
    autochunk.export(Function(torch.sin), (x,), tmp_path / "model.mlir")
    flags = ["--arch=sm_90", "--plan-only", "--json", f"--allocator={allocator}"]
    command = [_native.find("bin/autochunk-compile"), tmp_path / "model.mlir", *flags]
    assert json.loads(subprocess.check_output(command))["peak_bytes"] == charged * MIB


def test_a_fault_is_raised_in_the_thread_that_caused_it(device):
    model = nn.Embedding(4, 2).to(device)
    good, bad = torch.tensor([[3], [4]], device=device)
    fast = autochunk.compile(model, (good,))

    def fails(ids):
        try:
            fast(ids)
        except IndexError:
            return True
        return False

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(fails, [good, bad, good] * 200)) == [False, True, False] * 200
