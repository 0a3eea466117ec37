"""`autochunk.load`."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import safetensors
import torch
from torch import Tensor

from autochunk._compiler import Job, build
from autochunk._files import StrPath
from autochunk._module import CompiledModule, Variant, device_of
from autochunk._options import Budget, MemoryLimit, Target
from autochunk._progress import Progress
from autochunk._runtime import Program
from autochunk._saving import WEIGHTS_FILE, SavedProgram, Signature, read_signatures
from autochunk._structure import TENSOR, Call, Structure
from autochunk._weights import BorrowedWeights, StaleProgramError
from autochunk.errors import AutoChunkError


def load(path: StrPath, *, device_index: int | None = None) -> CompiledModule:
    """Opens a folder that `CompiledModule.save` or `autochunk-compile` wrote.

    That runs native code from the folder, so trust it as you would a shared
    library. The result takes only the shapes for which it was compiled.

    Args:
        device_index: The GPU for a CUDA model; by default PyTorch's current one.
    """
    root = Path(path).absolute()
    if not root.exists():
        raise FileNotFoundError(f"there is no compiled model at {root}")
    if device_index is None:
        device_index = (
            torch.cuda.current_device() if _is_for_cuda(root) and torch.cuda.is_available() else 0
        )
    while True:  # A save may replace the folder meanwhile, and the files of two must not mix.
        before = _identity(root)
        try:
            first = Program(root, device_index)
            module = LoadedModule(first, root / WEIGHTS_FILE, root)
        except AutoChunkError:
            if _identity(root) == before:
                raise
        else:
            if _identity(root) == before:
                return module


def _identity(folder: Path) -> tuple[int, int]:
    status = folder.stat()
    return status.st_ino, status.st_ctime_ns


def load_mlir(
    path: Path, weights: Path, device: torch.device, max_memory: MemoryLimit = "auto"
) -> CompiledModule:
    """Compiles a graph-dialect file, through the cache, to a module on flat tensors."""
    with Progress(path.stem) as progress:
        text, budget = path.read_text(encoding="utf-8"), Budget.of(max_memory)
        program, report = build(
            Job(text, Target.current(device), budget, keep_weight_layout=False), progress
        )
    module = LoadedModule(program, weights)
    module._report = next(iter(module._variants.values())).report = report
    return module


def _is_for_cuda(root: Path) -> bool:
    try:
        return bool(json.loads((root / "manifest.json").read_bytes())["target"]["device"] == "cuda")
    except (OSError, ValueError, KeyError, TypeError):
        return False  # The runtime says what is wrong.


def _flat_signature(program: Program) -> Signature:
    def sequence(*children: Structure) -> Structure:
        return Structure("sequence", tuple, None, children)

    no_keywords = Structure("mapping", dict, ())
    arguments = sequence(sequence(*[TENSOR] * len(program.inputs)), no_keywords)
    outputs = [TENSOR] * len(program.outputs)
    return Signature(arguments, TENSOR if len(outputs) == 1 else sequence(*outputs))


def _read_weights(path: Path, keys: Sequence[str], device: torch.device) -> dict[str, Tensor]:
    if not keys:
        return {}
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            # Copies, since the file is mapped and may be overwritten.
            return {key: file.get_tensor(key).to(device, copy=True) for key in keys}
    except (OSError, safetensors.SafetensorError) as error:
        raise AutoChunkError(f"cannot read the weights in {path}: {error}") from error


def _example_call(variant: Variant) -> Call:
    inputs = [torch.empty(x.shape, dtype=x.dtype, device="meta") for x in variant.program.inputs]
    return Call(variant.signature.arguments, inputs)


def _describe(names: Sequence[str], call: Call) -> str:
    def show(x: Tensor) -> str:
        return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}"

    args, kwargs = call.structure.fill(map(show, call.tensors))  # type: ignore[arg-type]
    given = [f"{names[i]}={x}" if i < len(names) else f"{x}" for i, x in enumerate(args)]
    return f"({', '.join([*given, *(f'{name}={x}' for name, x in kwargs.items())])})"


class LoadedModule(CompiledModule):
    """Programs with weights of their own, and no model to trace for other shapes."""

    def __init__(self, first: Program, weights_file: Path, root: Path | None = None) -> None:
        """`root` is the folder of `first`, where there may be more programs."""
        names, saved = (root and read_signatures(root)) or (
            [spec.name for spec in first.inputs],
            [SavedProgram(Path(), _flat_signature(first), {})],
        )
        super().__init__(names)
        self.training = False
        self.device = first.device
        weights: dict[str, Tensor] = {}
        for number, (folder, signature, renamed) in enumerate(saved):
            program = Program(folder, self.device.index or 0) if number else first
            used = [*(spec.name for spec in program.weights), *signature.updates]
            slots = {k: (weights, renamed.get(k, k)) for k in used if isinstance(k, str)}
            missing = [key for _, key in slots.values() if key not in weights]
            weights.update(_read_weights(weights_file, missing, self.device))
            borrowed = BorrowedWeights(program, slots, self)
            try:
                borrowed.arrange()
            except StaleProgramError as error:
                raise AutoChunkError(f"{weights_file} does not match the model: {error}") from None
            variant = Variant(program, program.report, signature, borrowed)
            self._variants.setdefault(_example_call(variant).key(), variant)
        self._report = next(iter(self._variants.values())).report

    def _variant_for(self, call: Call) -> Variant:
        if (device := device_of(call.tensors) or self.device) != self.device:
            raise AutoChunkError(f"the inputs are on {device}, but the model is on {self.device}")
        if (variant := self._variants.get(call.key())) is None:
            calls = map(_example_call, self._variants.values())
            accepted = " and ".join(_describe(self._parameter_names, known) for known in calls)
            raise AutoChunkError(
                f"the model was compiled for {accepted}, "
                f"but was called with {_describe(self._parameter_names, call)}"
            )
        return variant

    def _forget_programs(self) -> NoReturn:
        raise AutoChunkError("the weights of a loaded model cannot change their shapes or types")
