"""No sample of PyTorch's own operator tests gives a wrong result."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest


def sweep(device, *flags):
    """Returns how many samples are right."""
    command = [sys.executable, Path(__file__).with_name("opinfo.py"), "--device", device, *flags]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    return sum(map(int, re.findall(r"(\d+) right", run.stdout)))


def test_a_few_samples(device):
    assert sweep(device, "--pairs=60", "--samples=1") > 30


@pytest.mark.slow
def test_every_sample(device):
    assert sweep(device, f"--jobs={len(os.sched_getaffinity(0))}") > 50_000
