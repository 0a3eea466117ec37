"""The benchmarks, rehearsed at a tiny size."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.harness import Case
from benchmarks.results import problems
from benchmarks.worker import Worker, WorkerError
from benchmarks.workloads import Workload, find_model
from support import TWO_RANKS


@pytest.mark.slow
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


def benchmark(name, *arguments, launcher=(sys.executable,)):
    command = [*launcher, "-m", f"benchmarks.{name}", *arguments]
    options = {"cwd": Path(__file__).parents[2], "stdout": subprocess.PIPE, "text": True}
    return subprocess.run(command, check=True, **options).stdout


@pytest.mark.slow
def test_generation_beside_the_static_cache(device, tmp_path):
    benchmark("generation", "--tiny", "--new", "4", "--device", device, "--output", tmp_path)
    eager, ours, static = json.loads((tmp_path / "generation.json").read_text())
    assert ours["as_eager"] == static["as_eager"] == 4
    assert ours["mib"] <= 2 < eager["mib"]


@pytest.mark.slow
def test_the_footprint_of_models_on_the_host(device, tmp_path):
    benchmark("footprint", "--tiny", "--held", "--device", device, "--output", tmp_path)
    rows = json.loads((tmp_path / "footprint.json").read_text())
    assert [x["row"] for x in rows] == ["flux64-40%", "flux64-90%", "volume32-40%"]
    for row in rows:
        assert row["upload_mib"] > 0
        assert max(row["error"], row["error_held"]) < 1e-2


@pytest.mark.slow
def test_a_pipeline_on_the_host(device):
    lines = benchmark("pipeline", "--tiny", "--max-memory=8MiB", "--device", device).splitlines()
    ours = json.loads(lines[1])
    assert ours["runner"] == "autochunk"
    assert ours["error"] < 1e-2


def read_table(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def test_a_model_is_found_by_a_part_of_its_name():
    assert [find_model(text) for text in ("vgg11", "ESMF", "v3_sm")] == [
        "vgg11",
        "esmfold",
        "mobilenet_v3_small",
    ]
    for text in ("densenet", "alexnet"):
        with pytest.raises(ValueError, match="densenet121, densenet161"):
            find_model(text)


@pytest.mark.parametrize("runner", ["autochunk", "eager"])
def test_a_model_runs_by_name(runner, device, tmp_path):
    options = ["--batch=2", "--iterations=1", "--compare", "--streams=2", "--no-tf32", "--json"]
    options += [f"--device={device}", f"--runner={runner}", f"--trace={tmp_path / 'trace.json'}"]
    options += ["--profile"] + ["--max-memory=60%"] * (runner == "autochunk")
    figures = json.loads(benchmark("run", "squeezenet1_1", *options))
    assert figures["flops"] == pytest.approx(1.4e9, rel=0.02)
    assert figures["time"].keys() >= figures["baseline"]["time"].keys() >= {"device_ms", "wall_ms"}
    assert len(figures["streams"]) == 2
    assert figures["profile"]
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


@pytest.mark.slow
def test_the_zoo_resumes_and_records_what_it_cannot_do(device, tmp_path):
    options = ["--dtypes=f32", "--modes=inference", "--batch=1", "--warmup=1", "--steps=1"]
    options += ["--share=1", f"--device={device}", f"--output={tmp_path}"]
    benchmark("zoo", "squeezenet1_1", *options)
    eager, unchunked, limited = first = read_table(tmp_path / "f32_inference.csv")
    assert float(eager["ms"]) > 0 < float(unchunked["ms"])
    assert ("cannot be met" in limited["note"]) == (device == "cpu")  # A GPU can spill.
    assert "0 of 1 models" in benchmark("zoo", "squeezenet1_1", *options)
    assert read_table(tmp_path / "f32_inference.csv") == first
    assert json.loads((tmp_path / "system.json").read_text())["cores"] > 0
    with pytest.raises(subprocess.CalledProcessError):
        benchmark("zoo", "squeezenet1_1", *options, "--batch=2")


@pytest.mark.slow
def test_the_zoo_trains_on_two_ranks(tmp_path):
    options = ["--dtypes=f64", "--modes=training", "--batch=1", "--warmup=1", "--steps=1"]
    benchmark(
        "zoo", "squeezenet1_1", *options, "--device=cpu", f"--output={tmp_path}", launcher=TWO_RANKS
    )
    rows = read_table(tmp_path / "f64_training.csv")
    assert [row["note"] for row in rows] == [""] * 3
    assert all(float(row["gradient error"]) < 1e-8 for row in rows)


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


@pytest.mark.slow
def test_models_beside_their_loops(device, tmp_path):
    options = ["ChamferDistance", "WideVocabulary", "--scale", "1", "--device", device]
    command = [sys.executable, "-m", "benchmarks.by_hand", *options, "--output", tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    figures = json.loads((tmp_path / "by_hand.json").read_text())
    assert len(figures) == 2
    assert all(x["least_bytes"] < x["loop_bytes"] < x["eager_bytes"] for x in figures.values())
