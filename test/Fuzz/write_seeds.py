"""Writes a folder of valid inputs for each parser that the fuzzer knows."""

import sys
import warnings
from pathlib import Path

from onnx.backend.test.loader import load_model_tests

INPUTS = Path(__file__).parents[1] / "Runtime/Inputs"

with warnings.catch_warnings(action="ignore"):
    models = [case.model.SerializeToString() for case in load_model_tests(kind="node")]

SEEDS = {
    "limit": [b"512 MiB", b"1.5GB", b"2g", b"1048576", b"40%", b"min", b"auto"],
    "manifest": [path.read_bytes() for path in INPUTS.glob("manifest*.json")],
    "npy": [path.read_bytes() for path in INPUTS.glob("*.npy")],
    "onnx": [model for model in models if len(model) < 2000],
    "safetensors": [path.read_bytes() for path in INPUTS.glob("*.safetensors")],
    "schedule": [path.read_bytes() for path in INPUTS.glob("schedule*.json")],
    "shards": [b'{"metadata": {"total_size": 8}, "weight_map": {"w": "a/../1.safetensors"}}'],
}

for parser, seeds in SEEDS.items():
    (folder := Path(sys.argv[1], parser)).mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (folder / f"seed-{number}").write_bytes(seed)
