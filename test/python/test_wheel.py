"""The package as pip installs it, away from the checkout. Each test builds the compiler."""

import os
import re
import site
import subprocess
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TOOLS = ("opt", "translate", "compile", "run")

pytestmark = pytest.mark.slow


def built_wheel():
    subprocess.run([ROOT / "dev", "wheel"], check=True)
    return max(ROOT.glob("dist/*manylinux*.whl"), key=os.path.getmtime)


def git_url():
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [built_wheel, git_url])
def test_an_installed_package_runs_the_readme(source, tmp_path):
    home = tmp_path / "an environment"
    venv.create(home, with_pip=True)
    (packages,) = home.glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    environment = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "AUTOCHUNK_HOME")}
    environment["PATH"] = f"{home / 'bin'}{os.pathsep}{environment['PATH']}"

    def run(*command):
        options = {"cwd": tmp_path, "env": environment, "stdout": subprocess.PIPE, "text": True}
        return subprocess.run(command, check=True, **options).stdout

    run("python", "-m", "pip", "install", "--no-deps", "--ignore-installed", source())
    where = "from autochunk import _native; print(_native.find('lib/libautochunk.so'))"
    assert Path(run("python", "-c", where)).is_relative_to(home)
    for tool in TOOLS:
        assert f"autochunk-{tool}" in run(f"autochunk-{tool}", "--help")
    run("autochunk", "doctor")
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    run("python", "-c", example)
    run(
        "python", "-c", "import torch; torch.compile(torch.sin, backend='autochunk')(torch.ones(2))"
    )
