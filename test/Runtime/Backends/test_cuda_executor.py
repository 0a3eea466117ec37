"""How the CUDA backend runs calls: graphs, streams, threads, errors and memory."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import assert_matches, attention, conv, f16, f64, matmul, only_on

pytestmark = only_on("cuda")

each_call = pytest.mark.parametrize(
    "make",
    [
        lambda: conv(f16, (2, 40, 40, 64), 64, 3),
        lambda: matmul(f16, (300, 256), (256, 512), bias=True),
        lambda: attention(f16, 1, 8, 3072, 64),
    ],
    ids=["conv", "matmul", "attention"],
)


def poisoned(call, count):
    return [torch.full_like(call.output, math.nan) for _ in range(count)]


def free_bytes():
    torch.cuda.synchronize()
    return torch.cuda.mem_get_info()[0]


@each_call
def test_new_addresses_get_their_own_results(make, monkeypatch, capfd):
    monkeypatch.setenv("AUTOCHUNK_CUDA_LOG", "1")
    call = make()
    expected, outputs = call.run(), poisoned(call, 20)
    for output in outputs:
        call.run(output)
    assert all(torch.equal(output, expected) for output in outputs)
    assert "cannot update" not in capfd.readouterr().err


@each_call
@pytest.mark.parametrize("warm", [False, True])
def test_runs_inside_the_callers_graph(make, warm):
    call = make()
    if warm:
        call.run()
    graph, (output,) = torch.cuda.CUDAGraph(), poisoned(call, 1)
    with torch.cuda.graph(graph):
        call.run(output)
    assert output.isnan().all()
    graph.replay()
    assert torch.equal(output, call.run())


def test_runs_without_graphs(monkeypatch):
    monkeypatch.setenv("AUTOCHUNK_CUDA_GRAPHS", "0")
    call = matmul(f64, (30, 20), (20, 10))
    torch.testing.assert_close(*call.compare())
    assert call.profile() > 0


def test_threads_on_their_own_streams():
    # The streaming kernel needs no workspace, so the threads can share one.
    call = attention(f16, 1, 4, 500, 32)
    expected, outputs = call.run(), poisoned(call, 64)
    torch.cuda.synchronize()

    def work(output):
        with torch.cuda.stream(torch.cuda.Stream()):
            call.run(output)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, outputs))
    torch.cuda.synchronize()
    assert all(torch.equal(output, expected) for output in outputs)


@each_call
def test_profiling_gives_the_same_result(make):
    call = make()
    expected = call.run().clone()
    call.output.fill_(math.nan)
    assert call.profile() > 0
    assert torch.equal(call.output, expected)


@pytest.mark.parametrize("warm", [False, True])
def test_an_error_names_its_step_and_leaves_the_executor_usable(warm):
    call = attention(f64, 1, 1, 10, 8)
    grant = call.header.workspaceBytes
    if warm:
        call.run()
    with pytest.raises(RuntimeError, match=r"workspace.*operation in module"):
        call.grant(0).run(*poisoned(call, 1))
    torch.testing.assert_close(*call.grant(grant).compare())


def test_choices_are_read_back_from_disk(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("AUTOCHUNK_CUDA_LOG", "1")

    def is_timed(call=None):
        actual, expected = (call or conv(f16, (2, 40, 40, 64), 64, 3)).compare()
        torch.testing.assert_close(actual.double(), expected, atol=0.01, rtol=0.01)
        return " takes " in capfd.readouterr().err

    loaded_earlier = conv(f16, (2, 40, 40, 64), 64, 3)
    assert is_timed()
    assert not is_timed()
    assert not is_timed(loaded_earlier)
    # A process reads each file once, so these are two more.
    (file,) = (tmp_path / "engines").iterdir()
    good = file.read_text()
    for text, times in [(good, False), (good.replace("#", "#999") + "half a li", True)]:
        (copy := tmp_path / str(times) / "engines").mkdir(parents=True)
        (copy / file.name).write_text(text)
        monkeypatch.setenv("AUTOCHUNK_CACHE_DIR", str(copy.parent))
        assert is_timed() == times


@pytest.mark.parametrize(
    "make",
    [
        lambda size: conv(f16, (3, size, 40, 64), 64, 3),
        lambda size: conv(f16, (3, size, 40, 64), 64, 3, activation="relu", residual="apart"),
        lambda size: matmul(f16, (8 * size, 256), (256, 512), bias=True),
        lambda size: attention(f16, 1, 8, 80 * size, 64),
    ],
    ids=["conv", "conv with a ReLU", "matmul", "attention"],
)
def test_a_new_size_takes_the_nearest_winner_and_keeps_it(make, monkeypatch, capfd):
    """All the sizes are large enough for the same plans to compete."""
    monkeypatch.setenv("AUTOCHUNK_CUDA_LOG", "1")

    def run(size):
        torch.manual_seed(0)
        assert_matches(call := make(size))
        return call.output, " takes " in capfd.readouterr().err

    assert run(40)[1]
    first, is_timed = run(71)
    assert not is_timed
    run(90)  # For a convolution this is out of reach, and becomes the nearest winner.
    assert torch.equal(run(71)[0], first)


@pytest.mark.parametrize("reload", [False, True])
@pytest.mark.usefixtures("alone_on_the_gpu")
def test_no_device_memory_goes_after_warm_up(reload):
    call = conv(f16, (2, 40, 40, 64), 64, 3)
    outputs = poisoned(call, 10)

    def cycle():
        current = conv(f16, (2, 40, 40, 64), 64, 3) if reload else call
        for output in outputs:
            current.run(output)

    # The driver's own pools take a few loads to reach their size.
    for _ in range(50 if reload else 1):
        cycle()
    before = free_bytes()
    for _ in range(50):
        cycle()
    assert free_bytes() >= before
