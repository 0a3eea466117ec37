"""A compiler that is killed, a disk that is full, and two processes at one job."""

import contextlib
import os
import resource
import signal
import subprocess
import sys

import pytest

import autochunk
from autochunk import _native
from support import assert_matches, mlp


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """A folder with a model's source and an earlier output, and an empty cache beside it."""
    monkeypatch.setenv("AUTOCHUNK_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    model, x = mlp()
    folder = tmp_path / 'an "odd" name; $(l\'été)'
    autochunk.export(model, (x,), folder / "model.mlir")
    assert start_compiler(folder).wait() == 0
    return folder, model, x


def start_compiler(folder, *flags):
    command = [_native.find("bin/autochunk-compile"), folder / "model.mlir", "--target=cpu"]
    return subprocess.Popen([*command, "-o", folder / "out", "--quiet", *flags])


@contextlib.contextmanager
def killing_host_compiler(folder):
    """Has the host compiler kill the process that started it, in the middle of a build."""
    script = folder.parent / "cxx"
    script.write_text(
        '#!/bin/sh\ncase "$*" in *-shared*) [ -z "$KILL" ] || exec kill -9 $PPID;; esac\n'
        'exec g++ "$@"\n'
    )
    script.chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXX", str(script))
        patch.setenv("KILL", "1")
        yield


@contextlib.contextmanager
def full_disk(room):
    """Writing a file fails after `room` bytes, in this process and those that it starts."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_killed_compiler_leaves_the_output_whole_and_the_cache_usable(workplace):
    folder, model, x = workplace
    before = contents(folder)
    with killing_host_compiler(folder):
        assert start_compiler(folder, "--max-memory=50%").wait() == -signal.SIGKILL
        assert contents(folder) == before
        with pytest.raises(autochunk.AutoChunkError, match="SIGKILL"):
            autochunk.compile(model, (x,))
        del os.environ["KILL"]
        assert_matches(autochunk.compile(model, (x,))(x), model(x))


@pytest.mark.parametrize("room", [100, 30_000])
def test_a_full_disk_leaves_earlier_files_whole_and_the_cache_usable(room, workplace):
    """Either the first file does not fit, or only the last one, of 35 kB of weights."""
    folder, model, x = workplace
    loaded = autochunk.load(folder / "out")
    loaded.save(folder / "saved")
    before = contents(folder)
    with full_disk(room):
        assert start_compiler(folder, "--max-memory=50%").wait() == 1
        with pytest.raises(OSError, match="too large"):
            loaded.save(folder / "saved")
        with pytest.raises(OSError, match="too large"):
            autochunk.export(model, (x[:7],), folder / "model.mlir")
    assert contents(folder) == before
    with full_disk(room // 10), pytest.raises((OSError, autochunk.AutoChunkError)):
        autochunk.compile(model, (x,))
    assert_matches(autochunk.compile(model, (x,))(x), model(x))


def test_two_compilers_write_one_output(workplace):
    folder, model, x = workplace
    compilers = [start_compiler(folder, f"--max-memory={share}%") for share in (40, 60)]
    assert [compiler.wait() for compiler in compilers] == [0, 0]
    assert sorted(path.name for path in folder.iterdir()) == [
        "model.mlir",
        "model.safetensors",
        "out",
    ]
    assert_matches(autochunk.load(folder / "out")(x), model(x))


_COMPILE_WHEN_TOLD = """
import torch, autochunk
model, x = torch.nn.Linear(3, 2), torch.ones(4, 3)
print(flush=True)
input()
torch.testing.assert_close(autochunk.compile(model, (x,), max_memory=None)(x), model(x))
"""


def test_two_processes_fill_one_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOCHUNK_CACHE_DIR", str(tmp_path))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, "-c", _COMPILE_WHEN_TOLD]
    with subprocess.Popen(command, **pipes) as first, subprocess.Popen(command, **pipes) as second:
        for process in (first, second):
            process.stdout.readline()
        for process in (first, second):
            os.write(process.stdin.fileno(), b"\n")
    assert (first.returncode, second.returncode) == (0, 0)
    assert len(list(tmp_path.glob("*/plan*"))) == 1
