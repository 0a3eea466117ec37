"""What each format version stored still opens, and gives the results that PyTorch gave."""

import platform
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import autochunk
from autochunk import _native
from support import assert_matches, needs_gpu

VERSIONS = sorted(Path(__file__).with_name("stored").glob("v*"))
only_on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it is x86-64 code")


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def folder(request):
    return request.param


@pytest.fixture
def recompile(folder, tmp_path):
    def run(source, weights, device):
        command = [_native.find("bin/autochunk-compile"), folder / source, f"--target={device}"]
        flags = [f"--weights={folder / weights}", "-o", tmp_path / "out"]
        subprocess.run([*command, *flags], check=True)
        return autochunk.load(tmp_path / "out")

    return run


def read_tensors(folder, device="cpu"):
    return SimpleNamespace(**load_file(folder / "pytorch.safetensors", device))


def assert_infers(fast, t):
    assert_matches(fast(t.image, t.ids), (t.y, t.order))


def assert_trains(fast, t):
    assert_matches(fast(t.x, t.gradient)[:2], (t.result, t.filter_gradient))


def test_an_exported_model_compiles(folder, recompile, device):
    assert_infers(
        recompile("model.mlir", "model.safetensors", device), read_tensors(folder, device)
    )


def test_an_exported_training_step_compiles(folder, recompile, device):
    assert_trains(recompile("step.mlir", "step.safetensors", device), read_tensors(folder, device))


@pytest.mark.parametrize(("name", "check"), [("model", assert_infers), ("step", assert_trains)])
def test_a_planned_module_compiles(name, check, folder, recompile):
    files = (f"{name}.compiled/{file}" for file in ("program.mlir", "weights.safetensors"))
    check(recompile(*files, "cpu"), read_tensors(folder))


@only_on_x86
def test_a_saved_model_runs_each_of_its_shapes(folder):
    fast, t = autochunk.load(folder / "model.compiled"), read_tensors(folder)
    assert fast.report.regions
    assert_matches(
        fast(t.image, ids=t.ids, scale=0.5), {"y": t.y, "more": [t.order, torch.float32]}
    )
    assert_matches(fast(t.image[..., :2], ids=t.ids, scale=0.5)["y"], t.narrow_y)


@only_on_x86
def test_a_compiled_training_step_runs(folder):
    assert_trains(autochunk.load(folder / "step.compiled"), read_tensors(folder))


@only_on_x86
@pytest.mark.parametrize("folder", VERSIONS[1:], ids=lambda path: path.name)
def test_a_streamed_training_step_runs(folder):
    assert_trains(autochunk.load(folder / "streamed.compiled"), read_tensors(folder))


@only_on_x86
@needs_gpu
@pytest.mark.parametrize(("name", "check"), [("model", assert_infers), ("step", assert_trains)])
def test_a_model_compiled_for_cuda_runs(name, check, folder):
    check(autochunk.load(folder / f"{name}.cuda.compiled"), read_tensors(folder, "cuda"))
