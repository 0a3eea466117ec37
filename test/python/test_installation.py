"""`autochunk doctor`, and the versions that are refused."""

import importlib.metadata
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import autochunk
from autochunk import _doctor, _versions
from support import mlp, needs_gpu


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(_doctor, "_open_driver", lambda: None)


def pretend_driver(monkeypatch, version):
    def get_version(result):
        result._obj.value = version

    driver = SimpleNamespace(cuDriverGetVersion=get_version, cuInit=lambda _: 0)
    monkeypatch.setattr(_doctor, "_open_driver", lambda: driver)


def test_the_doctor_runs_a_model(no_gpu, capsys):
    assert _doctor.examine()
    assert re.search(r"CPU .*oneDNN.*\n  tiny model  matches PyTorch", capsys.readouterr().out)


@needs_gpu
def test_the_doctor_examines_the_gpu(capsys):
    assert _doctor.examine()
    assert re.search(r"GPU 0 .*cuDNN.*\n  link .* GB/s.*\n.*matches", capsys.readouterr().out)


@pytest.mark.filterwarnings("ignore:cannot write")
@pytest.mark.parametrize(
    ("variable", "advice"),
    [
        ("CXX", "tiny model  FAILED: .*Install GCC"),
        ("AUTOCHUNK_CACHE_DIR", "cache +FAILED: .*Set AUTOCHUNK_CACHE_DIR"),
        ("AUTOCHUNK_HOME", "AutoChunk +FAILED: .*Install the wheel"),
    ],
)
def test_the_doctor_says_how_to_mend(variable, advice, no_gpu, monkeypatch, capsys, tmp_path):
    (tmp_path / "a file").touch()
    monkeypatch.setenv(variable, str(tmp_path / "a file" / "nothing"))
    assert not _doctor.examine()
    assert re.search(advice, capsys.readouterr().out)


@pytest.mark.parametrize(
    ("driver", "built_for", "advice"),
    [
        (12040, "13.0", "for CUDA 12.4. Install NVIDIA's driver 580"),
        (13000, "12.8", "PyTorch is built for CUDA 12.8"),
        (13000, None, "PyTorch is built without CUDA"),
    ],
)
def test_the_doctor_says_why_a_gpu_is_unusable(driver, built_for, advice, monkeypatch, capsys):
    pretend_driver(monkeypatch, driver)
    monkeypatch.setattr(torch.version, "cuda", built_for)
    assert not _doctor.examine()
    assert advice in capsys.readouterr().out


def test_a_pytorch_for_cuda_12_is_refused_on_the_gpu(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    with pytest.raises(autochunk.AutoChunkError, match=r"built for CUDA 12\.8.*CUDA 13"):
        autochunk.compile(mlp()[0], device="cuda")


def test_a_pytorch_older_than_pip_is_told_is_refused_at_import(monkeypatch):
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    minor = int(re.search(r'"torch>=2\.(\d+)"', project)[1])
    monkeypatch.setattr(importlib.metadata, "version", lambda _: f"2.{minor}.0a0+git")
    _versions.check_pytorch()
    monkeypatch.setattr(importlib.metadata, "version", lambda _: f"2.{minor - 1}.1+cu128")
    with pytest.raises(ImportError, match=rf"PyTorch 2\.{minor} or later, not 2\.{minor - 1}\.1"):
        importlib.reload(autochunk)
