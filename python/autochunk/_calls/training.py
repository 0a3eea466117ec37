"""Runs a compiled training step as one node of PyTorch's autograd graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autochunk._calls.variant import Variant
from autochunk._native.runtime import Program
from autochunk._native.sides import HOST
from autochunk._translation.capture import Differentiation
from autochunk.errors import AutoChunkError


class SpareArena:
    """Keeps a very large arena from one step to the next.

    PyTorch's allocator would cut an optimiser's state out of its block, and then
    find no room for another.
    """

    def __init__(self) -> None:
        self._by_stream: dict[torch.cuda.Stream, Tensor] = {}

    def take(self, program: Program) -> Tensor:
        if self._by_stream:
            spare = self._by_stream.pop(torch.cuda.current_stream(program.device), None)
            self.release()
            if spare is not None and spare.numel() >= program.arena_bytes:
                return spare
            del spare
        return program.new_arena()

    def offer(self, arena: Tensor) -> None:
        device = arena.device
        if (
            arena.is_cuda
            and 3 * arena.numel() > torch.cuda.get_device_properties(device).total_memory
        ):
            self._by_stream = {torch.cuda.current_stream(device): arena}

    def release(self) -> None:
        self._by_stream = {}


@dataclass
class TrainingVariant(Variant):
    """The program for one form of call, and one choice of the tensors that need gradients."""

    differentiation: Differentiation
    spare: SpareArena

    def run(self, inputs: Sequence[Tensor], held: Sequence[Tensor]) -> Sequence[Tensor]:
        if self.differentiation.takes_seed:
            device = HOST if self.inputs[len(inputs)].is_on_host else self.program.device
            inputs = [*inputs, torch.randint(2**63 - 1, (), device=device)]
        sources = [self.find(source, inputs, held) for source in self.differentiation.sources]
        if not sources:
            return super().run(inputs, held)
        self.check_updates(inputs, held)
        results: Sequence[Tensor] = _Step.apply(self, (inputs, held), *sources)  # type: ignore[no-untyped-call]
        return results

    @property
    def _first_gradient(self) -> int:
        return len(self.program.outputs) - len(self.differentiation.sources)

    def _or_zeros(self, gradient: Tensor | None, result: int) -> Tensor:
        if gradient is None:
            return self.program.allocate(self.program.outputs[result]).zero_()
        return gradient

    def forward(
        self, inputs: Sequence[Tensor], held: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor], Tensor]:
        """Returns the results, the inputs and weights for `backward`, and the arena."""
        program = self.program
        pointers, weights, _memory = self.weights.lend(held)
        readable = program.readable(inputs, self.inputs)
        arena = self.spare.take(program)
        if program.needs_tuning():
            blanks = [self._or_zeros(None, i) for i in self.differentiation.tracked]
            program.enqueue("run", readable + blanks, program.new_outputs(), pointers, arena)
            del blanks
        outputs = program.new_outputs(slice(self._first_gradient))
        program.enqueue("forward", readable, outputs, pointers, arena)

        # Autograd is not to mind the changes that the model itself makes.
        detached = {}
        for source in self.updates:
            x = self.find(source, inputs, held)
            detached[id(x)] = x.clone() if source in self.differentiation.remembered else x.data
        saved = [detached.get(id(x), x) for x in (*inputs, *weights)]
        return self.apply_updates(inputs, held, outputs), saved, arena

    def backward(
        self, saved: Sequence[Tensor], arena: Tensor | None, gradients: Sequence[Tensor | None]
    ) -> list[Tensor]:
        """Without an arena, which an earlier backward pass has used up, it runs both passes."""
        program, count = self.program, len(saved) - len(self.program.weights)
        tracked = [self._or_zeros(gradients[i], i) for i in self.differentiation.tracked]
        inputs = program.readable([*saved[:count], *tracked], self.inputs)
        lent = self.weights.lend_again(saved[count:])
        if arena is None:
            arena, outputs = self.spare.take(program), program.new_outputs()
            program.enqueue("run", inputs, outputs, lent.pointers, arena)
            outputs = outputs[self._first_gradient :]
        else:
            outputs = program.new_outputs(slice(self._first_gradient, None))
            program.enqueue("backward", inputs, outputs, lent.pointers, arena)
        if not program.streams:  # Then other plans may give its room to weights.
            self.spare.offer(arena)
        filters = set(self.differentiation.filters)
        return [
            x.movedim(-1, 1) if source in filters else x
            for source, x in zip(self.differentiation.sources, outputs, strict=True)
        ]


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, variant: TrainingVariant, operands: tuple[Any, Any], *_: Tensor
    ) -> tuple[Tensor, ...]:
        results, saved, ctx.arena = variant.forward(*operands)
        ctx.variant = variant
        ctx.save_for_backward(*saved)
        tracked = variant.differentiation.tracked
        ctx.mark_non_differentiable(*(x for i, x in enumerate(results) if i not in tracked))
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # Or a gradient penalty would pass for a constant.
            raise AutoChunkError("create_graph=True: a compiled model has no second derivative")
        saved = ctx.saved_tensors  # Fails if one has changed.
        arena, ctx.arena = ctx.arena, None
        return None, None, *ctx.variant.backward(saved, arena, gradients)
