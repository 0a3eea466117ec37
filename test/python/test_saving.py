"""`save` and `load`."""

import dataclasses
import json
import multiprocessing
import os
import shutil
import signal
import subprocess

import pytest
import torch

import autochunk
from autochunk import _native
from autochunk._calls import saving
from support import Function, assert_matches, convnet, needs_gpu


@dataclasses.dataclass
class Scores:
    values: torch.Tensor
    extras: dict


@pytest.fixture(scope="module")
def saved(device, tmp_path_factory):
    """A model that has been called with two shapes, its inputs, and its folder."""

    def function(self, x, *, bias):
        ramp = torch.tensor([float(i * len(x)) for i in range(300)], device=x.device)
        return Scores(self.net(x) + bias, {"ramp": ramp * bias, "type": x.dtype})

    net, x = convnet(device)
    model, bias = Function(function, net=net), torch.tensor(2.0, device=device)
    fast = autochunk.compile(model, (x,), {"bias": bias}, max_memory="1GiB")
    fast(x[:1], bias=bias)
    folder = tmp_path_factory.mktemp("saved") / "modèle 'a'"
    fast.save(folder)
    return fast, model, x, bias, folder


def test_round_trip(saved, tmp_path, compilations):
    _, model, x, bias, folder = saved
    autochunk.load(folder).save(tmp_path / "again")
    loaded = autochunk.load(tmp_path / "again")
    shutil.rmtree(tmp_path / "again")
    for y in (x + 1, x[:1]):
        assert_matches(loaded(y, bias=bias), model(y, bias=bias))
    assert loaded.report.limit_bytes == 2**30
    assert compilations == []


def test_another_shape_is_refused_by_name(saved):
    *_, x, bias, folder = saved
    with pytest.raises(autochunk.AutoChunkError, match=r"\[2, 3, 12, 10\].*\[2, 3, 5, 10\]"):
        autochunk.load(folder)(x[:, :, :5], bias=bias)


def test_the_runner_opens_it(saved):
    subprocess.run([_native.find("bin/autochunk-run"), saved[-1]], check=True)


def test_loads_what_the_compiler_writes(device, tmp_path):
    model, x = convnet(device)
    autochunk.export(model, (x,), tmp_path / "model.mlir")
    command = [
        _native.find("bin/autochunk-compile"),
        "model.mlir",
        f"--target={device}",
        "-o",
        "out",
    ]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert_matches(autochunk.load(tmp_path / "out")(input=x), model(x))


def test_replaces_only_a_compiled_model(saved, tmp_path):
    fast = saved[0]
    fast.save(tmp_path / "model")
    fast.save(tmp_path / "model")
    notes = tmp_path / "notes.txt"
    notes.write_text("mine")
    for path in (tmp_path, notes):
        with pytest.raises(FileExistsError):
            fast.save(path)
    assert notes.read_text() == "mine"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "notes.txt"]


@pytest.mark.parametrize(
    "name",
    [
        "manifest.json",
        "schedule.json",
        "kernels.bin",
        "report.json",
        "python.json",
        "weights.safetensors",
    ],
)
def test_a_truncated_file_is_refused(name, saved, tmp_path):
    path = shutil.copytree(saved[-1], tmp_path / "model") / name
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(autochunk.AutoChunkError, match=name):
        autochunk.load(path.parent)


def test_a_newer_format_is_refused(saved, tmp_path):
    path = shutil.copytree(saved[-1], tmp_path / "model") / "python.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    with pytest.raises(autochunk.AutoChunkError, match="version 99"):
        autochunk.load(path.parent)


def test_a_missing_folder_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="nothing"):
        autochunk.load(tmp_path / "nothing")


def test_files_that_were_added_to_a_model_are_not_lost(saved, tmp_path):
    saved[0].save(tmp_path / "model")
    (tmp_path / "model/notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match=r"notes\.txt"):
        saved[0].save(tmp_path / "model")
    assert (tmp_path / "model/notes.txt").read_text() == "mine"


@pytest.fixture(scope="module")
def other_model(device):
    return autochunk.compile(Function(lambda x: x * 3), (torch.ones(2, device=device),))


def cut_short(folder):
    for path in folder.rglob("*.*"):
        os.truncate(path, 10)


@pytest.mark.parametrize("fate", ["kept", "deleted", "cut short", "replaced"])
def test_a_loaded_model_needs_its_folder_no_longer(fate, saved, other_model, tmp_path):
    _, model, x, bias, original = saved
    folder = shutil.copytree(original, tmp_path / "model")
    loaded = autochunk.load(folder)
    fates = {"deleted": shutil.rmtree, "cut short": cut_short, "replaced": other_model.save}
    fates.get(fate, id)(folder)
    loaded.save(folder)
    for module in (loaded, autochunk.load(folder)):
        for y in (x, x[:1]):
            assert_matches(module(y, bias=bias), model(y, bias=bias))
    assert (folder / "program.mlir").read_bytes() == (original / "program.mlir").read_bytes()


def test_a_killed_save_keeps_the_earlier_model_and_the_next_tidies_up(tmp_path):
    x = torch.ones(2)
    fast = autochunk.compile(Function(lambda x: x * 3), (x,))
    fast.save(tmp_path / "model")

    def die_while_saving():
        saving.write_weights = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        fast.save(tmp_path / "model")

    saver = multiprocessing.get_context("fork").Process(target=die_while_saving)
    saver.start()
    saver.join()
    assert saver.exitcode == -signal.SIGKILL
    assert_matches(autochunk.load(tmp_path / "model")(x), x * 3)
    fast.save(tmp_path / "another")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["another", "model"]


def test_saving_through_a_link_replaces_what_it_names(other_model, tmp_path):
    (tmp_path / "latest").symlink_to("model")
    (tmp_path / "model").mkdir()
    for _ in range(2):
        other_model.save(tmp_path / "latest")
    assert (tmp_path / "latest").is_symlink()
    assert (tmp_path / "model/manifest.json").exists()


@needs_gpu
def test_a_model_for_a_newer_gpu_is_refused_by_name(tmp_path):
    model, x = convnet("cuda")
    autochunk.compile(model, (x,)).save(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    manifest["target"]["compute_capability"] = 990
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(autochunk.AutoChunkError, match=f"sm_990.*{torch.cuda.get_device_name()}"):
        autochunk.load(tmp_path)
