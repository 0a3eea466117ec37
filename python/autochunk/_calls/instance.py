"""A trace that has been compiled for one choice of sizes, and all that a call of it does."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autochunk._calls.variant import Variant
from autochunk._dialect.graph import Value
from autochunk._native.compiler import Job
from autochunk._native.runtime import Program
from autochunk._native.sides import HOST
from autochunk._state.numbers import Position
from autochunk._state.snapshot import Binding, same
from autochunk._state.structure import Call
from autochunk._streaming.placement import Layout, Place
from autochunk._tracing.script import Alias, Recording
from autochunk._tracing.trace import Trace
from autochunk._translation.capture import Capture


class Built:
    """A program, which the instances with one graph share."""

    def __init__(self, job: Job, program: Program) -> None:
        self.job = job
        self.program = program


class Numbers(NamedTuple):
    """What the numbers that vary amount to in one call."""

    inputs: tuple[float, ...]
    stream: object
    #: The results of the trace's tape.
    values: list[Any]
    #: The weights that the program has in place of constants.
    tensors: list[Tensor]


class Instance:
    def __init__(
        self,
        trace: Trace,
        recording: Recording,
        capture: Capture,
        hoisted: Mapping[str, Value],
        device: torch.device,
        layout: Layout | None,
    ) -> None:
        """`hoisted` has the constants that are to be weights, by key."""
        self.trace = trace
        self.device = device
        #: Both are None if the model computes nothing.
        self.built: Built | None = None
        self.variant: Variant | None = None
        self.last_use = 0
        #: What each call lends the program, in order.
        self.keys = [*trace.keys, *capture.constants, *hoisted]
        #: Those among `keys` that it needs.
        self.used = [*capture.weights, *capture.constants, *hoisted]
        #: Whether its program is the one for row-major tensors.
        self.is_plain = layout is None or layout.is_plain
        self._places = layout and layout.placement.follows_strides and layout.weights
        self._placed: Callable[[], Binding | None] = lambda: None
        #: Where the constants and the numbers lie.
        self._home = HOST if layout else device
        self._constants = [x.to(self._home) for x in capture.constants.values()]
        self._hoisted = [
            (Position(capture.scalars[x]) if x in capture.scalars else x.number, x.dtype)
            for x in hoisted.values()
        ]
        plain = capture.scalars.keys() - set(hoisted.values())
        self._baked = recording.baked | {capture.scalars[x] for x in plain}
        self._traced = recording.numbers
        self._latest: Numbers | None = None
        self._binding: Callable[[], Binding | None] = lambda: None
        self._kept = recording.kept
        self._sent_home = layout.sent_home if layout else []
        self._returned = len(trace.script.returned)
        examples = (node.meta["val"] for node in recording.outputs if not layout)
        self._elsewhere = {i: x.device for i, x in enumerate(examples) if x.device != device}

    def fits(self, binding: Binding) -> bool:
        """Whether the weights are laid out as they were. One binding has one set of strides."""
        if self._places and self._placed() is not binding:
            held = dict(zip(self.trace.keys, binding.tensors(), strict=True))
            if any(Place.of(held[key]) != place for key, place in self._places.items()):
                return False
            self._placed = weakref.ref(binding)
        return True

    def numbers_for(self, inputs: tuple[float, ...]) -> Numbers | None:
        """None if this program does not serve these numbers."""
        is_queued = self._hoisted and self._home.type == "cuda"
        stream = torch.cuda.current_stream(self.device) if is_queued else None
        if (latest := self._latest) and same(inputs, latest.inputs) and stream == latest.stream:
            return latest
        values = self.trace.script.tape.with_inputs(self._traced, inputs)
        if values is None or not all(same(values[i], self._traced[i]) for i in self._baked):
            return None
        self._latest = Numbers(inputs, stream, values, self._as_weights(values))
        return self._latest

    def _as_weights(self, values: Sequence[Any]) -> list[Tensor]:
        by_type = collections.defaultdict(list)
        for number, dtype in self._hoisted:
            by_type[dtype].append(values[number.step] if type(number) is Position else number)
        rows = {}
        for dtype, numbers in by_type.items():  # One copy to the device, with each at 16 bytes.
            wide = torch.float64 if dtype.is_floating_point else torch.int64
            table = torch.tensor(numbers, dtype=wide, device="cpu").to(dtype)
            table = table[:, None].repeat(1, 16 // dtype.itemsize).to(self._home)
            rows[dtype] = iter(table[:, 0].unbind())
        return [next(rows[dtype]) for _, dtype in self._hoisted]

    def held(self, binding: Binding, numbers: Numbers) -> list[Tensor]:
        return [*binding.tensors(), *self._constants, *numbers.tensors]

    def run(self, call: Call, binding: Binding, numbers: Numbers) -> Any:
        effects, held = self.trace.effects, self.held(binding, numbers)
        effects.check_targets(call.containers, binding)
        if self.variant and self._binding() is not binding:  # One binding, one set of strides.
            self.variant.weights.forget()
            self._binding = weakref.ref(binding)
        outputs = list(self.variant.run(call.tensors, held)) if self.variant else []
        for i, device in self._elsewhere.items():
            outputs[i] = outputs[i].to(device)
        kept = [
            outputs[x] if isinstance(x, int) else self._alias(x, call, held) for x in self._kept
        ]
        for i in self._sent_home:
            kept[i] = kept[i].to(HOST, copy=True)
        tensors = iter([*outputs[: self._returned], *kept])
        return effects.apply(tensors, call.containers, binding, numbers.values)

    def _alias(self, alias: Alias, call: Call, held: Sequence[Tensor]) -> Tensor:
        source = alias.source
        x = call.tensors[source] if isinstance(source, int) else held[self.keys.index(source)]
        if alias.geometry is None:
            return x
        shape, strides, offset = alias.geometry
        x = x if alias.requires_grad else x.detach()
        return x.as_strided(shape, strides, x.storage_offset() + offset)
