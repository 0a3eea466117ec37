"""The benchmarks, rehearsed at a tiny size."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.harness import Case
from benchmarks.results import problems
from benchmarks.worker import Worker, WorkerError
from benchmarks.workloads import Workload


def test_the_ladder_writes_a_table_json_and_a_plot(device, tmp_path):
    options = ["--models", "esmfold", "--sizes", "24", "--shares", "1", "--exact", "last"]
    command = [sys.executable, "-m", "benchmarks.unet_ladder", *options, "--device", device]
    subprocess.run([*command, "--output", tmp_path], cwd=Path(__file__).parents[2], check=True)
    eager, unchunked, impossible, smallest = json.loads(
        (tmp_path / "unet_ladder.json").read_text()
    )["rows"]
    assert impossible["minimum_bytes"] > eager["peak_bytes"] / 100 > 0
    assert smallest["peak_bytes"] < unchunked["peak_bytes"]
    assert "cannot be met" in (tmp_path / "unet_ladder.md").read_text()
    assert (tmp_path / "unet_ladder.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("figures", "expected"),
    [
        ({"peak_bytes": 8, "limit_bytes": 8, "error": 0.015}, []),
        ({"peak_bytes": 9, "limit_bytes": 8}, ["over the limit"]),
        ({"later_driver_bytes": 2**21}, ["2.0 MiB allocated on the side"]),
        ({"error": 0.016}, ["inaccurate"]),
        ({"error": float("nan")}, ["inaccurate"]),
        ({"exact_error": 2e-4}, ["inaccurate"]),
    ],
)
def test_a_broken_promise_is_reported(figures, expected):
    workload = Workload("vae", 64, "bf16")
    case = Case(workload, "autochunk")
    results = {Case(workload, "eager"): {"error": 0.01}, case: {"reference": "f32"} | figures}
    assert problems(case, results) == expected


class Fragile:
    def release_memory(self):
        pass

    def divide(self, a, b):
        return a / b

    def crash(self):
        os._exit(7)


@pytest.mark.slow
def test_a_worker_survives_an_error_and_a_crash():
    worker = Worker(120, Fragile)
    try:
        with pytest.raises(WorkerError, match="ZeroDivisionError"):
            worker.call("divide", 1, 0)
        with pytest.raises(WorkerError, match="died"):
            worker.call("crash")
        assert worker.call("divide", 6, 3) == 2
    finally:
        worker.close()
