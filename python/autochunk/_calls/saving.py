"""The folder that `save` writes and `load` reads.

It is a compiled model as autochunk-compile writes one, for the first shape.
Beside that it holds the programs for further shapes, which share its weights
file, and a description of each program's Python arguments and results.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autochunk._native import host
from autochunk._native.files import write_weights
from autochunk._native.runtime import Program
from autochunk._state.structure import Structure
from autochunk.errors import AutoChunkError

WEIGHTS_FILE = "weights.safetensors"
_SIGNATURES_FILE = "python.json"
_OTHER_SHAPES = "shapes"
_FORMAT_VERSION = 2


class Signature(NamedTuple):
    """How a program's flat tensors appear in Python."""

    #: "" for a call of the model itself.
    method: str
    #: Those that can be passed by position or by name.
    parameters: Sequence[str]
    #: The type of the `torch.autocast` that it was traced under.
    autocast: torch.dtype | None
    arguments: Structure
    result: Structure
    #: What each of the last outputs is copied to: an input's position, or a weight's key.
    updates: Sequence[int | str] = ()


class SavedProgram(NamedTuple):
    program: Program
    signature: Signature
    weights: Mapping[str, Tensor]


class StoredProgram(NamedTuple):
    folder: Path
    signature: Signature
    #: The weights whose key in the weights file is not their name in the program.
    renamed_weights: Mapping[str, str]


def _folder_of(root: Path, number: int) -> Path:
    return root / _OTHER_SHAPES / str(number) if number else root


def save_programs(path: Path, programs: Sequence[SavedProgram]) -> None:
    weights: dict[str, Tensor] = {}
    entries = []
    with host.new_model(path) as root:
        for number, (program, signature, held) in enumerate(programs):
            program.write(_folder_of(root, number))
            renamed = {}
            for key, x in held.items():
                # Each program has its own constants, under names that may repeat.
                if weights.setdefault(key, x) is not x:
                    renamed[key] = f"{_OTHER_SHAPES}/{number}/{key}"
                    weights[renamed[key]] = x
            entries.append(
                {
                    "method": signature.method,
                    "parameters": list(signature.parameters),
                    "autocast": signature.autocast
                    and str(signature.autocast).removeprefix("torch."),
                    "arguments": signature.arguments.to_json(),
                    "result": signature.result.to_json(),
                    "updates": list(signature.updates),
                    "renamed_weights": renamed,
                }
            )
        write_weights(weights, root / WEIGHTS_FILE)
        description = {"version": _FORMAT_VERSION, "programs": entries}
        (root / _SIGNATURES_FILE).write_text(json.dumps(description, indent=1))


def read_signatures(root: Path) -> list[StoredProgram] | None:
    """None if the model was not saved from Python."""
    path = root / _SIGNATURES_FILE
    if not path.exists():
        return None
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] > _FORMAT_VERSION:
            raise AutoChunkError(
                f"{path} has format version {stored['version']}, and this AutoChunk reads up to "
                f"{_FORMAT_VERSION}; upgrade it"
            )
        entries = stored["programs"]
        if stored["version"] == 1:
            common = {"method": "", "parameters": stored["parameters"], "autocast": None}
            entries = [common | entry for entry in entries]
        if not entries:
            raise ValueError("it lists no program")
        return [
            StoredProgram(_folder_of(root, number), _signature(entry), entry["renamed_weights"])
            for number, entry in enumerate(entries)
        ]
    except (AttributeError, ValueError, KeyError, TypeError) as error:
        raise AutoChunkError(f"{path} is damaged: {error!r}") from error


def _signature(entry: Mapping[str, Any]) -> Signature:
    arguments, result = (Structure.from_json(entry[key]) for key in ("arguments", "result"))
    autocast = entry["autocast"] and getattr(torch, entry["autocast"])
    return Signature(
        entry["method"], entry["parameters"], autocast, arguments, result, entry["updates"]
    )
