"""Python numbers that differ from call to call: sizes, and values such as a LoRA's scale.

While tracing, a `Number` stands in for one. A `Tape` records the arithmetic on
it, to repeat that for other calls. Whatever needs the value itself, as a branch
does, gets it, and the trace then serves only calls that give the same answer.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from autochunk._state.snapshot import same


class Changes:
    """Learns which values vary. Integers are more often switches, so they get another chance."""

    def __init__(self) -> None:
        self._values: dict[str, set[str]] = {}

    def expect(self, path: str) -> None:
        """Takes the float at `path` to vary from its first value on."""
        self._values.setdefault(path, {""})

    def varies(self, path: str, value: float) -> bool:
        values, enough = self._values.setdefault(path, set()), 2 + isinstance(value, int)
        if len(values) < enough:
            values.add(repr(value))
        return len(values) >= enough


class Position(NamedTuple):
    """Refers to the result of one of a tape's steps."""

    step: int


class _Step(NamedTuple):
    #: None takes the input at `operands[0]`, or without operands a size.
    function: Callable[..., Any] | None
    operands: Sequence[Any] = ()
    #: Whether the trace holds only for the result that this step had.
    decides: bool = False

    def run(self, values: Sequence[Any], inputs: Sequence[float]) -> Any:
        if self.function is None:
            return inputs[self.operands[0]]
        return self.function(*[values[x.step] if type(x) is Position else x for x in self.operands])


class Tape:
    def __init__(self) -> None:
        self._steps: list[_Step] = []
        self.inputs: list[float] = []
        #: The result of each step while tracing.
        self.values: list[Any] = []
        #: In order, the steps that depend on an input and not only on sizes.
        self.varying: dict[int, None] = {}
        #: Once tracing is over, a `Number` that someone has kept is just its value.
        self.is_open = True

    def _append(self, step: _Step, value: Any, *, varies: bool) -> Any:
        position = len(self.values)
        self._steps.append(step)
        self.values.append(value)
        if varies:
            self.varying[position] = None
        return value if step.decides else _STAND_INS[type(value)](self, position)

    def input(self, value: float) -> Any:
        self.inputs.append(value)
        return self._append(_Step(None, [len(self.inputs) - 1]), value, varies=True)

    def size(self, value: int) -> Any:
        return self._append(_Step(None), value, varies=False)

    def apply(self, function: Callable[..., Any], *operands: Any, decides: bool) -> Any:
        references = [self.refer(x) if isinstance(x, Number) else x for x in operands]
        value = _Step(function, references).run(self.values, ())
        if not self.is_open:
            return value
        step = _Step(function, references, decides or type(value) not in _STAND_INS)
        varies = any(type(x) is Position and x.step in self.varying for x in references)
        return self._append(step, value, varies=varies)

    def refer(self, number: Number) -> Any:
        return Position(number.position) if number.tape is self else number.settle()

    def advance(self, values: list[Any], inputs: Sequence[float], end: int) -> bool:
        """Continues `values` up to the step `end`. False if the trace does not hold for them."""
        start = len(values)
        values += [None] * (end - start)
        return all(self._repeat(i, values, inputs) for i in range(start, end))

    def with_inputs(self, values: Sequence[Any], inputs: Sequence[float]) -> list[Any] | None:
        """The results for the sizes in `values` and other inputs, if the trace holds for those."""
        values = list(values)
        return values if all(self._repeat(i, values, inputs) for i in self.varying) else None

    def _repeat(self, position: int, values: list[Any], inputs: Sequence[float]) -> bool:
        step, traced = self._steps[position], self.values[position]
        try:
            value = values[position] = step.run(values, inputs)
        except (ArithmeticError, TypeError, ValueError):
            return False
        return same(value, traced) if step.decides else type(value) is type(traced)


def _itself(value: object) -> object:
    return value


def settled(key: Any) -> Any:
    """A dictionary's key with plain numbers in it."""
    if isinstance(key, Number):
        return key.settle()
    if type(key) in (tuple, torch.Size, frozenset):
        return type(key)(map(settled, key))
    return key._make(map(settled, key)) if hasattr(key, "_make") else key


class Number:
    """It is no subclass of `int` or `float`, whose value C code would read without a word."""

    def __init__(self, tape: Tape, position: int) -> None:
        self.tape = tape
        self.position = position

    @property  # type: ignore[misc]
    def __class__(self) -> type[Any]:
        return type(self.tape.values[self.position])

    def settle(self) -> Any:
        """The plain value, to which the trace is then tied."""
        return self.tape.apply(_itself, self, decides=True)

    def __getattr__(self, name: str) -> Any:
        getattr(self.__class__, name)  # A mere `hasattr` that fails settles nothing.
        return getattr(self.settle(), name)

    def __array__(self, dtype: Any = None, **_: object) -> Any:
        return np.array(self.settle(), dtype)

    def __deepcopy__(self, _: object) -> Number:
        return self

    def __reduce_ex__(self, _: object) -> Any:
        return self.__class__, (self.settle(),)


def _define(name: str, function: Callable[..., Any], *, decides: bool = False) -> None:
    def method(self: Number, *others: Any) -> Any:
        if function is not format and not all(isinstance(x, int | float) for x in others):
            return NotImplemented
        return self.tape.apply(function, self, *others, decides=decides)

    setattr(Number, f"__{name}__", method)


def _reflected(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: function(b, a)


for _name in "add sub mul truediv floordiv mod pow and or xor lshift rshift".split():  # noqa: SIM905
    _define(_name, getattr(operator, f"__{_name}__"))
    _define(f"r{_name}", _reflected(getattr(operator, f"__{_name}__")))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "index"):
    _define(_name, getattr(operator, _name), decides=True)
for _name in ("neg", "pos", "abs", "invert"):
    _define(_name, getattr(operator, _name))
for _name in ("floor", "ceil", "trunc"):
    _define(_name, getattr(math, _name))
for _function in (bool, int, float, str, repr, hash, format):
    _define(_function.__name__, _function, decides=True)
_define("round", round)
Number.__divmod__ = lambda a, b: (a // b, a % b)  # type: ignore[operator]
Number.__rdivmod__ = lambda b, a: (a // b, a % b)  # type: ignore[attr-defined]

# PyTorch's argument parser lets its own symbolic numbers through without asking for their values.
_STAND_INS: dict[type[Any], Callable[[Tape, int], Number]] = {
    int: type("Integer", (Number, torch.SymInt), {}),
    float: type("Float", (Number, torch.SymFloat), {}),
}
