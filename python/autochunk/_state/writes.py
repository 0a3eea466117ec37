"""What a traced call has changed in Python's objects, so that each real call can do the same."""

from __future__ import annotations

import collections
import contextlib
import gc
import operator
from collections.abc import Callable, Collection, Iterator
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import nn
from torch._subclasses import FakeTensor

from autochunk._state.code import is_write_only
from autochunk._state.numbers import Number
from autochunk._state.reads import Holder, Reads, join
from autochunk._state.snapshot import MISSING, SEQUENCES, Node, attribute_of, items_of, same


class Write(NamedTuple):
    holder: Holder
    #: Takes the real object, the key and the value.
    action: Callable[[Any, Any, Any], None]
    key: Any
    value: Any

    @property
    def path(self) -> str:
        path = self.holder.node.path
        return path if self.key is None else join(path, self.key)

    @property
    def replaced(self) -> list[object]:
        """The edges to what is no longer there afterwards."""
        node = self.holder.node
        if self.key is None:
            return [] if self.action is _extend else list(node.items.values())
        return [node.items.get(self.key), node.attributes.get(self.key)]


def _delete(container: Any, key: Any, _: object) -> None:
    container.pop(key, None)


def _extend(container: Any, _: None, items: Any) -> None:
    (container.update if isinstance(container, set | dict) else container.extend)(items)


def _refill(container: Any, _: None, items: Any) -> None:
    container.clear()
    _extend(container, None, items)


def _set_in_class(cls: type[Any], name: str, value: object) -> None:
    if value is MISSING:
        delattr(cls, name)
    else:
        setattr(cls, name, value)


def _writes_to(holder: Holder) -> Iterator[Write]:
    live, before = holder.live, holder.items
    for name, old in holder.attributes.items():
        if (new := attribute_of(live, name)) is not old:
            yield Write(holder, object.__setattr__, name, new)
    if isinstance(live, dict):
        now = live if holder.is_namespace else items_of(live)
        keys = holder.node.items if holder.is_namespace else before | now
        if holder.cls:
            keys = keys | {key: None for key in now if is_stand_in(now[key])}
        for key in keys:
            new = now.get(key, MISSING)
            is_blind = key in holder.assigned and key not in holder.node.items
            if is_blind or not same(new, before.get(key, MISSING)):
                action = _delete if new is MISSING else operator.setitem
                yield Write(holder, _set_in_class if holder.cls else action, key, new)
    elif isinstance(live, SEQUENCES):
        old, new = list(before if isinstance(live, set) else before.values()), list(live)
        if len(new) < len(old) or not all(map(same, old, new)):
            yield Write(holder, _refill, None, new)
        elif len(new) > len(old):
            yield Write(holder, _extend, None, new[len(old) :])


def undo(write: Write) -> None:
    holder, action, key, _ = write
    if action is object.__setattr__:
        action(holder.live, key, holder.attributes[key])
    elif key is None:
        items = holder.items
        _refill(holder.live, None, list(items if isinstance(holder.live, set) else items.values()))
    elif holder.cls:
        action(holder.cls, key, holder.items.get(key, MISSING))
    elif key in holder.items:
        holder.live[key] = holder.items[key]
    else:
        del holder.live[key]


@contextlib.contextmanager
def keeping_writes(reads: Reads) -> Iterator[None]:
    """What happens to shared objects meanwhile counts as having happened before the call."""
    untouched = [x for x in reads.holders if x.is_shared and not any(_writes_to(x))]
    try:
        yield
    finally:
        for holder in untouched:
            if any(_writes_to(holder)):
                reads.observe_again(holder)


def is_stand_in(value: object) -> bool:
    return issubclass(type(value), FakeTensor | Number)


def is_tensor(value: object) -> bool:
    return issubclass(type(value), FakeTensor)


def holds(value: object, is_sought: Callable[[Any], bool], depth: int = 6) -> bool:
    """Whether something can be reached from `value`, in a few steps and through no module."""
    level, seen = [value], set()
    for _ in range(depth):
        if any(map(is_sought, level)):
            return True
        seen |= set(map(id, level))
        cells = [x.__closure__ for x in level if type(x) is FunctionType]
        opened = (x for x in level if not issubclass(type(x), (type, FunctionType, ModuleType)))
        found = gc.get_referents(*opened, *cells)
        level = [x for x in found if id(x) not in seen and not issubclass(type(x), nn.Module)]
    return False


def find_writes(reads: Reads, scratch: Collection[tuple[Holder, str]]) -> list[Write]:
    """The writes that each call must make.

    What the code only puts things in cannot change a result, so it leaves the snapshot. If it
    is shared and gets no tensor, it is a log of Python's own work, and stays as tracing left it.
    """
    by_variable = collections.defaultdict(list)
    for holder in reads.holders:
        for write in _writes_to(holder):
            if (holder, write.key) not in scratch:
                by_variable[holder, write.key if holder.is_namespace else None].append(write)
    writes = []
    for (holder, key), group in by_variable.items():
        if key and _is_import(group[0]):
            holder.node.items[key] = group[0].value
            continue
        is_log = holder.is_shared and not any(holds(x.value, is_tensor) for x in group)
        if not (_forget_if_unread(reads, holder, key, may_count=is_log) and is_log):
            writes += group
    return writes


def _is_import(write: Write) -> bool:
    """Whether a library has filled in a name of its own on first use."""
    is_new = write.key not in write.holder.items
    return is_new and issubclass(type(write.value), (type, FunctionType, ModuleType))


def _forget_if_unread(reads: Reads, holder: Holder, key: str | None, *, may_count: bool) -> bool:
    node, used = holder.node, {*reads.snapshot.tensors, *reads.snapshot.numbers}
    below = node.items.get(key) if key else node
    if type(below) is Node and not used.isdisjoint(below.walk()):
        return False
    is_bounded = type(holder.live) is collections.deque and holder.live.maxlen
    is_aliased = node in reads.aliased and node.cls is not CellType
    variable = key or node.path.rpartition(".")[2]
    if (
        is_aliased
        or is_bounded
        or not is_write_only(variable, reads.codes.values(), may_count=may_count)
    ):
        return False
    if key:
        node.items.pop(key, None)
    else:
        node.items, node.attributes, node.keys = {}, {}, None
    return True
