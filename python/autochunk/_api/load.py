"""`autochunk.load`."""

from __future__ import annotations

import functools
import json
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import safetensors
import torch
from torch import Tensor

from autochunk._api.module import CompiledModule
from autochunk._calls.programs import is_traced_now
from autochunk._calls.saving import (
    WEIGHTS_FILE,
    SavedProgram,
    Signature,
    StoredProgram,
    read_signatures,
    save_programs,
)
from autochunk._calls.variant import Variant, device_of
from autochunk._calls.weights import BorrowedWeights
from autochunk._native import sides
from autochunk._native.compiler import Job, build
from autochunk._native.files import COMPLEX_SUFFIX, StrPath
from autochunk._native.options import Budget, Target
from autochunk._native.progress import Progress
from autochunk._native.runtime import Program, TensorSpec
from autochunk._state.structure import TENSOR, Call, Structure
from autochunk._streaming.residence import Residence
from autochunk._streaming.weights import StreamedWeights
from autochunk._tracing.script import Modes
from autochunk.errors import AutoChunkError
from autochunk.report import Report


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
    path: Path, weights: Path, device: torch.device, budget: Budget, on_host: str = ""
) -> CompiledModule:
    """Compiles a graph-dialect file, through the cache, to a module on flat tensors."""
    text, has_host = path.read_text(encoding="utf-8"), device.type == "cuda" or bool(on_host)
    job = Job(text, Target.current(device), budget, False, has_host, on_host)
    with Progress(path.stem) as progress:
        return LoadedModule(build(job, progress), weights)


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
    result = TENSOR if len(outputs) == 1 else sequence(*outputs)
    return Signature("", [spec.name for spec in program.inputs], None, arguments, result)


def _read_weights(path: Path, keys: Sequence[str], device: torch.device) -> dict[str, Tensor]:
    if not keys:
        return {}
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            stored = set(file.keys())

            def read(key: str) -> Tensor:
                is_complex = key + COMPLEX_SUFFIX in stored
                x: Tensor = file.get_tensor(key + COMPLEX_SUFFIX * is_complex)
                return torch.view_as_complex(x) if is_complex else x

            # Copies, since the file is mapped and may be overwritten.
            return {key: read(key).to(device, copy=True) for key in keys}
    except (OSError, safetensors.SafetensorError) as error:
        raise AutoChunkError(f"cannot read the weights in {path}: {error}") from error


def _example_call(saved: SavedProgram) -> Call:
    inputs = (torch.empty(x.shape, dtype=x.dtype, device="meta") for x in saved.program.inputs)
    return Call((), *saved.signature.arguments.fill(inputs))


def _key(method: str, call: Call) -> Hashable:
    types = [(x.shape, x.dtype, x.layout) for x in call.tensors]
    return method, call.structure, repr(call.holes), *types


def _describe(names: Sequence[str], call: Call) -> str:
    def show(x: Tensor) -> str:
        return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}"

    args, kwargs = call.structure.fill(map(show, call.tensors), iter(call.holes))
    given = [f"{names[i]}={x}" if i < len(names) else f"{x}" for i, x in enumerate(args)]
    return f"({', '.join([*given, *(f'{name}={x}' for name, x in kwargs.items())])})"


class _Loaded(NamedTuple):
    saved: SavedProgram
    variant: Variant


def _for_sides(alike: Sequence[_Loaded], inputs: Sequence[Tensor]) -> list[_Loaded]:
    """The programs that take each input where it lies. A copy would be outside the limit."""

    def misplaced(loaded: _Loaded) -> list[TensorSpec]:
        pairs = zip(loaded.saved.program.inputs, inputs, strict=True)
        return [spec for spec, x in pairs if x.ndim and spec.is_on_host != sides.is_on_host(x)]

    if fitting := [x for x in alike if not misplaced(x)]:
        return fitting
    spec = misplaced(alike[0])[0]
    side = "the host" if spec.is_on_host else "the device"
    raise AutoChunkError(f"the model was compiled for its input {spec.name} to be on {side}")


class LoadedModule(CompiledModule):
    """Programs with weights of their own, and no model to trace for other shapes."""

    def __init__(self, first: Program, weights_file: Path, root: Path | None = None) -> None:
        """`root` is the folder of `first`, where there may be more programs."""
        super().__init__()
        self.training = False
        self.device = first.device
        self._report = first.report
        #: For each form of call, the programs for each type of autocast and place of the inputs.
        self._programs: dict[Hashable, list[_Loaded]] = {}
        self._residence = Residence()
        self._parameter_names: dict[str, Sequence[str]] = {}
        stored = (root and read_signatures(root)) or [
            StoredProgram(Path(), _flat_signature(first), {})
        ]
        programs = [first, *(Program(x.folder, self.device.index or 0) for x in stored[1:])]
        self._streams = any(x.streams for x in programs)
        has_host_weights = any(
            x.report.kept_bytes or any(spec.is_on_host for spec in x.weights) for x in programs
        )
        home = sides.HOST if has_host_weights else self.device
        weights: dict[str, Tensor] = {}
        for program, (_, signature, renamed) in zip(programs, stored, strict=True):
            used = [*(spec.name for spec in program.weights), *signature.updates]
            keys = {name: renamed.get(name, name) for name in used if isinstance(name, str)}
            missing = [key for key in keys.values() if key not in weights]
            weights.update(_read_weights(weights_file, missing, home))
            saved = SavedProgram(program, signature, {x: weights[key] for x, key in keys.items()})
            self._add(saved, weights_file)

    def _add(self, saved: SavedProgram, weights_file: Path) -> None:
        program, signature, weights = saved
        for name, dtype, shape, *_ in program.weights:
            if (weights[name].shape, weights[name].dtype) != (shape, dtype):
                raise AutoChunkError(
                    f"{weights_file} does not match the model: {name} must be {dtype} {list(shape)}"
                )
        lender: BorrowedWeights | StreamedWeights
        if self._streams:
            lender = StreamedWeights(program, program.weights, list(weights), self._residence, None)
        else:
            lender = BorrowedWeights(program, list(weights))
            lender.arrange(list(weights.values()))
        self._parameter_names[signature.method] = signature.parameters
        alike = self._programs.setdefault(_key(signature.method, _example_call(saved)), [])
        alike.append(_Loaded(saved, Variant(program, lender, signature.updates)))

    def _all(self) -> list[SavedProgram]:
        return [x.saved for alike in self._programs.values() for x in alike]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._run("", *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("_parameter_names", ()):
            return functools.partial(self._run, name)
        return super().__getattr__(name)

    def _run(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # Inside a model given to torch.compile.
            return torch.compiler.disable(self._run)(method, *args, **kwargs)
        if is_traced_now():
            raise AutoChunkError("a loaded model cannot be traced as part of another")
        call = Call(self._parameter_names.get(method, ()), args, kwargs)
        placed = [x for x in call.tensors if not (self._streams and x.is_cpu)]
        if (device := device_of(placed) or self.device) != self.device:
            raise AutoChunkError(f"the inputs are on {device}, but the model is on {self.device}")
        alike = self._programs.get(_key(method, call)) or self._refuse(method, call)
        if self._streams and sides.has_host(device):
            alike = _for_sides(alike, call.tensors)
        autocast = Modes.current().autocast[device.type == "cuda"]
        saved, variant = next(
            (x for x in alike if x.saved.signature.autocast == autocast), alike[0]
        )
        vars(self)["_report"] = saved.program.report  # nn.Module's own assignment is slow.
        self._residence.admit_to_host(saved.program)
        outputs = variant.run(call.tensors, list(saved.weights.values()))
        return saved.signature.result.fill(iter(outputs))

    def _refuse(self, method: str, call: Call) -> NoReturn:
        known = (
            x.signature.method + _describe(x.signature.parameters, _example_call(x))
            for x in self._all()
        )
        given = method + _describe(self._parameter_names.get(method, ()), call)
        raise AutoChunkError(
            f"the model was compiled for {' and '.join(dict.fromkeys(known))}, "
            f"but was called with {given}"
        )

    @property
    def report(self) -> Report:
        return self._report

    def save(self, path: StrPath) -> None:
        save_programs(Path(path), self._all())

    def save_report(self, path: StrPath) -> NoReturn:
        raise AutoChunkError("a report needs a model from autochunk.compile, not a loaded one")

    def _release(self) -> None:
        self._residence.release()
