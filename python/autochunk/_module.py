"""What `compile` and `load` return."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from autochunk._compiler import Job, write_page
from autochunk._files import StrPath
from autochunk._runtime import Program
from autochunk._saving import Signature, save_programs
from autochunk._structure import Call
from autochunk._weights import TRACING_LOCK, BorrowedWeights, StaleProgramError
from autochunk.errors import AutoChunkError
from autochunk.report import Report


@dataclass
class Variant:
    """The program for one form of call."""

    program: Program
    report: Report
    signature: Signature
    weights: BorrowedWeights
    #: What it was compiled from, which a loaded model does not have.
    job: Job | None = field(default=None, kw_only=True)

    def run(self, tensors: Sequence[Tensor]) -> Any:
        pointers, _kept_alive = self.weights.lend()
        outputs = self.program.run(tensors, pointers)
        results = self.apply_updates(tensors, outputs)
        return self.signature.result.fill(iter(without_backward(results, tensors)))

    def find(self, source: int | str, inputs: Sequence[Tensor]) -> Tensor:
        """The input at a position, or the weight with a key."""
        if isinstance(source, int):
            return inputs[source]
        holder, name = self.weights.slots[source]
        weight: Tensor = holder[name]
        return weight

    def apply_updates(self, inputs: Sequence[Tensor], outputs: list[Tensor]) -> list[Tensor]:
        """Makes the model's changes in place, and returns the outputs before those."""
        count = len(outputs) - len(self.signature.updates)
        if self.signature.updates:
            targets = [self.find(target, inputs).detach() for target in self.signature.updates]
            torch._foreach_copy_(targets, outputs[count:])
        return outputs[:count]


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, outputs: list[Tensor], *__: Tensor) -> tuple[Tensor, ...]:
        return tuple(outputs)

    @staticmethod
    def backward(_: Any, *__: Tensor) -> NoReturn:
        raise AutoChunkError(
            "no gradient passes through a model that is compiled for inference; "
            "use autochunk.compile(..., training=True)"
        )


def without_backward(outputs: list[Tensor], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Makes `backward` fail, where it would otherwise skip `inputs` in silence."""
    if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
        tracked: Sequence[Tensor] = _NoBackward.apply(outputs, *inputs)  # type: ignore[no-untyped-call]
        return tracked
    return outputs


def device_of(tensors: Sequence[Tensor]) -> torch.device | None:
    """As in PyTorch, a CPU tensor of no dimensions can go with tensors on a GPU."""
    devices = {x.device for x in tensors if x.dim() or not x.is_cpu}
    if len(devices) > 1:
        raise AutoChunkError(f"the inputs are on several devices: {sorted(map(str, devices))}")
    device = devices.pop() if devices else None
    if device and device.type not in ("cpu", "cuda"):
        raise AutoChunkError(f"the inputs are on {device}; AutoChunk runs on cpu and cuda")
    return device


class CompiledModule(nn.Module):
    """A model that runs under a memory limit. Call it as you would the original."""

    def __init__(self, parameter_names: Sequence[str]) -> None:
        super().__init__()
        self._parameter_names = parameter_names
        self._variants: dict[Hashable, Variant] = {}
        self._report: Report

    @property
    def report(self) -> Report:
        """The plan for the latest call's inputs, or before any call for the example's."""
        return self._report

    def save(self, path: StrPath) -> None:
        """Writes the weights, and the program for every shape so far, to the folder `path`.

        `autochunk.load`, `autochunk-run` and the C API open it. It replaces an
        earlier compiled model or an empty folder, and nothing else.
        """
        with TRACING_LOCK:
            programs = [(v.program, v.signature, v.weights.slots) for v in self._current_variants()]
            save_programs(Path(path), self._parameter_names, programs)

    def save_report(self, path: StrPath) -> None:
        """Writes `report` as one HTML page, with the time that other limits would take."""
        report = getattr(self, "_report", None)
        job = next((v.job for v in self._variants.values() if v.report is report), None)
        if job is None:
            raise AutoChunkError(
                "a report needs a model from autochunk.compile that has been given its inputs"
            )
        write_page(job, self.report, self._get_title(), Path(path))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # Inside a model given to torch.compile.
            return torch.compiler.disable(self.forward)(*args, **kwargs)
        call = Call.of(self._parameter_names, args, kwargs)
        try:
            return self._run(call)
        except StaleProgramError:
            self._forget_programs()
            return self._run(call)

    def _run(self, call: Call) -> Any:
        variant = self._variant_for(call)
        vars(self)["_report"] = variant.report  # nn.Module's own assignment is slow.
        return variant.run(call.tensors)

    def _get_title(self) -> str:
        return "model"

    def _variant_for(self, call: Call) -> Variant:
        raise NotImplementedError

    def _forget_programs(self) -> None:
        raise NotImplementedError

    def _current_variants(self) -> list[Variant]:
        return list(self._variants.values())
