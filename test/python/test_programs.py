"""What a model is compiled to: its printed program, and kernels that serve every size."""

import functools
import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F  # noqa: N812

import autochunk
from autochunk import _native
from autochunk._native.runtime import Program, pointers_to
from support import Function, assert_matches, compile_tightly, mlp, needs_gpu


class Mixed(nn.Module):
    """Has kernels with a table and with an index, split reductions, library calls and a copy."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(2, 16, 3, padding=1), nn.Conv2d(16, 2, 3)
        self.norm = nn.GroupNorm(2, 16)
        self.table = nn.Embedding(7, 6)

    def forward(self, x, ids):
        y = self.second(F.silu(self.norm(self.first(x)))).mean((0, 2))
        rows = self.table(ids) * torch.tensor([1.0, 2, 3, 5, 8, 13], device=x.device)
        return y, (rows @ rows.T).softmax(1).cumsum(0), x.sum(), ids.clone()


@pytest.fixture
def kernels(tmp_path, monkeypatch):
    """Counts those in a cache that starts empty."""
    monkeypatch.setenv("AUTOCHUNK_CACHE_DIR", str(tmp_path / "cache"))
    return lambda: len(list(tmp_path.glob("cache/kernels/*")))


@pytest.mark.parametrize("streams", [False, True])
def test_the_printed_program_builds_and_gives_the_same_results(device, streams, tmp_path):
    if device == "cuda" and not shutil.which("nvcc"):
        pytest.skip("there is no nvcc")
    model, inputs = Mixed().eval(), (torch.randn(1, 2, 61, 47), torch.tensor([6, 0, 3]))
    autochunk.export(model, inputs, tmp_path / "model.mlir")
    save_file({"x": inputs[0], "ids": inputs[1]}, tmp_path / "inputs.safetensors")

    def run(*command, **options):
        return subprocess.run(command, cwd=tmp_path, check=True, **options)

    source = tmp_path / ("program.cu" if device == "cuda" else "program.cpp")
    flags = [f"--target={device}", "--max-memory=40%", "-o", "compiled", "--quiet"]
    flags += ["--on-host=weights,inputs,outputs"] if streams else []
    run(_native.find("bin/autochunk-compile"), "model.mlir", *flags, env=_native.tool_environment())
    translator = _native.find("bin/autochunk-translate")
    run(translator, f"--emit-{device}", "compiled/program.mlir", "-o", source)
    text = source.read_text()
    assert text == (tmp_path / "compiled" / source.name).read_text()
    assert all(part in text for part in ("for (int64_t chunk0", "context.copy(", "MergeSplits"))
    assert ("context.upload(" in text and "context.download(" in text) == streams

    # The source begins by saying how to build and run it.
    commands = "\n".join(line[2:] for line in text.splitlines() if line.startswith("//   "))
    (tmp_path / "model.safetensors").rename(tmp_path / "weights.safetensors")
    run("sh", "-ec", commands, env=os.environ | {"PREFIX": str(translator.parents[1])})
    printed = tuple(x for _, x in sorted(load_file(tmp_path / "outputs.safetensors").items()))
    assert_matches(printed, model(*inputs))
    place = "cpu" if streams else device
    walked = autochunk.load(tmp_path / "compiled")(*(x.to(place) for x in inputs))
    assert_matches(printed, tuple(x.cpu() for x in walked), tolerance=1e-6)


def test_a_tied_result_is_updated_once_at_a_run_time_position(device, tmp_path, monkeypatch):
    """Turns `cache + 1` into `cache[position] += 1`, which the compiler cannot yet say."""
    cache, position = torch.zeros(4, 8, device=device), torch.tensor(0)
    model = Function(lambda row, _: row + 1)
    autochunk.compile(model, (cache[0], position.to(device))).save(tmp_path)
    manifest, schedule = (
        json.loads((tmp_path / f"{x}.json").read_text()) for x in ("manifest", "schedule")
    )
    for tensor in (manifest["inputs"][0], manifest["outputs"][0]):
        tensor |= {"shape": [4, 8], "order": [0, 1]}
    manifest["outputs"][0]["tied_to"] = 0
    manifest["values"] = [{"input": 1, "least": 0, "most": 3}]
    schedule["buffers"] = [schedule["buffers"][0] | {"shape": [4, 8]}]
    launch, row = schedule["forward"][0]["action"]["launch"], {"buffer": 0, "offset": [0, 8]}
    launch["results"][0] = launch["arguments"][0]["address"] = row
    text = json.dumps(schedule).encode()
    fnv = functools.reduce(
        lambda h, byte: (h ^ byte) * 0x100000001B3 % 2**64, text, 0xCBF29CE484222325
    )
    manifest["program"] = {"bytes": len(text), "checksum": f"{fnv:x}"}
    (tmp_path / "schedule.json").write_bytes(text)
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))

    for graphs in ("1", "0"):  # Without graphs, the first call on a GPU has a rehearsal.
        monkeypatch.setenv("AUTOCHUNK_CUDA_GRAPHS", graphs)
        program = Program(tmp_path, 0)
        cache = program.new_outputs()[0].zero_()
        for at in (2, 0, 2, 3, 2):
            program.enqueue(
                "run", [cache, position.fill_(at)], [cache], pointers_to([]), program.new_arena()
            )
        assert cache.tolist() == [[count] * 8 for count in (1, 0, 3, 1)]


def encoder(length):
    """Large enough for a GPU's kernels to use vectors, and for its allocator to leave room."""
    layer = nn.TransformerEncoderLayer(64, 4, 256, activation="gelu", batch_first=True)
    return layer, torch.randn(256, length, 64)


def decoder(height):
    upsample = nn.Upsample(scale_factor=2)
    layers = nn.Conv2d(8, 32, 3, padding=1), nn.GroupNorm(4, 32), nn.SiLU(), upsample
    model = nn.Sequential(*layers, nn.GroupNorm(4, 32), nn.SiLU(), nn.Conv2d(32, 8, 3, padding=1))
    return model, torch.randn(1, 8, height, 48)


@pytest.mark.parametrize("make", [encoder, decoder])
def test_later_sizes_compile_few_kernels(make, device, kernels):
    counts = []
    for size in (96, 120, 168, 200):
        model, x = (part.to(device) for part in make(size))
        assert_matches(compile_tightly(model.eval(), (x,))(x), model(x))
        counts.append(kernels())
    assert counts[3] - counts[1] <= counts[0] // 4


def test_a_kernel_serves_other_extents_and_constants(device, kernels):
    counts = set()
    for rows, columns in [(901, 96), (77, 1000), (2500, 40)]:
        model = Function(lambda x, y: F.pad(x * y, (0, 0, 5, 7)) / x.shape[0])
        args = torch.randn(rows, columns, device=device), torch.randn(columns, device=device)
        assert_matches(autochunk.compile(model, args)(*args), model(*args))
        counts.add(kernels())
    assert counts == {1}


def test_indices_from_a_long_chain_of_squares_are_planned(tmp_path):
    def forward(table):
        indices = torch.arange(64)
        for _ in range(40):
            indices = indices * indices % 61
        return table[indices]

    autochunk.export(Function(forward), (torch.randn(64),), path := tmp_path / "model.mlir")
    command = [_native.find("bin/autochunk-compile"), path, "--arch=sm_90", "--plan-only"]
    assert "peak memory" in subprocess.check_output(command, text=True, timeout=60)


def test_cuda_compiles_with_no_compiler_on_the_path(tmp_path, kernels):
    model, x = mlp()
    autochunk.export(model.half(), (x.half(),), tmp_path / "model.mlir")
    command = [_native.find("bin/autochunk-compile"), "model.mlir", "--arch=sm_90", "-o", "out"]
    environment = _native.tool_environment() | {"PATH": "", "CUDA_HOME": ""}
    if "nvidia" not in environment["LD_LIBRARY_PATH"]:
        pytest.skip("this PyTorch came without NVIDIA's libraries")
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    assert kernels() == 1
    assert b".target sm_90" in (tmp_path / "out/kernels.bin").read_bytes()


@needs_gpu
def test_cuda_runs_with_an_empty_path(kernels):
    script = """if True:
        import torch, autochunk
        model, x = torch.nn.GroupNorm(2, 8).cuda(), torch.randn(3, 8, 999, device="cuda")
        with torch.no_grad():
            torch.testing.assert_close(autochunk.compile(model, (x,))(x), model(x))
    """
    folder = f"{autochunk.__path__[0]}/.."
    subprocess.run(
        [sys.executable, "-c", script], cwd=folder, env=os.environ | {"PATH": ""}, check=True
    )
    assert kernels() > 0
