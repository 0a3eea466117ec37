"""The folder that `save` writes and `load` reads.

It is a compiled model as autochunk-compile writes one, for the first shape.
Beside that it holds the programs for further shapes, which share its weights
file, and a description of each program's Python arguments and results.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from autochunk import _host
from autochunk._files import write_weights
from autochunk._runtime import Program
from autochunk._structure import Structure
from autochunk._weights import Slot
from autochunk.errors import AutoChunkError

WEIGHTS_FILE = "weights.safetensors"
_SIGNATURES_FILE = "python.json"
_OTHER_SHAPES = "shapes"
_FORMAT_VERSION = 1


class Signature(NamedTuple):
    """How a program's flat tensors appear in Python."""

    arguments: Structure
    result: Structure
    #: What each of the last outputs is copied to: an input's position, or a weight's key.
    updates: Sequence[int | str] = ()


class SavedProgram(NamedTuple):
    folder: Path
    signature: Signature
    #: The weights whose key in the weights file is not their name in the program.
    renamed_weights: Mapping[str, str]


def _folder_of(root: Path, number: int) -> Path:
    return root / _OTHER_SHAPES / str(number) if number else root


def save_programs(
    path: Path,
    parameter_names: Sequence[str],
    programs: Sequence[tuple[Program, Signature, Mapping[str, Slot]]],
) -> None:
    weights: dict[str, Tensor] = {}
    entries = []
    with _host.new_model(path) as root:
        for number, (program, signature, slots) in enumerate(programs):
            program.write(_folder_of(root, number))
            renamed = {}
            for key, (holder, name) in slots.items():
                # Each program has its own constants, under names that may repeat.
                if weights.setdefault(key, holder[name]) is not holder[name]:
                    renamed[key] = f"{_OTHER_SHAPES}/{number}/{key}"
                    weights[renamed[key]] = holder[name]
            entries.append(
                {
                    "arguments": signature.arguments.to_json(),
                    "result": signature.result.to_json(),
                    "updates": list(signature.updates),
                    "renamed_weights": renamed,
                }
            )
        write_weights(weights, root / WEIGHTS_FILE)
        description = {
            "version": _FORMAT_VERSION,
            "parameters": list(parameter_names),
            "programs": entries,
        }
        (root / _SIGNATURES_FILE).write_text(json.dumps(description, indent=1))


def read_signatures(root: Path) -> tuple[list[str], list[SavedProgram]] | None:
    """The parameter names and the programs, or None if the model was not saved from Python."""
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
        programs = []
        for number, entry in enumerate(stored["programs"]):
            arguments, result = (Structure.from_json(entry[k]) for k in ("arguments", "result"))
            signature = Signature(arguments, result, entry["updates"])
            programs.append(
                SavedProgram(_folder_of(root, number), signature, entry["renamed_weights"])
            )
        if not programs:
            raise ValueError("it lists no program")
        return stored["parameters"], programs
    except (ValueError, KeyError, TypeError) as error:
        raise AutoChunkError(f"{path} is damaged: {error!r}") from error
