"""What a call leaves behind in Python: its result, and its changes to lists and attributes."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch._subclasses import FakeTensor

from autochunk._state.numbers import Number, Position, settled
from autochunk._state.reads import Holder, Reads
from autochunk._state.snapshot import Binding, Node, attribute_of
from autochunk._state.structure import Leaves, Structure, fields_of
from autochunk._state.writes import Write, holds, is_stand_in
from autochunk._tracing.inference import UNKNOWN_NUMBERS
from autochunk.errors import AutoChunkError


class Argument(NamedTuple):
    """Refers to one of the containers among a call's arguments, or to its attributes."""

    number: int
    is_attributes: bool = False


def argument_holders(containers: Sequence[Any], names: Sequence[str]) -> dict[Holder, Argument]:
    holders = {}
    for i, (x, name) in enumerate(zip(containers, names, strict=True)):
        if isinstance(x, tuple) or not name:
            continue
        is_object = not isinstance(x, list | dict)
        has_dictionary = is_object and hasattr(x, "__dict__")
        slots = (fields_of(x) or ()) if is_object and not has_dictionary else ()
        live = vars(x) if has_dictionary else x
        holder = Holder.of(Node(type(live), name), live, slots, is_shared=False)
        holders[holder] = Argument(i, has_dictionary)
    return holders


def _maker(container: Any) -> Any:
    if type(container) is collections.defaultdict:
        return functools.partial(collections.defaultdict, container.default_factory)
    return (
        set
        if type(container) is set
        else functools.partial(collections.deque, maxlen=container.maxlen)
    )


class _Leaves(Leaves):
    """Takes out as holes the objects that exist before the call, and numbers that are open."""

    def __init__(self, reads: Reads, containers: Sequence[Any], *, keeps_identity: bool) -> None:
        super().__init__()
        self._reads = reads
        self._arguments = {id(x): i for i, x in enumerate(containers)}
        self._keeps_identity = keeps_identity
        self._built: dict[int, int] = {}
        #: Where the value that is being flattened goes; None for the result.
        self.path: str | None = None

    def flatten(self, value: Any) -> Structure:
        cls, node = type(value), self._reads.nodes.get(id(value))
        if issubclass(cls, Tensor):
            if self.path and not issubclass(cls, FakeTensor):
                return self.hole(self._reads.node_of(value, self.path))
            if self.path and isinstance(value, nn.Parameter):
                raise AutoChunkError(f"the model makes a new parameter, {self.path}, as it runs")
        elif self._keeps_identity and not issubclass(cls, tuple):
            if id(value) in self._arguments:
                return self.hole(Argument(self._arguments[id(value)]))
            if id(value) in self._built:
                return Structure("again", cls, self._built[id(value)])
            if node:
                return self.hole(node)
        structure = super().flatten(list(value) if cls in (set, collections.deque) else value)
        if cls in (set, collections.deque, collections.defaultdict):
            structure = structure._replace(cls=_maker(value))
        if structure.kind in ("sequence", "mapping", "object"):
            self._built[id(value)] = len(self.containers) - 1
        if structure.kind == "mapping":
            return structure._replace(data=settled(structure.data))
        return structure

    def _is_temporary(self, value: object) -> bool:
        node = self._reads.nodes.get(id(value))
        is_copy = node is not None and self._reads.originals[node] is not value
        return is_copy or is_stand_in(value)

    def leaf(self, value: object) -> Structure:
        if isinstance(value, Number):
            reference = self._reads.tape.refer(value)
            return self.hole(reference) if type(reference) is Position else super().leaf(reference)
        if node := self._reads.nodes.get(id(value)):
            return self.hole(node)
        does = f"keeps in {self.path}" if self.path else "returns"
        if isinstance(value, UNKNOWN_NUMBERS):
            raise AutoChunkError(f"the model {does} a Python number that depends on a tensor")
        if issubclass(type(value), nn.Module) or holds(value, self._is_temporary):
            raise AutoChunkError(
                f"the model {does} a {type(value).__name__} that it has made, "
                "and that a compiled model cannot make again"
            )
        return super().leaf(value)


class _Change(NamedTuple):
    target: object
    path: str
    action: Callable[[Any, Any, Any], None]
    key: Any


class Effects:
    def __init__(
        self,
        result: object,
        writes: Sequence[Write],
        reads: Reads,
        containers: Sequence[Any],
        arguments: Mapping[Holder, Argument],
    ) -> None:
        leaves = _Leaves(reads, containers, keeps_identity=bool(writes))
        self.result = leaves.flatten(result)
        #: While tracing, the tensors that the model returns, and those that it keeps.
        self.returned = list(leaves.tensors)
        self._values = []
        #: For each tensor that it keeps, whether that is in the model, and not in an argument.
        self.is_state: list[bool] = []
        for write in writes:
            leaves.path, count = write.path, len(leaves.tensors)
            self._values.append(leaves.flatten(write.value))
            self.is_state += [write.holder not in arguments] * (len(leaves.tensors) - count)
        self.kept = leaves.tensors[len(self.returned) :]
        self._holes = leaves.holes
        self._changes = [
            _Change(
                arguments.get(x.holder) or x.holder.cls or x.holder.node,
                x.path,
                x.action,
                settled(x.key),
            )
            for x in writes
        ]
        #: By path, the nodes that a write takes out of the model.
        self._replaced = [
            (x.path, edge) for x in writes for edge in x.replaced if type(edge) is Node
        ]

    def check_can_stand_alone(self) -> None:
        """Refuses a model whose next call depends on what this one changes in Python."""
        for change in self._changes:
            if type(change.target) is Argument:
                raise AutoChunkError(
                    f"the model changes {change.path} among its arguments (a key-value cache?), "
                    "which only autochunk.compile's own result can do"
                )
        used = (path for path, node in self._replaced if any(x.tensor for x in node.walk()))
        counted = (path for path, node in self._replaced if node.cls in (int, float))
        if carried := sorted({*used, *counted}):
            raise AutoChunkError(
                f"the model carries {', '.join(carried)} from one call to the next; to save or "
                "export it, register that as a buffer and change it in place, as with copy_()"
            )

    def result_with(self, numbers: Sequence[Any]) -> Structure:
        """The result, for a program that stands alone."""
        holes = (numbers[x.step] if type(x) is Position else x for x in self._holes)
        return self.result.with_constants(holes)

    def check_targets(self, containers: Sequence[Any], binding: Binding) -> None:
        """Refuses to change a container that the call knows under two names."""
        if not self._changes:
            return
        for change in self._changes:
            target = self._resolve(change.target, containers, binding, ())
            owner = containers[change.target.number] if type(change.target) is Argument else target
            names = sum(x is owner or attribute_of(x, "__dict__") is owner for x in containers)
            if names + binding.has(target) > 1:
                raise AutoChunkError(
                    f"the model changes {change.path}, and is given the same object elsewhere"
                )

    def apply(
        self, tensors: Iterator[Tensor], containers: Sequence[Any], binding: Binding, numbers: Any
    ) -> Any:
        """`tensors` has those of the result, and then those that the model keeps."""
        if not self._holes and not self._changes:
            return self.result.fill(tensors)
        holes = iter([self._resolve(x, containers, binding, numbers) for x in self._holes])
        built: list[Any] = []
        result, *values = (x.fill(tensors, holes, built) for x in (self.result, *self._values))
        for (target, _, action, key), value in zip(self._changes, values, strict=True):
            action(self._resolve(target, containers, binding, numbers), key, value)
        return result

    @staticmethod
    def _resolve(hole: Any, containers: Sequence[Any], binding: Binding, numbers: Any) -> Any:
        if type(hole) is Argument:
            return vars(containers[hole.number]) if hole.is_attributes else containers[hole.number]
        if type(hole) is Position:
            return numbers[hole.step]
        return binding[hole] if type(hole) is Node else hole
